"""Get a rollout with the strategy Recreate past old pods that are on lost nodes.

That strategy creates no new pod until every old one is gone, and a pod on a dead node never goes. A rolling
update does not wait for terminating pods, so the Deployment gets that strategy until its new pods exist.
"""

import asyncio
import math
from contextlib import suppress

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ignore_status
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.shared_storage import unfenced_storage
from airflow_provider_konduktor._core.monitor.lost_nodes import LostNodeDetector
from airflow_provider_konduktor._core.serving import dependents, lookup
from airflow_provider_konduktor._core.serving.outcome import RolloutRef
from airflow_provider_konduktor._core.serving.replica import Replica
from airflow_provider_konduktor._core.serving.state import DeploymentState, snapshot
from airflow_provider_konduktor._core.timings import timings

RECREATE = {"type": "Recreate"}
WITHOUT_WAITING = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "100%"}}


async def pass_lost_pods(
    client: Client, ref: RolloutRef, state: DeploymentState, detector: LostNodeDetector
) -> dict[str, str]:
    """Let the rollout go on if only pods on lost nodes hold it back, and return facts for the log."""
    is_waiting = state.deployment["spec"]["strategy"] == RECREATE and not state.new_pods
    old = [pod for pod in map(Replica, state.pods) if is_waiting and pod.is_deleted and not pod.has_ended]
    lost = await detector.check(old)
    if not old or any(pod.node not in lost for pod in old):
        return {}
    cause = f"The old pod {old[0].name} is on the node {old[0].node}, which has stopped answering."
    if storage := unfenced_storage(state.deployment):
        until = "so the rollout waits until that node comes back or is removed from the cluster"
        return {"lost pods": f"{cause} It may still be writing to {storage}, {until}."}
    with ignore_status(409):  # The Deployment has changed, which also wakes the monitor.
        await _set_strategy(client, state.deployment, WITHOUT_WAITING)
        with suppress(TimeoutError):
            async with asyncio.timeout(timings.new_pods_timeout):
                while (now := await lookup.read_state(client, ref, math.inf)) and not now.new_pods:  # noqa: ASYNC110
                    await asyncio.sleep(0.2)
    await _restore_strategy(client, ref)
    return {"lost pods": f"{cause} The rollout goes on without waiting for it."}


async def _restore_strategy(client: Client, ref: RolloutRef) -> None:
    while True:
        live = await client.find("Deployment", ref.namespace, ref.name)
        if not live or live["spec"]["strategy"] != WITHOUT_WAITING:
            return
        with ignore_status(409):
            await _set_strategy(client, live, RECREATE)


async def _set_strategy(client: Client, live: Object, strategy: Object) -> None:
    # This is an apply, so that the next deploy sets the strategy back if this process dies in between.
    await dependents.apply_over(
        client, snapshot(live) | {"spec": live["spec"] | {"strategy": strategy}}, live
    )
