"""Find the cluster and prove who we are, with the official client's loaders."""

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

# Not on the loop's own few threads: a plugin that hangs would use them up, and a triggerer fires on them.
_in_own_thread = partial(to_thread.run_sync, abandon_on_cancel=True)


@dataclass(frozen=True)
class Endpoint:
    """What a cloud says of its cluster. `authority` is in base64, and `token` gives one that is good now."""

    server: str
    authority: str | None
    token: Callable[[], str]


@dataclass(frozen=True)
class CredentialSource:
    """Where credentials come from. With no source: the pod's own if there are any, else the kubeconfig."""

    in_cluster: bool = False
    kube_config_path: str | None = None
    kube_config: str | None = field(default=None, repr=False)
    context: str | None = None
    verify_tls: bool = True
    managed: Callable[[], Endpoint] | None = None


def load_configuration(access: CredentialSource) -> tuple[Any, str, str | None]:
    """A private `kubernetes.client.Configuration`, the namespace that goes with it, and its context."""
    from kubernetes import client, config
    from kubernetes.config import incluster_config

    configuration = client.Configuration()
    if access.managed:
        _load_endpoint(access.managed(), configuration)
        return configuration, "default", None
    unsaid = not (access.kube_config or access.kube_config_path or access.context)
    in_pod = (
        "KUBERNETES_SERVICE_HOST" in os.environ and Path(incluster_config.SERVICE_TOKEN_FILENAME).exists()
    )
    source = "the pod's service account"
    try:
        if access.in_cluster or (unsaid and in_pod):
            config.load_incluster_config(client_configuration=configuration)
            namespace, context = ACCOUNT_NAMESPACE.read_text().strip(), None
        else:
            path = access.kube_config_path or os.environ.get("KUBECONFIG") or "~/.kube/config"
            source = "the connection's kubeconfig" if access.kube_config else f"the kubeconfig {path}"
            file = io.StringIO(access.kube_config) if access.kube_config else path
            if (merged := config.kube_config.KubeConfigMerger(file).config) is None:
                raise config.ConfigException("Invalid kube-config file. No configuration found.")
            loader = config.kube_config.KubeConfigLoader(merged, access.context, config_base_path=None)
            loader.load_and_set(configuration)
            namespace = loader.current_context["context"].get("namespace")
            context = loader.current_context["name"]
    except (config.ConfigException, OSError) as error:
        raise ClusterError(f"Cannot use {source}: {error}") from None
    except (yaml.YAMLError, TypeError, ValueError, AttributeError, LookupError):
        # Their messages may quote the file, and it holds keys.
        raise ClusterError(f"Cannot use {source}: it is not a valid kubeconfig.") from None
    if not access.verify_tls:
        configuration.verify_ssl = False
    return configuration, namespace or "default", context


def _load_endpoint(endpoint: Endpoint, configuration: Any) -> None:
    from kubernetes.config.kube_config import KubeConfigLoader

    cluster = {"server": endpoint.server} | (
        {"certificate-authority-data": endpoint.authority} if endpoint.authority else {}
    )
    parts = {
        "cluster": cluster,
        "user": {"token": endpoint.token()},
        "context": {"cluster": "own", "user": "own"},
    }
    kubeconfig = {f"{kind}s": [{"name": "own", kind: part}] for kind, part in parts.items()}
    KubeConfigLoader(kubeconfig, active_context="own").load_and_set(configuration)

    def refresh(each: Any) -> None:
        # Releases of the client keep it under different keys.
        each.api_key = dict.fromkeys(each.api_key, f"Bearer {endpoint.token()}")

    configuration.refresh_api_key_hook = refresh


@dataclass(frozen=True)
class ConnectionInfo:
    """What a request needs."""

    server: str
    namespace: str
    context: str | None
    options: dict[str, Any] = field(repr=False)
    configuration: Any = field(repr=False)


class Credentials:
    """Loads in a thread, since a plugin may run, and keeps the result until the server rejects it."""

    def __init__(self, access: CredentialSource) -> None:
        self._access = access
        self._login: ConnectionInfo | None = None
        self._headers: dict[str, str] = {}
        self._ask_at = 0.0
        self._gave_up_at = -math.inf

    async def get(self) -> tuple[ConnectionInfo, dict[str, str]]:
        asked_at = time.monotonic()
        async with lock_for(self):
            # A run that hangs fails all who waited for it, or each would leave one more behind.
            if asked_at > self._gave_up_at:
                with suppress(TimeoutError):
                    async with asyncio.timeout(timings.token_timeout):
                        return await self._get()
                self._gave_up_at = time.monotonic()
        source = "The cloud" if self._access.managed else "The kubeconfig's plugin"
        raise ClusterError(f"{source} gave no token in {timings.token_timeout} s.")

    async def _get(self) -> tuple[ConnectionInfo, dict[str, str]]:
        if self._login is None:
            self._login, self._ask_at = await _in_own_thread(_log_in, self._access), 0.0
        login = self._login
        if time.monotonic() >= self._ask_at:
            settings = await _in_own_thread(login.configuration.auth_settings)
            self._headers = {s["key"]: s["value"].strip() for s in settings.values() if s["value"]}
            self._ask_at = time.monotonic() + timings.token_check_interval
        return login, self._headers

    def reject(self, login: ConnectionInfo) -> None:
        """Load afresh next time. Many requests may report the same login, and it is loaded once."""
        if self._login is login:
            self._login = None


def _log_in(access: CredentialSource) -> ConnectionInfo:
    configuration, namespace, context = load_configuration(access)
    try:
        tls = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
        if configuration.cert_file:
            tls.load_cert_chain(configuration.cert_file, configuration.key_file)
    except OSError as error:
        raise ClusterError(f"Cannot use the certificates for {configuration.host}: {error}") from None
    # Python 3.13 turns this on, and the authorities of older clusters lack what it asks for.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not configuration.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    options = {"ssl": tls, "server_hostname": configuration.tls_server_name, "proxy": _proxy(configuration)}
    return ConnectionInfo(configuration.host, namespace, context, options, configuration)


def _proxy(configuration: Any) -> str | None:
    from requests.utils import should_bypass_proxies

    host = urlsplit(configuration.host).hostname or ""
    # The client takes the environment's proxy, and leaves the exceptions to it for later.
    exempt = configuration.proxy in getproxies().values() and (
        host in ("localhost", "127.0.0.1", "::1") or should_bypass_proxies(configuration.host, None)
    )
    return None if exempt else configuration.proxy
