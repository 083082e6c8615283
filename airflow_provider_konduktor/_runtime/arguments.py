"""Validate the arguments that operators, sensors, triggers and hooks share."""

import sys
from collections.abc import Collection, Container, Iterable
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
