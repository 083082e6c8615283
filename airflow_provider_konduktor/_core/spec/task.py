"""The task file's top-level keys."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, PlainValidator

from airflow_provider_konduktor._core.spec import vllm
from airflow_provider_konduktor._core.spec.buckets import S3, BucketUrl
from airflow_provider_konduktor._core.spec.config import Config
from airflow_provider_konduktor._core.spec.fields import Filled, Text, Variables, takes, whole_number
from airflow_provider_konduktor._core.spec.files import FileMounts, Mount, Workdir
from airflow_provider_konduktor._core.spec.resources import Resources
from airflow_provider_konduktor._core.spec.secrets import Secrets
from airflow_provider_konduktor._core.spec.sections import Remark, Section
from airflow_provider_konduktor._core.spec.serving import DEFAULT_PORT, Serving
from airflow_provider_konduktor._core.spec.sky_service import SkyService
from airflow_provider_konduktor._core.spec.volumes import Volumes

MAX_NODES = 1024


class Experimental(Section):
    config_overrides: Config | None = Field(None, description="The older spelling of config.")


class Task(Section):
    ignored = dict.fromkeys(("inputs", "outputs"), "it serves only SkyPilot's estimate of costs") | {
        "event_callback": "use the operator's on_success_callback and on_failure_callback"
    }
    refused = {
        "managed_secrets": "are kept by a SkyPilot server. Use secrets, or the operator's secret_envs",
        "pool": "describes SkyPilot's standing workers, and each job here gets pods of its own. Remove it",
        "api_server_access": "needs a SkyPilot server, and there is none. Remove it, and launch from the DAG",
    }

    name: Filled = Field(
        description="A server's name, or the stem of a job's. For a job, by default the task id."
    )
    setup: Text = Field("", description="Shell that runs on every rank first.")
    run: Filled = Field(description="Shell that runs on every rank once all have set up.")
    num_nodes: Annotated[int, whole_number(1, MAX_NODES)] = Field(1, description="The number of ranks.")
    envs: Variables = Field({}, description="Variables. A value is the text as typed.")
    secrets: Annotated[Secrets, PlainValidator(Secrets.parse), takes("object", "array")] = Field(
        default_factory=Secrets, description="Variables that travel in a Secret, or the names of Secrets."
    )
    workdir: Workdir | None = Field(None, description="A folder that every pod gets, and starts in.")
    file_mounts: FileMounts = Field({}, description="A source for each path in the pod.")
    resources: Resources = Field(description="What each rank runs on.")
    volumes: Volumes = Field({}, description="A PersistentVolumeClaim for each path to mount one at.")
    config: Config | None = Field(None, description="Settings as in config.yaml, for this task.")
    experimental: Experimental | None = None
    serving: Serving | None = Field(None, description="Makes it a server, for KonduktorServeOperator.")
    service: SkyService | None = Field(None, description="SkyPilot's form of serving.")

    def remarks(self) -> Iterator[Remark]:
        name, saves = "KONDUKTOR_CHECKPOINT_DIR", self.resources.job_config.checkpoint_seconds
        if name in self.run and not (saves or name in self.envs):
            yield ("run",), f"uses {name}, which is set only with resources.job_config.checkpoint_seconds."

    def mounts(self, bucket: BucketUrl | None) -> list[Mount]:
        """With the workdir first. A bucket that has only a name is in the same store as `bucket`."""
        scheme = bucket.scheme if bucket else S3
        others = (each for path, entry in self.file_mounts.items() for each in entry.mounts(path, scheme))
        return [*([self.workdir.mount] if self.workdir else []), *others]

    @property
    def server(self) -> Serving | None:
        return self.serving or (self.service.as_serving() if self.service else None)

    @property
    def port(self) -> int:
        """That of a server."""
        declared = self.resources.ports[0] if len(self.resources.ports) == 1 else None
        given = self.server.ports if self.server else None
        return given or vllm.port_in(self.run) or declared or DEFAULT_PORT

    @property
    def configs(self) -> list[Config]:
        """With the one that wins last."""
        older = self.experimental and self.experimental.config_overrides
        return [each for each in (self.resources.config, older, self.config) if each]

    @property
    def completions(self) -> int:
        return self.resources.job_config.completions or self.num_nodes

    @property
    def gang_size(self) -> int:
        """How many pods work together. More completions than nodes make a queue of independent pods."""
        return self.num_nodes if self.completions == self.num_nodes else 1
