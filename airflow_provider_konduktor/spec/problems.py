"""Validation errors, worded for the person who wrote the file."""

import difflib
from collections.abc import Sequence

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from airflow_provider_konduktor.exceptions import SpecError
from airflow_provider_konduktor.spec.task import JobConfig, Resources, Section, Task
from airflow_provider_konduktor.spec.tree import Node

SECTIONS: dict[tuple[str, ...], type[Section]] = {
    (): Task,
    ("resources",): Resources,
    ("resources", "job_config"): JobConfig,
}
REMEDIES = {
    "run": "Give the command that the job runs.",
    "image_id": "Name a container image there, or as the connection's image.",
}


def problem(tree: Node, path: Sequence[str], text: str) -> str:
    return f"{tree.place_of(path)}: {'.'.join(path)} {text}"


def as_spec_error(tree: Node, error: ValidationError) -> SpecError:
    """One error that lists every problem."""
    lines = []
    for details in error.errors():
        path = tuple(str(part) for part in details["loc"] if part != "[key]")
        lines.append(problem(tree, path, _describe(path, details)))
    return SpecError("\n".join(lines))


def _describe(path: tuple[str, ...], details: ErrorDetails) -> str:
    match details["type"]:
        case "extra_forbidden":
            return _unknown_key(path[:-1], path[-1])
        case "missing":
            return f"is required. {REMEDIES.get(path[-1], '')}".rstrip()
        case "value_error":
            return f"{details['ctx']['error']}."
        case "dict_type" | "model_type":
            return "must be a map of keys and values."
    return f"is not valid: {details['msg']}."


def _unknown_key(parent: tuple[str, ...], key: str) -> str:
    if key in SECTIONS[parent].unsupported:
        return "is not supported by this version of the provider. Remove it if the job can do without."
    for path, section in SECTIONS.items():
        if key in section.model_fields:
            return f"is in the wrong place. It belongs {'under ' + '.'.join(path) if path else 'at the top'}."
    known = list(SECTIONS[parent].model_fields)
    if close := difflib.get_close_matches(key.lower(), known, n=1):
        return f'is not a known key. Did you mean "{close[0]}"?'
    return f"is not a known key. The keys here are {', '.join(known)}."
