"""How a server's pod starts, shows that it is ready and alive, and leaves."""

import math

from airflow_provider_konduktor._core.manifests.conventions import Object, containers
from airflow_provider_konduktor._core.manifests.files import PLACES
from airflow_provider_konduktor._core.manifests.pod import GRACE
from airflow_provider_konduktor._core.manifests.variables import entries
from airflow_provider_konduktor._core.spec.files import WORKDIR, is_within
from airflow_provider_konduktor._core.spec.serving import Serving

# By name, so that one Service reaches old and new pods whose ports differ.
PORT_NAME = "serve"
HANDLERS = {"exec", "httpGet", "tcpSocket", "grpc"}
READY_EVERY, ALIVE_EVERY = 5, 10


def make_server(pod: Object, server: Serving, port: int, path: str | None) -> None:
    """Changes a task's pod. What a pod_config says of a probe or a hook stands."""
    [main] = pod["containers"]
    pod["restartPolicy"] = "Always"
    others = [each for each in main.get("ports", ()) if each.get("containerPort") != port or _is_udp(each)]
    main["ports"] = [{"name": PORT_NAME, "containerPort": port}, *others]
    for kind, probe in _probes(server, path).items():
        given = main.get(kind, {})
        main[kind] = {
            key: each for key, each in probe.items() if not (key in HANDLERS and HANDLERS & set(given))
        }
        main[kind] |= given
    if server.drain_seconds and "preStop" not in main.get("lifecycle", {}):
        # Nodes and load balancers hear late that a pod is leaving, and send it requests until then.
        main.setdefault("lifecycle", {})["preStop"] = {"sleep": {"seconds": server.drain_seconds}}
        pod[GRACE] += server.drain_seconds
    own = {"_KONDUKTOR_SERVES": port, "_KONDUKTOR_SCRATCH": WORKDIR if _has_own_workdir(pod) else ""}
    main["env"] += entries(own)


def _is_udp(port: Object) -> bool:
    return bool(port.get("protocol", "TCP") != "TCP")


def _probes(server: Serving, path: str | None) -> dict[str, Object]:
    """No probe has an initial delay. The others wait for the first, which asks each second."""
    limits = server.probe
    ask = {"httpGet": {"path": path, "port": PORT_NAME}} if path else {"tcpSocket": {"port": PORT_NAME}}
    timing = {"startupProbe": (1, limits.startup_seconds), "readinessProbe": (READY_EVERY, 3)}
    if limits.liveness_seconds:
        timing["livenessProbe"] = (ALIVE_EVERY, math.ceil(limits.liveness_seconds / ALIVE_EVERY))
    return {
        kind: ask
        | {"periodSeconds": every, "failureThreshold": tries, "timeoutSeconds": limits.timeout_seconds}
        for kind, (every, tries) in timing.items()
    }


def _has_own_workdir(pod: Object) -> bool:
    """Whether a restart may empty it: nothing is mounted in it, and no other container writes to it."""
    name = "konduktor-workdir"
    inside = [each for each in pod["containers"][0]["volumeMounts"] if is_within(each["mountPath"], WORKDIR)]
    users = [
        each["name"]
        for each in containers(pod)
        if each["name"] != PLACES and any(mount.get("name") == name for mount in each.get("volumeMounts", ()))
    ]
    is_scratch = any(each["name"] == name and "emptyDir" in each for each in pod["volumes"])
    return is_scratch and [each.get("name") for each in inside] == [name] and len(users) == 1
