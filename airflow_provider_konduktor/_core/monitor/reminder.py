"""When to say again that nothing has changed."""

import math

HOUR = 3600


class Reminder:
    """Due `first` seconds into a wait, then at each doubling, and in the end once an hour."""

    def __init__(self, first: float) -> None:
        self.at = math.inf
        self._first = first
        self._since: float | None = None

    def is_due(self, since: float | None, now: float) -> bool:
        """`since` is None while there is no wait. Times that had passed before the first look are skipped."""
        if since != self._since:
            self._since = since
            self.postpone(now)
        return now >= self.at

    def postpone(self, now: float) -> None:
        if self._since is None or self._first == math.inf:
            self.at = math.inf
            return
        length = self._first
        while self._since + length <= now:
            length += min(length, HOUR)
        self.at = self._since + length
