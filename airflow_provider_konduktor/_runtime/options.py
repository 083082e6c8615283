"""Copy the arguments of an operator or a trigger into the frozen object that its run-time code takes."""

from dataclasses import fields
from typing import Any, TypeVar

T = TypeVar("T")


def copy_options(kind: type[T], source: object, /, **given: Any) -> T:
    """Build the dataclass `kind`, and copy each field that is not `given` from `source`."""
    names = (field.name for field in fields(kind) if field.name not in given)  # type: ignore[arg-type]
    return kind(**given, **{name: getattr(source, name) for name in names})
