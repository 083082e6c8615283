"""This module adds a server's port, probes and preStop hook to a task's pod."""

import math

from airflow_provider_konduktor._core.manifests.conventions import Object, containers
from airflow_provider_konduktor._core.manifests.files import MOUNT_POINTS
from airflow_provider_konduktor._core.manifests.pod import GRACE_PERIOD
from airflow_provider_konduktor._core.manifests.variables import entries
from airflow_provider_konduktor._core.manifests.volumes import is_private_empty_dir
from airflow_provider_konduktor._core.spec.files import WORKDIR
from airflow_provider_konduktor._core.spec.serving import Serving

# The Service targets the port by name, so that it reaches both old and new pods when the number changes.
PORT_NAME = "serve"
PROBE_HANDLERS = {"exec", "httpGet", "tcpSocket", "grpc"}
READINESS_PERIOD, LIVENESS_PERIOD = 5, 10


def configure_server(pod: Object, server: Serving, port: int, path: str | None) -> None:
    """Turn a task's pod into a server's. Probes and hooks from a pod_config take precedence."""
    [main] = pod["containers"]
    pod["restartPolicy"] = "Always"
    others = [each for each in main.get("ports", ()) if not _is_tcp_port(each, port)]
    main["ports"] = [{"name": PORT_NAME, "containerPort": port}, *others]
    for kind, probe in _probes(server, path).items():
        given = main.get(kind, {})
        if PROBE_HANDLERS & given.keys():
            probe = without_handler(probe)
        main[kind] = probe | given
    if server.drain_seconds and "preStop" not in main.get("lifecycle", {}):
        # Nodes and load balancers learn late that a pod is terminating, and send it requests until then.
        main.setdefault("lifecycle", {})["preStop"] = {"sleep": {"seconds": server.drain_seconds}}
        pod[GRACE_PERIOD] += server.drain_seconds
    # The entrypoint empties this folder at a restart, which is safe only if nothing else uses it.
    other_containers = [each for each in containers(pod) if each is not main and each["name"] != MOUNT_POINTS]
    scratch = WORKDIR if is_private_empty_dir(pod, "konduktor-workdir", WORKDIR, other_containers) else ""
    main["env"] += entries({"_KONDUKTOR_SERVES": port, "_KONDUKTOR_SCRATCH": scratch})


def without_handler(probe: Object) -> Object:
    return {key: value for key, value in probe.items() if key not in PROBE_HANDLERS}


def _is_tcp_port(entry: Object, port: int) -> bool:
    return bool(entry.get("containerPort") == port and entry.get("protocol", "TCP") == "TCP")


def _probes(server: Serving, path: str | None) -> dict[str, Object]:
    """Return the probes by field name.

    None needs an initial delay, since the others wait for the startup probe, which runs every second.
    """
    limits = server.probe
    handler = {"httpGet": {"path": path, "port": PORT_NAME}} if path else {"tcpSocket": {"port": PORT_NAME}}
    timing = {"startupProbe": (1, limits.startup_seconds), "readinessProbe": (READINESS_PERIOD, 3)}
    if limits.liveness_seconds:
        timing["livenessProbe"] = (LIVENESS_PERIOD, math.ceil(limits.liveness_seconds / LIVENESS_PERIOD))
    timeout = limits.timeout_seconds
    return {
        kind: {**handler, "periodSeconds": period, "failureThreshold": threshold, "timeoutSeconds": timeout}
        for kind, (period, threshold) in timing.items()
    }
