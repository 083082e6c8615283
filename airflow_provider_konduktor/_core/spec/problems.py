"""Errors and warnings, worded for the person who wrote the file."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from airflow_provider_konduktor._core.spec.sections import Problems, Remark, Section, closest
from airflow_provider_konduktor._core.spec.tree import KeyPath, Node, dig, dotted
from airflow_provider_konduktor.exceptions import SpecError

S = TypeVar("S", bound=Section)
MAX_LINES = 50
MAX_LINE_LENGTH = 600
# A key of one of these says little of where a stray key belongs.
OF_ENTRIES = ("volumes", "file_mounts", "workdir", "service")
REMEDIES = {
    "run": "Give the command that the job runs.",
    "image_id": "Name a container image there, or as the connection's image.",
}


def located(tree: Node, path: KeyPath, text: str) -> str:
    line = f"{tree.place_of(path)}: {dotted(path) or 'this spec'} {text}"
    # A long value is quoted in the middle, and the remedy comes last.
    half = MAX_LINE_LENGTH // 2
    return line if len(line) <= MAX_LINE_LENGTH else f"{line[:half]} ... {line[-half:]}"


@dataclass
class Findings:
    """Gathers every problem, so that one run shows them all."""

    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def refuse(self, tree: Node, found: Iterable[Remark]) -> None:
        self.problems += (located(tree, *each) for each in itertools.islice(found, MAX_LINES + 1))

    def warn(self, tree: Node, found: Iterable[Remark]) -> None:
        self.warnings += (located(tree, *each) for each in found)

    def validated(self, model: type[S], tree: Node, data: Any) -> S | None:
        try:
            section = model.model_validate(data)
        except ValidationError as error:
            details = error.errors(include_url=False, include_input=False)
            self.refuse(tree, (remark for each in details for remark in _remarks(model, tree, each)))
            return None
        self.warn(tree, section.warnings(data))
        return section

    def raise_problems(self) -> None:
        if self.problems:
            more = ["There are more."] if self.problems[MAX_LINES:] else []
            raise SpecError("\n".join(self.problems[:MAX_LINES] + more))


def _as_written(tree: Node, path: KeyPath) -> KeyPath:
    """Without the key that a shorthand stands for."""
    is_short = path[-1:] == ("source",) and dig(tree.plain(), *path) is None
    return path[:-1] if is_short else path


def _remarks(model: type[Section], tree: Node, details: ErrorDetails) -> Iterator[Remark]:
    path = tuple(part for part in details["loc"] if part != "[key]")
    path = _as_written(tree, path)
    match details["type"]:
        case "extra_forbidden":
            yield path, _unknown_key(model, path[:-1], str(path[-1]))
        case "missing":
            yield path, f"is required. {REMEDIES.get(str(path[-1]), '')}".rstrip()
        case "value_error" if isinstance(error := details["ctx"]["error"], Problems):
            yield from (((*path, *within), text) for within, text in error.found)
        case "value_error":
            yield path, f"{details['ctx']['error']}."
        case "dict_type" | "model_type":
            yield path, "must be a map of keys and values."
        case _:
            yield path, f"is not valid: {details['msg']}."


def _unknown_key(model: type[Section], parent: KeyPath, key: str) -> str:
    section = model
    for part in parent:  # A part that is no key, such as a volume's path, stays in the same section.
        section = section.honoured().get(str(part)) or section
    if key in section.refused:
        return f"{section.refused[key]}."
    known = [name for name in section.honoured() if not name.startswith("_")]
    if close := closest(key, [*known, *section.ignored, *section.refused], cutoff=0.85):
        return f'is not a known key. Did you mean "{close}"?'
    if (home := _home_of(model, key)) is not None:
        return f"is in the wrong place. It belongs {f'under {dotted(home)}' if home else 'at the top'}."
    if close := closest(key, known):
        return f'is not a known key. Did you mean "{close}"?'
    return f"is not a known key. The keys here are {', '.join(known)}."


def _home_of(model: type[Section], key: str) -> KeyPath | None:
    """The shallowest section that honours it."""
    sections: list[tuple[KeyPath, type[Section]]] = [((), model)]
    for path, section in sections:
        if key in (keys := section.honoured()):
            return path
        sections += [
            ((*path, name), child) for name, child in keys.items() if child and name not in OF_ENTRIES
        ]
    return None
