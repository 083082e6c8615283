"""Find and read a `spec`: a path, YAML text or a dict."""

import codecs
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow_provider_konduktor.exceptions import SpecError
from airflow_provider_konduktor.spec.templates import Rendered, Templates
from airflow_provider_konduktor.spec.tree import Node
from airflow_provider_konduktor.spec.yaml_reader import read_yaml

Spec = str | os.PathLike[str] | Mapping[str, Any]
MAX_FILE_BYTES = 1 << 20


def is_yaml_text(spec: object) -> bool:
    return isinstance(spec, str) and "\n" in spec


def read_spec(spec: Spec, folder: Path, templates: Templates | None) -> tuple[Node, Path]:
    """The spec's content, and the folder that paths in it are relative to."""
    if isinstance(spec, Mapping):
        return Node.of(spec, "spec"), folder
    if not isinstance(spec, str | os.PathLike):
        raise SpecError(f"spec must be a path, YAML text or a dict, not {type(spec).__name__}.")
    if is_yaml_text(spec):
        name, data = "spec", str(spec).encode(errors="surrogatepass")
    else:
        name, path = os.fspath(spec), folder / os.path.expanduser(spec)  # noqa: PTH111
        data, folder = _read_file(path, name), path.parent
    if len(data) > MAX_FILE_BYTES:
        raise SpecError(f"{name}: the task file is over the limit of 1 MiB. Move long text into the workdir.")
    text = _decode(data, name).replace("\r\n", "\n").replace("\r", "\n")
    return read_yaml(templates.document(text, name) if templates else Rendered(text), name), folder


def _read_file(path: Path, name: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        hint = " To pass YAML text as spec, give it a line break." if ": " in name else ""
        cause = getattr(error, "strerror", error)
        raise SpecError(f"{name}: cannot read the task file {path}: {cause}.{hint}") from None


def _decode(data: bytes, name: str) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{name}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text[:4]:
        raise SpecError(f"{name}:1: this is not UTF-8 text. Save the file as UTF-8.")
    return text
