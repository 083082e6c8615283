"""Read a spec, lay the configuration under it and the operator's arguments over it, and check the whole."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from airflow_provider_konduktor._core.spec import kinds, server_rules
from airflow_provider_konduktor._core.spec.alternatives import flattened
from airflow_provider_konduktor._core.spec.config import Config, Jobs, Kubernetes, Kueue
from airflow_provider_konduktor._core.spec.deployment import DEPLOYMENT, Document, doubts, mismatches
from airflow_provider_konduktor._core.spec.fields import listed, number
from airflow_provider_konduktor._core.spec.files import WORKDIR, Mount, is_within
from airflow_provider_konduktor._core.spec.function import Call
from airflow_provider_konduktor._core.spec.layers import Defaults, Layers, read_config
from airflow_provider_konduktor._core.spec.manifest import Manifest
from airflow_provider_konduktor._core.spec.overrides import take_pod_config, with_envs
from airflow_provider_konduktor._core.spec.patches import Containers
from airflow_provider_konduktor._core.spec.problems import Findings, located
from airflow_provider_konduktor._core.spec.requirements import unmet_needs
from airflow_provider_konduktor._core.spec.resources import MAX_COMPLETIONS
from airflow_provider_konduktor._core.spec.scripts import ScriptQuoting
from airflow_provider_konduktor._core.spec.secrets import Reference, read_secret_envs
from airflow_provider_konduktor._core.spec.sections import Remark, Section
from airflow_provider_konduktor._core.spec.source import Spec, read_spec
from airflow_provider_konduktor._core.spec.substitution import Substitution
from airflow_provider_konduktor._core.spec.task import MAX_NODES, Task
from airflow_provider_konduktor._core.spec.templates import Templates
from airflow_provider_konduktor._core.spec.tree import KeyPath, Node, dig
from airflow_provider_konduktor.exceptions import SpecError

POD_CONFIG = ("kubernetes", "pod_config")
NOT_FOR_MANIFESTS = (
    POD_CONFIG,
    ("kubernetes", "remote_identity"),
    ("kubernetes", "jobset_config", "spec"),
    ("ssh", "enable"),
    ("tailscale",),
)
# In the order of Task.configs.
CONFIGS = (("resources", "_cluster_config_overrides"), ("experimental", "config_overrides"), ("config",))


@dataclass(frozen=True)
class Loaded:
    tree: Node
    layers: Layers
    warnings: list[str]
    secret_envs: dict[str, Reference]

    def error(self, key: str | KeyPath, text: str) -> SpecError:
        """An error about `key`, such as "resources.memory", that starts with its file and line."""
        path = tuple(filter(None, key.split("."))) if isinstance(key, str) else key
        return SpecError(located(self.tree, path, text))


@dataclass(frozen=True)
class LoadedTask(Loaded):
    task: Task
    folder: Path
    call: Call | None = None

    @cached_property
    def mounts(self) -> list[Mount]:
        return self.task.mounts(self.layers.bucket)

    def covered(self, mount: Mount) -> list[str]:
        """The paths in a copy where a bucket or a claim is mounted, to which it must not be written."""
        targets = (*self.task.volumes, *(each.target for each in self.mounts if each.live))
        inside = f"{mount.target}/"
        return [each.removeprefix(inside) for each in targets if each.startswith(inside) and not mount.live]

    @property
    def has_workdir(self) -> bool:
        return any(is_within(mount.target, WORKDIR) for mount in self.mounts)

    @property
    def max_restarts(self) -> int:
        resources = self.task.resources
        configured = self.layers.last("jobset_config", "spec", "failurePolicy", "maxRestarts")
        given = (resources.job_config.max_restarts, resources.job_recovery.max_restarts_on_errors, configured)
        return next((each for each in given if each is not None), 0)


@dataclass(frozen=True)
class LoadedManifest(Loaded):
    manifest: Manifest
    name: str


@dataclass(frozen=True)
class LoadedDeployment(Loaded):
    deployment: Document
    companions: list[Document]


class _Overrides(Section):
    config: Config


def load_spec(
    spec: Spec,
    *,
    folder: Path,
    templates: Templates | None = None,
    envs: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    secret_envs: Mapping[str, str] | None = None,
    default_name: str = "job",
    defaults: Defaults | None = None,
    serves: bool | None = None,
    call: Call | None = None,
) -> Loaded:
    """`envs` wins over `overrides`, which wins over the file. With no `templates`, Jinja is off.

    `serves` says whether the spec must be a server or a job. `call` is a function for it to run.
    """
    for argument, value in (("overrides", overrides), ("envs", envs)):
        if value is not None and not isinstance(value, Mapping):
            raise SpecError(f"{argument}= must be a dict, not {type(value).__name__}.")
    parsed, folder = read_spec(spec, folder, templates)
    tree, companions = kinds.main_document(parsed.documents)
    findings = Findings(parsed.duplicates)
    if not isinstance(spec, Mapping):
        findings.refuse(tree, _nested_variables(tree))
    references = read_secret_envs(secret_envs)
    loader = _Loader(defaults or Defaults(), findings, references)
    changes, added = Node.of(overrides or {}, "overrides="), Node.of(envs or {}, "envs=")
    if kind := kinds.kind_of(tree):
        if call:
            raise SpecError(
                located(tree, ("kind",), "makes it a manifest, and @task.konduktor needs a task file.")
            )
        kinds.check_purpose(tree, serves)
        tree = _without_envs(with_envs(tree.overridden(changes), added), references)
        tree = _with_quoted_values(tree, tree, findings)
        if kinds.kind_of(tree) != kind:
            raise SpecError(f"overrides= cannot change the kind of a manifest, which is {kind}.")
        return (
            loader.deployment(tree, companions) if kind == DEPLOYMENT else loader.manifest(tree, default_name)
        )
    pod_changes = take_pod_config(changes)
    tree = with_envs(flattened(tree).overridden(changes), added)
    kinds.check_purpose(tree, serves)
    secret_names = {*references, *_secret_names(tree)}
    tree = _without_envs(flattened(tree), secret_names)
    substitution = Substitution(tree.plain().get("envs"), secret_names)
    findings.refuse(tree := substitution.applied(tree), substitution.problems)
    findings.warn(tree, substitution.warnings)
    pod_changes = pod_changes and _with_quoted_values(pod_changes, tree, findings)
    return loader.task(_with_quoted_values(tree, tree, findings), pod_changes, default_name, folder, call)


def _with_quoted_values(part: Node, tree: Node, findings: Findings) -> Node:
    quoting = ScriptQuoting(tree.value.get("envs"))
    quoted = quoting.applied(part)
    findings.refuse(part, quoting.problems)
    return quoted


def load_layers(defaults: Defaults) -> Layers:
    """The configuration by itself, for work that has no task."""
    findings = Findings()
    layers = _Loader(defaults, findings, {})._layers
    findings.raise_problems()
    return Layers(tuple(layers))


def _secret_names(tree: Node) -> list[str]:
    """Those under `secrets`, before that has been checked."""
    given = (node := dig(tree.value, "secrets")) and node.plain()
    return [name for each in listed(given) if isinstance(each, dict) for name in each]


class _Loader:
    def __init__(self, defaults: Defaults, findings: Findings, secret_envs: dict[str, Reference]) -> None:
        self._secret_envs = secret_envs
        self._findings = findings
        self._containers = Containers()
        self._layers: list[Config] = []
        self._not_for_manifests: list[str] = []
        parsed = read_config(defaults.config)
        findings.problems += parsed.duplicates
        for tree in parsed.documents:
            data = tree.plain()
            self._name_containers(tree, data, POD_CONFIG)
            if config := findings.validated(Config, tree, data):
                self._layers.append(config)
            self._not_for_manifests += (
                located(tree, path, "is ignored: a manifest is submitted as it is.")
                for path in NOT_FOR_MANIFESTS
                if dig(data, *path)
            )
        self._containers.image = defaults.image or self._containers.image
        queue = Kubernetes.model_construct(kueue=Kueue.model_construct(local_queue_name=defaults.queue))
        jobs = Jobs.model_construct(bucket=defaults.bucket)
        self._layers.append(Config.model_construct(kubernetes=queue, jobs=jobs))

    def task(
        self, tree: Node, pod_changes: Node | None, name: str, folder: Path, call: Call | None
    ) -> LoadedTask:
        data, changes = tree.plain(), None
        for path in CONFIGS:
            self._name_containers(tree, data, (*path, *POD_CONFIG))
        if pod_changes:
            self._name_containers(pod_changes, given := pod_changes.plain(), ("config", *POD_CONFIG))
            changes = self._findings.validated(_Overrides, pod_changes, given)
        if kinds.server_key(tree) and data.get("name") is None:
            name = "unnamed"
            self._findings.refuse(
                tree, [(("name",), "is required: each run updates the server of that name.")]
            )
        if call:
            self._findings.refuse(tree, call.fill_in(data))
        task = self._findings.validated(Task, tree, _with_defaults(data, name, self._containers.image))
        self._findings.refuse(tree, _too_few_completions(data))
        self._findings.raise_problems()
        assert task is not None
        configs = [*task.configs, *([changes.config] if changes else [])]
        layers = Layers((*self._layers, *configs), inherited=len(self._layers))
        if server := task.server:
            self._findings.refuse(tree, server_rules.problems(task, server))
            self._findings.warn(tree, server_rules.warnings(task, layers))
        self._findings.refuse(tree, unmet_needs(task, layers, self._secret_envs))
        self._findings.raise_problems()
        return LoadedTask(tree, layers, self._findings.warnings, self._secret_envs, task, folder, call)

    def manifest(self, tree: Node, name: str) -> LoadedManifest:
        manifest = self._findings.validated(Manifest, tree, tree.plain())
        self._findings.raise_problems()
        assert manifest is not None
        name = manifest.metadata.get("name") or manifest.metadata.get("generateName") or name
        return LoadedManifest(
            tree,
            Layers(tuple(self._layers)),
            self._findings.warnings + self._not_for_manifests,
            self._secret_envs,
            manifest,
            name,
        )

    def deployment(self, tree: Node, others: list[Node]) -> LoadedDeployment:
        findings = self._findings
        read = [findings.validated(Document, each, each.plain()) for each in (tree, *others)]
        findings.raise_problems()
        deployment, *companions = filter(None, read)
        for index, (node, each) in enumerate(zip(others, companions, strict=True)):
            findings.refuse(node, mismatches(each, deployment))
            findings.warn(node, doubts(each, deployment))
            if any((other.kind, other.name) == (each.kind, each.name) for other in companions[:index]):
                findings.refuse(
                    node, [(("metadata", "name"), f"is that of another {each.kind} in the file.")]
                )
        findings.raise_problems()
        layers, warnings = Layers(tuple(self._layers), len(self._layers)), findings.warnings
        return LoadedDeployment(
            tree, layers, warnings + self._not_for_manifests, self._secret_envs, deployment, companions
        )

    def _name_containers(self, tree: Node, data: Any, path: KeyPath) -> None:
        problems, warnings = self._containers.name(dig(data, *path))
        self._findings.refuse(tree, (((*path, *within), text) for within, text in problems))
        self._findings.warn(tree, (((*path, *within), text) for within, text in warnings))


def _nested_variables(tree: Node) -> Iterator[Remark]:
    """In a file, that is a slip of the indent more often than JSON, and 1 could not be told from "1"."""
    envs = tree.value.get("envs")
    for name, node in envs.value.items() if envs and isinstance(envs.value, dict) else ():
        if isinstance(node.value, dict | list):
            yield ("envs", name), "must be text. Check its indent, or quote it."


def _without_envs(tree: Node, secret_names: Collection[str]) -> Node:
    """A secret takes the place of a variable of that name, which may thus be left empty."""
    envs = tree.value.get("envs")
    if not (envs and isinstance(envs.value, dict)):
        return tree
    kept = {name: node for name, node in envs.value.items() if name not in secret_names}
    return Node(tree.value | {"envs": Node(kept, envs.place)}, tree.place)


def _with_defaults(data: dict[str, Any], name: str, image: object) -> dict[str, Any]:
    for key, default in (("name", name), ("resources", {})):
        if data.get(key) is None:
            data[key] = default
    if isinstance(data["resources"], dict) and data["resources"].get("image_id") is None:
        data["resources"]["image_id"] = image
    return data


def _too_few_completions(data: dict[str, Any]) -> Iterator[Remark]:
    """From the data and not the model, so that it is reported with every other problem."""
    path = ("resources", "job_config", "completions")
    try:
        completions, nodes = (
            number(dig(data, *path), 1, MAX_COMPLETIONS),
            number(data.get("num_nodes"), 1, MAX_NODES),
        )
    except ValueError:
        return
    if completions < nodes:
        yield path, f"is below num_nodes ({nodes}), so some ranks would never start. Raise or remove it."
