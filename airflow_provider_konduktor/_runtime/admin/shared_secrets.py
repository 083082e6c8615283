"""From a KonduktorSecretOperator's references to the keys of its Secret."""

import io
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from airflow.sdk import DAG

from airflow_provider_konduktor._core.kube.secrets import write_secret
from airflow_provider_konduktor._core.manifests.objects import MAX_SECRET_BYTES
from airflow_provider_konduktor._core.manifests.secrets import (
    ENV,
    FILES,
    GIT_KEY,
    GIT_SSH,
    KNOWN_HOSTS_KEY,
    ZIP_KEY,
    is_variable,
)
from airflow_provider_konduktor._core.spec.fields import object_name
from airflow_provider_konduktor._core.spec.secrets import (
    CONNECTION,
    FILE,
    SECRET_KEY,
    VARIABLE,
    Reference,
    check_value,
)
from airflow_provider_konduktor._core.storage.copying import files_under
from airflow_provider_konduktor._core.storage.local_files import allowed_path
from airflow_provider_konduktor._runtime.connection.secret_values import fetch_secret
from airflow_provider_konduktor._runtime.connection.session import open_session
from airflow_provider_konduktor._runtime.connection.settings import load_settings
from airflow_provider_konduktor._runtime.prepare.allowed_paths import allowed_paths, dag_folder
from airflow_provider_konduktor._runtime.task import TaskHandle
from airflow_provider_konduktor.exceptions import SpecError

Fetch = Callable[[Reference, str], str]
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
    values = values_of(options, allowed_paths(options.dag, task.context), fetch_secret)
    with open_session(load_settings(task.conn_id)) as session:
        namespace = session.namespace(options.namespace)
        made = session.call(write_secret, namespace, name, options.kind, values)
    task.log.info(
        "%s the Secret %s/%s: %s.", "Made" if made else "Changed", namespace, name, ", ".join(values)
    )
    return {"name": name, "namespace": namespace}


def values_of(options: SecretOptions, allowed: list[Path] | None, get: Fetch) -> dict[str, bytes | None]:
    if not (isinstance(options.data, Mapping) and options.data):
        raise SpecError('data must be a dict with a key, such as {"HF_TOKEN": "variable:hf_token"}.')
    values = {key: _value(options, allowed, get, str(key), given) for key, given in options.data.items()}
    if sum(len(each or b"") for each in values.values()) > MAX_SECRET_BYTES:
        raise SpecError(f"data {TOO_LARGE}.")
    return values


def _value(
    options: SecretOptions, allowed: list[Path] | None, get: Fetch, key: str, given: object
) -> bytes | None:
    kind, where = options.kind, f"data.{key}"
    if not re.fullmatch(SECRET_KEY, key, re.A) or (kind == ENV and not is_variable(key)):
        what = "variable" if kind == ENV else "file in a Secret"
        raise SpecError(f"data has a key that cannot name a {what}: {key[:20]!r}. Use letters, digits and _.")
    if kind == GIT_SSH and key not in (GIT_KEY, KNOWN_HOSTS_KEY):
        raise SpecError(
            f"A {GIT_SSH} Secret has the keys {GIT_KEY} and {KNOWN_HOSTS_KEY}, "
            f'as in {{"{GIT_KEY}": "variable:deploy_key"}}.'
        )
    if given is None:
        return None
    reference = Reference.parse(given, where, (VARIABLE, CONNECTION, FILE))
    try:
        if reference.kind == FILE:
            path = allowed_path(reference.name, dag_folder(options.dag), allowed)
            value = _zipped(path) if kind == FILES and key == ZIP_KEY and path.is_dir() else _read(path)
        else:
            value = get(reference, where).encode()
        if kind == ENV:  # An editor ends a file with a line break, which would spoil a token.
            text = value.decode(errors="surrogateescape")
            value = check_value(key, text.rstrip("\r\n") if reference.kind == FILE else text).encode()
    except IsADirectoryError:
        raise SpecError(f'{where} is a folder. Give it as the key {ZIP_KEY}, with kind="{FILES}".') from None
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
            archive.writestr(
                zipfile.ZipInfo.from_file(path, path.relative_to(folder), strict_timestamps=False),
                _read(path),
                zipfile.ZIP_DEFLATED,
            )
            if buffer.tell() > MAX_SECRET_BYTES:
                raise ValueError(TOO_LARGE)
    return buffer.getvalue()
