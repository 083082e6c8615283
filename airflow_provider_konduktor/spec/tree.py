"""A task file's content, with the place that each part came from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from airflow_provider_konduktor.exceptions import SpecError

MAX_DEPTH = 64


@dataclass(frozen=True)
class Node:
    """`value` is a dict of nodes, a list of nodes, or a single value."""

    value: Any
    place: str

    @classmethod
    def of(cls, value: object, place: str, depth: int = 0) -> "Node":
        """The tree of a Python value."""
        check_depth(depth, place)
        if isinstance(value, Mapping):
            return cls({str(key): cls.of(item, place, depth + 1) for key, item in value.items()}, place)
        if isinstance(value, list | tuple):
            return cls([cls.of(item, place, depth + 1) for item in value], place)
        return cls(value, place)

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
            if not isinstance(node.value, dict) or key not in node.value:
                break
            node = node.value[key]
        return node.place


def check_depth(depth: int, place: str) -> None:
    if depth > MAX_DEPTH:
        raise SpecError(f"{place}: the nesting is deeper than the limit of {MAX_DEPTH} levels.")
