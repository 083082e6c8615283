"""A task file's content, with the place that each part came from."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from airflow_provider_konduktor.exceptions import SpecError

MAX_DEPTH = 64
MAX_PARTS = 50_000

KeyPath = tuple[str | int, ...]


@dataclass(slots=True)
class Node:
    """`value` is a dict of nodes, a list of nodes, or a single value."""

    value: Any
    place: str

    @classmethod
    def of(cls, value: object, place: str) -> "Node":
        """The tree of a Python value."""
        parts = itertools.count(1)

        def build(item: object, depth: int) -> Node:
            check_size(depth, next(parts), place)
            if isinstance(item, Mapping):
                return cls({str(key): build(each, depth + 1) for key, each in item.items()}, place)
            if isinstance(item, list | tuple | set | frozenset):
                items = item if isinstance(item, list | tuple) else sorted(item, key=str)
                return cls([build(each, depth + 1) for each in items], place)
            return cls(item, place)

        return build(value, 0)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def overridden(self, other: "Node") -> "Node":
        """`other` laid over this. Maps merge by key, None removes a key, and all else replaces."""
        if not isinstance(other.value, dict):
            return other
        merges = isinstance(self.value, dict)
        children = dict(self.value) if merges else {}
        for key, node in other.value.items():
            if node.value is None:
                children.pop(key, None)
            elif key == "accelerators":  # {A100: 1} over {H100: 8} is a choice, not an addition.
                children[key] = node
            else:
                children[key] = children.get(key, Node(None, node.place)).overridden(node)
        return Node(children, self.place if merges else other.place)

    def place_of(self, path: Iterable[str | int]) -> str:
        """Where `path` was written, or the nearest part of it that was."""
        node = self
        for key in path:
            if (child := dig(node.value, key)) is None:
                break
            node = child
        return node.place


def dig(data: Any, *path: str | int) -> Any:
    """What is at `path` in data of any shape, or None."""
    for key in path:
        if isinstance(data, dict):
            data = data.get(key)
        elif isinstance(data, list) and isinstance(key, int) and key < len(data):
            data = data[key]
        else:
            return None
    return data


def dotted(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


def check_size(depth: int, parts: int, place: str) -> None:
    if depth > MAX_DEPTH:
        raise SpecError(f"{place}: the nesting is deeper than the limit of {MAX_DEPTH} levels.")
    if parts > MAX_PARTS:
        raise SpecError(f"{place}: there are more keys and values than the limit of {MAX_PARTS:,}.")
