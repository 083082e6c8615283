"""Split a file of several documents into steps. It runs as a DAG is parsed, before Jinja has a context."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from airflow_provider_konduktor._core.spec.source import Excerpt
from airflow_provider_konduktor._core.spec.templates import count_tags
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SpecError

MAX_STEPS = 100
# YAML lets no scalar hold this at the start of a line.
MARKER = re.compile(r"^---(?=\s|$)", re.M)
DIRECTIVE = re.compile(r"^%YAML .*", re.M)
CONTENT = re.compile(r"^(?!\.\.\.\s*$)[ \t]*[^#\s]", re.M)
# Those of the first document, where it is SkyPilot's heading and no task.
HEADING_KEYS = {"name", "execution"}


def steps_of(file: Excerpt) -> list[tuple[str | None, Excerpt]]:
    """Each task's name, where it is plain text, and its document."""
    documents = list(_documents(file))
    heading = _outline(documents[0]) if documents else None
    if (
        len(documents) > 1
        and heading
        and heading.keys() <= HEADING_KEYS | {"primary_tasks", "termination_delay"}
    ):
        if str(heading.get("execution") or "serial").lower() != "serial" or heading.keys() - HEADING_KEYS:
            raise SpecError(
                f"{file.name}:{documents[0].first_line}: these tasks run side by side, and a pipeline runs "
                "them in turn. Give each an operator of its own, or write them as one JobSet manifest."
            )
        del documents[0]
    if not documents:
        raise SpecError(f"{file.name}:1: the task file is empty. It needs at least run and an image.")
    if len(documents) > MAX_STEPS:
        raise _too_many(file)
    return [(_name(document), document) for document in documents]


def _documents(file: Excerpt) -> Iterator[Excerpt]:
    pieces, line = MARKER.split(DIRECTIVE.sub("", file.text), 3 * MAX_STEPS), 1
    if len(pieces) > 3 * MAX_STEPS:
        raise _too_many(file)
    for text in pieces:
        if CONTENT.search(text):
            yield replace(file, text=text, first_line=line)
        line += text.count("\n")


def _too_many(file: Excerpt) -> SpecError:
    return SpecError(f"{file.name}: there are more documents than the limit of {MAX_STEPS}.")


def _outline(document: Excerpt) -> dict[str, Any]:
    """Its keys, or {} if it is no YAML before it is rendered. Its own task reports any fault in it."""
    with suppress(SpecError):
        text = re.sub(r"\{\{[^{}]*\}\}", "templated", document.text)
        content = [each.plain() for each in replace(document, text=text).parse().documents]
        if content and isinstance(content[0], dict):
            return content[0]
    return {}


def _name(document: Excerpt) -> str | None:
    if count_tags(document.text):
        line = re.search(r"^name:.*|^metadata:.*\n(?: .*\n)*? {1,4}name:.*", document.text, re.M)
        if not line or count_tags(line[0].rpartition("\n")[2]):
            return None
        document = replace(document, text=line[0])
    outline = _outline(document)
    name = outline.get("name") or dig(outline, "metadata", "name")
    return name if isinstance(name, str) else None
