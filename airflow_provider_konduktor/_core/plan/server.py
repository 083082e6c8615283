"""Validate a server's spec, and render its Deployment and the objects that go with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from airflow_provider_konduktor._core.manifests.identity import Identity, owner_of
from airflow_provider_konduktor._core.manifests.inputs import InstallationSettings, ResolvedInputs
from airflow_provider_konduktor._core.manifests.objects import RenderedObjects
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory
from airflow_provider_konduktor._core.manifests.servers.deployment import manifest_objects, task_objects
from airflow_provider_konduktor._core.plan.job import Plan
from airflow_provider_konduktor._core.spec.loaded import Loaded, LoadedDeployment, LoadedTask

ROLLOUT_ID_LENGTH = 10


def rollout_id(token: str) -> str:
    """Return the ID of the rollout that is submitted with this token."""
    return owner_of(token)[:ROLLOUT_ID_LENGTH]


def rollout_prefix(name: str, rollout: str) -> str:
    """Return the prefix of the names of the objects that belong to one rollout."""
    return f"{name}-{rollout}"


class ServerPlan(Plan):
    """A validated server. It renders a Deployment where a job's plan renders a JobSet."""

    def identity(self, token: str, namespace: str, origin: Mapping[str, str] | None = None) -> Identity:
        """Return the rollout's identity. A server belongs to its DAG, and not to a task or a run."""
        dag = {key: value for key, value in (origin or {}).items() if key == "dag-id"}
        stem = rollout_prefix(self.name, rollout_id(token))
        return Identity(stem, namespace, token, dag, self.installation.id, server=self.name)

    def _render(self, identity: Identity, inputs: ResolvedInputs, inventory: Inventory) -> RenderedObjects:
        if isinstance(self.loaded, LoadedTask):
            return task_objects(self.loaded, identity, self.installation, inputs, inventory)
        assert isinstance(self.loaded, LoadedDeployment)
        return manifest_objects(self.loaded, identity, inputs)


def plan_for(
    loaded: Loaded, installation: InstallationSettings, allowed_paths: Sequence[Path] | None = None
) -> Plan:
    """Return a ServerPlan if the spec describes a server, and otherwise a job's Plan."""
    serves = loaded.task.server if isinstance(loaded, LoadedTask) else isinstance(loaded, LoadedDeployment)
    return (ServerPlan if serves else Plan)(loaded, installation, allowed_paths)
