"""Resolve the references in a `KonduktorSecretOperator`'s data, and write the values to its Secret."""

import io
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from airflow.sdk import DAG

from airflow_provider_konduktor._core.kube.secrets import write_secret
from airflow_provider_konduktor._core.manifests import secrets
from airflow_provider_konduktor._core.manifests.objects import MAX_SECRET_BYTES
from airflow_provider_konduktor._core.spec import secrets as references
from airflow_provider_konduktor._core.spec.fields import object_name
from airflow_provider_konduktor._core.storage.copying import files_under
from airflow_provider_konduktor._core.storage.local_files import allowed_path
from airflow_provider_konduktor._runtime.connection.secret_values import fetch_secret
from airflow_provider_konduktor._runtime.connection.session import open_session
from airflow_provider_konduktor._runtime.connection.settings import load_settings
from airflow_provider_konduktor._runtime.prepare.allowed_paths import allowed_paths, dag_folder
from airflow_provider_konduktor._runtime.task import TaskHandle
from airflow_provider_konduktor.exceptions import SpecError

Fetch = Callable[[references.Reference, str], str]
SOURCE_KINDS = (references.VARIABLE, references.CONNECTION, references.FILE)
TOO_LARGE = "is over the limit of a Secret, 1 MiB"


@dataclass(frozen=True)
class SecretOptions:
    """The arguments of `KonduktorSecretOperator`, and its DAG."""

    name: str
    data: Mapping[str, str | None]
    kind: str
    namespace: str | None
    dag: DAG | None


def write(options: SecretOptions, task: TaskHandle) -> dict[str, str]:
    try:
        name = object_name(options.name)
    except ValueError as error:
        raise SpecError(f"name {error}.") from None
    values = read_values(options, allowed_paths(options.dag, task.context), fetch_secret)
    with open_session(load_settings(task.conn_id)) as session:
        namespace = session.namespace(options.namespace)
        created = session.call(write_secret, namespace, name, options.kind, values)
    verb = "Made" if created else "Changed"
    task.log.info("%s the Secret %s/%s: %s.", verb, namespace, name, ", ".join(values))
    return {"name": name, "namespace": namespace}


def read_values(options: SecretOptions, allowed: list[Path] | None, fetch: Fetch) -> dict[str, bytes | None]:
    """Return the bytes for each key of the Secret, or None for a key that is to be removed."""
    if not (isinstance(options.data, Mapping) and options.data):
        raise SpecError('data must be a dict with a key, such as {"HF_TOKEN": "variable:hf_token"}.')
    values = {key: _value(options, allowed, fetch, str(key), source) for key, source in options.data.items()}
    if sum(len(value or b"") for value in values.values()) > MAX_SECRET_BYTES:
        raise SpecError(f"data {TOO_LARGE}.")
    return values


def _value(
    options: SecretOptions, allowed: list[Path] | None, fetch: Fetch, key: str, source: object
) -> bytes | None:
    kind, where = options.kind, f"data.{key}"
    is_env = kind == secrets.ENV
    if not re.fullmatch(references.SECRET_KEY, key, re.A) or (is_env and not secrets.is_variable(key)):
        what = "variable" if is_env else "file in a Secret"
        raise SpecError(f"data has a key that cannot name a {what}: {key[:20]!r}. Use letters, digits and _.")
    if kind == secrets.GIT_SSH and key not in (secrets.GIT_KEY, secrets.KNOWN_HOSTS_KEY):
        raise SpecError(
            f"A {secrets.GIT_SSH} Secret has the keys {secrets.GIT_KEY} and {secrets.KNOWN_HOSTS_KEY}, "
            f'as in {{"{secrets.GIT_KEY}": "variable:deploy_key"}}.'
        )
    if source is None:
        return None
    reference = references.Reference.parse(source, where, SOURCE_KINDS)
    is_file = reference.kind == references.FILE
    try:
        if is_file:
            path = allowed_path(reference.name, dag_folder(options.dag), allowed)
            may_zip = kind == secrets.FILES and key == secrets.ZIP_KEY
            value = _zipped(path) if may_zip and path.is_dir() else _read(path)
        else:
            value = fetch(reference, where).encode()
        if is_env:  # An editor ends a file with a line break, which would make a token invalid.
            text = value.decode(errors="surrogateescape")
            value = references.check_value(key, text.rstrip("\r\n") if is_file else text).encode()
    except IsADirectoryError:
        advice = f'Give it as the key {secrets.ZIP_KEY}, with kind="{secrets.FILES}".'
        raise SpecError(f"{where} is a folder. {advice}") from None
    except OSError as error:
        raise SpecError(f"{where} cannot be read: {error.filename}: {error.strerror}.") from None
    except ValueError as error:
        raise SpecError(f"{where} {str(error).rstrip('.')}.") from None
    return value


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        if len(data := file.read(MAX_SECRET_BYTES + 1)) > MAX_SECRET_BYTES:
            raise ValueError(TOO_LARGE)
    return data


def _zipped(folder: Path) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in files_under(folder):
            entry = zipfile.ZipInfo.from_file(path, path.relative_to(folder), strict_timestamps=False)
            archive.writestr(entry, _read(path), zipfile.ZIP_DEFLATED)
            if buffer.tell() > MAX_SECRET_BYTES:
                raise ValueError(TOO_LARGE)
    return buffer.getvalue()
