"""This module holds the base class of a task file's models, and the types that report their problems."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, get_args

from pydantic import BaseModel, ConfigDict, model_validator

from airflow_provider_konduktor._core.spec.tree import KeyPath

# An error or a warning is the path of a key, relative to the value being validated, and the text that follows
# the key's name in the message.
Issue = tuple[KeyPath, str]


def under(prefix: KeyPath, issues: Iterable[Issue]) -> Iterator[Issue]:
    """Return the issues with `prefix` put in front of each one's path."""
    return (((*prefix, *path), text) for path, text in issues)


class Problems(ValueError):
    """A validator raises this to report one or more errors at paths inside the value that it checks."""

    def __init__(self, issues: Iterable[Issue]) -> None:
        self.issues = list(issues)
        super().__init__(self.issues)

    @classmethod
    def raise_any(cls, issues: Iterable[Issue]) -> None:
        """Raise these errors, if there are any."""
        if (problems := cls(issues)).issues:
            raise problems


class Section(BaseModel):
    """A map in a task file, whose supported keys are the model's fields.

    Attributes:
        ignored: Keys that have no effect and get a warning, each with the reason.
        refused: Keys that are errors, because ignoring them would change the result, each with the remedy.
        harmless: For an ignored or refused key, a pattern of the values that are accepted silently, because
            they ask for nothing. False and empty values always are.
        expanded: Keys that are supported, and that are gone by the time the model is validated.
        shorthand: The key that a single value sets, if one may be written in place of the map.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    ignored: ClassVar[dict[str, str]] = {}
    refused: ClassVar[dict[str, str]] = {}
    harmless: ClassVar[dict[str, str]] = {}
    expanded: ClassVar[tuple[str, ...]] = ()
    shorthand: ClassVar[str | None] = None

    @classmethod
    def supported_keys(cls) -> dict[str, "type[Section] | None"]:
        """Return the supported keys, each with its own section's class, or None if it holds a plain value."""
        return {
            field.alias or name: _section_in(field.annotation) for name, field in cls.model_fields.items()
        }

    @classmethod
    def normalize(cls, data: Any) -> Any:
        """Return the data with its shorthand expanded, and without the keys that are empty or harmless."""
        if cls.shorthand and not isinstance(data, dict | list):
            data = {cls.shorthand: data}
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if not cls._is_unset(key, value)}

    @classmethod
    def _is_unset(cls, key: str, value: object) -> bool:
        if key not in cls.ignored and key not in cls.refused:
            return value is None and key in cls.supported_keys()
        words = "|".join(filter(None, ("false|no|off|", cls.harmless.get(key))))
        return value in (None, [], {}) or bool(re.fullmatch(words, str(value), re.I))

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_keys(cls, data: Any) -> Any:
        if isinstance(data := cls.normalize(data), dict):
            return {key: value for key, value in data.items() if key not in cls.ignored}
        return data

    def own_warnings(self) -> Iterable[Issue]:
        """Yield this section's warnings about values that are valid but probably not intended."""
        return ()

    def warnings(self, data: Any) -> Iterator[Issue]:
        """Yield the warnings of this section and all those in it, given the `data` that it was made from."""
        data = self.normalize(data)
        for key in data:
            if key in self.ignored:
                yield (key,), f"is ignored: {self.ignored[key]}."
        yield from self.own_warnings()
        for name, field in type(self).model_fields.items():
            key = field.alias or name
            value = getattr(self, name)
            if key in data and isinstance(value, Section):
                yield from under((key,), value.warnings(data[key]))
            elif key in data and isinstance(value, dict):
                # Entries are paired by position, because validation may have normalized their keys.
                for (entry, entry_data), section in zip(data[key].items(), value.values(), strict=False):
                    if isinstance(section, Section):
                        yield from under((key, entry), section.warnings(entry_data))


def _section_in(annotation: Any) -> type[Section] | None:
    """Return the first Section class in a type annotation, or None."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def closest(key: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known key that is most like `key`, ignoring case and separators, or None."""
    normalized = {re.sub("[-_]", "", name.lower()): name for name in known}
    found = difflib.get_close_matches(re.sub("[-_]", "", key[:100].lower()), normalized, n=1, cutoff=cutoff)
    return normalized[found[0]] if found else None
