"""Loki: https://grafana.com/docs/loki/latest/reference/loki-http-api/"""

import json
import re
from collections.abc import Iterator
from typing import Any

from airflow_provider_konduktor._core.logstore.store import Entry, LogStore, Query, Scheme, Span, quoted
from airflow_provider_konduktor.exceptions import SpecError


class Loki(LogStore):
    title = "Loki"
    usual_schemes = (
        # Promtail and Alloy; OpenTelemetry.
        Scheme("namespace", "pod", "container", "node_name"),
        Scheme("k8s_namespace_name", "k8s_pod_name", "k8s_container_name", "k8s_node_name"),
    )
    # A fifth of the most that it gives by default.
    page_size = 1000

    def _request(self, query: Query, span: Span, limit: int, last: bool) -> tuple[str, dict[str, Any]]:
        selector = ", ".join(f"{_label(key)}={quoted(value)}" for key, value in query.equal.items())
        stages = [
            *([f"|~ {quoted(query.text)}"] if query.text else ()),
            # Not in the selector, which would miss a pod's name that is kept as structured metadata.
            *(f"| {_label(key)}=~{quoted(f'^(?:{form})$')}" for key, form in query.like.items()),
            *(f"| {_label(key)}!~{quoted(f'^(?:{form})$')}" for key, form in query.unlike.items()),
        ]
        return "/loki/api/v1/query_range", {
            "query": " ".join([f"{{{selector}}}", *stages]),
            "start": span.start,
            "end": span.end,
            "limit": limit,
            "direction": "backward" if last else "forward",
        }

    def _headers(self) -> dict[str, str]:
        return {"X-Scope-OrgID": self._place.tenant} if self._place.tenant else {}

    def _entries(self, body: bytes) -> Iterator[Entry]:
        for stream in json.loads(body.decode(errors="replace"))["data"]["result"] or ():
            for time, text, *_ in stream["values"]:
                yield Entry(int(time), text, stream["stream"])


def _label(name: str) -> str:
    """A name cannot be quoted."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.A):
        raise SpecError(f"{name!r} cannot name a label of Loki's, which has only letters, digits and _.")
    return name
