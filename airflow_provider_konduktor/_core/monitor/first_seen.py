"""Time the few conditions for which the cluster records no timestamp."""


class FirstSeen:
    """Remembers when each condition was first seen.

    The times are lost when Airflow restarts, which can only make a wait longer.
    """

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def since(self, key: str, is_true: bool, now: float) -> float | None:
        """Return since when the condition has been true without a break, or None if it is false."""
        if is_true:
            return self._since.setdefault(key, now)
        self._since.pop(key, None)
        return None
