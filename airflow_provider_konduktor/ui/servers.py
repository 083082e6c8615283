"""Present a Deployment for the pages' templates."""

from dataclasses import dataclass, field

from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.manifests.conventions import gpus_of, pod_specs
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary
from airflow_provider_konduktor._core.serving.state import DeploymentState
from airflow_provider_konduktor._core.serving.versions import ServerVersion


@dataclass(frozen=True)
class Server:
    state: DeploymentState
    summary: DeploymentSummary
    dag_id: str | None
    versions: list[ServerVersion] = field(default_factory=list)

    @property
    def status(self) -> str:
        if self.state.is_terminating:
            return "Stopping"
        if self.state.rolled_out:
            return "Serving" if self.state.replicas else "Scaled to 0"
        return "Rolling out" if self.state.history.in_progress else "Not ready"

    @property
    def last_failure(self) -> str | None:
        """Return why the last rollout failed, or None if it did not."""
        history = self.state.history
        last = max(history.verdicts, key=lambda result: result.at, default=None)
        return last.failure if last and not history.in_progress else None

    @property
    def gpus(self) -> int:
        return self.state.replicas * gpus_of(pod_specs(self.state.deployment)[0])

    @property
    def created_at(self) -> float:
        return parse_time(self.state.deployment["metadata"]["creationTimestamp"])
