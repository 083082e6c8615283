"""Read a version that the cluster stores, so that it can be rolled out without its task file."""

import json
from dataclasses import replace

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import INSTALLATION_LABEL, PREFIX, Identity
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.plan.server import rollout_id, rollout_prefix
from airflow_provider_konduktor._core.serving import dependents, takeover
from airflow_provider_konduktor._core.serving.history import Version, secret_names
from airflow_provider_konduktor._core.serving.request import DesiredObjects
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SpecError

OWNER_KEYS = {"labels": dict.fromkeys((PREFIX + "dag-id", INSTALLATION_LABEL)), "annotations": {}}


def identity_of_owner(owned: DeploymentState, name: str, token: str) -> Identity:
    """Return the identity of a rollout of the server `name` on behalf of the DAG that owns `owned`."""
    dag = {"dag-id": takeover.dag_of(owned.deployment) or ""}
    installation = dig(owned.deployment, "metadata", "labels", INSTALLATION_LABEL)
    stem = rollout_prefix(name, rollout_id(token))
    return Identity(stem, owned.namespace, token, dag, installation, server=name)


async def read_version(
    client: Client, holder: DeploymentState, version: Version, identity: Identity
) -> DesiredObjects:
    """Return the objects of a version that `holder` keeps. The rollout gets its own copies of the Secrets."""

    def missing(secret: str) -> SpecError:
        return SpecError(
            f"That version of {identity.server} cannot be rolled out: its Secret {secret} has gone."
        )

    data = await dependents.read_rollback_data(client, holder.deployment, version)
    if not (data and data.release):
        raise missing(dependents.rollback_secret_name(holder.name, version.id or ""))
    [(secrets_digest, old_stem)] = data.stems.items()
    secrets = []
    for name in sorted({*dependents.secrets_with_stem(old_stem)}.intersection(secret_names(version.objects))):
        if not (live := await client.find("Secret", holder.namespace, name)):
            raise missing(name)
        metadata = {
            key: live["metadata"].get(key, {}) for key in ("name", "namespace", "labels", "annotations")
        }
        secrets.append(live | {"metadata": metadata})
    owner = {"metadata": {"labels": identity.labels, "annotations": identity.annotations}}
    items = [merged(item, {"metadata": OWNER_KEYS}, owner) for item in (*secrets, *data.release)]
    if not (data.count or holder.stable_ref):  # The count is an autoscaler's, and stays as it is now.
        items[-1] = merged(items[-1], {"spec": {"replicas": None}})
    text = json.dumps(items)
    # A stem has a random id in it, so it appears only where it names a Secret.
    return DesiredObjects(
        lambda stem: json.loads(text.replace(old_stem, stem)), secrets_digest, version.fingerprint
    )


def with_strategy(desired: DesiredObjects, strategy: Object) -> DesiredObjects:
    def objects(stem: str) -> list[Object]:
        items = desired.objects(stem)
        items[-1]["spec"]["strategy"] = strategy
        return items

    return replace(desired, objects=objects)
