"""When something was first seen, for the few waits that the cluster does not date."""


class FirstSeen:
    """A restart of Airflow resets these, which can only make a wait longer."""

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def since(self, what: str, holds: bool, now: float) -> float | None:
        """Since when it has held without a break."""
        if holds:
            return self._since.setdefault(what, now)
        self._since.pop(what, None)
        return None
