"""Read a `konduktor` or `kubernetes` connection."""

import difflib
import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from airflow.sdk import BaseHook, Connection
from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_provider_konduktor.cluster.client import Client
from airflow_provider_konduktor.cluster.credentials import Access
from airflow_provider_konduktor.exceptions import ClusterError
from airflow_provider_konduktor.manifests.conventions import HELPER_IMAGE
from airflow_provider_konduktor.manifests.pod import Site
from airflow_provider_konduktor.provider_info import CONNECTION_FIELDS
from airflow_provider_konduktor.spec.layers import Defaults

SOURCES = ("kubernetes_conn_id", "in_cluster", "kube_config_path", "kube_config_secret", "kube_config")
SWITCHES = ("in_cluster", "disable_verify_ssl")


@dataclass(frozen=True)
class Settings:
    access: Access = field(default_factory=Access)
    namespace: str | None = None
    defaults: Defaults = field(default_factory=Defaults)
    pull_secrets: tuple[str, ...] = ()

    async def namespace_for(self, client: Client, chosen: str | None) -> str:
        return chosen or self.namespace or await client.default_namespace()

    def site(self, variables: Mapping[str, str] | None = None) -> Site:
        helper_image = conf.get("konduktor", "helper_image", fallback="") or HELPER_IMAGE
        return Site(self.pull_secrets, helper_image, variables or {}, installation_id())


def installation_id() -> str | None:
    return (conf.get("konduktor", "installation_id", fallback="") or "").strip() or None


def load_settings(conn_id: str | None) -> Settings:
    def fields_of(conn_id: str, types: tuple[str, ...]) -> dict[str, Any]:
        with _must_exist(conn_id, types[0]):
            return _fields(BaseHook.get_connection(conn_id), types)

    fields = fields_of(conn_id, ("konduktor", "kubernetes")) if conn_id is not None else {}
    linked = fields.get("kubernetes_conn_id")
    return _settings((fields_of(linked, ("kubernetes",)) if linked else {}) | fields)


async def aload_settings(conn_id: str | None) -> Settings:
    """For the triggerer, whose event loop must not block."""

    async def fields_of(conn_id: str, types: tuple[str, ...]) -> dict[str, Any]:
        with _must_exist(conn_id, types[0]):
            return _fields(await BaseHook.aget_connection(conn_id), types)

    fields = await fields_of(conn_id, ("konduktor", "kubernetes")) if conn_id is not None else {}
    linked = fields.get("kubernetes_conn_id")
    return _settings((await fields_of(linked, ("kubernetes",)) if linked else {}) | fields)


@contextmanager
def _must_exist(conn_id: str, conn_type: str) -> Iterator[None]:
    """No fallback: Airflow reports an outage of its secrets backend like this too."""
    try:
        yield
    except AirflowNotFoundException:
        raise ClusterError(
            f"Airflow has no connection named {conn_id}. To make one that uses the default kubeconfig: "
            f"airflow connections add {shlex.quote(conn_id)} --conn-type {conn_type}"
        ) from None


def _fields(connection: Connection, types: tuple[str, ...]) -> dict[str, Any]:
    """The fields that are set. Whatever could quietly lead to the wrong cluster is an error."""
    name = f"The connection {connection.conn_id}"
    if connection.conn_type not in types:
        raise ClusterError(f"{name} has the type {connection.conn_type}. It must be {' or '.join(types)}.")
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
    return fields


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


def _settings(fields: dict[str, Any]) -> Settings:
    text = fields.get("kube_config_secret") or fields.get("kube_config")
    access = Access(
        in_cluster="in_cluster" in fields,
        kube_config_path=fields.get("kube_config_path"),
        kube_config=json.dumps(text) if isinstance(text, dict) else text,
        context=fields.get("cluster_context"),
        verify_tls="disable_verify_ssl" not in fields,
    )
    pull_secrets = fields.get("image_pull_auth", ())
    if isinstance(pull_secrets, str):
        pull_secrets = pull_secrets.replace(",", " ").split()
    defaults = Defaults(fields.get("image"), fields.get("queue"), fields.get("config"))
    return Settings(access, fields.get("namespace"), defaults, tuple(pull_secrets))
