"""What a failed request becomes, and which failures are tried again."""

import json
import logging
import math
from http import HTTPStatus

import tenacity

from airflow_provider_konduktor.exceptions import ClusterError

JOBSET_REMEDY = "Install the JobSet controller, 0.10.1 or later: https://jobset.sigs.k8s.io"
NO_JOBSET_API = f"The cluster has no JobSet API. {JOBSET_REMEDY}"
ROLE_REMEDY = " Add that permission to Airflow's Role. `airflow konduktor check` says which role has it."

log = logging.getLogger(__name__)


class NotFound(ClusterError):
    """What was asked for by name does not exist."""


class ApiError(ClusterError):
    """A request failed. `status` is 0 if there was no answer."""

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
    """A write lost a race to update a ResourceQuota's usage. Nothing was written, so it is tried again."""

    @property
    def retryable(self) -> bool:
        return True


def error_from_response(
    request: str, status: int, text: str, retry_after: str, of_jobset: bool
) -> ClusterError:
    try:
        body = json.loads(text)
        message, reason, details = body["message"], body.get("reason"), body.get("details") or {}
    except (ValueError, LookupError, TypeError):
        message, reason, details = text.strip()[:500], None, {}
    # A missing object is named. A missing API is not.
    if status == HTTPStatus.NOT_FOUND and of_jobset and not details.get("name"):
        return ClusterError(NO_JOBSET_API)
    told = f"The API server answered {status} to {request}: {message}"
    # A name that is taken has the reason AlreadyExists. An apply also creates, and has other conflicts too.
    if reason == "Conflict" and (request.startswith("POST") or details.get("kind") == "resourcequotas"):
        return QuotaConflict(told, status)
    if status == HTTPStatus.FORBIDDEN and '"system:anonymous"' in message:
        # The official loader goes on without a token when an exec plugin fails.
        return ApiError(f"{told}. The kubeconfig gave no credentials.", HTTPStatus.UNAUTHORIZED)
    if "failed to create typed patch object" in message:
        # An apply of a list with one key twice. The server calls that its own fault, which would be retried.
        return ApiError(told, HTTPStatus.UNPROCESSABLE_ENTITY)
    if status == HTTPStatus.FORBIDDEN and " cannot " in message and " resource " in message:
        told = f"{told.rstrip('.')}.{ROLE_REMEDY}"
    return ApiError(told, status, int(retry_after) if retry_after.isdigit() else 0)


def retrying(retry_timeout: float, log_retries: bool = False) -> tenacity.AsyncRetrying:
    """The one retry rule: what may pass is tried again, with jitter, and no sooner than the server asks."""
    backoff = tenacity.wait_random_exponential(multiplier=0.2, max=10)

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        # The second failure, and then about one a minute.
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
