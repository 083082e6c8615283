"""Read a job's result from the pod of rank 0, with its secrets masked."""

from collections.abc import Callable
from dataclasses import replace

from airflow_provider_konduktor._core.jobs.actions.lookup import find_jobset
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.ranks import Rank
from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.jobs.status.work_queue import parse_items
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError, retrying
from airflow_provider_konduktor._core.kube.log_masking import PodSecrets, mask_for
from airflow_provider_konduktor._core.kube.pod_logs import LogSource
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.monitor.log_streams import LogStreams
from airflow_provider_konduktor._core.pods import log_tail
from airflow_provider_konduktor._core.pods.result import (
    FRAME_SEARCH_LINES,
    FramesLost,
    needs_frames,
    read_result,
)
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError


def _finished_rank_0(state: JobState) -> Rank | None:
    # A suspension leaves deleted pods out of the attempt, and a work queue keeps what those have done.
    pods = state.items.newest.values() if state.items else state.ranks
    return next((rank for rank in pods if rank.number == 0 and rank.phase == "Succeeded"), None)


def has_lost_result(state: JobState) -> bool:
    """Return whether a completed job's rank 0 could have left a result, but its termination message is gone.

    The message goes with the pod, and can also be erased when the pod's node loses power.
    """
    earlier = state.items.earlier if state.items else None
    finished_earlier = earlier is not None and parse_items(earlier.items)[0].number != 0
    has_report = (rank := _finished_rank_0(state)) and rank.report
    return conventions.uses_entrypoint(state.jobset) and not (has_report or finished_earlier)


async def read_job_result(
    client: Client, streams: LogStreams, note: Callable[[str], None], state: JobState
) -> object:
    """Return rank 0's result.json, or raise ValueError with the reason why it cannot be read."""
    rank = _finished_rank_0(state)
    if rank is None and state.items and state.items.earlier:
        return state.items.earlier.result
    if rank is None or rank.report is None:
        return None
    source = rank.log_source()
    try:
        # The stream may have seen frames that the kubelet has since rotated away, or that are on a lost node.
        result, notes = read_result(rank.report, streams.frames(rank))
    except ValueError:
        if not needs_frames(rank.report):
            raise
        frames = [*await _read_frames(client, source), conventions.FRAME, *streams.frames(rank)]
        result, notes = read_result(rank.report, frames)
    masked = await _mask_secrets(client, result, source.secrets)
    if masked != result:
        notes.add("result.json holds the value of a secret, which arrives as ***.")
    for text in sorted(notes):
        note(text)
    return masked


async def _read_frames(client: Client, source: LogSource) -> list[str]:
    try:
        return await log_tail.tail(
            client, replace(source, secrets=None), FRAME_SEARCH_LINES, timings.api_retry_timeout
        )
    except ApiError as error:
        if error.status not in (400, 404):
            raise  # The log still exists, so another try of the task can read it.
        raise FramesLost(f"is sent through rank 0's log, which cannot be read: {error}") from None


async def mask_stored_result(client: Client, ref: JobRef, result: object) -> object:
    """Mask the job's secrets in a result that came from its outputs."""
    if (jobset := await find_jobset(client, ref)) is None:
        raise ValueError("cannot be shown, since the job's secrets can no longer be read to hide them")
    secrets = PodSecrets.of(ref.namespace, ref.name, conventions.pod_templates(jobset)[0])
    return await _mask_secrets(client, result, secrets)


async def _mask_secrets(client: Client, result: object, secrets: PodSecrets | None) -> object:
    if result is None:
        return None
    try:
        return (await retrying(timings.api_retry_timeout)(mask_for, client, secrets)).mask_json(result)
    except ApiError:
        raise  # Another try of the task can read the Secrets.
    except ClusterError as error:
        raise ValueError(f"cannot be shown: {str(error).rstrip('.')}") from None
