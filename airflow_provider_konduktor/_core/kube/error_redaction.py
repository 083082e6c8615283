"""Keep a task's values out of a refusal that quotes them, as validation and admission policies do."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from airflow_provider_konduktor._core.manifests.conventions import variables

MAX_LENGTH = 1500
# Anything shorter would hide ordinary words.
SHORTEST = 8
# Runs of these come through any quoting unchanged.
WORD = re.compile(r"[\w+/=.-]+")
# These hold the names of the job and its task, without which a refusal makes no sense.
OUR_VARIABLES = re.compile(
    r"(AIRFLOW_CTX|_KONDUKTOR)_.*|KONDUKTOR_(JOB_NAME|OUTPUT_DIR|OUTPUT_URI|CHECKPOINT_URI)|SKYPILOT_(TASK_ID|CLUSTER_INFO)|PLUTO_RUN_ID"
)


def redacted(message: str, sent: Any) -> str:
    """`sent` is the object or the JSON patch that the message is about."""
    values = list(_values(sent))
    forms = {form for value in values for form in (value, json.dumps(value)[1:-1], *WORD.findall(value))}
    for form in sorted((form for form in forms if len(form) >= SHORTEST), key=len, reverse=True):
        message = message.replace(form, "***")
    if len(message) <= MAX_LENGTH:
        return message
    # The cause follows the quotation as often as it precedes it.
    return f"{message[: MAX_LENGTH // 2]} ... {message[-MAX_LENGTH // 2 :]}"


def _values(sent: Any) -> Iterator[str]:
    if isinstance(sent, list):
        sent = {step["path"][1:]: step.get("value") for step in sent}
    scripts = (sent or {}).get("stringData", {})
    yield from (scripts[name] for name in ("run.sh", "setup.sh") if name in scripts)
    for encoded in filter(None, (sent or {}).get("data", {}).values()):
        yield encoded
        # Not an archive, whose words would be many and mean nothing.
        with suppress(UnicodeDecodeError):
            yield base64.b64decode(encoded).decode()
    if "spec" in (sent or {}):
        yield from (value for name, value in variables(sent) if not OUR_VARIABLES.fullmatch(name))
