"""Read a job's result from the pod of rank 0, with its secrets masked."""

from collections.abc import Callable
from dataclasses import replace

from airflow_provider_konduktor._core.jobs.status.state import JobState
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import ApiError, retrying
from airflow_provider_konduktor._core.kube.log_masking import PodSecrets, mask_for
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.monitor.log_streams import LogStreams
from airflow_provider_konduktor._core.pods import log_tail
from airflow_provider_konduktor._core.pods.result import FRAME_SEARCH_LINES, needs_frames, read_result
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError


async def read_job_result(
    client: Client, streams: LogStreams, note: Callable[[str], None], state: JobState
) -> object:
    """Return rank 0's result.json, or raise ValueError with the reason why it cannot be read."""
    rank = next((rank for rank in state.ranks if rank.number == 0 and rank.phase == "Succeeded"), None)
    if rank is None and state.items and state.items.earlier:
        return state.items.earlier.result
    if rank is None and state.is_over and conventions.uses_entrypoint(state.jobset):
        note("No finished pod of rank 0 is left, so there is no result to read.")
    if rank is None or rank.report is None:
        return None
    source = rank.log_source()
    frames = []
    if needs_frames(rank.report):
        unmasked = replace(source, secrets=None)
        try:
            frames = await log_tail.tail(client, unmasked, FRAME_SEARCH_LINES, timings.api_retry_timeout)
        except ApiError as error:
            if error.status not in (400, 404):
                raise  # The log still exists, so another try of the task can read it.
            raise ValueError(f"is sent through rank 0's log, which cannot be read: {error}") from None
    # The stream may have seen frames that the kubelet has since rotated away.
    result, notes = read_result(rank.report, [*frames, conventions.FRAME, *streams.frames(rank)])
    masked = await _mask_secrets(client, result, source.secrets)
    if masked != result:
        notes.add("result.json holds the value of a secret, which arrives as ***.")
    for text in sorted(notes):
        note(text)
    return masked


async def _mask_secrets(client: Client, result: object, secrets: PodSecrets | None) -> object:
    if result is None:
        return None
    try:
        return (await retrying(timings.api_retry_timeout)(mask_for, client, secrets)).mask_json(result)
    except ApiError:
        raise  # Another try of the task can read the Secrets.
    except ClusterError as error:
        raise ValueError(f"cannot be shown: {str(error).rstrip('.')}") from None
