"""`workdir` and `file_mounts`: what a pod gets, and where."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from airflow_provider_konduktor._core.spec import fields
from airflow_provider_konduktor._core.spec.buckets import GS, S3, BucketUrl
from airflow_provider_konduktor._core.spec.sections import Remark, Section

WORKDIR = "/konduktor/workdir"
MAX_MOUNTS = 100
COPY = "COPY"
STORES = {"s3": S3, "gcs": GS, "gs": GS}


@dataclass(frozen=True)
class Repository:
    url: str
    ref: str | None

    def __str__(self) -> str:
        return re.sub(r"(?<=://)[^/]*@", "", self.url)


@dataclass(frozen=True)
class Mount:
    """One source and its place in the pod.

    Attributes:
        key: Where the task file gives it.
        target: A full path, or one that starts with ~.
        source: Text is a local path.
        live: The bucket, if that is mounted and not copied. A local source is then uploaded to it first.
    """

    key: tuple[str, ...]
    target: str
    source: str | BucketUrl | Repository
    live: BucketUrl | None = None


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def target_of(given: str) -> str:
    path = fields.one_line(given)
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
        raise ValueError(
            f"must list from 1 to {MAX_MOUNTS} local paths. Give each bucket an entry of its own"
        )
    names = set(map(_base_name, paths))
    if len(names) < len(paths) or names & {"", ".", "..", "~"}:
        raise ValueError("must list paths that each end in a name of their own, which is the one in the pod")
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


def _git_word(value: object) -> str:
    if not (word := fields.one_line(value).strip()) or word.startswith("-"):
        raise ValueError("is empty, or starts with -")
    return word


class Workdir(Section):
    shorthand = "source"

    source: Annotated[str | BucketUrl, PlainValidator(_source), fields.takes("string")] | None = Field(
        None, description="A local folder, or a prefix in a bucket."
    )
    url: Annotated[str, BeforeValidator(_git_word)] | None = Field(None, description="A git repository.")
    ref: Annotated[str, BeforeValidator(_git_word), fields.takes(*fields.SCALAR)] | None = Field(
        None, description="A branch, a tag or a commit. By default, the repository's HEAD."
    )

    @classmethod
    def given(cls, data: Any) -> Any:
        """A repository's address is never a folder's."""
        is_git = isinstance(data, str) and re.fullmatch(r"(https?|ssh|git)://\S+\.git/?|git@\S+:\S+", data)
        return super().given({"url": data} if is_git else data)

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if bool(self.source) == bool(self.url) or (self.ref and not self.url):
            raise ValueError("must be a path, or else the url of a git repository and perhaps a ref")
        return self

    @property
    def mount(self) -> Mount:
        return Mount(("workdir",), WORKDIR, self.source or Repository(str(self.url), self.ref))


class FileMount(Section):
    shorthand = "source"
    ignored = dict.fromkeys(("config", "type"), "the configuration decides how a bucket is mounted")

    source: (
        Annotated[
            str | BucketUrl | tuple[str, ...], PlainValidator(_sources), fields.takes("string", "array")
        ]
        | None
    ) = Field(None, description="A local path or a list of them, or an s3:// or gs:// object or prefix.")
    name: Annotated[str, BeforeValidator(_bucket_name)] | None = Field(
        None, description="A bucket that exists."
    )
    store: Annotated[str, BeforeValidator(_store)] | None = Field(None, description="s3 or gcs, for name.")
    mode: Annotated[
        Literal["COPY", "MOUNT", "MOUNT_CACHED"],
        BeforeValidator(lambda value: str(value).upper()),
        fields.takes("string"),
    ] = Field("MOUNT", description="COPY, or MOUNT for writes that reach the bucket.")
    persistent: fields.Switch = True

    @classmethod
    def given(cls, data: Any) -> Any:
        """Only the map form is a mount by default."""
        return super().given(data if isinstance(data, dict) else {"source": data, "mode": COPY})

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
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
        return not self.source or (self.mode != COPY and not isinstance(self.source, BucketUrl))

    def remarks(self) -> Iterator[Remark]:
        if self.name and not self.uses_name:
            yield ("name",), "is ignored: the pod gets the source itself, and that bucket gets nothing."
        if not self.persistent:
            yield ("persistent",), "is ignored: no bucket is ever made or deleted."

    def mounts(self, path: str, default_scheme: str) -> Iterator[Mount]:
        key, target = ("file_mounts", path), target_of(path)
        named = BucketUrl.parse(f"{self.store or default_scheme}://{self.name}") if self.uses_name else None
        bucket = self.source if isinstance(self.source, BucketUrl) else named
        live = None if self.mode == COPY else bucket
        if isinstance(self.source, tuple):
            if live:
                yield Mount(key, target, live, live)
            for each in self.source:
                name = _base_name(each)
                yield Mount(key, f"{target}/{name}", each, live and live / name)
        elif source := self.source or bucket:
            yield Mount(key, target, source, live)


def _checked_target(path: str) -> str:
    target_of(path)
    return path


def _few(given: object) -> object:
    if isinstance(given, dict) and len(given) > MAX_MOUNTS:
        raise ValueError(f"has more than the limit of {MAX_MOUNTS}")
    return given


FileMounts = Annotated[
    dict[Annotated[str, AfterValidator(_checked_target)], FileMount], BeforeValidator(_few)
]
