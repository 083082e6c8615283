"""`metadata` and `only_if_better`."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from airflow_provider_konduktor.exceptions import SpecError

# An annotation holds the last few.
MAX_METADATA_BYTES = 4096


def checked_metadata(given: object, goals: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(given := {} if given is None else given, Mapping):
        raise SpecError(f"metadata must be a dict, not {type(given).__name__}.")
    try:
        text = json.dumps(dict(given), allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise SpecError(f"metadata must be plain JSON, with no NaN: {error}.") from None
    if len(text) > MAX_METADATA_BYTES:
        raise SpecError(f"metadata has {len(text):,} bytes as JSON, and the limit is {MAX_METADATA_BYTES:,}.")
    if b"\\u0000" in text:
        raise SpecError("metadata holds the character U+0000, which Airflow's database refuses.")
    metadata: dict[str, Any] = json.loads(text, parse_int=_integer)
    for key in goals:
        if _score(metadata.get(key)) is None:
            raise SpecError(
                f"only_if_better compares {key}, so metadata needs it as a number, not {metadata.get(key)!r}."
            )
    return metadata


def _integer(text: str) -> int | str:
    """One of more than 64 bits would kill the triggerer, in an event."""
    return int(text) if abs(int(text)) < 2**63 else text


def _score(value: object) -> float | None:
    """A template gives a number as text."""
    try:
        score = float(str(value))
    except ValueError:
        return None
    return score if math.isfinite(score) else None


def compare(new: Mapping[str, Any], serving: Mapping[str, Any], goals: Mapping[str, str]) -> tuple[bool, str]:
    """Whether `new` is better in one goal and worse in none, and the figures in words."""
    gains, words = [], []
    for key, way in goals.items():
        ours, theirs = _score(new[key]), _score(serving.get(key))
        if ours is not None and theirs is not None:
            gains.append(ours - theirs if way == "higher" else theirs - ours)
            words.append(
                f"{key} is {new[key]} against {serving[key]} for the version that serves ({way} is better)"
            )
    return not gains or min(gains) >= 0 < max(gains), "; ".join(words)


def comparison_warnings(
    new: Mapping[str, Any], serving: Mapping[str, Any], goals: Mapping[str, str]
) -> Iterator[str]:
    for key in goals:
        if _score(serving.get(key)) is None:
            yield f"{key} is not compared, since the version that serves has none."
    if lost := [key for key, value in serving.items() if key not in new and _score(value) is not None]:
        yield (
            f"metadata lacks {', '.join(lost)}, unlike the version that serves, "
            "so a later only_if_better cannot compare that."
        )
