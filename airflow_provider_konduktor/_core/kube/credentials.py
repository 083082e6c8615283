"""Load a cluster's address and credentials with the official client's loaders, and keep the token fresh."""

import asyncio
import io
import math
import os
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

import yaml
from anyio import to_thread

from airflow_provider_konduktor._core.kube.locks import lock_for
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor.exceptions import ClusterError

ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")

# This avoids the event loop's default executor. An exec plugin that hangs would use up its few threads, and
# the triggerer needs them to send events.
_in_own_thread = partial(to_thread.run_sync, abandon_on_cancel=True)


@dataclass(frozen=True)
class ManagedEndpoint:
    """A managed cluster, as its cloud's API describes it.

    Attributes:
        authority: The CA certificate, in base64.
        token: Returns a bearer token that is currently valid.
    """

    server: str
    authority: str | None
    token: Callable[[], str]


@dataclass(frozen=True)
class CredentialSource:
    """Says where to load credentials from.

    If nothing is set, the pod's service account is used, or outside a pod the default kubeconfig.
    """

    in_cluster: bool = False
    kube_config_path: str | None = None
    kube_config: str | None = field(default=None, repr=False)
    context: str | None = None
    verify_tls: bool = True
    managed: Callable[[], ManagedEndpoint] | None = None


def load_configuration(source: CredentialSource) -> tuple[Any, str, str | None]:
    """Return a new `kubernetes.client.Configuration`, its default namespace and its kubeconfig context."""
    from kubernetes import client, config
    from kubernetes.config import incluster_config

    configuration = client.Configuration()
    if source.managed:
        _load_endpoint(source.managed(), configuration)
        return configuration, "default", None
    names_kubeconfig = source.kube_config or source.kube_config_path or source.context
    token_file = Path(incluster_config.SERVICE_TOKEN_FILENAME)
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and token_file.exists()
    description = "the pod's service account"
    try:
        if source.in_cluster or (in_pod and not names_kubeconfig):
            config.load_incluster_config(client_configuration=configuration)
            namespace, context = ACCOUNT_NAMESPACE.read_text().strip(), None
        else:
            path = source.kube_config_path or os.environ.get("KUBECONFIG") or "~/.kube/config"
            description = "the connection's kubeconfig" if source.kube_config else f"the kubeconfig {path}"
            file = io.StringIO(source.kube_config) if source.kube_config else path
            if (merged := config.kube_config.KubeConfigMerger(file).config) is None:
                raise config.ConfigException("Invalid kube-config file. No configuration found.")
            loader = config.kube_config.KubeConfigLoader(merged, source.context, config_base_path=None)
            loader.load_and_set(configuration)
            namespace = loader.current_context["context"].get("namespace")
            context = loader.current_context["name"]
    except (config.ConfigException, OSError) as error:
        raise ClusterError(f"Cannot use {description}: {error}") from None
    except (yaml.YAMLError, TypeError, ValueError, AttributeError, LookupError):
        # The messages of these errors may quote the kubeconfig, which holds private keys.
        raise ClusterError(f"Cannot use {description}: it is not a valid kubeconfig.") from None
    if not source.verify_tls:
        configuration.verify_ssl = False
    return configuration, namespace or "default", context


def _load_endpoint(endpoint: ManagedEndpoint, configuration: Any) -> None:
    from kubernetes.config.kube_config import KubeConfigLoader

    cluster = {"server": endpoint.server}
    if endpoint.authority:
        cluster["certificate-authority-data"] = endpoint.authority
    kubeconfig = {
        "clusters": [{"name": "own", "cluster": cluster}],
        "users": [{"name": "own", "user": {"token": endpoint.token()}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
    }
    KubeConfigLoader(kubeconfig, active_context="own").load_and_set(configuration)

    def refresh(current: Any) -> None:
        # Releases of the client keep the token under different keys.
        current.api_key = dict.fromkeys(current.api_key, f"Bearer {endpoint.token()}")

    configuration.refresh_api_key_hook = refresh


@dataclass(frozen=True)
class ConnectionInfo:
    """The loaded settings of a connection. `options` are aiohttp's arguments for TLS and the proxy."""

    server: str
    namespace: str
    context: str | None
    options: dict[str, Any] = field(repr=False)
    configuration: Any = field(repr=False)


class Credentials:
    """Caches a connection's settings until the API server rejects them.

    They are loaded in a thread, because loading may run an exec plugin.
    """

    def __init__(self, source: CredentialSource) -> None:
        self._source = source
        self._info: ConnectionInfo | None = None
        self._headers: dict[str, str] = {}
        self._refresh_at = 0.0
        self._timed_out_at = -math.inf

    async def get(self) -> tuple[ConnectionInfo, dict[str, str]]:
        """Return the connection's settings and the current authentication headers."""
        called_at = time.monotonic()
        async with lock_for(self):
            # A load that hangs fails every caller that waited for it. Otherwise each would leak a thread.
            if called_at > self._timed_out_at:
                with suppress(TimeoutError):
                    async with asyncio.timeout(timings.token_timeout):
                        return await self._get()
                self._timed_out_at = time.monotonic()
        description = "The cloud" if self._source.managed else "The kubeconfig's plugin"
        raise ClusterError(f"{description} gave no token in {timings.token_timeout} s.")

    async def _get(self) -> tuple[ConnectionInfo, dict[str, str]]:
        if self._info is None:
            self._info = await _in_own_thread(_load_connection, self._source)
            self._refresh_at = 0.0
        info = self._info
        if time.monotonic() >= self._refresh_at:
            settings = await _in_own_thread(info.configuration.auth_settings)
            self._headers = {s["key"]: s["value"].strip() for s in settings.values() if s["value"]}
            self._refresh_at = time.monotonic() + timings.token_check_interval
        return info, self._headers

    def reject(self, info: ConnectionInfo) -> None:
        """Make the next request reload the settings. If many requests reject the same ones, reload once."""
        if self._info is info:
            self._info = None


def _load_connection(source: CredentialSource) -> ConnectionInfo:
    configuration, namespace, context = load_configuration(source)
    try:
        tls = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
        if configuration.cert_file:
            tls.load_cert_chain(configuration.cert_file, configuration.key_file)
    except OSError as error:
        raise ClusterError(f"Cannot use the certificates for {configuration.host}: {error}") from None
    # Python 3.13 turns strict checks on, and the CA certificates of older clusters fail them.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not configuration.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    options = {"ssl": tls, "server_hostname": configuration.tls_server_name, "proxy": _proxy(configuration)}
    return ConnectionInfo(configuration.host, namespace, context, options, configuration)


def _proxy(configuration: Any) -> str | None:
    """Return the proxy to use for the API server, or None.

    The official client copies the environment's proxy, but applies NO_PROXY only when it sends a request.
    """
    from requests.utils import should_bypass_proxies

    is_local = urlsplit(configuration.host).hostname in LOCAL_HOSTS
    from_environment = configuration.proxy in getproxies().values()
    bypass = from_environment and (is_local or should_bypass_proxies(configuration.host, None))
    return None if bypass else configuration.proxy
