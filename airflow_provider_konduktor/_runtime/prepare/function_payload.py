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

MAX_PAYLOAD_BYTES = 768 * 1024
# These keys of the context can go to a pod. The others exist only on a worker.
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
    """Return the function's source and its pickled arguments as JSON, for the pod to run."""
    name = getattr(function, "__name__", repr(function))
    source = _source_of(function, name)
    kwargs = _from_context(function, len(args), kwargs, context) | dict(kwargs)
    arguments = (
        [_portable(value, f"The argument {number} of {name}") for number, value in enumerate(args, 1)],
        {key: _portable(value, f"The argument {key} of {name}") for key, value in kwargs.items()},
        _portable(function.__defaults__, f"A default of {name}"),
        _portable(function.__kwdefaults__, f"A default of {name}"),
    )
    content = {
        "name": name,
        "file": function.__code__.co_filename,
        "source": source,
        "lazy_annotations": bool(function.__code__.co_flags & __future__.annotations.compiler_flag),
        # Only the standard library's types, in a protocol that every Python 3 since 3.4 reads.
        "arguments": base64.b64encode(pickle.dumps(arguments, protocol=4)).decode(),
    }
    payload = json.dumps(content)
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise SpecError(
            f"{name} and its arguments take {len(payload):,} bytes when packed, and the limit is "
            f"{MAX_PAYLOAD_BYTES:,}. Put large data in a bucket, and pass its URL."
        )
    return payload


def _source_of(function: Callable[..., Any], name: str) -> str:
    """Return the function's source without its decorators.

    Blank lines come first, so that a traceback in the pod has the line numbers of the DAG file.
    """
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
    # Dedenting a nested function would change its multi-line strings, so it goes inside an `if` instead.
    header = ["if True:\n"] if lines[0][0].isspace() else []
    nodes = ast.walk(ast.parse("".join(header + lines)))
    definition = next(node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    decorator_lines = definition.lineno - 1 - len(header)
    def_line = first + decorator_lines
    padding = "\n" * (def_line - 1 - len(header))
    source = "".join([*header, padding, *lines[decorator_lines:]])
    if outside := sorted(_outside_names(function)):
        raise SpecError(
            f"{Path(function.__code__.co_filename).name}:{def_line}: {name} uses "
            f"{', '.join(outside)} from outside itself, and only the function goes to the pod. "
            "Import inside it, and pass values as arguments."
        )
    return source


def _outside_names(function: FunctionType) -> set[str]:
    """Return the globals and closure variables that the function reads, which the pod would lack."""
    read, written = set[str](), {function.__name__, "__name__", "__annotations__"}
    codes = [function.__code__]
    for code in codes:
        codes += (const for const in code.co_consts if isinstance(const, CodeType))
        names = defaultdict(set)
        for instruction in dis.get_instructions(code):
            if instruction.opname.endswith(("_GLOBAL", "_NAME")):
                names[instruction.opname].add(instruction.argval)
        # The body of a class reads names with LOAD_NAME, including those that it defines itself.
        read |= names["LOAD_GLOBAL"] | (names["LOAD_NAME"] - names["STORE_NAME"])
        written |= names["STORE_GLOBAL"] - function.__globals__.keys()
    read -= set(dir(builtins)) - function.__globals__.keys()
    return read.union(function.__code__.co_freevars) - written


def _from_context(
    function: Callable[..., Any], positional: int, given: Collection[str], context: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the context's values for the parameters that are named after its keys, as for any @task."""
    parameters = list(inspect.signature(function).parameters.values())
    filled = [arg.name for arg in parameters if arg.kind <= arg.POSITIONAL_OR_KEYWORD][:positional]
    names = [arg.name for arg in parameters if arg.kind in (arg.POSITIONAL_OR_KEYWORD, arg.KEYWORD_ONLY)]
    if any(arg.kind is arg.VAR_KEYWORD for arg in parameters):
        names += PLAIN_CONTEXT
    wanted = [name for name in names if name in Context.__annotations__ and name not in (*filled, *given)]
    if unavailable := [name for name in wanted if name not in PLAIN_CONTEXT]:
        raise SpecError(
            f"{function.__name__} asks for {unavailable[0]}, which exists only on a worker. Of the context, "
            f"a pod can have {', '.join(PLAIN_CONTEXT)}. Pass anything else as a templated argument."
        )
    return {name: context.get(name) for name in wanted}


def _portable(value: Any, where: str) -> Any:
    """Convert a value to the standard library's types, since the pod lacks subclasses such as pendulum's."""
    try:
        return _convert(value)
    except RecursionError:
        raise SpecError(f"{where} holds itself, or is nested too deeply.") from None
    except TypeError as error:
        raise SpecError(
            f"{where} holds a value of the type {error}, which cannot go to the pod. Pass text, numbers, "
            "bytes, dates, or lists and dicts of those."
        ) from None


def _convert(value: Any) -> Any:
    for kinds, convert in CONVERSIONS:
        # A named tuple would lose its names.
        if isinstance(value, kinds) and not hasattr(type(value), "_fields"):
            return convert(value)
    raise TypeError(type(value).__name__)


# The first entry whose type matches is used.
CONVERSIONS: list[tuple[Any, Callable[[Any], Any]]] = [
    (None | bool | Decimal | UUID, lambda value: value),
    (ResolveMixin | Undefined, lambda _: None),  # Only in a dry run, which has no XComs and no context.
    (Enum, lambda value: _convert(value.value)),
    (datetime.datetime, lambda value: datetime.datetime.fromisoformat(value.isoformat())),
    (datetime.date, lambda value: datetime.date(value.year, value.month, value.day)),
    (datetime.timedelta, lambda value: datetime.timedelta(seconds=value.total_seconds())),
    (str | os.PathLike, str),
    (int, int),
    (float, float),
    (bytes | bytearray, bytes),
    (Mapping, lambda value: {_convert(key): _convert(item) for key, item in value.items()}),
    (tuple, lambda value: tuple(map(_convert, value))),
    (frozenset, lambda value: frozenset(map(_convert, value))),
    (set, lambda value: set(map(_convert, value))),
    # The XComs of a mapped task arrive as a lazy sequence.
    (Sequence, lambda value: list(map(_convert, value))),
]
