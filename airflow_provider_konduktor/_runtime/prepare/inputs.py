"""Gather what a job needs from Airflow, the cluster and the clouds, and send its files on their way."""

import base64
from dataclasses import replace

from airflow_provider_konduktor._core.kube.secrets import read_secrets
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests import registry
from airflow_provider_konduktor._core.manifests.buckets import schemes_of
from airflow_provider_konduktor._core.manifests.inputs import PodAccess, ResolvedInputs
from airflow_provider_konduktor._core.manifests.secrets import (
    ENV,
    GIT_KEY,
    GIT_SSH,
    KNOWN_HOSTS_KEY,
    inline_secrets,
    kind_of,
    named_secrets,
)
from airflow_provider_konduktor._core.plan.job import Plan
from airflow_provider_konduktor._core.spec.load import Loaded, LoadedTask
from airflow_provider_konduktor._core.spec.secrets import SECRET, check_value
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor._core.storage.git import GitLogin
from airflow_provider_konduktor._core.storage.local_files import UploadContext
from airflow_provider_konduktor._runtime.connection.buckets import Buckets
from airflow_provider_konduktor._runtime.connection.clouds.base import COPY
from airflow_provider_konduktor._runtime.connection.secret_values import fetch_secret, mask_value
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor.exceptions import SecretError

GIT_TOKEN = "GIT_TOKEN"


def resolve_inputs(
    session: Session, plan: Plan, namespace: str, storage_conn_id: str | None, log: Logger
) -> ResolvedInputs:
    """Whatever is quick to find missing comes before the uploads."""
    loaded = plan.loaded
    inputs = ResolvedInputs(values=_values(loaded))
    inputs.found = session.call(
        read_secrets, namespace, list(named_secrets(loaded)), registry.login_secret_names(loaded)
    )
    if not (isinstance(loaded, LoadedTask) and plan.local_files):
        if storage_conn_id:
            log.warning("storage_conn_id is ignored for a manifest. Give it keys with secret_envs.")
        return inputs
    storage = Buckets(storage_conn_id or session.settings.storage_conn_id, log)
    if schemes_of(loaded) or storage_conn_id:
        inputs.access = _pod_access(
            storage, loaded, session.settings.pod_credentials, bool(storage_conn_id), log
        )
    sent = plan.local_files.send(UploadContext(storage.store, log, session.check, _git_login(loaded, inputs)))
    return replace(inputs, archives=sent.archives, commit=sent.commit)


def _values(loaded: Loaded) -> dict[str, str]:
    values = {}
    for value in inline_secrets(loaded.tree.plain()):
        mask_value(value)
    for name, reference in loaded.secret_envs.items():
        if reference.kind != SECRET:
            try:
                values[name] = check_value(name, fetch_secret(reference, f"secret_envs.{name}"))
            except ValueError as error:
                raise SecretError(f"secret_envs.{name} {error}.") from None
    return values


def _pod_access(
    storage: Buckets, loaded: LoadedTask, policy: str, asked: bool, log: Logger
) -> PodAccess | None:
    """A job that does not use the connection's cloud gets its keys only if the task `asked` for them."""
    used, scheme = schemes_of(loaded), storage.scheme
    if scheme is None and policy == COPY:
        scheme = loaded.layers.bucket.scheme if loaded.layers.bucket else min(used)
    access = storage.cloud(scheme).pod_access(policy) if scheme and (asked or scheme in used) else None
    for each in sorted(used | ({access.scheme} if access else set())):
        if not (access and access.scheme == each and (access.keys or access.anonymous)):
            log.info("The pods reach %s:// as their service account.", each)
        elif access.keys:
            mask_value(access.keys[-1])
            log.info(
                "The pods reach %s:// with a copy of this identity: %s.",
                each,
                storage.cloud(each).identity(),
            )
    if access and policy == COPY and not (access.keys or access.anonymous):
        identity = storage.cloud(access.scheme).identity()
        cause = "which expires" if identity.expires else "whose key the worker does not have as a file"
        log.warning(
            "pod_credentials is copy, but nothing is copied: the identity is %s, %s.", identity, cause
        )
    return access


def _git_login(loaded: LoadedTask, inputs: ResolvedInputs) -> GitLogin:
    """From the secrets that the task names."""

    def read(name: str, key: str) -> str | None:
        value = dig(inputs.found, name, "data", key)
        return value and mask_value(base64.b64decode(value).decode(errors="replace"))

    token = key = hosts = None
    if not (loaded.task.workdir and loaded.task.workdir.url):
        return GitLogin()
    for name in loaded.task.secrets.names:
        kind = kind_of(inputs.found[name])
        token = (kind == ENV and read(name, GIT_TOKEN)) or token
        if kind == GIT_SSH:
            key, hosts = read(name, GIT_KEY), dig(inputs.found, name, "data", KNOWN_HOSTS_KEY)
    token = inputs.values.get(GIT_TOKEN) or loaded.task.secrets.values.get(GIT_TOKEN) or token
    if (reference := loaded.secret_envs.get(GIT_TOKEN)) and reference.kind == SECRET:
        token = read(reference.name, reference.key)
    known_hosts = base64.b64decode(hosts or "").decode(errors="replace")
    return GitLogin(token or loaded.task.envs.get(GIT_TOKEN), key, known_hosts)
