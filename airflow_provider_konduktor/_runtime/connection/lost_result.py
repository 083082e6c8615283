"""Read a completed job's result from its outputs, when the pod of rank 0 no longer has it.

A drain or a node's removal deletes finished pods, and a power cut can erase their termination messages and
logs. If no monitor saw rank 0 end, only the bucket has the result.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from airflow_provider_konduktor._core.jobs.status.outcome import Outcome, result_failure
from airflow_provider_konduktor._core.jobs.watch.result import mask_stored_result
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.pods.result import MAX_RESULT_BYTES, parse_result, too_large
from airflow_provider_konduktor._runtime.connection.buckets import Buckets, parse_url
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor.exceptions import StorageError


def with_result_from_bucket(
    session: Session, outcome: Outcome, log: Logger, storage_conn_id: str | None = None
) -> Outcome:
    """Return the outcome with the result.json of the job's outputs, if the result was lost with its pod."""
    job, conn_id = outcome.job, storage_conn_id or session.settings.storage_conn_id
    if not (outcome.result_is_lost and job.output_uri):
        return outcome
    try:
        if (data := _download(Buckets(conn_id, log), job.output_uri)) is None:
            return replace(outcome, result_is_lost=False)  # The job wrote none.
        result, notes = parse_result(data)
        result = session.call(mask_stored_result, job.ref, result)
    except ValueError as cause:
        return replace(outcome, failure=result_failure(job, cause))
    except StorageError as error:
        if conn_id:
            raise
        # With no storage connection, only the pods may be meant to reach the bucket.
        log.warning("Any result in %s cannot be read. %s", job.output_uri, error)
        return outcome
    for note in ("The result was read from the job's outputs instead.", *sorted(notes)):
        log.info("%s", note)
    return replace(outcome, job=replace(job, result=result), failure=None, result_is_lost=False)


def _download(buckets: Buckets, output_uri: str) -> bytes | None:
    outputs = parse_url(output_uri)
    store, url = buckets.store(outputs.scheme), outputs / "result.json"
    size = next((size for key, size in store.list(outputs) if key == url.key), None)
    if size is None:
        return None
    if size > MAX_RESULT_BYTES:
        raise too_large(size)
    with tempfile.TemporaryDirectory() as folder:
        store.download(url, Path(folder, "result.json"))
        return Path(folder, "result.json").read_bytes()
