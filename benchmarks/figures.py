"""Compare a measurement with a baseline, and format it as a row of a Markdown table."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

TABLE_HEADER = "| Measure | Ours | Peer | The peer's | Ratio | Goal |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Figure:
    """The samples of one metric, for this provider (`ours`) and for a baseline (`peer`).

    Lower is better. `goal` is the highest acceptable ratio of our median to the peer's. With no peer, it is
    the highest acceptable value of any of our samples.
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
        if self.goal is None:
            return False
        return (self.ratio if self.peer else max(self.ours)) > self.goal

    def row(self) -> str:
        peer = ratio = goal = ""
        if self.peer:
            peer, ratio = self._format_samples(self.peer), _format_ratio(self.ratio)
        if self.goal is not None:
            goal = _format_ratio(self.goal) if self.peer else f"{self.goal:g} {self.unit}".strip()
        if self.falls_short:
            goal += ": **missed**"
        cells = (self.name, self._format_samples(self.ours), self.peer_name, peer, ratio, goal)
        return f"| {' | '.join(cells)} |"

    def _format_samples(self, values: Sequence[float]) -> str:
        """Format the median, followed by the range if the samples differ."""
        low, middle, high = (_format_number(pick(values)) for pick in (min, statistics.median, max))
        return f"{middle} {self.unit}".strip() + (f" ({low} to {high})" if low != high else "")


def _format_number(value: float) -> str:
    """Format a whole number as it is, and any other with at least three significant digits."""
    places = max(2 - math.floor(math.log10(abs(value))), 0) if value % 1 else 0
    return f"{value:,.{places}f}"


def _format_ratio(ratio: float) -> str:
    return f"1/{_format_number(1 / ratio)}" if 0 < ratio <= 0.5 else f"{ratio:.2f}"
