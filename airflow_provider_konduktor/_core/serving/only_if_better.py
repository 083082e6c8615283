"""Validate a version's `metadata`, and compare it with the serving version's for `only_if_better`."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from airflow_provider_konduktor.exceptions import SpecError

# One annotation has to hold the metadata of the last several versions.
MAX_METADATA_BYTES = 4096
Metadata = Mapping[str, Any]


def validate_metadata(value: object, goals: Mapping[str, str]) -> dict[str, Any]:
    """Return `metadata` as plain JSON. Raise SpecError if it cannot be stored or lacks a goal's number."""
    if not isinstance(value, Mapping | None):
        raise SpecError(f"metadata must be a dict, not {type(value).__name__}.")
    try:
        text = json.dumps(dict(value or {}), allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise SpecError(f"metadata must be plain JSON, with no NaN: {error}.") from None
    if len(text) > MAX_METADATA_BYTES:
        raise SpecError(f"metadata has {len(text):,} bytes as JSON, and the limit is {MAX_METADATA_BYTES:,}.")
    if b"\\u0000" in text:
        raise SpecError("metadata holds the character U+0000, which Airflow's database refuses.")
    metadata: dict[str, Any] = json.loads(text, parse_int=_parse_int)
    for key in goals:
        if _score(metadata.get(key)) is None:
            raise SpecError(
                f"only_if_better compares {key}, so metadata needs it as a number, not {metadata.get(key)!r}."
            )
    return metadata


def _parse_int(text: str) -> int | str:
    """Keep an integer of more than 64 bits as text, since it would crash the triggerer in an event."""
    return int(text) if abs(int(text)) < 2**63 else text


def _score(value: object) -> float | None:
    """Return the value as a finite number, or None. Text counts, since a Jinja template renders as text."""
    try:
        score = float(str(value))
    except ValueError:
        return None
    return score if math.isfinite(score) else None


@dataclass(frozen=True)
class Comparison:
    """Says when a new version is better than the serving one.

    Attributes:
        goals: "higher" or "lower" for each key to compare.
        margins: The least gain that counts, by key.
        fresh: Scores of the serving model that this run has measured.
    """

    goals: Mapping[str, str] = field(default_factory=dict)
    margins: Mapping[str, float] = field(default_factory=dict)
    fresh: Metadata = field(default_factory=dict)

    def scores_to_beat(self, stored: Metadata, may_be_stale: bool) -> dict[str, Any]:
        """Return the serving version's score for each goal that it has one for.

        If the fresh scores may be those of an earlier version, the better of the two counts.
        """
        scores = {}
        for key, goal in self.goals.items():
            known = [each[key] for each in (self.fresh, stored) if _score(each.get(key)) is not None]
            if known:
                best = max if goal == "higher" else min
                scores[key] = best(known, key=lambda value: _score(value) or 0) if may_be_stale else known[0]
        return scores

    def compare(self, new: Metadata, to_beat: Metadata) -> tuple[bool, str]:
        """Return whether `new` gains its margin in one goal and loses in none, and the figures as text."""
        has_gained, has_lost, figures = False, False, []
        for key, score in to_beat.items():
            goal, margin = self.goals[key], self.margins.get(key, 0)
            # In floats, 0.93 - 0.92 is less than 0.01.
            ours, theirs, least = (Fraction(str(_score(value))) for value in (new[key], score, margin))
            gain = ours - theirs if goal == "higher" else theirs - ours
            has_gained |= gain > 0 and gain >= least
            has_lost |= gain < 0
            rule = f"{goal} is better" + (f", by at least {margin}" if margin else "")
            figures.append(f"{key} is {new[key]} against {score} for the serving version ({rule})")
        return has_gained and not has_lost, "; ".join(figures)

    def warnings(self, new: Metadata, stored: Metadata) -> Iterator[str]:
        """Yield warnings about the keys that cannot be compared in this run, or will not be in the next."""
        for key in sorted(self.goals.keys() - self.scores_to_beat(stored, False).keys()):
            yield f"{key} is not compared, since the serving version has none."
        if lost := [key for key, value in stored.items() if key not in new and _score(value) is not None]:
            keys = ", ".join(lost)
            yield f"metadata lacks {keys}, which the serving version has. A later run cannot compare that."


def validate_fresh_scores(value: object, goals: Mapping[str, str]) -> dict[str, Any]:
    """Return the goals' scores in `compare_with`. None is no score, as when nothing served to be measured."""
    if not isinstance(value, Mapping | None):
        raise SpecError(f"compare_with must be a dict, not {type(value).__name__}.")
    if value and not goals.keys() & value.keys():
        raise SpecError(f"compare_with has none of the keys of only_if_better: {', '.join(goals)}.")
    # A template renders None as text.
    scores = {key: each for key, each in (value or {}).items() if key in goals and str(each) != "None"}
    for key, score in scores.items():
        if _score(score) is None:
            raise SpecError(f"compare_with needs {key} as a number, not {score!r}.")
    return scores
