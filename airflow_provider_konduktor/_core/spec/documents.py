"""This module splits a file of several YAML documents into the steps of a pipeline.

It runs while the DAG is parsed, when Jinja has no context yet. The file may not be valid YAML until it is
rendered, so it is split as text.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from airflow_provider_konduktor._core.spec.source import SourceText
from airflow_provider_konduktor._core.spec.templates import count_tags
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SpecError

MAX_STEPS = 100
# YAML allows no scalar to have --- at the start of a line, so it always separates documents.
SEPARATOR = re.compile(r"^---(?=\s|$)", re.M)
DIRECTIVE = re.compile(r"^%YAML .*", re.M)
CONTENT = re.compile(r"^(?!\.\.\.\s*$)[ \t]*[^#\s]", re.M)
# SkyPilot allows a first document that describes the pipeline and is not a task. That header has only these
# keys, of which the second set is for tasks that run in parallel.
HEADER_KEYS = {"name", "execution"}
PARALLEL_KEYS = {"primary_tasks", "termination_delay"}


def split_steps(file: SourceText) -> list[tuple[str | None, SourceText]]:
    """Return each task's name and document, with None for a name that is missing or templated."""
    documents = list(_documents(file))
    header = _parse_unrendered(documents[0]) if documents else None
    if len(documents) > 1 and header and header.keys() <= HEADER_KEYS | PARALLEL_KEYS:
        if str(header.get("execution") or "serial").lower() != "serial" or header.keys() - HEADER_KEYS:
            raise SpecError(
                f"{file.name}:{documents[0].first_line}: these tasks run side by side, and a pipeline runs "
                "them in turn. Give each an operator of its own, or write them as one JobSet manifest."
            )
        del documents[0]
    if not documents:
        raise SpecError(f"{file.name}:1: the task file is empty. It needs at least run and an image.")
    if len(documents) > MAX_STEPS:
        raise _too_many_error(file)
    return [(_task_name(document), document) for document in documents]


def _documents(file: SourceText) -> Iterator[SourceText]:
    line = 1
    pieces = SEPARATOR.split(DIRECTIVE.sub("", file.text), 3 * MAX_STEPS)
    if len(pieces) > 3 * MAX_STEPS:
        raise _too_many_error(file)
    for text in pieces:
        if CONTENT.search(text):
            yield replace(file, text=text, first_line=line)
        line += text.count("\n")


def _too_many_error(file: SourceText) -> SpecError:
    return SpecError(f"{file.name}: there are more documents than the limit of {MAX_STEPS}.")


def _parse_unrendered(document: SourceText) -> dict[str, Any]:
    """Return a document's top-level map, or {} if it is not valid YAML before it is rendered.

    Errors are ignored here, because the document's own task reports them when it runs.
    """
    with suppress(SpecError):
        text = re.sub(r"\{\{[^{}]*\}\}", "templated", document.text)
        content = [each.plain() for each in replace(document, text=text).parse().documents]
        if content and isinstance(content[0], dict):
            return content[0]
    return {}


def _task_name(document: SourceText) -> str | None:
    if count_tags(document.text):
        line = re.search(r"^name:.*|^metadata:.*\n(?: .*\n)*? {1,4}name:.*", document.text, re.M)
        if not line or count_tags(line[0].rpartition("\n")[2]):
            return None
        document = replace(document, text=line[0])
    content = _parse_unrendered(document)
    name = content.get("name") or dig(content, "metadata", "name")
    return name if isinstance(name, str) else None
