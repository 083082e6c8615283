"""Read a `konduktor` or `kubernetes` connection."""

import difflib
import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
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
from airflow_provider_konduktor._runtime.connection.clouds.aws import EksCluster
from airflow_provider_konduktor._runtime.connection.clouds.base import (
    AWS_TYPE,
    FROM_CONNECTION,
    GCP_TYPE,
    POD_CREDENTIALS,
    CloudConnection,
)
from airflow_provider_konduktor._runtime.connection.clouds.gcp import GkeCluster
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.provider_info import CONNECTION_FIELDS

SOURCES = (
    "kubernetes_conn_id",
    "in_cluster",
    "kube_config_path",
    "kube_config_secret",
    "kube_config",
    "eks_cluster",
    "gke_cluster",
)
LINKS = {"kubernetes_conn_id": "kubernetes", "aws_conn_id": AWS_TYPE, "gcp_conn_id": GCP_TYPE}
SWITCHES = ("in_cluster", "disable_verify_ssl")


@dataclass(frozen=True)
class Settings:
    access: CredentialSource = field(default_factory=CredentialSource)
    namespace: str | None = None
    defaults: Defaults = field(default_factory=Defaults)
    pull_secrets: tuple[str, ...] = ()
    storage_conn_id: str | None = None
    pod_credentials: str = FROM_CONNECTION
    log_store: StoreEndpoint | None = None
    grafana_url: str | None = None

    def layers(self) -> Layers:
        return load_layers(self.defaults)

    def gpu_formats(self) -> list[Format]:
        return formats_for(self.layers().last("accelerator_label"))

    async def namespace_for(self, client: Client, chosen: str | None) -> str:
        return chosen or self.namespace or await client.default_namespace()

    def installation(self, variables: Mapping[str, str] | None = None) -> InstallationSettings:
        usual = {
            "helper_image": HELPER_IMAGE,
            "rclone_image": RCLONE_IMAGE,
            "tailscale_image": TAILSCALE_IMAGE,
        }
        images = {name: conf.get("konduktor", name, fallback="") or image for name, image in usual.items()}
        return InstallationSettings(
            self.pull_secrets, variables=variables or {}, id=installation_id(), **images
        )


def installation_id() -> str | None:
    return (conf.get("konduktor", "installation_id", fallback="") or "").strip() or None


def load_settings(conn_id: str | None) -> Settings:
    def read(conn_id: str, conn_type: str) -> Connection:
        with _must_exist(conn_id, conn_type):
            return BaseHook.get_connection(conn_id)

    fields = _fields(read(conn_id, "konduktor"), ("konduktor", "kubernetes")) if conn_id is not None else {}
    return _settings(fields, read(*link) if (link := _link(fields)) else None)


async def aload_settings(conn_id: str | None) -> Settings:
    """For the triggerer, whose event loop must not block."""

    async def read(conn_id: str, conn_type: str) -> Connection:
        with _must_exist(conn_id, conn_type):
            return await BaseHook.aget_connection(conn_id)

    fields = (
        _fields(await read(conn_id, "konduktor"), ("konduktor", "kubernetes")) if conn_id is not None else {}
    )
    return _settings(fields, await read(*link) if (link := _link(fields)) else None)


def _link(fields: dict[str, Any]) -> tuple[str, str] | None:
    """The id and the type of the other connection that has the cluster's credentials."""
    return next(((fields[key], conn_type) for key, conn_type in LINKS.items() if key in fields), None)


@contextmanager
def _must_exist(conn_id: str, conn_type: str) -> Iterator[None]:
    """No fallback: Airflow reports an outage of its secrets backend like this too."""
    try:
        yield
    except AirflowNotFoundException:
        uses = (
            "the worker's own credentials" if conn_type in (AWS_TYPE, GCP_TYPE) else "the default kubeconfig"
        )
        raise ClusterError(
            f"Airflow has no connection named {conn_id}. To make one that uses {uses}: "
            f"airflow connections add {shlex.quote(conn_id)} --conn-type {conn_type}"
        ) from None


def _fields(connection: Connection, types: tuple[str, ...]) -> dict[str, Any]:
    """The fields that are set. Whatever could quietly lead to the wrong cluster is an error."""
    name = f"The connection {connection.conn_id}"
    _check_type(connection, types)
    try:
        extra = json.loads(connection.extra or "{}").items()
    except (ValueError, AttributeError):
        raise ClusterError(f"{name} has an extra that is not a JSON object.") from None
    fields = {key.removeprefix(f"extra__{connection.conn_type}__"): value for key, value in extra}
    for key in SWITCHES:
        # A connection given as a URI has only text.
        text = str(fields.get(key) or False).lower()
        if text not in ("true", "1", "yes", "false", "0", "no"):
            raise ClusterError(f"{name} has {key} set to neither true nor false.")
        fields[key] = text in ("true", "1", "yes")
    fields = {key: value for key, value in fields.items() if value}
    if connection.conn_type == "konduktor":
        _check_known(name, [*fields, *(["host"] if connection.host else [])])
    if len(sources := [key for key in SOURCES if key in fields]) > 1:
        raise ClusterError(f"{name} sets {' and '.join(sources)}. Keep one source of credentials.")
    _check_values(name, fields)
    return fields


def _check_type(connection: Connection, types: tuple[str, ...]) -> None:
    if connection.conn_type not in types:
        raise ClusterError(
            f"The connection {connection.conn_id} has the type {connection.conn_type}. "
            f"It must be {' or '.join(types)}."
        )


def _check_values(name: str, fields: dict[str, Any]) -> None:
    for link, cluster in (("aws_conn_id", "eks_cluster"), ("gcp_conn_id", "gke_cluster")):
        if link in fields and cluster not in fields:
            raise ClusterError(
                f"{name} sets {link}, which is for {cluster}. For a bucket, set storage_conn_id."
            )
    if fields.get("pod_credentials", FROM_CONNECTION) not in POD_CREDENTIALS:
        raise ClusterError(f"{name} must have one of {', '.join(POD_CREDENTIALS)} as its pod_credentials.")
    if not str(fields.get("grafana_url", "http://")).startswith(("http://", "https://")):
        raise ClusterError(f"{name} has a grafana_url that does not begin with http:// or https://.")
    if "bucket" in fields:
        try:
            fields["bucket"] = BucketUrl.parse(fields["bucket"])
        except ValueError as error:
            raise ClusterError(f"{name} has a bucket that {error}.") from None
    try:
        if place := StoreEndpoint.of(fields):
            fields["log_store"] = place
    except ValueError as error:
        raise ClusterError(f"{name} {error}.") from None


def _managed(fields: dict[str, Any], linked: Connection | None) -> EksCluster | GkeCluster | None:
    for key, conn_type, kind in (
        ("eks_cluster", AWS_TYPE, EksCluster),
        ("gke_cluster", GCP_TYPE, GkeCluster),
    ):
        if key in fields:
            if linked:
                _check_type(linked, (conn_type,))
            return kind(
                str(fields[key]).strip(),
                CloudConnection.of(linked) if linked else CloudConnection("", conn_type),
            )
    return None


def _check_known(name: str, keys: list[str]) -> None:
    for key in keys:
        if key not in CONNECTION_FIELDS:
            close = (
                ["kube_config_secret"]
                if key == "kube_config"
                else difflib.get_close_matches(key, CONNECTION_FIELDS)
            )
            remedy = (
                f"Did you mean {close[0]}?" if close else f"Its fields are {', '.join(CONNECTION_FIELDS)}."
            )
            raise ClusterError(f"{name} sets {key}, which this version does not know. {remedy}")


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
        managed=_managed(fields, linked),
    )
    pull_secrets = fields.get("image_pull_auth", ())
    if isinstance(pull_secrets, str):
        pull_secrets = pull_secrets.replace(",", " ").split()
    defaults = Defaults(fields.get("image"), fields.get("queue"), fields.get("config"), fields.get("bucket"))
    storage = fields.get("storage_conn_id"), fields.get("pod_credentials", FROM_CONNECTION)
    elsewhere = fields.get("log_store"), fields.get("grafana_url")
    return Settings(access, fields.get("namespace"), defaults, tuple(pull_secrets), *storage, *elsewhere)
