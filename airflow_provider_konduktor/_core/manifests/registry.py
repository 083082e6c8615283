"""This module turns SkyPilot's SKYPILOT_DOCKER_* variables into a pull Secret, and hides them from pods."""

import base64
import json
import re
from collections.abc import Iterator, Mapping

from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.files import MOUNT_POINTS
from airflow_provider_konduktor._core.spec.loaded import Loaded, LoadedDeployment, LoadedJobSet
from airflow_provider_konduktor._core.spec.patches import CONTAINER
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SecretError

LOGIN_PREFIX = "SKYPILOT_DOCKER_"
DOCKER_HUB = "docker.io"
# An offline render uses this for any part of a login that is in the cluster. It is also a valid registry.
OFFLINE_VALUE = base64.b64encode(b"docker.io").decode()
HOST = re.compile(r"(localhost|[^/]*[.:][^/]*)/")


def login_secret_names(loaded: Loaded) -> set[str]:
    """Return the names of the Secrets from which a manifest or a pod_config may read a registry login."""
    if isinstance(loaded, LoadedJobSet):
        pods = conventions.pod_specs({"spec": loaded.manifest.spec})
    elif isinstance(loaded, LoadedDeployment):
        pods = conventions.pod_specs({"spec": loaded.deployment.spec})
    else:
        pods = loaded.layers.all("pod_config", "spec")
    names = set()
    for container in (each for pod in pods for each in conventions.containers(pod)):
        names |= {dig(each, "secretRef", "name") for each in container.get("envFrom", ())}
        names |= {dig(each, "valueFrom", "secretKeyRef", "name") for each in _login_entries(container)}
    return names - {None}


def extract_logins(item: Object, secrets: Mapping[str, Mapping[str, str]], name: str) -> dict[str, Object]:
    """Remove the login variables from `item`, and return the logins by registry.

    Each pod that had a login gets the pull Secret `name`. `secrets` holds each Secret's data, by name.
    """
    logins: dict[str, Object] = {}
    inferred: set[str] = set()
    for pod in conventions.pod_specs(item):
        found = (_extract_login(each, secrets, inferred) for each in conventions.containers(pod))
        pod_logins = dict(filter(None, found))
        if pod_logins:
            pod["imagePullSecrets"] = [*pod.get("imagePullSecrets", ()), {"name": name}]
        logins |= pod_logins
    if len(inferred) > 1:  # One registry's password would be sent to another.
        registries = " and ".join(sorted(inferred))
        raise SecretError(f"The job's images come from {registries}. Set {LOGIN_PREFIX}SERVER.")
    return logins


def pull_secret(logins: Mapping[str, Object]) -> Object:
    config = base64.b64encode(json.dumps({"auths": logins}).encode()).decode()
    return {"type": "kubernetes.io/dockerconfigjson", "data": {".dockerconfigjson": config}}


def _login_entries(container: Object) -> list[Object]:
    return [each for each in container.get("env", ()) if each["name"].startswith(LOGIN_PREFIX)]


def _extract_login(
    container: Object, secrets: Mapping[str, Mapping[str, str]], inferred: set[str]
) -> tuple[str, Object] | None:
    """Remove a container's login variables, and return its registry and credentials, if it has any.

    If no variable names the registry, it is inferred from the image and added to `inferred`.
    """
    imported = dict(_imported_variables(container, secrets))
    given = imported | {each["name"]: _value(each, secrets) for each in _login_entries(container)}
    if not given:
        return None
    kept = [each for each in container.get("env", ()) if each["name"] not in given]
    # envFrom cannot leave a key out, but an empty variable hides it.
    container["env"] = kept + [{"name": name, "value": ""} for name in imported]
    user, password, server = (given.get(LOGIN_PREFIX + key, "") for key in ("USERNAME", "PASSWORD", "SERVER"))
    if bool(user) != bool(password):
        raise SecretError(f"A registry's login needs both {LOGIN_PREFIX}USERNAME and {LOGIN_PREFIX}PASSWORD.")
    server = re.sub(r"^https?://|/(v[12]/?)?$", "", server.strip())
    host = HOST.match(container["image"])
    is_task_image = container["name"] in (CONTAINER, MOUNT_POINTS)
    if is_task_image and not host and server and not server.endswith(DOCKER_HUB):
        # A SkyPilot file may name the image's registry only in this variable.
        container["image"] = f"{server}/{container['image']}"
    if not user:  # With ECR, SkyPilot leaves both empty, and the node's own role pulls.
        return None
    if not server:
        server = host[1] if host else DOCKER_HUB
        inferred.add(server)
    auth = base64.b64encode(f"{user.strip()}:{password.strip()}".encode()).decode()
    return "https://index.docker.io/v1/" if server.endswith(DOCKER_HUB) else server, {"auth": auth}


def _imported_variables(
    container: Object, secrets: Mapping[str, Mapping[str, str]]
) -> Iterator[tuple[str, str]]:
    for source in container.get("envFrom", ()):
        for key, value in secrets.get(dig(source, "secretRef", "name"), {}).items():
            if (name := source.get("prefix", "") + key).startswith(LOGIN_PREFIX):
                yield name, _decoded(value)


def _value(entry: Object, secrets: Mapping[str, Mapping[str, str]]) -> str:
    if "valueFrom" not in entry:
        return str(entry.get("value", "")).replace("$$", "$")
    source = entry["valueFrom"].get("secretKeyRef", {})
    if (value := dig(secrets, source.get("name"), source.get("key"))) is None:
        raise SecretError(f"{entry['name']} must be text, or a key of a Secret that Airflow can read.")
    return _decoded(value)


def _decoded(value: str) -> str:
    return base64.b64decode(value).decode(errors="replace")
