"""A spec that has passed every check, so that nothing is created for one that would be refused."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from airflow_provider_konduktor._core.manifests.identity import MAX_NAME, Identity, job_name
from airflow_provider_konduktor._core.manifests.inputs import PLACEHOLDER, Site, Supplies
from airflow_provider_konduktor._core.manifests.job import manifest_draft, task_draft
from airflow_provider_konduktor._core.manifests.objects import Draft
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import ANY_NODE
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory
from airflow_provider_konduktor._core.spec.load import Loaded, LoadedManifest, LoadedTask
from airflow_provider_konduktor._core.spec.secrets import SECRET
from airflow_provider_konduktor._core.storage.local_files import Shipment

# Stands for the random token in objects that are only shown.
PREVIEW_TOKEN = "preview"


def new_token() -> str:
    return secrets.token_hex(16)


class Plan:
    """A job's objects, but for its identity, the nodes that it may use, and what only the network can give.

    Attributes:
        namespace: The one that a manifest names.
        needs_nodes: Whether what the cluster has would change the job's objects.
        shipment: A task's local files.
    """

    def __init__(self, loaded: Loaded, site: Site, allowed_paths: Sequence[Path] | None = None) -> None:
        self.layers = loaded.layers
        self.namespace: str | None = None
        self.needs_nodes = False
        self.loaded = loaded
        self.shipment: Shipment | None = None
        self._site = site
        if isinstance(loaded, LoadedManifest):
            self.namespace = loaded.manifest.metadata.get("namespace")
            self._name = loaded.name, loaded.manifest.longest_name
        elif isinstance(loaded, LoadedTask):
            chooses = loaded.layers.last("accelerator_label") != ANY_NODE
            self.needs_nodes = chooses and loaded.task.resources.accelerators is not None
            self._name = loaded.task.name, MAX_NAME
            self.shipment = Shipment(loaded, allowed_paths)

    def identity(self, token: str, namespace: str, origin: Mapping[str, str] | None = None) -> Identity:
        stem, longest = self._name
        return Identity(
            job_name(stem, token, longest), namespace, token, origin or {}, self._site.installation
        )

    @property
    def resumes(self) -> bool:
        return isinstance(self.loaded, LoadedTask) and self.loaded.task.resources.job_config.resume

    def draft(
        self, identity: Identity, supplies: Supplies | None = None, inventory: Inventory | None = None
    ) -> Draft:
        """With no `supplies`, the objects are only fit to be shown."""
        draft = self._draft(identity, supplies or self._stand_ins(), inventory or Inventory())
        draft.warnings[:0] = self.loaded.warnings
        draft.notes[:0] = self.shipment.notes if self.shipment else ()
        return draft

    def _draft(self, identity: Identity, supplies: Supplies, inventory: Inventory) -> Draft:
        if isinstance(self.loaded, LoadedTask):
            return task_draft(self.loaded, identity, self._site, supplies, inventory)
        assert isinstance(self.loaded, LoadedManifest)
        return manifest_draft(self.loaded, identity, supplies)

    def _stand_ins(self) -> Supplies:
        supplies = self.shipment.preview() if self.shipment else Supplies()
        references = self.loaded.secret_envs
        supplies.values = {name: PLACEHOLDER for name, each in references.items() if each.kind != SECRET}
        supplies.offline = True
        return supplies
