"""render and validate, which need no cluster."""

import re
from pathlib import Path

from airflow_provider_konduktor._core.manifests.objects import RenderedObjects
from airflow_provider_konduktor._core.plan.job import PREVIEW_TOKEN
from airflow_provider_konduktor._core.spec.documents import split_steps
from airflow_provider_konduktor._core.spec.source import read_file
from airflow_provider_konduktor._runtime.prepare.dry_run import abridged, as_yaml, explained
from airflow_provider_konduktor._runtime.prepare.render import plan_of
from airflow_provider_konduktor.cli.runner import DONE, MISTAKE, Call, worded
from airflow_provider_konduktor.cli.task_flags import task_arguments
from airflow_provider_konduktor.exceptions import SpecError

WITH_COMPANIONS = re.compile(r"""^["']?kind["']?: *["']?Deployment\b""", re.M)


def render(call: Call) -> int:
    drafts = _drafts(call, call.args.file)
    for draft in drafts:
        for warning in draft.warnings:
            call.console.warning("%s", warning)
        for note in draft.notes:
            call.console.info("%s", note)
    objects = [abridged(item) for draft in drafts for item in draft.objects]
    call.console.answer(objects, as_yaml(objects).rstrip("\n"))
    return DONE


def validate(call: Call) -> int:
    call.connector.settings.layers()  # A fault in the configuration is no file's.
    verdicts, lines = [], []
    for file in call.args.files:
        errors, warnings = [], []
        try:
            warnings = [warning for draft in _drafts(call, file) for warning in draft.warnings]
        except SpecError as error:
            errors = worded(error).splitlines()
        verdicts.append({"file": file, "valid": not errors, "errors": errors, "warnings": warnings})
        lines.append(f"{file} is {'not valid' if errors else 'valid'}.")
        lines += [f"  {each}" for each in errors] + [f"  Warning: {each}" for each in warnings]
    call.console.answer(verdicts, "\n".join(lines))
    return DONE if all(each["valid"] for each in verdicts) else MISTAKE


def _drafts(call: Call, name: str) -> list[RenderedObjects]:
    """One, or one for each step of a pipeline."""
    file, settings = read_file(name, Path.cwd(), "the task file"), call.connector.settings
    arguments, drafts = task_arguments(call.args, for_real=False), []
    for step in [file] if WITH_COMPANIONS.search(file.text) else (each for _, each in split_steps(file)):
        try:
            plan = plan_of(
                step, installation=settings.installation(), defaults=settings.defaults, **arguments
            )
            namespace = call.args.namespace or plan.namespace or settings.namespace or "default"
            drafts.append(plan.draft(plan.identity(PREVIEW_TOKEN, namespace)))
        except SpecError as error:
            raise explained(error, "Give it with --var.") from None
    return drafts
