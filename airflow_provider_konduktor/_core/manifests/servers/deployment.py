"""All the objects of a server. Nothing in them belongs to one run, so the same spec gives the same."""

import copy

from airflow_provider_konduktor._core.manifests import metadata
from airflow_provider_konduktor._core.manifests.conventions import QUEUE_LABEL, Object, containers
from airflow_provider_konduktor._core.manifests.identity import SERVER_LABEL, STEM_ANNOTATION, Identity
from airflow_provider_konduktor._core.manifests.inputs import InstallationSettings, ResolvedInputs
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.manifests.objects import (
    RenderedObjects,
    checked,
    file_secrets,
    task_parts,
    value_secrets,
)
from airflow_provider_konduktor._core.manifests.parts import Part
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory
from airflow_provider_konduktor._core.manifests.pod import pod_spec
from airflow_provider_konduktor._core.manifests.secrets import marked_part
from airflow_provider_konduktor._core.manifests.servers.autoscalers import autoscaler
from airflow_provider_konduktor._core.manifests.servers.probes import PORT_NAME, make_server
from airflow_provider_konduktor._core.manifests.servers.smoke import add_smoke_request
from airflow_provider_konduktor._core.manifests.variables import add_first
from airflow_provider_konduktor._core.spec import vllm
from airflow_provider_konduktor._core.spec.deployment import DEPLOYMENT, HPA, KINDS, SERVICE, Document
from airflow_provider_konduktor._core.spec.fields import TIME_LIMIT_KEYS
from airflow_provider_konduktor._core.spec.load import Loaded, LoadedDeployment, LoadedTask
from airflow_provider_konduktor._core.spec.serving import Serving

REVISION = "deployment.kubernetes.io/revision"
# The count to start with, for a Deployment that names none.
FEWEST_LABEL = "trainy.ai/original-min-replicas"
STRATEGIES = {
    "surge": {"maxSurge": "25%", "maxUnavailable": 0},
    "replace": {"maxSurge": 0, "maxUnavailable": 1},
}
# For a node and an image. Kubernetes's own limit on progress only informs, but it alarms people.
PLACING_SECONDS = 1800


def task_objects(
    loaded: LoadedTask,
    identity: Identity,
    installation: InstallationSettings,
    inputs: ResolvedInputs,
    inventory: Inventory,
) -> RenderedObjects:
    task, server, draft = loaded.task, loaded.task.server, RenderedObjects([])
    assert server is not None
    queue = _queue_labels(loaded)
    placement = draft.place(loaded, inventory, queued=QUEUE_LABEL in queue)
    whole, asked = task_parts(loaded, identity, installation, inputs, [_own_part(loaded, server)])
    pod, notes = pod_spec(loaded, identity, installation, placement, whole, asked)
    draft.notes += notes + whole.notes
    labels, path = _labels(loaded), server.probe.path
    path = path or ("/health" if vllm.is_vllm(task.run) else None)
    make_server(pod, server, task.port, path)
    if server.smoke:
        add_smoke_request(pod, server.smoke, path, whole, identity.name)
    selector = {SERVER_LABEL: task.name}
    on_pods = metadata.for_pods(loaded.layers, {"annotations": whole.annotations}, {"labels": labels})
    on_pods["labels"] = _timeless(metadata.without_ours(on_pods["labels"])) | selector
    on_pods["annotations"] = _timeless(on_pods["annotations"]) | {STEM_ANNOTATION: identity.name}
    fixed = server.autoscaler != "external" and not server.needs_autoscaler
    spec = ({"replicas": server.fewest} if fixed else {}) | {
        "selector": {"matchLabels": selector},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": STRATEGIES[server.rollout]},
        "minReadySeconds": server.min_ready_seconds,
        "progressDeadlineSeconds": server.probe.startup_seconds + server.min_ready_seconds + PLACING_SECONDS,
        # An older revision could not start, since its Secrets are removed.
        "revisionHistoryLimit": 0,
        "template": {"metadata": on_pods, "spec": pod},
    }
    # Not on the pods, which a change of these must not restart.
    bounds = {
        "trainy.ai/has-autoscaler": str(not fixed),
        FEWEST_LABEL: str(server.fewest),
        "trainy.ai/original-max-replicas": str(server.most),
    }
    deployment = _object(DEPLOYMENT, task.name, spec, labels=labels | bounds)
    port = {"name": PORT_NAME, "port": task.port, "targetPort": PORT_NAME}
    service = {"type": server.service_type, "selector": selector, "ports": [port]}
    others = [_object(SERVICE, task.name, service, labels=labels, annotations=server.service_annotations)]
    if server.needs_autoscaler:
        others.append(autoscaler(task, server, pod, inputs.has_aibrix, draft))
    if server.rollout == "replace" and server.fewest == 1:
        draft.notes.append("With rollout: replace and one replica, nothing serves while a new pod starts.")
    secrets = value_secrets(loaded, identity, deployment, whole, inputs)
    signed = [_signed(loaded, identity, each) for each in (*others, checked(loaded, deployment))]
    signed[-1]["metadata"]["labels"] |= queue
    draft.objects = [*file_secrets(loaded, identity, whole, inputs, draft), *secrets, *signed]
    return draft


def manifest_objects(loaded: LoadedDeployment, identity: Identity, inputs: ResolvedInputs) -> RenderedObjects:
    marked = marked_part(loaded, identity.name, inputs)
    *others, deployment = map(_as_written, (*loaded.companions, loaded.deployment))
    template, added = deployment["spec"]["template"], {**loaded.deployment.envs, **marked.variables}
    for each in containers(template["spec"]) if added else ():
        add_first(each, added)
    template.setdefault("metadata", {})
    secrets = value_secrets(loaded, identity, deployment, marked, inputs)
    if secrets or inputs.found:
        template["metadata"].setdefault("annotations", {})[STEM_ANNOTATION] = identity.name
    own = {"trainy.ai/deployment-name": loaded.deployment.name, "trainy.ai/username": metadata.USER}
    for scaler in (each for each in others if each["kind"] == HPA):
        deployment["spec"].pop("replicas", None)
        own[FEWEST_LABEL] = str(scaler["spec"].get("minReplicas", 1))
    for each in (*others, deployment):
        each["metadata"]["labels"] = own | each["metadata"]["labels"]
    return RenderedObjects(
        [*secrets, *(_signed(loaded, identity, each) for each in (*others, checked(loaded, deployment)))]
    )


def _own_part(loaded: LoadedTask, server: Serving) -> Part:
    part, task = Part(scripts=["smoke.sh"] if server.smoke else []), loaded.task
    if task.serving:
        flags = {"--served-model-name": task.name, "--host": "0.0.0.0", "--port": task.port}
        part.texts["run.sh"] = vllm.with_flags(task.run, flags)
    return part


def _queue_labels(loaded: LoadedTask) -> dict[str, str]:
    """A queue that is meant for jobs would hold a server back, or preempt it."""
    labels = metadata.for_jobset(loaded.layers.own, {"labels": loaded.task.resources.labels})["labels"]
    return {key: value for key, value in _timeless(labels).items() if key.startswith(metadata.KUEUE)}


def _labels(loaded: LoadedTask) -> dict[str, str]:
    task = loaded.task
    labels = _plain(task.resources.labels) | metadata.konduktor_labels(task.name, task.resources.accelerators)
    labels["trainy.ai/deployment-name"] = labels.pop("trainy.ai/job-name")
    if vllm.is_vllm(task.run):
        labels |= {"model.aibrix.ai/name": task.name, "model.aibrix.ai/port": str(task.port)}
    return labels


def _timeless(entries: dict[str, str]) -> dict[str, str]:
    return {
        key: each
        for key, each in entries.items()
        if key not in (*TIME_LIMIT_KEYS, metadata.KUEUE_LIMIT_LABEL)
    }


def _plain(entries: dict[str, str]) -> dict[str, str]:
    return {key: each for key, each in _timeless(entries).items() if not key.startswith(metadata.KUEUE)}


def _object(kind: str, name: str, spec: Object, **about: dict[str, str]) -> Object:
    return {"apiVersion": KINDS[kind][0], "kind": kind, "metadata": {"name": name, **about}, "spec": spec}


def _as_written(document: Document) -> Object:
    """Without what `kubectl get` adds."""
    about = {key: dict(document.metadata.get(key, {})) for key in metadata.EMPTY}
    for key in (metadata.LAST_APPLIED, REVISION):
        about["annotations"].pop(key, None)
    return _object(document.kind, document.name, copy.deepcopy(document.spec), **about)


def _signed(loaded: Loaded, identity: Identity, item: Object) -> Object:
    inherited = {key: _plain(each) for key, each in metadata.for_dependents(loaded.layers).items()}
    about = metadata.signed(merged(inherited, item["metadata"]), identity, item["metadata"]["name"])
    return item | {"metadata": about}
