"""Turn the API server's error responses into exceptions, and retry the temporary ones."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import tenacity

from airflow_provider_konduktor.exceptions import ClusterError

JOBSET_REMEDY = "Install the JobSet controller, 0.10.1 or later: https://jobset.sigs.k8s.io"
NO_JOBSET_API = f"The cluster has no JobSet API. {JOBSET_REMEDY}"
ROLE_REMEDY = " Add that permission to Airflow's Role. `airflow konduktor check` says which role has it."

log = logging.getLogger(__name__)


class NotFound(ClusterError):
    """An object that was requested by name does not exist."""


class ApiError(ClusterError):
    """A request failed. `status` is the HTTP status, or 0 if no response arrived."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def retryable(self) -> bool:
        return self.status in (0, 408, 429) or self.status >= 500

    @property
    def is_invalid(self) -> bool:
        """Return whether the API server rejected the content of the object that was sent."""
        return self.status in (400, 413, 422)


class QuotaConflict(ApiError):
    """A write lost a race to update a ResourceQuota's usage.

    Nothing was written, so the write is safe to retry.
    """

    @property
    def retryable(self) -> bool:
        return True


@contextmanager
def ignore_status(*statuses: int) -> Iterator[None]:
    """Suppress an ApiError that has one of these HTTP statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


def response_error(request: str, status: int, text: str, retry_after: str, is_jobset: bool) -> ClusterError:
    """Return the exception for an error response to `request`, which is a method and a path."""
    try:
        body = json.loads(text)
        message, reason, details = body["message"], body.get("reason"), body.get("details") or {}
    except (ValueError, LookupError, TypeError):
        message, reason, details = text.strip()[:500], None, {}
    # A 404 for a missing object gives the object's name. A 404 for a missing API gives no name.
    if status == 404 and is_jobset and not details.get("name"):
        return ClusterError(NO_JOBSET_API)
    summary = f"The API server answered {status} to {request}: {message}"
    # A POST has no other Conflict, because a name that is taken has the reason AlreadyExists. An apply does
    # have other conflicts, so its details must name the quota.
    if reason == "Conflict" and (request.startswith("POST") or details.get("kind") == "resourcequotas"):
        return QuotaConflict(summary, status)
    if status == 403 and '"system:anonymous"' in message:
        # The official loader continues without a token when an exec plugin fails.
        return ApiError(f"{summary}. The kubeconfig gave no credentials.", 401)
    if "failed to create typed patch object" in message:
        # The applied object has a list with a duplicate key. The server answers 500, which would be retried.
        return ApiError(summary, 422)
    if status == 403 and " cannot " in message and " resource " in message:
        summary = f"{summary.rstrip('.')}.{ROLE_REMEDY}"
    return ApiError(summary, status, int(retry_after) if retry_after.isdigit() else 0)


def retrying(retry_timeout: float, log_retries: bool = False) -> tenacity.AsyncRetrying:
    """Return the retry policy for all requests: exponential backoff with jitter, on top of Retry-After."""
    backoff = tenacity.wait_random_exponential(multiplier=0.2, max=10)

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        # This logs the second failure, and then about one failure a minute.
        if log_retries and state.attempt_number % 12 == 2:
            limit = f" for up to {retry_timeout:g} s" if math.isfinite(retry_timeout) else ""
            log.warning("Trying again%s. %s", limit, error)
        return getattr(error, "retry_after", 0) + backoff(state)

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.retryable),
        stop=tenacity.stop_after_delay(retry_timeout),
        wait=wait,
        reraise=True,
    )
