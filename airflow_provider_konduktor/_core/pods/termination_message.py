"""Read the termination message that manifests/scripts/report.sh writes."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class TerminationMessage:
    """Says how a rank ended.

    Attributes:
        exit: The exit code of the user's command, which can differ from the container's.
        step: The last step that the pod reached, such as setup, barrier or run.
        how: "ended", or "stopped" if the cluster stopped the rank.
        first: The first event of the run as rank 0 announced it, such as "failed 3", or "" if there was none.
        has_outputs: Whether a rank that did not succeed has uploaded its output folder.
        value: The text of a small result.json.
        sha256: The checksum of a result.json that is at the end of the log, instead of or as well as `value`.
        error: Why the result could not be sent.
        size: The size in bytes of a result that was too large.
    """

    exit: int | None
    step: str
    how: str
    first: str = ""
    has_outputs: bool = False
    value: str | None = None
    sha256: str | None = None
    error: str | None = None
    size: int | None = None

    @classmethod
    def parse(cls, message: str) -> "TerminationMessage | None":
        """Return the parsed message, or None if our scripts did not write it."""
        # The value is split off first, so that the other fields can be parsed even if the value is malformed.
        head, separator, value = message.partition(',"value":')
        try:
            fields = json.loads(head + "}" if separator else head)
            return cls(**fields, value=value.removesuffix("}") if separator else None)
        except (ValueError, TypeError):
            return None
