"""These models describe `workdir` and `file_mounts`, which say what files a pod gets and where."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from airflow_provider_konduktor._core.spec import fields
from airflow_provider_konduktor._core.spec.buckets import GS, S3, BucketUrl
from airflow_provider_konduktor._core.spec.fields import accepts
from airflow_provider_konduktor._core.spec.sections import Issue, Section

WORKDIR = "/konduktor/workdir"
MAX_MOUNTS = 100
COPY = "COPY"
STORES = {"s3": S3, "gcs": GS, "gs": GS}


@dataclass(frozen=True)
class Repository:
    """A git repository and a ref, which prints as its URL without credentials."""

    url: str
    ref: str | None

    def __str__(self) -> str:
        return re.sub(r"(?<=://)[^/]*@", "", self.url)


@dataclass(frozen=True)
class Mount:
    """One source of files and its path in the pod.

    Attributes:
        key: The path of the entry in the task file, for error messages.
        target: An absolute path, or one that starts with ~.
        source: Where the files come from. A string is a local path.
        mounted: The bucket to mount, or None for a copy. A local source is uploaded to it first.
    """

    key: tuple[str, ...]
    target: str
    source: str | BucketUrl | Repository
    mounted: BucketUrl | None = None


def is_within(path: str, folder: str) -> bool:
    """Return whether `path` is `folder` or lies under it."""
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def resolve_target(key: str) -> str:
    """Validate a key of `file_mounts`, and return it as an absolute path or one that starts with ~."""
    path = fields.one_line(key)
    if "://" in path:
        raise ValueError("is a URL. Put the path in the pod first, and its source after the colon")
    if path.endswith("/") and path.strip("/"):
        raise ValueError("ends in /. Remove that, and for a file add its name")
    if not path or ":" in path or ".." in path.split("/") or re.match("~[^/]", path):
        raise ValueError("is not a path in the pod. Give one such as /data, ~/data or data")
    path = re.sub(r"^~/(sky|konduktor)_workdir(?=/|$)", WORKDIR, posixpath.normpath(path))
    if path.startswith("~"):
        return path
    path = "/" + posixpath.normpath(posixpath.join(WORKDIR, path)).lstrip("/")
    if path == "/" or (is_within(path, "/konduktor") and not is_within(path, WORKDIR)):
        raise ValueError("is where the pod keeps its own files. Choose another path")
    return path


def _source(value: object) -> str | BucketUrl:
    if not (source := fields.one_line(value)).strip():
        raise ValueError("is empty")
    return BucketUrl.parse(source) if "://" in source else source


def _sources(value: object) -> str | BucketUrl | tuple[str, ...]:
    if not isinstance(value, list):
        return _source(value)
    paths = tuple(path for path in map(_source, value[: MAX_MOUNTS + 1]) if isinstance(path, str))
    if not value or len(paths) < len(value):
        raise ValueError(f"must list from 1 to {MAX_MOUNTS} local paths. Give each bucket its own entry")
    names = set(map(_base_name, paths))
    if len(names) < len(paths) or names & {"", ".", "..", "~"}:
        raise ValueError("must list paths that each end in a distinct name, which the pod will use")
    return paths


def _base_name(path: str) -> str:
    return posixpath.basename(posixpath.normpath(path))


def _store(value: object) -> str:
    if (store := STORES.get(str(value).lower())) is None:
        raise ValueError(f'is "{value}". Give s3 or gcs. A store that speaks S3 is s3, with an endpoint_url')
    return store


def _bucket_name(value: object) -> str:
    if "://" in (name := fields.text(value)):
        raise ValueError("is a URL. Give it as the source")
    return str(BucketUrl.parse(f"{S3}://{name}")).removeprefix(f"{S3}://")


def _git_argument(value: object) -> str:
    if not (word := fields.one_line(value).strip()) or word.startswith("-"):
        raise ValueError("is empty, or starts with -")
    return word


Sources = Annotated[str | BucketUrl | tuple[str, ...], PlainValidator(_sources), accepts("string", "array")]


class Workdir(Section):
    shorthand = "source"

    source: Annotated[str | BucketUrl, PlainValidator(_source), accepts("string")] | None = Field(
        None, description="A local folder, or a prefix in a bucket."
    )
    url: Annotated[str, BeforeValidator(_git_argument)] | None = Field(None, description="A git repository.")
    ref: Annotated[str, BeforeValidator(_git_argument), accepts(*fields.SCALAR)] | None = Field(
        None, description="A branch, a tag or a commit. By default, the repository's HEAD."
    )

    @classmethod
    def normalize(cls, data: Any) -> Any:
        """Treat a string that looks like a git URL as `url`, because it cannot be a folder."""
        is_git = isinstance(data, str) and re.fullmatch(r"(https?|ssh|git)://\S+\.git/?|git@\S+:\S+", data)
        return super().normalize({"url": data} if is_git else data)

    @model_validator(mode="after")
    def _check_source_or_url(self) -> Self:
        if bool(self.source) == bool(self.url) or (self.ref and not self.url):
            raise ValueError("must be a path, or else the url of a git repository and perhaps a ref")
        return self

    @property
    def mount(self) -> Mount:
        return Mount(("workdir",), WORKDIR, self.source or Repository(str(self.url), self.ref))


class FileMount(Section):
    shorthand = "source"
    ignored = dict.fromkeys(("config", "type"), "the configuration decides how a bucket is mounted")

    source: Sources | None = Field(None, description="A local path, a list of them, or s3:// or gs://.")
    name: Annotated[str, BeforeValidator(_bucket_name)] | None = Field(None, description="A bucket's name.")
    store: Annotated[str, BeforeValidator(_store)] | None = Field(None, description="s3 or gcs, for name.")
    mode: Annotated[
        Literal["COPY", "MOUNT", "MOUNT_CACHED"],
        BeforeValidator(lambda value: str(value).upper()),
        accepts("string"),
    ] = Field("MOUNT", description="COPY, or MOUNT for writes that reach the bucket.")
    persistent: fields.Boolean = True

    @classmethod
    def normalize(cls, data: Any) -> Any:
        """Expand a bare source to a copy, because only the map form defaults to a mount."""
        return super().normalize(data if isinstance(data, dict) else {"source": data, "mode": COPY})

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not (self.source or self.name):
            raise ValueError("needs a source, or the name of a bucket")
        if isinstance(self.source, BucketUrl):
            if self.store not in (None, self.source.scheme):
                raise ValueError(f"has a store that is not that of {self.source}. Remove it")
        elif self.mode != COPY and not self.name:
            raise ValueError("would be mounted, and only a bucket can be. Add mode: COPY, or a bucket's name")
        return self

    @property
    def uses_name(self) -> bool:
        """Return whether the bucket in `name` is used, as the source or as the place to upload it to."""
        return not self.source or (self.mode != COPY and not isinstance(self.source, BucketUrl))

    def own_warnings(self) -> Iterator[Issue]:
        if self.name and not self.uses_name:
            yield ("name",), "is ignored: the pod gets the source itself, and that bucket gets nothing."
        if not self.persistent:
            yield ("persistent",), "is ignored: no bucket is ever made or deleted."

    def mounts(self, path: str, default_scheme: str) -> Iterator[Mount]:
        """Yield the mounts for this entry, whose key under `file_mounts` is `path`."""
        key = ("file_mounts", path)
        target = resolve_target(path)
        named = BucketUrl.parse(f"{self.store or default_scheme}://{self.name}") if self.uses_name else None
        bucket = self.source if isinstance(self.source, BucketUrl) else named
        mounted = None if self.mode == COPY else bucket
        if isinstance(self.source, tuple):
            if mounted:
                yield Mount(key, target, mounted, mounted)
            for each in self.source:
                name = _base_name(each)
                yield Mount(key, f"{target}/{name}", each, mounted and mounted / name)
        elif source := self.source or bucket:
            yield Mount(key, target, source, mounted)


def _checked_target(path: str) -> str:
    resolve_target(path)
    return path


def _check_mount_count(entries: object) -> object:
    if isinstance(entries, dict) and len(entries) > MAX_MOUNTS:
        raise ValueError(f"has more than the limit of {MAX_MOUNTS}")
    return entries


TargetPath = Annotated[str, AfterValidator(_checked_target)]
FileMounts = Annotated[dict[TargetPath, FileMount], BeforeValidator(_check_mount_count)]
