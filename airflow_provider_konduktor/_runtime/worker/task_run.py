"""This is the base class of `JobRun` and `RolloutRun`."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from datetime import timedelta
from functools import cached_property
from typing import ClassVar, Self

from airflow.sdk import exceptions

from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor._runtime.submission_record import Submission
from airflow_provider_konduktor._runtime.task import TaskHandle
from airflow_provider_konduktor._runtime.worker import stop_policy


class TaskRun(ABC):
    """A context manager for one try of a task that owns a job or a rollout.

    If the block raises, the job or the rollout is stopped, unless a later try will come to adopt it.
    """

    _not_failures: ClassVar[tuple[type[BaseException], ...]] = (exceptions.TaskDeferred,)

    def __init__(self, task: TaskHandle) -> None:
        self._task = task
        self._context = task.context
        self._log = task.log
        self._submission = Submission(task.context)
        self._stack = ExitStack()
        # Whether the job or the rollout is known to have ended, so that there is nothing to stop.
        self._has_ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._stack:
            if error and not (isinstance(error, self._not_failures) or self._has_ended):
                self._abandon(error)

    @abstractmethod
    def _abandon(self, error: BaseException) -> None:
        """Stop what the task owns if `stop_policy` says so, because the try is ending with `error`."""

    @cached_property
    def _clusters(self) -> Clusters:
        """A session opens on first use, so that an outcome is reported even if the connection is broken."""
        return self._stack.enter_context(self._task.clusters())

    @property
    def _session(self) -> Session:
        """Return the session to the cluster that the task's record names."""
        record = self._submission.record
        return self._clusters.session(record.connection if record else None)

    def _fail_if_ended_from_outside(self) -> None:
        """Raise if a person has ended the task while it was creating its job.

        A worker learns of that only at its next heartbeat, and a task that has deferred by then never would.
        """
        if reason := stop_policy.ended_from_outside(stop_policy.own_state(self._context)):
            raise exceptions.AirflowTaskTerminated(reason)


def deferral_error(error: Exception, execution_timeout: timedelta | None) -> BaseException:
    """Return the error for a failed deferral, which for a timeout is the same as on a worker."""
    if isinstance(error, exceptions.TaskDeferralTimeout):
        return exceptions.AirflowTaskTimeout(f"execution_timeout ({execution_timeout}) has passed.")
    return error
