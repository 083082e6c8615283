"""Pack a function and its arguments for an image that has Python, and neither Airflow nor the DAG file."""

import __future__

import ast
import base64
import builtins
import datetime
import dis
import inspect
import json
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any
from uuid import UUID

from airflow.sdk import Context
from jinja2 import Undefined

from airflow_provider_konduktor._airflow.templating import ResolveMixin
from airflow_provider_konduktor.exceptions import SpecError

MAX_PACKET_BYTES = 768 * 1024
# The rest of the context lives only on a worker.
PLAIN_CONTEXT = (
    "params",
    "run_id",
    "logical_date",
    "data_interval_start",
    "data_interval_end",
    "ds",
    "ds_nodash",
    "ts",
    "ts_nodash",
)


def pack(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], context: Mapping[str, Any]
) -> str:
    name = getattr(function, "__name__", repr(function))
    source = _source_of(function, name)
    kwargs = _from_context(function, len(args), kwargs, context) | dict(kwargs)
    arguments = (
        [_plain(value, f"The argument {number} of {name}") for number, value in enumerate(args, 1)],
        {key: _plain(value, f"The argument {key} of {name}") for key, value in kwargs.items()},
        _plain(function.__defaults__, f"A default of {name}"),
        _plain(function.__kwdefaults__, f"A default of {name}"),
    )
    content = {
        "name": name,
        "file": function.__code__.co_filename,
        "source": source,
        "lazy_annotations": bool(function.__code__.co_flags & __future__.annotations.compiler_flag),
        # Only the standard library's types, in a protocol that every Python 3 since 3.4 reads.
        "arguments": base64.b64encode(pickle.dumps(arguments, protocol=4)).decode(),
    }
    packet = json.dumps(content)
    if len(packet) > MAX_PACKET_BYTES:
        raise SpecError(
            f"{name} and its arguments take {len(packet):,} bytes when packed, and the limit is "
            f"{MAX_PACKET_BYTES:,}. Put large data in a bucket, and pass its URL."
        )
    return packet


def _source_of(function: Callable[..., Any], name: str) -> str:
    """The def, with no decorators, on the lines that it has in its file."""
    if not inspect.isfunction(function) or name == "<lambda>":
        raise SpecError(f"@task.konduktor takes a function that is written with def, not {function!r}.")
    if hasattr(function, "__wrapped__"):
        raise SpecError(
            f"{name} has a decorator under @task.konduktor, which cannot go to the pod. "
            "Apply it to an inner function."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise SpecError(f"{name} is a generator, so a call would run none of it. Return its value instead.")
    try:
        lines, first = inspect.getsourcelines(function)
    except OSError:
        raise SpecError(f"The source of {name} cannot be read. Define it in a .py file.") from None
    # Not dedented, which would change the text of its strings.
    opening = "if True:\n" if lines[0][0].isspace() else ""
    tree = ast.parse(opening + "".join(lines))
    definition = next(
        each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)
    )
    skipped = definition.lineno - 1 - bool(opening)
    source = opening + "\n" * (first - 1 + skipped - bool(opening)) + "".join(lines[skipped:])
    if outside := sorted(_outside_names(function)):
        raise SpecError(
            f"{Path(function.__code__.co_filename).name}:{first + skipped}: {name} uses "
            f"{', '.join(outside)} from outside itself, and only the function goes to the pod. "
            "Import inside it, and pass values as arguments."
        )
    return source


def _outside_names(function: FunctionType) -> set[str]:
    read, written = set[str](), {function.__name__, "__name__", "__annotations__"}
    codes = [function.__code__]
    for code in codes:
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
        names = defaultdict(set)
        for step in dis.get_instructions(code):
            if step.opname.endswith(("_GLOBAL", "_NAME")):
                names[step.opname].add(step.argval)
        # The second is a class's body.
        read |= names["LOAD_GLOBAL"] | (names["LOAD_NAME"] - names["STORE_NAME"])
        written |= names["STORE_GLOBAL"] - function.__globals__.keys()
    read -= set(dir(builtins)) - function.__globals__.keys()
    return read.union(function.__code__.co_freevars) - written


def _from_context(
    function: Callable[..., Any], positional: int, given: Collection[str], context: Mapping[str, Any]
) -> dict[str, Any]:
    """As for any @task, a parameter that is named for a key of the context gets its value."""
    parameters = list(inspect.signature(function).parameters.values())
    filled = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][:positional]
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        names += PLAIN_CONTEXT
    wanted = [name for name in names if name in Context.__annotations__ and name not in (*filled, *given)]
    if lacking := [name for name in wanted if name not in PLAIN_CONTEXT]:
        raise SpecError(
            f"{function.__name__} asks for {lacking[0]}, which exists only on a worker. Of the context, "
            f"a pod can have {', '.join(PLAIN_CONTEXT)}. Pass anything else as a templated argument."
        )
    return {name: context.get(name) for name in wanted}


def _plain(value: Any, where: str) -> Any:
    """As the standard library's own type, since the pod lacks a subclass such as pendulum's."""
    try:
        return _converted(value)
    except RecursionError:
        raise SpecError(f"{where} holds itself, or is nested too deeply.") from None
    except TypeError as error:
        raise SpecError(
            f"{where} holds a value of the type {error}, which cannot go to the pod. Pass text, numbers, "
            "bytes, dates, or lists and dicts of those."
        ) from None


def _converted(value: Any) -> Any:
    for kinds, convert in CONVERSIONS:
        # A named tuple would lose its names.
        if isinstance(value, kinds) and not hasattr(type(value), "_fields"):
            return convert(value)
    raise TypeError(type(value).__name__)


# The first that fits applies.
CONVERSIONS: list[tuple[Any, Callable[[Any], Any]]] = [
    (None | bool | Decimal | UUID, lambda value: value),
    (ResolveMixin | Undefined, lambda _: None),  # Only in a dry run, which has no XComs and no context.
    (Enum, lambda value: _converted(value.value)),
    (datetime.datetime, lambda value: datetime.datetime.fromisoformat(value.isoformat())),
    (datetime.date, lambda value: datetime.date(value.year, value.month, value.day)),
    (datetime.timedelta, lambda value: datetime.timedelta(seconds=value.total_seconds())),
    (str | os.PathLike, str),
    (int, int),
    (float, float),
    (bytes | bytearray, bytes),
    (Mapping, lambda value: {_converted(key): _converted(each) for key, each in value.items()}),
    (tuple, lambda value: tuple(map(_converted, value))),
    (frozenset, lambda value: frozenset(map(_converted, value))),
    (set, lambda value: set(map(_converted, value))),
    # The XComs of a mapped task arrive as a lazy sequence.
    (Sequence, lambda value: list(map(_converted, value))),
]
