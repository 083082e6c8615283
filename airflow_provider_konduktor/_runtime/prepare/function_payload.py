"""Pack a function and its arguments for an image that has Python, and neither Airflow nor the DAG file."""

import base64
import copy
import datetime
import inspect
import io
import json
import os
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import astuple
from decimal import Decimal
from enum import Enum
from types import FunctionType
from typing import Any
from uuid import UUID

from airflow.sdk import Context
from jinja2 import Undefined

from airflow_provider_konduktor._airflow.templating import ResolveMixin
from airflow_provider_konduktor._runtime.prepare.function_source import FunctionSource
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
# The first entry whose type matches is used.
SCALARS: list[tuple[Any, Callable[[Any], Any]]] = [
    (None | bool | Decimal | UUID, lambda value: value),
    (ResolveMixin | Undefined, lambda _: None),  # Only in a dry run, which has no XComs and no context.
    (datetime.datetime, lambda value: datetime.datetime.fromisoformat(value.isoformat())),
    (datetime.date, lambda value: datetime.date(value.year, value.month, value.day)),
    (datetime.timedelta, lambda value: datetime.timedelta(seconds=value.total_seconds())),
    (str | os.PathLike, str),
    (int, int),
    (float, float),
    (bytes | bytearray, bytes),
]


def pack(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    context: Mapping[str, Any],
    is_mapped: bool,
) -> str:
    """Return the function's source, what it uses of its file, and its pickled arguments, as JSON."""
    name = getattr(function, "__name__", repr(function))
    source = FunctionSource(_checked(function, name))
    kwargs = _from_context(function, len(args), kwargs, context) | dict(kwargs)
    portable = _Converter(source).portable
    arguments = (
        [portable(value, f"The argument {number} of {name}") for number, value in enumerate(args, 1)],
        {key: portable(value, f"The argument {key} of {name}") for key, value in kwargs.items()},
        portable(function.__defaults__, f"A default of {name}"),
        portable(function.__kwdefaults__, f"A default of {name}"),
    )
    content = {
        "name": name,
        "file": function.__code__.co_filename,
        "definition": astuple(source.definition),
        "statements": [astuple(each) for each in sorted(source.statements)],
        "lazy_annotations": source.has_lazy_annotations,
        "constants": _pickled(source.constants, function.__module__),
        "arguments": _pickled(arguments, function.__module__),
        "is_mapped": is_mapped,
    }
    payload = json.dumps(content)
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise SpecError(
            f"{name}, what it uses of its file, and its arguments take {len(payload):,} bytes when packed, "
            f"and the limit is {MAX_PAYLOAD_BYTES:,}. Put large data in a bucket, and pass its URL."
        )
    return payload


def _checked(function: Callable[..., Any], name: str) -> FunctionType:
    if not isinstance(function, FunctionType) or name == "<lambda>":
        raise SpecError(f"@task.konduktor takes a function that is written with def, not {function!r}.")
    if hasattr(function, "__wrapped__"):
        raise SpecError(
            f"{name} has a decorator under @task.konduktor, which cannot go to the pod. "
            "Apply it to a helper that the function calls."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise SpecError(f"{name} is a generator, so a call would run none of it. Return its value instead.")
    return function


def _pickled(value: Any, module: str) -> str:
    """Pickle in a protocol that every Python 3 since 3.4 reads. The DAG file's classes go by their names."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> str | None:
            return (
                each.__name__ if isinstance(each, FunctionType | type) and each.__module__ == module else None
            )

    Pickler(file := io.BytesIO(), protocol=4).dump(value)
    return base64.b64encode(file.getvalue()).decode()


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


class _Converter:
    """Converts values to types that the pod has. It lacks subclasses such as pendulum's."""

    def __init__(self, source: FunctionSource) -> None:
        self._source = source

    def portable(self, value: Any, where: str) -> Any:
        try:
            return self._convert(value)
        except RecursionError:
            raise SpecError(f"{where} holds itself, or is nested too deeply.") from None
        except TypeError as error:
            raise SpecError(
                f"{where} holds a value of the type {error}, which cannot go to the pod. Pass text, numbers, "
                "bytes, dates, instances of the DAG file's classes, or lists and dicts of those."
            ) from None

    def _convert(self, value: Any) -> Any:
        is_named_tuple = hasattr(type(value), "_fields")
        if isinstance(value, Enum):
            return self._convert(value.value)
        for kinds, convert in SCALARS:
            if isinstance(value, kinds):
                return convert(value)
        if isinstance(value, Mapping):
            return {self._convert(key): self._convert(item) for key, item in value.items()}
        if isinstance(value, Sequence | set | frozenset) and not is_named_tuple:
            # The XComs of a mapped task arrive as a lazy sequence.
            kind = next((kind for kind in (tuple, frozenset, set) if isinstance(value, kind)), list)
            return kind(map(self._convert, value))
        if self._source.add_object(value):
            return value
        if not self._source.add_object(type(value)):
            raise TypeError(type(value).__name__)
        return value._make(map(self._convert, value)) if is_named_tuple else self._convert_attributes(value)

    def _convert_attributes(self, value: Any) -> Any:
        copied = copy.copy(value)
        for name in {*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())} - {"__weakref__"}:
            # The class's own methods may rely on an attribute being one of the file's enums.
            attribute = getattr(value, name)
            if not (isinstance(attribute, Enum) and self._source.add_object(type(attribute))):
                object.__setattr__(copied, name, self._convert(attribute))
        return copied
