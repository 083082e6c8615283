"""What the objects of a job and of a server have in common: the parts of a pod, and its Secrets."""

import base64
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.resources import files

from airflow_provider_konduktor._core.manifests import conventions, metadata, registry
from airflow_provider_konduktor._core.manifests.bucket_mounts import mounts_part
from airflow_provider_konduktor._core.manifests.buckets import buckets_part
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.files import archives_data, files_part
from airflow_provider_konduktor._core.manifests.function import function_part
from airflow_provider_konduktor._core.manifests.identity import HIDDEN_ANNOTATION, Identity
from airflow_provider_konduktor._core.manifests.inputs import InstallationSettings, ResolvedInputs
from airflow_provider_konduktor._core.manifests.parts import Part
from airflow_provider_konduktor._core.manifests.placement.affinity import Placement
from airflow_provider_konduktor._core.manifests.placement.choice import place
from airflow_provider_konduktor._core.manifests.placement.inventory import Inventory
from airflow_provider_konduktor._core.manifests.secrets import marked_part, named_part
from airflow_provider_konduktor._core.shell.failures import with_checks
from airflow_provider_konduktor._core.shell.parser import TooManyCommands, parse
from airflow_provider_konduktor._core.spec.load import Loaded, LoadedTask
from airflow_provider_konduktor._core.spec.patches import CONTAINER
from airflow_provider_konduktor._core.spec.scripts import MAX_SCRIPT_BYTES
from airflow_provider_konduktor._core.spec.tree import dig

SCRIPTS = ("entrypoint.sh", "processes.sh", "report.sh", "barrier.sh", "extras.sh", "unsaved.sh")
MAX_SECRET_BYTES = 1 << 20
# Past 1.5 MiB the API server answers 500, which would be tried again for minutes.
MAX_OBJECT_BYTES = 1 << 20


@dataclass
class RenderedObjects:
    """The objects, with the JobSet or the Deployment last, and what the log says of them."""

    objects: list[Object]
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def place(self, loaded: LoadedTask, inventory: Inventory, queued: bool) -> Placement | None:
        if not (gpus := loaded.task.resources.accelerators):
            return None
        placement = place(gpus, inventory, loaded.layers, queued=queued)
        self.notes += placement.notes
        self.warnings += placement.warnings
        return placement


def task_parts(
    loaded: LoadedTask,
    identity: Identity,
    installation: InstallationSettings,
    inputs: ResolvedInputs,
    more: Iterable[Part],
) -> tuple[Part, dict[str, object]]:
    """All that its features add to the pod, and the variables that the task itself asks for."""
    named, marked = named_part(loaded, inputs), marked_part(loaded, identity.name, inputs)
    envs = {name: value for name, value in loaded.task.envs.items() if value or name not in named.variables}
    asked = named.variables | envs | marked.variables
    files = files_part(loaded, identity.name, inputs)
    buckets = buckets_part(
        loaded, identity, installation, inputs, {*asked, *_patched_variables(loaded, inputs)}
    )
    return Part.joined(
        (files, buckets, mounts_part(loaded, installation), *more, function_part(loaded.call), named, marked)
    ), asked


def _patched_variables(loaded: LoadedTask, inputs: ResolvedInputs) -> Iterator[str]:
    """The names of those that a pod_config gives the task's container, but for a ConfigMap's."""
    for pod in loaded.layers.all("pod_config", "spec"):
        for main in (each for each in pod.get("containers", ()) if each["name"] == CONTAINER):
            yield from (each["name"] for each in main.get("env", ()))
            for source in main.get("envFrom", ()):
                keys = dig(inputs.found, dig(source, "secretRef", "name"), "data") or ()
                yield from (source.get("prefix", "") + key for key in keys)


def checked(loaded: Loaded, item: Object) -> Object:
    """For what shows only once every layer is merged."""
    if (size := len(json.dumps(item, ensure_ascii=False).encode())) > MAX_OBJECT_BYTES:
        raise loaded.error(
            "", f"makes a {item['kind']} of {size:,} bytes, and the limit is 1 MiB. Put long text in a file."
        )
    claims = (
        each for policy in item["spec"].get("volumeClaimPolicies", ()) for each in policy.get("templates", ())
    )
    claimed = {dig(each, "metadata", "name") for each in claims}
    for pod in conventions.pod_specs(item):
        volumes = claimed | {each["name"] for each in pod.get("volumes", ())}
        for container in conventions.containers(pod):
            for mount in container.get("volumeMounts", ()):
                if (name := mount.get("name", "with no name")) not in volumes:
                    where = f"{mount['mountPath']} in {container['name']}"
                    raise loaded.error(
                        "", f"mounts the volume {name} at {where}. Add it to the pod's volumes."
                    )
    return item


def dependent(loaded: Loaded, identity: Identity, kind: str, name: str, **content: Object) -> Object:
    size = sum(len(each.encode()) for each in content.get("stringData", {}).values())
    size += sum(len(each) * 3 // 4 for each in content.get("data", {}).values())
    if size > MAX_SECRET_BYTES:
        raise loaded.error("", f"needs {size:,} bytes in its Secret {name}, and the limit is 1 MiB.")
    about = metadata.signed(metadata.for_dependents(loaded.layers), identity, name)
    return {"apiVersion": "v1", "kind": kind, "metadata": about, **content}


def file_secrets(
    loaded: LoadedTask, identity: Identity, whole: Part, inputs: ResolvedInputs, draft: RenderedObjects
) -> list[Object]:
    """Return the Secrets of the scripts and of the packed files. Warnings are added to `draft`."""
    task, job = loaded.task, identity.name
    if (size := len((task.setup + task.run).encode())) > MAX_SCRIPT_BYTES:
        raise loaded.error("run", f"and setup hold {size:,} bytes, and the limit is {MAX_SCRIPT_BYTES:,}.")
    scripts = {name: _own_script(name) for name in (*SCRIPTS, *whole.scripts)}
    scripts |= {"setup.sh": task.setup, "run.sh": task.run} | whole.texts
    scripts |= _checked_scripts(loaded, scripts, draft)
    objects = [dependent(loaded, identity, "Secret", conventions.scripts_secret(job), stringData=scripts)]
    if data := archives_data(loaded, inputs):
        objects.append(dependent(loaded, identity, "Secret", conventions.files_secret(job), data=data))
    return objects


def _own_script(name: str) -> str:
    return (files(__package__) / "scripts" / name).read_text()


def _checked_scripts(loaded: LoadedTask, scripts: dict[str, str], draft: RenderedObjects) -> dict[str, str]:
    """Return the copies of `setup` and `run` that record their failures, with the script that they load."""
    copies = {}
    for key in ("setup", "run"):
        try:
            script = parse(scripts[f"{key}.sh"])
        except TooManyCommands as error:
            raise loaded.error(key, f"{error}.") from None
        if script.problem:
            cause = f"cannot be parsed {script.problem}. Of that part, only the last exit code counts."
            draft.warnings.append(str(loaded.error(key, cause)))
        if (text := with_checks(script, is_run=key == "run")) != script.text:
            copies[key] = text
    # Where both do not fit in the Secret, the copy takes the place of the script as it was written.
    fits = sum(len(each.encode()) for each in (*scripts.values(), *copies.values())) < MAX_SCRIPT_BYTES
    named = {f"{key}.checked.sh" if fits else f"{key}.sh": text for key, text in copies.items()}
    return named and named | {"failures.sh": _own_script("failures.sh")}


def _other_secret_keys(item: Object, own: str, inputs: ResolvedInputs) -> Iterator[tuple[str, str]]:
    """Yield the Secret and the key of each variable that a pod_config or a manifest takes from a Secret."""
    yield from sorted(
        (name, key) for name, key in conventions.secret_keys(item) if name and key and name != own
    )
    for container in (each for pod in conventions.pod_specs(item) for each in conventions.containers(pod)):
        for name in (dig(each, "secretRef", "name") for each in container.get("envFrom", ())):
            yield from ((name, key) for key in dig(inputs.found, name, "data") or ())


def value_secrets(
    loaded: Loaded, identity: Identity, item: Object, part: Part, inputs: ResolvedInputs
) -> list[Object]:
    """The Secrets of the job's values and of its registry's login. `item` is changed to suit."""
    name, objects = conventions.values_secret(identity.name), []
    data = {key: base64.b64encode(value.encode()).decode() for key, value in part.values.items()}
    known = {each: secret.get("data") or {} for each, secret in inputs.found.items()}
    if inputs.offline:
        known = {
            each: {key: registry.STAND_IN for other, key in conventions.secret_keys(item) if other == each}
            for each, _ in conventions.secret_keys(item)
        }
    pull = conventions.registry_secret(identity.name)
    if logins := registry.take_logins(item, known | {name: data}, pull):
        objects.append(dependent(loaded, identity, "Secret", pull, **registry.pull_secret(logins)))
    used = conventions.secret_keys(item) | {(name, key) for key in part.key_files}
    if data := {key: value for key, value in data.items() if (name, key) in used}:
        objects.append(dependent(loaded, identity, "Secret", name, data=data))
    hidden: dict[str, list[str]] = {}
    for secret, key in dict.fromkeys((*part.hidden, *_other_secret_keys(item, name, inputs))):
        if (secret, key) in used or (secret != name and not key.startswith(registry.LOGIN_PREFIX)):
            hidden.setdefault(secret, []).append(key)
    for template in conventions.pod_templates(item) if hidden else ():
        template["metadata"].setdefault("annotations", {})[HIDDEN_ANNOTATION] = json.dumps(hidden)
    return objects
