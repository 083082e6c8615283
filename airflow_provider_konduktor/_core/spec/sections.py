"""What every map of keys in a task file has in common."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, get_args

from pydantic import BaseModel, ConfigDict, model_validator

from airflow_provider_konduktor._core.spec.tree import KeyPath

# A key, from the value that is being checked, and the words that follow its name.
Remark = tuple[KeyPath, str]


class Problems(ValueError):
    """Several faults inside one value."""

    def __init__(self, found: Iterable[Remark]) -> None:
        self.found = list(found)
        super().__init__(self.found)

    @classmethod
    def raise_any(cls, found: Iterable[Remark]) -> None:
        if (problems := cls(found)).found:
            raise problems


class Section(BaseModel):
    """Its fields are the keys that are honoured.

    Attributes:
        ignored: Keys that get a warning, each with the reason.
        refused: Keys whose loss would change the result, each with the remedy.
        harmless: For such a key, the values that ask for nothing. So do false and an empty one.
        shorthand: The key that a single value stands for, where one may be given in place of the map.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    ignored: ClassVar[dict[str, str]] = {}
    refused: ClassVar[dict[str, str]] = {}
    harmless: ClassVar[dict[str, str]] = {}
    shorthand: ClassVar[str | None] = None

    @classmethod
    def honoured(cls) -> dict[str, "type[Section] | None"]:
        """The keys, each with the section under it."""
        return {
            field.alias or name: _section_in(field.annotation) for name, field in cls.model_fields.items()
        }

    @classmethod
    def given(cls, data: Any) -> Any:
        """Without the keys that ask for nothing."""
        if cls.shorthand and not isinstance(data, dict | list):
            data = {cls.shorthand: data}
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if not cls._asks_nothing(key, value)}

    @classmethod
    def _asks_nothing(cls, key: str, value: object) -> bool:
        if key not in cls.ignored and key not in cls.refused:
            return value is None and key in cls.honoured()
        words = "|".join(filter(None, ("false|no|off|", cls.harmless.get(key))))
        return value in (None, [], {}) or bool(re.fullmatch(words, str(value), re.I))

    @model_validator(mode="before")
    @classmethod
    def _only_what_counts(cls, data: Any) -> Any:
        if isinstance(data := cls.given(data), dict):
            return {key: value for key, value in data.items() if key not in cls.ignored}
        return data

    def remarks(self) -> Iterable[Remark]:
        """Warnings about values that are valid."""
        return ()

    def warnings(self, data: Any) -> Iterator[Remark]:
        """All of them, from here down. `data` is what this was made from."""
        given = self.given(data)
        for key in filter(self.ignored.__contains__, given):
            yield (key,), f"is ignored: {self.ignored[key]}."
        yield from self.remarks()
        for name, field in type(self).model_fields.items():
            key, value = field.alias or name, getattr(self, name)
            if key in given and isinstance(value, Section):
                yield from (((key, *path), text) for path, text in value.warnings(given[key]))
            elif key in given and isinstance(value, dict):
                # By position, since a key may have been tidied.
                for (entry, data), each in zip(given[key].items(), value.values(), strict=False):
                    if isinstance(each, Section):
                        yield from (((key, entry, *path), text) for path, text in each.warnings(data))


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def closest(key: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The key that was most likely meant, whatever the case and the separators."""
    plain = {re.sub("[-_]", "", name.lower()): name for name in known}
    found = difflib.get_close_matches(re.sub("[-_]", "", key[:100].lower()), plain, n=1, cutoff=cutoff)
    return plain[found[0]] if found else None
