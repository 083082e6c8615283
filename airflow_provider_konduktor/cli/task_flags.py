"""Turn the flags that change a task file into what an operator's arguments would be."""

import json
import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from io import StringIO
from pathlib import Path
from typing import Any

from airflow.sdk import literal
from dotenv.parser import parse_stream

from airflow_provider_konduktor._core.spec.source import read_file
from airflow_provider_konduktor._runtime.prepare import dry_run
from airflow_provider_konduktor.cli.definition import OVERRIDES
from airflow_provider_konduktor.exceptions import SpecError


class _PartialContext(dict[str, Any]):
    """A dict that returns a placeholder for each key that --var has not set."""

    def __missing__(self, key: str) -> Any:
        return dry_run.placeholder()


def task_arguments(args: Namespace, will_launch: bool) -> dict[str, Any]:
    """Return the keyword arguments for `KonduktorHook.launch`.

    If nothing will be launched, a value that only a DAG run knows is a placeholder.
    """
    return {
        "envs": literal(_envs(args)),
        "overrides": literal(_overrides(args)),
        "secret_envs": dict(_pair("--secret-env", text) for text in args.secret_env),
        "context": _context(args, will_launch),
    }


def _overrides(args: Namespace) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for flag, key in OVERRIDES.items():
        if (value := getattr(args, flag.replace("-", "_"))) is None:
            continue
        if not value.strip():
            raise SpecError(f"--{flag} cannot be empty.")
        if flag == "workdir":  # The flag is relative to the current folder, and not to the file.
            value = str(Path(os.path.expanduser(value)).absolute())  # noqa: PTH111
        _set_nested(overrides, key, None if flag == "gpus" and value.lower() == "none" else value, dict)
    return overrides


def _envs(args: Namespace) -> dict[str, str]:
    envs = {}
    if args.env_file is not None:
        for binding in parse_stream(StringIO(read_file(args.env_file, Path.cwd(), "the env file").text)):
            text, line = binding.original
            if binding.error or (binding.key and binding.value is None):
                line += text[: len(text) - len(text.lstrip())].count("\n")
                raise SpecError(f"{args.env_file}:{line}: this is not NAME=VALUE.")
            if binding.key:
                envs[binding.key] = binding.value or ""
    for text in args.env:
        name, equals, value = text.partition("=")
        if not (equals or name in os.environ):
            raise SpecError(
                f"--env {name} has no value, and this shell has no such variable. Write {name}=VALUE."
            )
        envs[name] = value if equals else os.environ[name]
    return envs


def _context(args: Namespace, will_launch: bool) -> dict[str, Any]:
    context = dry_run.current_dates() if will_launch else dry_run.placeholder_context()
    if will_launch:
        context |= {"run_id": f"cli__{context['ts']}", "params": {}, "dag_run": {"conf": {}}}
    for text in args.var:
        name, value = _pair("--var", text)
        _set_nested(context, name.split("."), _parse_value(value), dict if will_launch else _PartialContext)
    return context


def _parse_value(text: str) -> Any:
    """Parse a value as JSON if that loses nothing, so that 1.10 and 007 stay text."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if isinstance(value, list | dict) or (not isinstance(value, str) and json.dumps(value) == text):
            return value
    return text


def _pair(flag: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise SpecError(f"{flag} takes a name, = and a value.")
    return name, value


def _set_nested(tree: dict[str, Any], key: Sequence[str], value: object, kind: type[dict[str, Any]]) -> None:
    for part in key[:-1]:
        if not isinstance(tree.get(part), dict):
            tree[part] = kind()
        tree = tree[part]
    tree[key[-1]] = value
