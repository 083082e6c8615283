"""The task file's top-level keys."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from airflow_provider_konduktor.spec.config import Config
from airflow_provider_konduktor.spec.fields import Filled, Text, Variables, whole_number
from airflow_provider_konduktor.spec.resources import Resources
from airflow_provider_konduktor.spec.sections import Section
from airflow_provider_konduktor.spec.volumes import Volumes

MAX_NODES = 1024
SERVING = "describes a server, and this version runs only jobs. Deploy it some other way, or remove the key"
SECRETS = (
    "is not supported by this version. Put them in a Kubernetes Secret, and name that under "
    "config.kubernetes.pod_config, in the container's envFrom"
)


class Experimental(Section):
    config_overrides: Config | None = Field(None, description="The older spelling of config.")


class Task(Section):
    ignored = dict.fromkeys(("inputs", "outputs"), "it serves only SkyPilot's estimate of costs") | {
        "event_callback": "use the operator's on_success_callback and on_failure_callback"
    }
    refused = {
        "file_mounts": "is not supported by this version. Put local files in the workdir, fetch a bucket's "
        "in setup, or mount a PersistentVolumeClaim under volumes",
        "secrets": SECRETS,
        "managed_secrets": SECRETS,
        "service": SERVING,
        "serving": SERVING,
        "pool": "describes SkyPilot's standing workers, and each job here gets pods of its own. Remove it",
        "api_server_access": "needs a SkyPilot server, and there is none. Remove it, and launch from the DAG",
    }

    name: Filled = Field(description="The stem of the JobSet's name. By default, the task id.")
    setup: Text = Field("", description="Shell that runs on every rank first.")
    run: Filled = Field(description="Shell that runs on every rank once all have set up.")
    num_nodes: Annotated[int, whole_number(1, MAX_NODES)] = Field(1, description="The number of ranks.")
    envs: Variables = Field({}, description="Variables. A value is the text as typed.")
    workdir: Filled | None = Field(None, description="A folder that every pod gets, and starts in.")
    resources: Resources = Field(description="What each rank runs on.")
    volumes: Volumes = Field({}, description="A PersistentVolumeClaim for each path to mount one at.")
    config: Config | None = Field(None, description="Settings as in config.yaml, for this task.")
    experimental: Experimental | None = None

    @field_validator("workdir", mode="before")
    @classmethod
    def _is_local(cls, workdir: Any) -> Any:
        if isinstance(workdir, dict) and "url" in workdir:
            raise ValueError("is a git repository, which this version does not clone. Clone it in setup")
        return workdir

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
