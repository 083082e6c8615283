"""A task that has passed every check, so that nothing is created for one that would be refused."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from airflow_provider_konduktor.manifests.conventions import Object
from airflow_provider_konduktor.manifests.identity import Identity, job_name
from airflow_provider_konduktor.manifests.job import Site, job_objects
from airflow_provider_konduktor.manifests.resources import resource_notes
from airflow_provider_konduktor.spec.load import LoadedTask
from airflow_provider_konduktor.storage.workdir import pack_workdir

# Stands for the random token in objects that are only shown.
PREVIEW_TOKEN = "preview"


def new_token() -> str:
    return secrets.token_hex(16)


class Plan:
    def __init__(self, loaded: LoadedTask, site: Site, allowed_paths: Sequence[Path] | None = None) -> None:
        self.notes = resource_notes(loaded.task.resources)
        self._loaded = loaded
        self._site = site
        self._workdir = pack_workdir(loaded, allowed_paths)

    def identity(self, token: str, namespace: str, origin: Mapping[str, str] | None = None) -> Identity:
        name = job_name(self._loaded.task.name, token)
        return Identity(name, namespace, token, origin or {}, self._site.installation)

    def objects(self, identity: Identity) -> list[Object]:
        return job_objects(self._loaded, identity, self._site, self._workdir)
