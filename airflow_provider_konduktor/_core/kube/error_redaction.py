"""Redact a task's values from API errors, because validation and admission policies quote the request."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from airflow_provider_konduktor._core.manifests.conventions import variables

MAX_LENGTH = 1500
# Redacting shorter values would hide ordinary words.
MIN_VALUE_LENGTH = 8
# No kind of quoting changes these characters, so runs of them are redacted as well as whole values.
WORD = re.compile(r"[\w+/=.-]+")
# These variables hold the names of the job and its task. An error makes no sense without those names.
OUR_VARIABLES = re.compile(
    r"(AIRFLOW_CTX|_KONDUKTOR)_.*|KONDUKTOR_(JOB_NAME|OUTPUT_DIR|OUTPUT_URI|CHECKPOINT_URI)|SKYPILOT_(TASK_ID|CLUSTER_INFO)|PLUTO_RUN_ID"
)


def redacted(message: str, sent: Any) -> str:
    """Return `message`, shortened and without the values in `sent`, which is an object or a JSON patch."""
    forms: set[str] = set()
    for value in _sensitive_values(sent or {}):
        forms.update((value, json.dumps(value)[1:-1], *WORD.findall(value)))
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= MIN_VALUE_LENGTH:
            message = message.replace(form, "***")
    if len(message) <= MAX_LENGTH:
        return message
    # Both ends are kept, because the cause may come before or after the quoted object.
    return f"{message[: MAX_LENGTH // 2]} ... {message[-MAX_LENGTH // 2 :]}"


def _sensitive_values(sent: Any) -> Iterator[str]:
    if isinstance(sent, list):
        sent = {step["path"][1:]: step.get("value") for step in sent}
    scripts = sent.get("stringData", {})
    yield from (scripts[name] for name in ("run.sh", "setup.sh") if name in scripts)
    for encoded in filter(None, sent.get("data", {}).values()):
        yield encoded
        # Binary data, such as an archive, is skipped. It would give many meaningless words.
        with suppress(UnicodeDecodeError):
            yield base64.b64decode(encoded).decode()
    if "spec" in sent:
        yield from (value for name, value in variables(sent) if not OUR_VARIABLES.fullmatch(name))
