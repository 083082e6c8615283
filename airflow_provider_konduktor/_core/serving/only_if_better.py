"""Validate a version's `metadata`, and compare it with the serving version's for `only_if_better`."""

import json
import math
from collections.abc import Iterator, Mapping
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


def compare(new: Metadata, serving: Metadata, goals: Mapping[str, str]) -> tuple[bool, str]:
    """Return whether `new` is better in one goal and worse in none, and the compared figures as text.

    If no goal can be compared, `new` counts as better.
    """
    gains, figures = [], []
    for key, goal in goals.items():
        score, to_beat = _score(new[key]), _score(serving.get(key))
        if score is not None and to_beat is not None:
            gains.append(score - to_beat if goal == "higher" else to_beat - score)
            comparison = f"{key} is {new[key]} against {serving[key]} for the serving version"
            figures.append(f"{comparison} ({goal} is better)")
    return not gains or (min(gains) >= 0 and max(gains) > 0), "; ".join(figures)


def comparison_warnings(new: Metadata, serving: Metadata, goals: Mapping[str, str]) -> Iterator[str]:
    """Yield warnings about the keys that cannot be compared in this run, or will not be in the next."""
    for key in goals:
        if _score(serving.get(key)) is None:
            yield f"{key} is not compared, since the serving version has none."
    if lost := [key for key, value in serving.items() if key not in new and _score(value) is not None]:
        keys = ", ".join(lost)
        yield f"metadata lacks {keys}, which the serving version has. A later run cannot compare that."
