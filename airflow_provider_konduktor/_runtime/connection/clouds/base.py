"""Define what the code for AWS and for Google Cloud has in common."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from airflow.sdk import Connection

from airflow_provider_konduktor._core.manifests.inputs import PodAccess
from airflow_provider_konduktor._core.storage.store import Store
from airflow_provider_konduktor.exceptions import KonduktorError

AWS_TYPE, GCP_TYPE = "aws", "google_cloud_platform"
# The values of the connection's pod_credentials.
FROM_CONNECTION, COPY, SERVICE_ACCOUNT = POD_CREDENTIALS = ("connection", "copy", "service_account")


@dataclass(frozen=True)
class CloudConnection:
    """A copy of an Airflow connection, which a provider's hook can use on any thread by itself."""

    conn_id: str
    conn_type: str
    login: str | None = None
    password: str | None = field(default=None, repr=False)
    extra: str | None = field(default=None, repr=False)
    schema: str | None = None
    host: str | None = None

    @classmethod
    def of(cls, found: Connection) -> "CloudConnection":
        return cls(found.conn_id, str(found.conn_type), found.login, found.password, found.extra)

    @property
    def extra_dejson(self) -> dict[str, Any]:
        extra: dict[str, Any] = json.loads(self.extra or "{}")
        return extra

    def __str__(self) -> str:
        return f"the connection {self.conn_id}" if self.conn_id else "the worker's own credentials"


@dataclass(frozen=True)
class StorageIdentity:
    """The identity that a storage connection acts as.

    Attributes:
        provider: "aws" or "gcp".
        kind: Such as "connection keys", "profile", "assumed role" or "service account key".
        name: The role, profile or account, where that is known without asking the cloud.
        expires: Whether its credentials expire. Such credentials are never copied to a pod.
    """

    provider: str
    kind: str
    name: str | None = None
    expires: bool = False

    def __str__(self) -> str:
        return f"{self.kind} ({self.name})" if self.name else self.kind


class Cloud(Protocol):
    def identity(self) -> StorageIdentity: ...

    def connect(self) -> Store: ...

    def pod_access(self, policy: str) -> PodAccess:
        """Return how a pod reaches this cloud's buckets, with keys only if `policy` allows that."""


def check_conn_type(connection: Connection, types: Collection[str], kind: type[KonduktorError]) -> None:
    if connection.conn_type not in types:
        name, allowed = connection.conn_id, " or ".join(types)
        raise kind(f"The connection {name} has the type {connection.conn_type}. It must be {allowed}.")


@contextmanager
def requiring_extra(extra: str, kind: type[KonduktorError]) -> Iterator[None]:
    """Turn a failed import into an error of type `kind` that says which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise kind(
            f"This needs Airflow's provider for {'Amazon' if extra == 'aws' else 'Google'} ({error}). "
            f"Install it wherever Airflow runs: pip install 'airflow-provider-konduktor[{extra}]'"
        ) from None


@contextmanager
def errors_as(kind: type[KonduktorError], what: str) -> Iterator[None]:
    """Turn any other library's error into one of type `kind` that says "Cannot `what`".

    The clouds' libraries have no common base class for their errors.
    """
    try:
        yield
    except KonduktorError:
        raise
    except Exception as error:
        raise kind(f"Cannot {what}: {str(error) or type(error).__name__}") from None
