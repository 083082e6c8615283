"""Read the termination message that manifests/scripts/report.sh writes."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class TerminationMessage:
    """How one of our ranks ended.

    Attributes:
        exit: The user's own exit code, which the container's is not always.
        step: How far it got, such as setup, barrier or run.
        how: "ended", or "stopped" if the cluster brought the rank down.
        first: The run's first event as rank 0 told it, such as "failed 3". Empty if it told none.
        value: The text of a small result.json.
        sha256: The checksum of one that is at the end of the log, in place of `value` or beside it.
        error: Why the result could not travel.
    """

    exit: int | None
    step: str
    how: str
    first: str = ""
    value: str | None = None
    sha256: str | None = None
    error: str | None = None
    size: int | None = None

    @classmethod
    def parse(cls, message: str) -> "TerminationMessage | None":
        """None for any message that is not ours."""
        # The value is cut off first, so that a malformed one cannot spoil the rest.
        head, separator, value = message.partition(',"value":')
        try:
            fields = json.loads(head + "}" if separator else head)
            return cls(**fields, value=value.removesuffix("}") if separator else None)
        except (ValueError, TypeError):
            return None
