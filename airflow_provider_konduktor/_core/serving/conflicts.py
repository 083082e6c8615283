"""Retry a read-modify-write whose precondition failed, as client-go's RetryOnConflict does."""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import ParamSpec, TypeVar

import tenacity

from airflow_provider_konduktor._core.kube.errors import ApiError

P = ParamSpec("P")
T = TypeVar("T")
# Each conflict is a write that another writer won. Most often that is the controller, updating the status.
MAX_CONFLICTS = 40


def _is_conflict(error: BaseException) -> bool:
    return isinstance(error, ApiError) and error.status == 409 and not error.retryable


def retry_on_conflict(attempt: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[object, object, T]]:
    """Decorate a coroutine function that reads an object and then writes it under a precondition."""

    @functools.wraps(attempt)
    async def with_retries(*args: P.args, **kwargs: P.kwargs) -> T:
        # `tenacity.retry` would share its statistics between calls, which is not safe across threads.
        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_conflict),
            stop=tenacity.stop_after_attempt(MAX_CONFLICTS),
            wait=tenacity.wait_random_exponential(multiplier=0.02, max=1),
            reraise=True,
        )(attempt, *args, **kwargs)

    return with_retries
