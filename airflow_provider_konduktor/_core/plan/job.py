"""Validate all of a job's spec first, so that nothing is created for a job that would be rejected."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from airflow_provider_konduktor._core.manifests.identity import MAX_NAME, Identity, job_name
from airflow_provider_konduktor._core.manifests.inputs import (
    PLACEHOLDER,
    InstallationSettings,
    ResolvedInputs,
)
from airflow_provider_konduktor._core.manifests.job import manifest_objects, task_objects
from airflow_provider_konduktor._core.manifests.objects import RenderedObjects
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import ANY_NODE
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory
from airflow_provider_konduktor._core.spec.load import Loaded, LoadedDeployment, LoadedJobSet, LoadedTask
from airflow_provider_konduktor._core.spec.secrets import SECRET
from airflow_provider_konduktor._core.storage.local_files import LocalFiles

# This replaces the random token in objects that are only displayed.
PREVIEW_TOKEN = "preview"


def new_token() -> str:
    """Return a random token that identifies one submission, and from which its names are derived."""
    return secrets.token_hex(16)


class Plan:
    """A validated job, whose objects can be rendered once its identity, inputs and nodes are known.

    Attributes:
        name: The name in the task file or the manifest.
        namespace: The namespace in the manifest, if it has one.
        needs_nodes: Whether the objects depend on the cluster's nodes.
        local_files: The local files of a task file. A manifest has none.
    """

    def __init__(
        self, loaded: Loaded, installation: InstallationSettings, allowed_paths: Sequence[Path] | None = None
    ) -> None:
        self.layers = loaded.layers
        self.namespace: str | None = None
        self.needs_nodes = False
        self.loaded = loaded
        self.local_files: LocalFiles | None = None
        self._installation = installation
        if isinstance(loaded, LoadedJobSet):
            self.name, self._max_name_length = loaded.name, loaded.manifest.max_name_length
            self.namespace = loaded.manifest.metadata.get("namespace")
        elif isinstance(loaded, LoadedDeployment):
            self.name = loaded.deployment.name
            self.namespace = loaded.deployment.metadata.get("namespace")
        elif isinstance(loaded, LoadedTask):
            self.name, self._max_name_length = loaded.task.name, MAX_NAME
            selects_nodes = loaded.layers.last("accelerator_label") != ANY_NODE
            self.needs_nodes = selects_nodes and loaded.task.resources.accelerators is not None
            self.local_files = LocalFiles(loaded, allowed_paths)

    def identity(self, token: str, namespace: str, origin: Mapping[str, str] | None = None) -> Identity:
        """Return the name, namespace and labels of the job that is submitted with this token."""
        name = job_name(self.name, token, self._max_name_length)
        return Identity(name, namespace, token, origin or {}, self._installation.id)

    @property
    def resumes(self) -> bool:
        """Return whether the task file asks to resume from a checkpoint."""
        return isinstance(self.loaded, LoadedTask) and self.loaded.task.resources.job_config.resume

    def render(
        self, identity: Identity, inputs: ResolvedInputs | None = None, inventory: Inventory | None = None
    ) -> RenderedObjects:
        """Return the Kubernetes objects. Without `inputs` they hold placeholders, for display only."""
        rendered = self._render(identity, inputs or self._placeholder_inputs(), inventory or Inventory())
        rendered.warnings[:0] = self.loaded.warnings
        rendered.notes[:0] = self.local_files.notes if self.local_files else ()
        return rendered

    def _render(self, identity: Identity, inputs: ResolvedInputs, inventory: Inventory) -> RenderedObjects:
        if isinstance(self.loaded, LoadedTask):
            return task_objects(self.loaded, identity, self._installation, inputs, inventory)
        assert isinstance(self.loaded, LoadedJobSet)
        return manifest_objects(self.loaded, identity, inputs)

    def _placeholder_inputs(self) -> ResolvedInputs:
        inputs = self.local_files.preview() if self.local_files else ResolvedInputs()
        references = self.loaded.secret_envs
        inputs.values = {name: PLACEHOLDER for name, ref in references.items() if ref.kind != SECRET}
        inputs.offline = True
        return inputs
