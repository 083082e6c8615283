"""The task file's keys."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationInfo, field_validator, model_validator

from airflow_provider_konduktor.spec.accelerators import Accelerators
from airflow_provider_konduktor.spec.fields import Filled, Image, Labels, Text, Variables, whole_number
from airflow_provider_konduktor.spec.quantities import Cpus, Memory

MAX_NODES = 1024
MAX_COMPLETIONS = 100_000
MAX_SECONDS = 10**9
TIME_LIMIT_LABEL = "maxRunDurationSeconds"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    # Keys of Konduktor's or SkyPilot's. They are refused by name, not mistaken for misspellings.
    unsupported: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = (*cls.model_fields, *cls.unsupported)
        return {key: value for key, value in data.items() if value is not None or key not in known}


class JobConfig(Section):
    max_restarts: Annotated[int, whole_number(0, 10_000)] = 0
    max_disruptions: Annotated[int, whole_number(0, 10_000)] = 20
    completions: Annotated[int, whole_number(1, MAX_COMPLETIONS)] | None = None
    grace_seconds: Annotated[int, whole_number(1, MAX_SECONDS)] = 300
    setup_seconds: Annotated[int, whole_number(1, MAX_SECONDS)] = 3600
    stall_seconds: Annotated[int, whole_number(1, MAX_SECONDS)] | None = None


class Resources(Section):
    unsupported = (
        *("accelerator_args", "any_of", "autostop", "cloud", "disk_size", "disk_tier", "ephemeral_storage"),
        *("infra", "instance_type", "job_recovery", "local_disk", "max_hourly_cost", "network_tier"),
        *("ordered", "ports", "priority", "priority_class", "region", "use_spot", "zone"),
    )

    cpus: Annotated[Cpus, PlainValidator(Cpus.parse)] | None = None
    accelerators: Annotated[Accelerators, PlainValidator(Accelerators.parse)] | None = None
    memory: Annotated[Memory, PlainValidator(Memory.parse)] | None = None
    image_id: Image
    labels: Labels = {}
    job_config: JobConfig = JobConfig()

    @field_validator("memory")
    @classmethod
    def _per_cpu_needs_cpus(cls, memory: Memory, info: ValidationInfo) -> Memory:
        # A key that failed its own check is absent, and has its own message.
        if memory.per_cpu and all(info.data.get(key, True) is None for key in ("cpus", "accelerators")):
            raise ValueError("is given for each CPU, so resources.cpus is needed too")
        return memory

    @field_validator("labels")
    @classmethod
    def _time_limit_is_seconds(cls, labels: dict[str, str]) -> dict[str, str]:
        limit = labels.get(TIME_LIMIT_LABEL, "1")
        if not (limit.isdigit() and 0 < int(limit) <= MAX_SECONDS):
            raise ValueError(f'has "{limit}" as {TIME_LIMIT_LABEL}. Give a number of seconds above 0')
        return labels

    @property
    def time_limit(self) -> int | None:
        return int(self.labels.get(TIME_LIMIT_LABEL, 0)) or None


class Task(Section):
    unsupported = (
        *("api_server_access", "config", "event_callback", "experimental", "file_mounts", "inputs"),
        *("managed_secrets", "outputs", "pool", "secrets", "service", "serving", "volumes"),
    )

    name: Filled
    setup: Text = ""
    run: Filled
    num_nodes: Annotated[int, whole_number(1, MAX_NODES)] = 1
    envs: Variables = {}
    workdir: Filled | None = None
    resources: Resources

    @property
    def completions(self) -> int:
        return self.resources.job_config.completions or self.num_nodes

    @property
    def gang_size(self) -> int:
        """How many pods work together. More completions than nodes make a queue of independent pods."""
        return self.num_nodes if self.completions == self.num_nodes else 1
