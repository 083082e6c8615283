"""Validate the arguments that operators, sensors, triggers and hooks share."""

import math
import sys
from collections.abc import Collection, Container, Iterable, Mapping
from datetime import timedelta
from typing import Literal, get_args

from airflow_provider_konduktor.exceptions import SpecError

DEFAULT_CONN_ID = "konduktor_default"

LogRanks = Collection[int] | Literal["all"]
Seconds = float | timedelta | None


def check_log_ranks(ranks: LogRanks) -> list[int] | Literal["all"]:
    """Validate `log_ranks`, and return it in a form that a trigger can serialize."""
    if ranks == "all":
        return "all"
    if isinstance(ranks, Iterable) and not isinstance(ranks, str):
        numbers = list(ranks)
        if all(type(number) is int and number >= 0 for number in numbers):
            return numbers
    raise ValueError(f'log_ranks must be "all" or rank numbers, such as (0, 1), not {ranks!r}.')


def chosen_ranks(ranks: LogRanks) -> Container[int]:
    checked = check_log_ranks(ranks)
    return range(sys.maxsize) if checked == "all" else frozenset(checked)


def check_name(name: object, kind: str = "JobSet") -> str:
    """Validate an object's name after it has been rendered.

    In a request, an empty name would mean every object in the namespace.
    """
    if not (isinstance(name, str) and name.strip()):
        raise SpecError(f"name must be a {kind}'s name, not {name!r}.")
    return name


def check_choice(name: str, value: str, literal: object) -> str:
    """Return `value` if it is one of the values of the type `literal`."""
    if value not in get_args(literal):
        raise ValueError(f"{name} must be one of {', '.join(get_args(literal))}, not {value!r}.")
    return value


def check_seconds(name: str, value: Seconds) -> float | None:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise ValueError(f"{name} must be seconds above 0, a timedelta or None, not {value!r}.")
    return seconds


def check_watch_seconds(value: float | timedelta) -> int:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and 0 <= seconds <= 86400):
        raise ValueError(f"watch_seconds must be seconds from 0 to a day, or a timedelta, not {value!r}.")
    return math.ceil(seconds)


def check_count(name: str, value: int | None, highest: int) -> int | None:
    if value is not None and not (type(value) is int and 1 <= value <= highest):
        raise ValueError(f"{name} must be a whole number from 1 to {highest}, or None, not {value!r}.")
    return value


def check_revision(value: object) -> int | None:
    """Validate `to` after it has been rendered. A template renders an unset parameter as "None" or as ""."""
    if (text := str(value).strip()) in ("None", ""):
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise SpecError(f"to must be a revision's number, not {value!r}.")
    return int(text)


def check_margins(value: float | Mapping[str, float], goals: Collection[str]) -> dict[str, float]:
    """Validate `min_margin`, and return the margin for each key that has one."""
    margins = dict(value) if isinstance(value, Mapping) else dict.fromkeys(goals, value)
    if (value and not goals) or not margins.keys() <= set(goals):
        raise ValueError(f"min_margin is {value!r}, and only_if_better compares only the keys {list(goals)}.")
    if not all(isinstance(each, int | float) and 0 <= each < math.inf for each in margins.values()):
        raise ValueError(f"min_margin must be a number from 0 up, or a dict of them, not {value!r}.")
    return {key: margin for key, margin in margins.items() if margin}
