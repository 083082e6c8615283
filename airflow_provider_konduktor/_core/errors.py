"""Map errors between the API server, a trigger's event and the exception that a task raises.

A task must fail with the same exception whether it waited on a worker or in the triggerer. An event can hold
only JSON, so an error travels in it as the name of its class.
"""

from airflow_provider_konduktor import exceptions
from airflow_provider_konduktor.exceptions import KonduktorError, SpecError

# These errors end the wait itself. The job or the rollout may be healthy.
WAIT_ERRORS = ("SpecError", "ClusterError")


def wait_error_name(error: KonduktorError) -> str:
    """Return the one of `WAIT_ERRORS` under which an event reports this error."""
    return "SpecError" if isinstance(error, SpecError) else "ClusterError"


def error_class(name: str) -> type[KonduktorError]:
    """Return the exception with this name. A newer triggerer may name one that this version lacks."""
    found: type[KonduktorError] = getattr(exceptions, name, exceptions.JobFailed)
    return found


def rejection(what: str, error: Exception) -> SpecError:
    """Return the error for an object that the API server finds invalid. Airflow does not retry it."""
    return SpecError(f"The cluster does not accept {what}. {error}")
