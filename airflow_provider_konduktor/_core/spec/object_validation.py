"""Check a part of a Kubernetes object offline, and give each value the type that its field has."""

import re
from collections.abc import Callable
from typing import Any

from airflow_provider_konduktor._core.spec import fields, object_fields
from airflow_provider_konduktor._core.spec.sections import Problems, Remark, closest
from airflow_provider_konduktor._core.spec.text import Spliced
from airflow_provider_konduktor._core.spec.tree import KeyPath

DELETE = "$patch"
MAX_PROBLEMS = 51
QUANTITY = re.compile(r"\+?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?", re.A)
HOMES = ("spec", "template", "containers", "securityContext", "failurePolicy", "metadata")


def shaped(value: Any, kind: str, patch: bool = False) -> Any:
    """Raises Problems. In a `patch`, an empty entry of a map stays, to remove that entry."""
    shaper = _Shaper(patch)
    result = shaper.value(value, kind, ())
    Problems.raise_any(shaper.problems)
    return result


def unknown_fields(value: Any, kind: str) -> list[Remark]:
    """Those that `shaped` let through, since a JobSet controller may be newer than our list of its fields."""
    shaper = _Shaper(patch=True)
    shaper.value(value, kind, ())
    return shaper.doubts


class _Shaper:
    def __init__(self, patch: bool) -> None:
        self.problems: list[Remark] = []
        self.doubts: list[Remark] = []
        self._patch = patch

    def value(self, value: Any, kind: str, path: KeyPath) -> Any:
        container, item = object_fields.split_kind(kind)
        if len(self.problems) >= MAX_PROBLEMS:
            return None
        if container == "list":
            if not isinstance(value, list):
                return self._refuse(path, "must be a list. Start each item with -.")
            return [self.value(each, item, (*path, index)) for index, each in enumerate(value)]
        if not container and kind in SCALARS:
            return self._checked(SCALARS[kind], value, path)
        if not isinstance(value, dict):
            return self._refuse(path, "must be a map of keys and values.")
        return self._entries(value, kind, path) if container else self._object(value, kind, path)

    def _entries(self, entries: dict[str, Any], kind: str, path: KeyPath) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in entries.items():
            if kind in (object_fields.LABELS, object_fields.ANNOTATIONS):
                self._checked(fields.label_key, key, (*path, key))
            if value is not None:
                result[key] = self.value(value, object_fields.split_kind(kind)[1], (*path, key))
                if kind == object_fields.LABELS:
                    self._checked(fields.label_value, result[key], (*path, key))
            elif self._patch:
                result[key] = None
        return result

    def _object(self, given: dict[str, Any], kind: str, path: KeyPath) -> dict[str, Any]:
        known, result = object_fields.fields_of(kind), {}
        for key, value in given.items():
            if key in known:
                if value is not None or key == "emptyDir":  # That one means something when it is empty.
                    result[key] = self.value({} if value is None else value, known[key], (*path, key))
            elif self._patch and (key, value) == (DELETE, "delete") and path and isinstance(path[-1], int):
                result[key] = value
            elif len(self.problems) < MAX_PROBLEMS:
                result[key] = self._unknown(value, kind, (*path, key))
        for key in (object_fields.REQUIRED_IN_A_PATCH if self._patch else object_fields.REQUIRED).get(
            kind, ()
        ):
            if given.get(key) in (None, "", []):
                self._refuse((*path, key), "is required.")
        return result

    def _unknown(self, value: Any, kind: str, path: KeyPath) -> Any:
        key, known = str(path[-1]), object_fields.fields_of(kind)
        may_be_new = kind in object_fields.JOBSET and len(self.doubts) < MAX_PROBLEMS
        if home := _home_of(key, kind):
            return self._refuse(path, f"is in the wrong place. It belongs under {home}.")
        if close := closest(key, known, cutoff=0.8 if may_be_new else 0.6):
            return self._refuse(path, f'is not a known field. Did you mean "{close}"?')
        if may_be_new:
            self.doubts.append((path, "is not a field of JobSet 0.12. The cluster will take or refuse it."))
            return _guessed(value)
        if kind.startswith("V1") and len(known) > 12:
            newer = "If the cluster is newer than Airflow's kubernetes package, upgrade that."
            return self._refuse(path, f"is not a field of a {kind.removeprefix('V1')}. {newer}")
        return self._refuse(path, f"is not a known field. The fields here are {', '.join(known)}.")

    def _checked(self, check: Callable[[Any], Any], value: Any, path: KeyPath) -> Any:
        try:
            return check(value)
        except ValueError as error:
            return self._refuse(path, f"{error}.")

    def _refuse(self, path: KeyPath, text: str) -> Any:
        self.problems.append((path, text))


def _home_of(key: str, kind: str) -> str | None:
    """A field further down that has it, since a wrong indent is the commonest fault."""
    places = [("", kind)]
    for path, each in places:
        known = object_fields.fields_of(each)
        if key in known:
            return path[1:]
        places += [
            (f"{path}.{name}", object_fields.split_kind(known[name])[1]) for name in HOMES if name in known
        ]
    return None


def _text(value: Any) -> str:
    if value is None:
        raise ValueError('has no value. Give it one, or write "" for an empty one')
    return str(value).lower() if isinstance(value, bool) else str(fields.text(value))


def _expanded(value: Any) -> str:
    if (size := len(_text(value).encode())) > fields.MAX_VARIABLE_BYTES:
        raise ValueError(f"has {size:,} bytes, and the limit is {fields.MAX_VARIABLE_BYTES:,}")
    return _text(value.escaped if isinstance(value, Spliced) else value)


def _quantity(value: Any) -> str:
    if not QUANTITY.fullmatch(text := _text(value)):
        raise ValueError(f'is "{text}". Give an amount as Kubernetes spells it, such as 1, 500m or 16Gi')
    return text


def _integer(value: Any) -> int:
    text = _text(value)
    # As kubectl reads a file's mode.
    if octal := re.fullmatch(r"0o?([0-7]{1,18})", text):
        return int(octal[1], 8)
    if not re.fullmatch(r"-?\d{1,18}", text, re.A):
        raise ValueError(f'is "{text}". Give a whole number')
    return int(text)


def _guessed(value: Any) -> Any:
    """For a field whose type is not known."""
    if isinstance(value, dict):
        return {key: _guessed(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_guessed(each) for each in value]
    text = str(value)
    if re.fullmatch(r"-?\d{1,18}", text, re.A):
        return int(text)
    return {"true": True, "false": False}.get(text.lower(), text)


SCALARS: dict[str, Callable[[Any], Any]] = {
    "str": _text,
    "datetime": _text,
    "int": _integer,
    "bool": lambda value: fields.boolean(_text(value)),
    "object": _guessed,
    object_fields.EXPANDED: _expanded,
    object_fields.QUANTITY: _quantity,
}
