"""What the two clouds have in common."""

import json
from collections.abc import Iterator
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
    """One that has been read, so a provider's hook can use it on any thread with no call to Airflow."""

    conn_id: str
    conn_type: str
    login: str | None = None
    password: str | None = field(default=None, repr=False)
    extra: str | None = field(default=None, repr=False)
    schema: str | None = None
    host: str | None = None

    @classmethod
    def of(cls, given: Connection) -> "CloudConnection":
        return cls(given.conn_id, str(given.conn_type), given.login, given.password, given.extra)

    @property
    def extra_dejson(self) -> dict[str, Any]:
        extra: dict[str, Any] = json.loads(self.extra or "{}")
        return extra

    def __str__(self) -> str:
        return f"the connection {self.conn_id}" if self.conn_id else "the worker's own credentials"


@dataclass(frozen=True)
class StorageIdentity:
    """Who a storage connection acts as.

    Attributes:
        provider: "aws" or "gcp".
        kind: Such as "connection keys", "profile", "assumed role" or "service account key".
        name: The role, profile or account, where that is known without asking the cloud.
        expires: Whether its credentials do. Those are never copied to a pod.
    """

    provider: str
    kind: str
    name: str | None = None
    expires: bool = False

    def __str__(self) -> str:
        return f"{self.kind} ({self.name})" if self.name else self.kind


class Cloud(Protocol):
    scheme: str

    def identity(self) -> StorageIdentity: ...

    def connect(self) -> Store: ...

    def pod_access(self, policy: str) -> PodAccess:
        """With keys only if `policy` lets a pod have them."""


@contextmanager
def needing(extra: str, kind: type[KonduktorError]) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise kind(
            f"This needs Airflow's provider for {'Amazon' if extra == 'aws' else 'Google'} ({error}). "
            f"Install it wherever Airflow runs: pip install 'airflow-provider-konduktor[{extra}]'"
        ) from None


@contextmanager
def failing_as(kind: type[KonduktorError], what: str) -> Iterator[None]:
    """The clouds' libraries have no common base for their errors."""
    try:
        yield
    except KonduktorError:
        raise
    except Exception as error:
        raise kind(f"Cannot {what}: {str(error) or type(error).__name__}") from None
