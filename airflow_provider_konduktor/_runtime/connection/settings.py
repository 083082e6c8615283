"""Read a `konduktor` or `kubernetes` connection."""

import difflib
import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from airflow.sdk import BaseHook, Connection, conf
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.credentials import CredentialSource
from airflow_provider_konduktor._core.logstore.endpoint import StoreEndpoint
from airflow_provider_konduktor._core.manifests.conventions import HELPER_IMAGE, RCLONE_IMAGE, TAILSCALE_IMAGE
from airflow_provider_konduktor._core.manifests.inputs import InstallationSettings
from airflow_provider_konduktor._core.manifests.placement.gpu_labels import Format, formats_for
from airflow_provider_konduktor._core.spec.buckets import BucketUrl
from airflow_provider_konduktor._core.spec.layers import Defaults, Layers
from airflow_provider_konduktor._core.spec.load import load_layers
from airflow_provider_konduktor._runtime.connection.clouds import base
from airflow_provider_konduktor._runtime.connection.clouds.aws import EksCluster
from airflow_provider_konduktor._runtime.connection.clouds.gcp import GkeCluster
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.provider_info import CONNECTION_FIELDS

CREDENTIAL_FIELDS = (
    "kubernetes_conn_id",
    "in_cluster",
    "kube_config_path",
    "kube_config_secret",
    "kube_config",
    "eks_cluster",
    "gke_cluster",
)
# These fields name another connection, which must have the given type.
LINKS = {"kubernetes_conn_id": "kubernetes", "aws_conn_id": base.AWS_TYPE, "gcp_conn_id": base.GCP_TYPE}
BOOLEAN_FIELDS = ("in_cluster", "disable_verify_ssl")
CLUSTER_TYPES = ("konduktor", "kubernetes")


@dataclass(frozen=True)
class Settings:
    """Everything that a connection says about its cluster and about the defaults for jobs."""

    access: CredentialSource = field(default_factory=CredentialSource)
    namespace: str | None = None
    defaults: Defaults = field(default_factory=Defaults)
    pull_secrets: tuple[str, ...] = ()
    storage_conn_id: str | None = None
    pod_credentials: str = base.FROM_CONNECTION
    log_store: StoreEndpoint | None = None
    grafana_url: str | None = None

    def layers(self) -> Layers:
        return load_layers(self.defaults)

    def gpu_formats(self) -> list[Format]:
        return formats_for(self.layers().last("accelerator_label"))

    async def namespace_for(self, client: Client, explicit: str | None) -> str:
        return explicit or self.namespace or await client.default_namespace()

    def installation(self, variables: Mapping[str, str] | None = None) -> InstallationSettings:
        return InstallationSettings(
            self.pull_secrets,
            variables=variables or {},
            id=installation_id(),
            helper_image=_setting("helper_image") or HELPER_IMAGE,
            rclone_image=_setting("rclone_image") or RCLONE_IMAGE,
            tailscale_image=_setting("tailscale_image") or TAILSCALE_IMAGE,
        )


def _setting(name: str) -> str:
    return conf.get("konduktor", name, fallback="") or ""


def installation_id() -> str | None:
    return _setting("installation_id").strip() or None


def split_address(address: str | None) -> tuple[str | None, str | None]:
    """Split a connection's id from the kubeconfig context that may follow it after an @."""
    conn_id, _, context = (address or "").partition("@")
    return (conn_id or None, context) if context else (address, None)


def with_context(settings: Settings, conn_id: str | None, context: str | None) -> Settings:
    """Return the settings for another context of the connection's kubeconfig, if the connection allows it."""
    access = settings.access
    if context in (None, access.context):
        return settings
    name = f"The connection {conn_id}" if conn_id else "The configuration"
    if access.in_cluster or access.managed:
        raise ClusterError(f"{name} has no kubeconfig, and so no context {context}.")
    # A triggerer may have another configuration file than a worker, but it has the same connections.
    allowed = settings.layers().last("allowed_contexts") if settings.defaults.config or not conn_id else None
    if allowed is None or (allowed and context not in allowed):
        where = " in its config" if conn_id else ""
        raise ClusterError(
            f"{name} does not allow the context {context}. Add it to kubernetes.allowed_contexts{where}."
        )
    return replace(settings, access=replace(access, context=context))


def load_settings(address: str | None) -> Settings:
    """Read a connection, given its id, or `<id>@<context>` for one of the contexts that it allows."""
    conn_id, context = split_address(address)

    def read(conn_id: str, conn_type: str) -> Connection:
        with _must_exist(conn_id, conn_type):
            return BaseHook.get_connection(conn_id)

    fields = {} if conn_id is None else _fields(read(conn_id, "konduktor"), CLUSTER_TYPES)
    link = _link(fields)
    return with_context(_settings(fields, read(*link) if link else None), conn_id, context)


async def aload_settings(address: str | None) -> Settings:
    """Do what `load_settings` does, without blocking the triggerer's event loop."""
    conn_id, context = split_address(address)

    async def read(conn_id: str, conn_type: str) -> Connection:
        with _must_exist(conn_id, conn_type):
            return await BaseHook.aget_connection(conn_id)

    fields = {} if conn_id is None else _fields(await read(conn_id, "konduktor"), CLUSTER_TYPES)
    link = _link(fields)
    return with_context(_settings(fields, await read(*link) if link else None), conn_id, context)


def _link(fields: dict[str, Any]) -> tuple[str, str] | None:
    """Return the id and the type of the other connection that has the cluster's credentials, if any."""
    return next(((fields[key], conn_type) for key, conn_type in LINKS.items() if key in fields), None)


@contextmanager
def _must_exist(conn_id: str, conn_type: str) -> Iterator[None]:
    """Turn a missing connection into a `ClusterError` that says how to create it.

    There is no fallback, because Airflow reports an outage of its secrets backend in the same way.
    """
    try:
        yield
    except AirflowNotFoundException:
        is_cloud = conn_type in (base.AWS_TYPE, base.GCP_TYPE)
        uses = "the worker's own credentials" if is_cloud else "the default kubeconfig"
        raise ClusterError(
            f"Airflow has no connection named {conn_id}. To make one that uses {uses}: "
            f"airflow connections add {shlex.quote(conn_id)} --conn-type {conn_type}"
        ) from None


def _fields(connection: Connection, types: tuple[str, ...]) -> dict[str, Any]:
    """Validate a connection, and return the fields that are set.

    Anything that could silently lead to the wrong cluster is an error.
    """
    name = f"The connection {connection.conn_id}"
    base.check_conn_type(connection, types, ClusterError)
    try:
        extra = json.loads(connection.extra or "{}").items()
    except (ValueError, AttributeError):
        raise ClusterError(f"{name} has an extra that is not a JSON object.") from None
    fields = {key.removeprefix(f"extra__{connection.conn_type}__"): value for key, value in extra}
    for key in BOOLEAN_FIELDS:
        # A connection given as a URI has only text.
        text = str(fields.get(key) or False).lower()
        if text not in ("true", "1", "yes", "false", "0", "no"):
            raise ClusterError(f"{name} has {key} set to neither true nor false.")
        fields[key] = text in ("true", "1", "yes")
    fields = {key: value for key, value in fields.items() if value}
    if connection.conn_type == "konduktor":
        _check_known(name, [*fields, "host"] if connection.host else [*fields])
    if len(sources := [key for key in CREDENTIAL_FIELDS if key in fields]) > 1:
        raise ClusterError(f"{name} sets {' and '.join(sources)}. Keep one source of credentials.")
    _check_values(name, fields)
    return fields


def _check_values(name: str, fields: dict[str, Any]) -> None:
    """Validate the fields' values, and replace `bucket` and `log_store` with their parsed forms."""
    for link, cluster in (("aws_conn_id", "eks_cluster"), ("gcp_conn_id", "gke_cluster")):
        if link in fields and cluster not in fields:
            raise ClusterError(
                f"{name} sets {link}, which is for {cluster}. For a bucket, set storage_conn_id."
            )
    if fields.get("pod_credentials", base.FROM_CONNECTION) not in base.POD_CREDENTIALS:
        choices = ", ".join(base.POD_CREDENTIALS)
        raise ClusterError(f"{name} must have one of {choices} as its pod_credentials.")
    if not str(fields.get("grafana_url", "http://")).startswith(("http://", "https://")):
        raise ClusterError(f"{name} has a grafana_url that does not begin with http:// or https://.")
    if "bucket" in fields:
        try:
            fields["bucket"] = BucketUrl.parse(fields["bucket"])
        except ValueError as error:
            raise ClusterError(f"{name} has a bucket that {error}.") from None
    try:
        if endpoint := StoreEndpoint.of(fields):
            fields["log_store"] = endpoint
    except ValueError as error:
        raise ClusterError(f"{name} {error}.") from None


def _managed_cluster(fields: dict[str, Any], linked: Connection | None) -> EksCluster | GkeCluster | None:
    if "eks_cluster" in fields:
        return EksCluster(str(fields["eks_cluster"]).strip(), _cloud_connection(linked, base.AWS_TYPE))
    if "gke_cluster" in fields:
        return GkeCluster(str(fields["gke_cluster"]).strip(), _cloud_connection(linked, base.GCP_TYPE))
    return None


def _cloud_connection(linked: Connection | None, conn_type: str) -> base.CloudConnection:
    if not linked:
        return base.CloudConnection("", conn_type)
    base.check_conn_type(linked, (conn_type,), ClusterError)
    return base.CloudConnection.of(linked)


def _check_known(name: str, keys: list[str]) -> None:
    for key in keys:
        if key not in CONNECTION_FIELDS:
            close = difflib.get_close_matches(key, CONNECTION_FIELDS)
            if key == "kube_config":
                close = ["kube_config_secret"]
            hint = f"Did you mean {close[0]}?" if close else f"Its fields are {', '.join(CONNECTION_FIELDS)}."
            raise ClusterError(f"{name} sets {key}, which this version does not know. {hint}")


def _settings(fields: dict[str, Any], linked: Connection | None) -> Settings:
    if linked and "kubernetes_conn_id" in fields:
        fields = _fields(linked, ("kubernetes",)) | fields
    text = fields.get("kube_config_secret") or fields.get("kube_config")
    access = CredentialSource(
        in_cluster="in_cluster" in fields,
        kube_config_path=fields.get("kube_config_path"),
        kube_config=json.dumps(text) if isinstance(text, dict) else text,
        context=fields.get("cluster_context"),
        verify_tls="disable_verify_ssl" not in fields,
        managed=_managed_cluster(fields, linked),
    )
    pull_secrets = fields.get("image_pull_auth", ())
    if isinstance(pull_secrets, str):
        pull_secrets = pull_secrets.replace(",", " ").split()
    defaults = Defaults(fields.get("image"), fields.get("queue"), fields.get("config"), fields.get("bucket"))
    return Settings(
        access,
        fields.get("namespace"),
        defaults,
        tuple(pull_secrets),
        fields.get("storage_conn_id"),
        fields.get("pod_credentials", base.FROM_CONNECTION),
        fields.get("log_store"),
        fields.get("grafana_url"),
    )
