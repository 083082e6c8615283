"""Turn SkyPilot's SKYPILOT_DOCKER_* variables into a pull Secret, and keep them from the pod."""

import base64
import json
import re
from collections.abc import Iterator, Mapping

from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.files import PLACES
from airflow_provider_konduktor._core.spec.load import Loaded, LoadedDeployment, LoadedManifest
from airflow_provider_konduktor._core.spec.patches import CONTAINER
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SecretError

LOGIN_PREFIX = "SKYPILOT_DOCKER_"
DOCKER_HUB = "docker.io"
# For a part of a login that only the cluster knows. It passes for a registry too.
STAND_IN = base64.b64encode(b"docker.io").decode()
HOST = re.compile(r"(localhost|[^/]*[.:][^/]*)/")


def possible_sources(loaded: Loaded) -> set[str]:
    """The names of the Secrets that a manifest or a pod_config may take a part of a login from."""
    if isinstance(loaded, LoadedManifest):
        pods = conventions.pod_specs({"spec": loaded.manifest.spec})
    elif isinstance(loaded, LoadedDeployment):
        pods = conventions.pod_specs({"spec": loaded.deployment.spec})
    else:
        pods = loaded.layers.all("pod_config", "spec")
    names = set()
    for container in (each for pod in pods for each in conventions.containers(pod)):
        names |= {dig(each, "secretRef", "name") for each in container.get("envFrom", ())}
        names |= {dig(each, "valueFrom", "secretKeyRef", "name") for each in _entries(container)}
    return names - {None}


def take_logins(item: Object, secrets: Mapping[str, Mapping[str, str]], name: str) -> dict[str, Object]:
    """Gives `item` the pull Secret `name`. Returns the logins by registry. `secrets` has Secrets' data."""
    logins: dict[str, Object] = {}
    guessed: set[str] = set()
    for pod in conventions.pod_specs(item):
        own = dict(login for each in conventions.containers(pod) if (login := _take(each, secrets, guessed)))
        if own:
            pod["imagePullSecrets"] = [*pod.get("imagePullSecrets", ()), {"name": name}]
        logins |= own
    if len(guessed) > 1:  # One registry's password would be sent to another.
        raise SecretError(
            f"The job's images come from {' and '.join(sorted(guessed))}. Set {LOGIN_PREFIX}SERVER."
        )
    return logins


def pull_secret(logins: Mapping[str, Object]) -> Object:
    config = json.dumps({"auths": logins}).encode()
    return {
        "type": "kubernetes.io/dockerconfigjson",
        "data": {".dockerconfigjson": base64.b64encode(config).decode()},
    }


def _entries(container: Object) -> list[Object]:
    return [each for each in container.get("env", ()) if each["name"].startswith(LOGIN_PREFIX)]


def _take(
    container: Object, secrets: Mapping[str, Mapping[str, str]], guessed: set[str]
) -> tuple[str, Object] | None:
    """A registry that only the image names is added to `guessed`."""
    imported = dict(_imported(container, secrets))
    given = imported | {each["name"]: _value(each, secrets) for each in _entries(container)}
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
    if not host and server and not server.endswith(DOCKER_HUB) and container["name"] in (CONTAINER, PLACES):
        container["image"] = f"{server}/{container['image']}"  # SkyPilot's files may name it only here.
    if not user:  # With ECR, SkyPilot leaves both empty, and the node's own role pulls.
        return None
    if not server:
        guessed.add(server := host[1] if host else DOCKER_HUB)
    auth = base64.b64encode(f"{user.strip()}:{password.strip()}".encode()).decode()
    return "https://index.docker.io/v1/" if server.endswith(DOCKER_HUB) else server, {"auth": auth}


def _imported(container: Object, secrets: Mapping[str, Mapping[str, str]]) -> Iterator[tuple[str, str]]:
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
