"""A measure of ours beside its peer, and the table that they make."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

HEAD = "| Measure | Ours | Peer | The peer's | Ratio | Goal |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Figure:
    """Less is better. The ratio is of our median to the peer's, and `goal` is the most that it may be.

    With no peer, `goal` bounds the worst of ours.
    """

    name: str
    unit: str
    ours: Sequence[float]
    peer_name: str = ""
    peer: Sequence[float] = ()
    goal: float | None = None

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.peer)

    @property
    def falls_short(self) -> bool:
        return self.goal is not None and (self.ratio if self.peer else max(self.ours)) > self.goal

    def row(self) -> str:
        goal = "" if self.goal is None else _times(self.goal) if self.peer else f"{self.goal:g} {self.unit}"
        beside = (self._spread(self.peer), _times(self.ratio)) if self.peer else ("", "")
        cells = (self.name, self._spread(self.ours), self.peer_name, *beside, goal.strip())
        return f"| {' | '.join(cells)}{': **missed**' * self.falls_short} |"

    def _spread(self, values: Sequence[float]) -> str:
        low, middle, high = (_round(pick(values)) for pick in (min, statistics.median, max))
        return f"{middle} {self.unit}".strip() + (f" ({low} to {high})" if low != high else "")


def _round(value: float) -> str:
    """To three digits, or to a whole number."""
    places = max(2 - math.floor(math.log10(abs(value))), 0) if value % 1 else 0
    return f"{value:,.{places}f}"


def _times(ratio: float) -> str:
    return f"1/{_round(1 / ratio)}" if 0 < ratio <= 0.5 else f"{ratio:.2f}"
