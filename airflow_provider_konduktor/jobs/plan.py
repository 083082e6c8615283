"""A spec that has passed every check, so that nothing is created for one that would be refused."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from airflow_provider_konduktor.manifests.identity import MAX_NAME, Identity, job_name
from airflow_provider_konduktor.manifests.job import Draft, manifest_draft, task_draft
from airflow_provider_konduktor.manifests.placement.choice import ANY_NODE
from airflow_provider_konduktor.manifests.placement.inventory import Inventory
from airflow_provider_konduktor.manifests.pod import Site
from airflow_provider_konduktor.spec.load import LoadedManifest, LoadedTask
from airflow_provider_konduktor.storage.workdir import pack_workdir

# Stands for the random token in objects that are only shown.
PREVIEW_TOKEN = "preview"


def new_token() -> str:
    return secrets.token_hex(16)


class Plan:
    """A job's objects, but for its identity and the nodes that it may use.

    Attributes:
        namespace: The one that a manifest names.
        needs_nodes: Whether what the cluster has would change the job's objects.
    """

    def __init__(
        self, loaded: LoadedTask | LoadedManifest, site: Site, allowed_paths: Sequence[Path] | None = None
    ) -> None:
        self.layers = loaded.layers
        self.namespace: str | None = None
        self.needs_nodes = False
        self._loaded = loaded
        self._site = site
        if isinstance(loaded, LoadedManifest):
            self.namespace = loaded.manifest.metadata.get("namespace")
            self._name = loaded.name, loaded.manifest.longest_name
        else:
            chooses = loaded.layers.last("accelerator_label") != ANY_NODE
            self.needs_nodes = chooses and loaded.task.resources.accelerators is not None
            self._name = loaded.task.name, MAX_NAME
            self._workdir = pack_workdir(loaded, allowed_paths)

    def identity(self, token: str, namespace: str, origin: Mapping[str, str] | None = None) -> Identity:
        stem, longest = self._name
        return Identity(
            job_name(stem, token, longest), namespace, token, origin or {}, self._site.installation
        )

    def draft(self, identity: Identity, inventory: Inventory | None = None) -> Draft:
        if isinstance(self._loaded, LoadedManifest):
            draft = manifest_draft(self._loaded, identity)
        else:
            draft = task_draft(self._loaded, identity, self._site, self._workdir, inventory or Inventory())
        draft.warnings[:0] = self._loaded.warnings
        return draft
