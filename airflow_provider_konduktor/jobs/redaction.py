"""Keep a task's values out of a refusal that quotes them, as validation and admission policies do."""

import re

from airflow_provider_konduktor.manifests.conventions import Object, variables

MAX_LENGTH = 1500
# Runs of these come through any quoting unchanged. Shorter ones would hide ordinary words.
WORD = re.compile(r"[\w+/=.-]{8,}")
OUR_VARIABLES = ("AIRFLOW_CTX_", "KONDUKTOR_", "_KONDUKTOR_", "SKYPILOT_", "PLUTO_")


def redacted(message: str, item: Object) -> str:
    """`item` is the JobSet or the Secret that the message is about."""
    values = [value for key, value in item.get("stringData", {}).items() if key in ("run.sh", "setup.sh")]
    if "spec" in item:
        values += [value for name, value in variables(item) if not name.startswith(OUR_VARIABLES)]
    for word in sorted({word for value in values for word in WORD.findall(value)}, key=len, reverse=True):
        message = message.replace(word, "***")
    if len(message) <= MAX_LENGTH:
        return message
    # The cause follows the quotation as often as it precedes it.
    return f"{message[: MAX_LENGTH // 2]} ... {message[-MAX_LENGTH // 2 :]}"
