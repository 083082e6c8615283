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

    def merged(self, other: "Node", whole: tuple[str, ...] = ()) -> "Node":
        """`other` laid over this. Maps merge by key, except under a key in `whole`; all else replaces."""
        if not (isinstance(self.value, dict) and isinstance(other.value, dict)):
            return other
        children = dict(self.value)
        for key, node in other.value.items():
            merges = key in children and key not in whole
            children[key] = children[key].merged(node, whole) if merges else node
        return Node(children, self.place)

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
