"""Render a page from its template.

Jinja escapes every value, and a Content-Security-Policy stops the browser from loading or running anything
else.
"""

import secrets
import time
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from airflow_provider_konduktor._core.conversions import duration
from airflow_provider_konduktor.links import base_path
from airflow_provider_konduktor.ui.jobs import rank_status

POLICY = (
    "default-src 'none'; script-src 'nonce-{0}'; style-src 'nonce-{0}'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'self'"
)
DAY = 86400


def _age(since: float) -> str:
    days, rest = divmod(max(time.time() - since, 0), DAY)
    return f"{days:.0f}d{rest // 3600:02.0f}h" if days else duration(rest)


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(age=_age, duration=duration, rank_status=rank_status)


def render(request: Request, template: str, **values: Any) -> HTMLResponse:
    def here(**changes: object) -> str:
        query = dict(request.query_params) | changes
        return "?" + urlencode({key: value for key, value in query.items() if value not in (None, "")})

    nonce = secrets.token_urlsafe()
    values = {"problems": [], "embedded": False} | values
    text = _templates.get_template(template).render(values, nonce=nonce, here=here, base=base_path())
    headers = {
        "Content-Security-Policy": POLICY.format(nonce),
        "Cache-Control": "no-store",
        "X-Content-Type-Options": "nosniff",
    }
    # A lone surrogate, as a log's broken UTF-8 may give, cannot be encoded.
    return HTMLResponse(text.encode(errors="replace"), headers=headers)
