"""Where configuration comes from, and in which order."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from airflow_provider_konduktor._core.spec.buckets import BucketUrl
from airflow_provider_konduktor._core.spec.config import TTL_SECONDS, Config, Kubernetes
from airflow_provider_konduktor._core.spec.files import is_within
from airflow_provider_konduktor._core.spec.source import Excerpt, clean_text, read_file
from airflow_provider_konduktor._core.spec.tree import Node, dig
from airflow_provider_konduktor._core.spec.yaml_reader import Parsed
from airflow_provider_konduktor.exceptions import SpecError

T = TypeVar("T")
USUAL_PLACE = "~/.konduktor/config.yaml"
OF_THE_CONNECTION = "the connection's config"


@dataclass(frozen=True)
class Defaults:
    """What the connection gives a task. `config` is text or a dict, and stands in for the file."""

    image: str | None = None
    queue: str | None = None
    config: object = field(default=None, repr=False)
    bucket: BucketUrl | None = None


def read_config(given: object) -> Parsed:
    """The first that there is of the connection's config, $KONDUKTOR_CONFIG and the usual file."""
    if isinstance(given, Mapping):
        return Parsed([Node.of(given, OF_THE_CONNECTION)])
    if given:
        parsed = Excerpt(None, clean_text(str(given), OF_THE_CONNECTION)).parse(name=OF_THE_CONNECTION)
    elif named := os.environ.get("KONDUKTOR_CONFIG"):
        parsed = read_file(named, Path.cwd(), "KONDUKTOR_CONFIG's file").parse()
    elif os.path.exists(os.path.expanduser(USUAL_PLACE)):  # noqa: PTH110, PTH111
        parsed = read_file(USUAL_PLACE, Path.cwd(), "the configuration").parse()
    else:
        return Parsed()
    if parsed.documents[1:]:
        raise SpecError(f"{parsed.documents[1].place}: a second YAML document. The configuration is one.")
    return parsed


@dataclass(frozen=True)
class Layers:
    """The configurations that apply to a job. A later one wins. A key is one of `kubernetes`."""

    configs: tuple[Config, ...] = ()
    # How many come from the connection or the configuration file, and not from the task.
    inherited: int = 0

    @property
    def own(self) -> "Layers":
        return Layers(self.configs[self.inherited :])

    @property
    def each(self) -> list[Kubernetes]:
        return [config.kubernetes for config in self.configs]

    @property
    def bucket(self) -> BucketUrl | None:
        return _last(config.jobs.bucket for config in self.configs)

    @property
    def ssh(self) -> bool:
        return bool(_last(config.ssh.enable for config in self.configs))

    @property
    def tailscale_secret(self) -> str | None:
        return _last(config.tailscale.secret_name for config in self.configs)

    def bucket_volume(self, url: BucketUrl) -> tuple[dict[str, Any], str] | None:
        """The source of the volume that comes closest to `url`, and the path of `url` in it."""
        volumes = {prefix: source for each in self.each for prefix, source in each.bucket_volumes.items()}
        if prefix := max((each for each in volumes if is_within(str(url), each)), key=len, default=None):
            return volumes[prefix], url.key if prefix.endswith("/") else str(url)[len(prefix) + 1 :]
        return None

    def all(self, key: str, *path: str) -> list[Any]:
        found = (dig(getattr(layer, key), *path) for layer in self.each)
        return [value for value in found if value is not None]

    def last(self, key: str, *path: str) -> Any:
        return _last(self.all(key, *path))

    @property
    def queue_timeout(self) -> int | None:
        seconds: int | None = self.last("provision_timeout")
        return None if seconds == -1 else seconds

    def ttl(self, asked: int = 0) -> int:
        """Never shorter than ours, or an outage of Airflow could lose the job's outcome."""
        return max(TTL_SECONDS, asked, self.last("jobset_config", "spec", "ttlSecondsAfterFinished") or 0)


def _last(values: Iterable[T | None]) -> T | None:
    return next((each for each in reversed(list(values)) if each is not None), None)
