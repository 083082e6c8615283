"""A spec that has passed every check, so that nothing is created for one that would be refused."""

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
from airflow_provider_konduktor._core.spec.load import Loaded, LoadedManifest, LoadedTask
from airflow_provider_konduktor._core.spec.secrets import SECRET
from airflow_provider_konduktor._core.storage.local_files import LocalFiles

# Stands for the random token in objects that are only shown.
PREVIEW_TOKEN = "preview"


def new_token() -> str:
    return secrets.token_hex(16)


class Plan:
    """A job's objects, but for its identity, the nodes that it may use, and what only the network can give.

    Attributes:
        namespace: The one that a manifest names.
        needs_nodes: Whether what the cluster has would change the job's objects.
        local_files: A task's local files.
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
        if isinstance(loaded, LoadedManifest):
            self.namespace = loaded.manifest.metadata.get("namespace")
            self._name = loaded.name, loaded.manifest.max_name_length
        elif isinstance(loaded, LoadedTask):
            chooses = loaded.layers.last("accelerator_label") != ANY_NODE
            self.needs_nodes = chooses and loaded.task.resources.accelerators is not None
            self._name = loaded.task.name, MAX_NAME
            self.local_files = LocalFiles(loaded, allowed_paths)

    def identity(self, token: str, namespace: str, origin: Mapping[str, str] | None = None) -> Identity:
        stem, longest = self._name
        return Identity(job_name(stem, token, longest), namespace, token, origin or {}, self._installation.id)

    @property
    def resumes(self) -> bool:
        return isinstance(self.loaded, LoadedTask) and self.loaded.task.resources.job_config.resume

    def draft(
        self, identity: Identity, inputs: ResolvedInputs | None = None, inventory: Inventory | None = None
    ) -> RenderedObjects:
        """With no `inputs`, the objects are only fit to be shown."""
        draft = self._draft(identity, inputs or self._placeholder_inputs(), inventory or Inventory())
        draft.warnings[:0] = self.loaded.warnings
        draft.notes[:0] = self.local_files.notes if self.local_files else ()
        return draft

    def _draft(self, identity: Identity, inputs: ResolvedInputs, inventory: Inventory) -> RenderedObjects:
        if isinstance(self.loaded, LoadedTask):
            return task_objects(self.loaded, identity, self._installation, inputs, inventory)
        assert isinstance(self.loaded, LoadedManifest)
        return manifest_objects(self.loaded, identity, inputs)

    def _placeholder_inputs(self) -> ResolvedInputs:
        inputs = self.local_files.preview() if self.local_files else ResolvedInputs()
        references = self.loaded.secret_envs
        inputs.values = {name: PLACEHOLDER for name, each in references.items() if each.kind != SECRET}
        inputs.offline = True
        return inputs
