"""Schedule the log lines that remind the user of a long wait."""

import math

HOUR = 3600


class Reminder:
    """Is due `first` seconds into a wait, then each time the wait has doubled, and at least once an hour."""

    def __init__(self, first: float) -> None:
        self.at = math.inf
        self._first = first
        self._since: float | None = None

    def is_due(self, since: float | None, now: float) -> bool:
        """Return whether a reminder is due for the wait that began at `since`, which is None if none has.

        Reminders that fell due before the first call for this wait are skipped.
        """
        if since != self._since:
            self._since = since
            self.postpone(now)
        return now >= self.at

    def postpone(self, now: float) -> None:
        """Set `at` to the first reminder time after `now`."""
        if self._since is None or self._first == math.inf:
            self.at = math.inf
            return
        length = self._first
        while self._since + length <= now:
            length += min(length, HOUR)
        self.at = self._since + length
