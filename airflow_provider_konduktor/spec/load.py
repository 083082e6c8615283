"""Read a spec, lay the operator's arguments over it, and check the whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from airflow_provider_konduktor.exceptions import SpecError
from airflow_provider_konduktor.spec.problems import as_spec_error, problem
from airflow_provider_konduktor.spec.source import Spec, read_spec
from airflow_provider_konduktor.spec.task import Task
from airflow_provider_konduktor.spec.templates import Templates
from airflow_provider_konduktor.spec.tree import Node


@dataclass(frozen=True)
class LoadedTask:
    task: Task
    folder: Path
    tree: Node

    def error(self, key: str, text: str) -> SpecError:
        """An error about `key`, such as "resources.memory", that starts with its file and line."""
        return SpecError(problem(self.tree, key.split("."), text))


def load_task(
    spec: Spec,
    *,
    folder: Path,
    templates: Templates | None = None,
    envs: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    default_name: str = "job",
    default_image: str | None = None,
) -> LoadedTask:
    """`envs` wins over `overrides`, which wins over the file. With no `templates`, Jinja is off."""
    tree, folder = read_spec(spec, folder, templates)
    _check_is_task_file(tree)
    for argument, value in (("overrides", overrides), ("envs", envs)):
        if value is not None and not isinstance(value, Mapping):
            raise SpecError(f"{argument}= must be a dict, not {type(value).__name__}.")
    tree = tree.overridden(Node.of(overrides or {}, "overrides="))
    if envs:
        tree = _with_envs(tree, Node.of(envs, "envs="))
    try:
        task = Task.model_validate(_with_defaults(tree.plain(), default_name, default_image))
    except ValidationError as error:
        raise as_spec_error(tree, error) from None
    loaded = LoadedTask(task, folder, tree)
    if task.completions < task.num_nodes:
        raise loaded.error(
            "resources.job_config.completions",
            f"is below num_nodes ({task.num_nodes}), so some ranks would never start. Raise or remove it.",
        )
    return loaded


def _check_is_task_file(tree: Node) -> None:
    if not isinstance(tree.value, dict):
        raise SpecError(f"{tree.place}: a task file is a map of keys, such as run: and resources:.")
    if "kind" in tree.value and "apiVersion" in tree.value:
        raise SpecError(
            f"{tree.place_of(['kind'])}: this is a Kubernetes manifest, and this version launches only task "
            "files. JobSetSensor can follow a JobSet that something else created."
        )


def _with_envs(tree: Node, envs: Node) -> Node:
    """Unlike an override, a None here stays, to be refused: it most often means a missing XCom."""
    own = tree.value.get("envs")
    if own and own.value is not None:
        envs = Node(own.value | envs.value, own.place) if isinstance(own.value, dict) else own
    return Node(tree.value | {"envs": envs}, tree.place)


def _with_defaults(data: dict[str, Any], name: str, image: str | None) -> dict[str, Any]:
    for key, default in (("name", name), ("resources", {})):
        if data.get(key) is None:
            data[key] = default
    if isinstance(data["resources"], dict) and data["resources"].get("image_id") is None:
        data["resources"]["image_id"] = image
    return data
