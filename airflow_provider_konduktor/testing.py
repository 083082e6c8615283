"""Test a DAG with no cluster. See docs/testing.md."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any
from unittest.mock import patch

from airflow.sdk import DAG, Context, XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator

from airflow_provider_konduktor.cluster.credentials import Credentials
from airflow_provider_konduktor.exceptions import ClusterError, JobFailed, SpecError
from airflow_provider_konduktor.jobs.outcome import COMPLETED, Failure, JobRef, JobSummary
from airflow_provider_konduktor.jobs.plan import new_token
from airflow_provider_konduktor.jobs.ranks import groups_of
from airflow_provider_konduktor.manifests import conventions
from airflow_provider_konduktor.manifests.identity import OUTPUT_ANNOTATION
from airflow_provider_konduktor.manifests.supplies import PLACEHOLDER
from airflow_provider_konduktor.operators.base import SpecOperator
from airflow_provider_konduktor.operators.launch import KonduktorLaunchOperator
from airflow_provider_konduktor.operators.planning import origin_of, plan_run
from airflow_provider_konduktor.operators.preview import draft_of, settings_if_any
from airflow_provider_konduktor.operators.serve import KonduktorServeOperator
from airflow_provider_konduktor.reporting import fail_with, publish, returned, tell_outlets
from airflow_provider_konduktor.sensors.jobset import JobSetSensor
from airflow_provider_konduktor.serving.outcome import DeploymentSummary
from airflow_provider_konduktor.serving.scores import checked_metadata


@dataclass(frozen=True)
class Rendered:
    """What a task would create. `objects` are as `render()` gives them."""

    objects: list[dict[str, Any]] = field(repr=False)
    warnings: list[str]

    @property
    def pod(self) -> dict[str, Any]:
        """The spec of its pods. For a manifest with several kinds of them, the first."""
        return conventions.pod_specs(self.objects[-1])[0]

    @property
    def image(self) -> str:
        return str(self.pod["containers"][0]["image"])

    @property
    def envs(self) -> dict[str, str]:
        """The variables that are plain text, as the pod would see them."""
        entries = self.pod["containers"][0].get("env", ())
        return {each["name"]: each["value"].replace("$$", "$") for each in entries if "value" in each}

    @property
    def num_nodes(self) -> int:
        """The pods of a job that run at once, or a server's first count of replicas."""
        return sum(count for count, _ in self._pods)

    @property
    def gpus(self) -> int:
        """Of all those pods together."""
        return sum(count * conventions.gpus_of(spec) for count, spec in self._pods)

    @property
    def _pods(self) -> list[tuple[int, dict[str, Any]]]:
        if (item := self.objects[-1])["kind"] == "JobSet":
            return [(group.pods_at_once, group.pod_spec) for group in groups_of(item).values()]
        return [(item["spec"].get("replicas", 1), self.pod)]


def render_dag(dag: DAG, context: Mapping[str, Any] | None = None) -> dict[str, Rendered]:
    """Check every launch, server and @task.konduktor of a DAG, as `dry_run` does for one.

    Args:
        dag: The DAG.
        context: Names for Jinja, such as `{"params": {"nodes": 4}}`. Other params keep their defaults.

    Returns:
        By task id. Each instance of a mapped task is there as `train[0]`, `train[1]` and so on.

    Raises:
        SpecError: With the problems of all its tasks.
    """
    found, problems = {}, []
    for task in dag.tasks:
        for label, operator in _instances(task):
            try:
                draft, _ = draft_of(operator, context or {})
                found[label] = Rendered(draft.objects, draft.warnings)
            except SpecError as error:
                problems.append(f"{dag.dag_id}.{label}: {error}")
    if problems:
        raise SpecError("\n".join(problems))
    return found


def _instances(task: Any) -> Iterator[tuple[str, SpecOperator]]:
    if isinstance(task, SpecOperator):
        yield task.task_id, task
    elif isinstance(task, MappedOperator) and issubclass(task.operator_class, SpecOperator):
        decorated = hasattr(task, "op_kwargs_expand_input")
        for index, kwargs in enumerate(_expanded(task._get_specified_expand_input().value)):
            if kwargs is not None:
                operator: Any = task.unmap({"op_kwargs": kwargs} if decorated else kwargs)
                yield f"{task.task_id}[{index}]", operator


def _expanded(given: Any) -> list[dict[str, Any] | None]:
    """A list that only a run knows counts as one placeholder. None is a whole set of such arguments."""
    if not isinstance(given, Mapping):
        listed = [given] if isinstance(given, XComArg) else given
        return [None if isinstance(each, XComArg) else dict(each) for each in listed]
    choices = (
        [PLACEHOLDER] if isinstance(each, XComArg) else each.items() if isinstance(each, Mapping) else each
        for each in given.values()
    )
    return [dict(zip(given, values, strict=True)) for values in product(*choices)]


@contextmanager
def fake_cluster(results: Mapping[str, Any] | None = None) -> Iterator[dict[str, Rendered]]:
    """In this block, as under `dag.test()`, a job is checked and rendered, and ends at once without running.

    Args:
        results: By task id, the job's result, or an exception for its task to raise, or a function that
            takes the `Rendered` and gives either.

    Yields:
        A dict that fills with what the tasks rendered, by the same keys as `render_dag`'s.
    """
    fake = _FakeCluster(results or {})
    executes = {
        KonduktorLaunchOperator: fake.launch,
        KonduktorServeOperator: fake.serve,
        JobSetSensor: fake.sense,
    }
    with ExitStack() as stack:
        for kind, execute in executes.items():
            stack.enter_context(patch.object(kind, "execute", _as_method(execute)))
        refusal = ClusterError(
            "fake_cluster() stands in for launches, servers and JobSetSensor, and for nothing else."
        )
        stack.enter_context(patch.object(Credentials, "get", side_effect=refusal))
        yield fake.rendered


def _as_method(function: Any) -> Any:
    return lambda operator, context, **_: function(operator, context)


class _FakeCluster:
    def __init__(self, results: Mapping[str, Any]) -> None:
        self.rendered: dict[str, Rendered] = {}
        self._results = results
        self._detached: dict[str, tuple[JobSummary, Any]] = {}

    def launch(self, operator: KonduktorLaunchOperator, context: Context) -> Any:
        rendered, result = self._render(operator, context)
        metadata = rendered.objects[-1]["metadata"]
        ref, output = (
            JobRef(metadata["name"], metadata["namespace"], new_token()),
            metadata.get("annotations", {}).get(OUTPUT_ANNOTATION),
        )
        job = JobSummary(
            ref.name, ref.namespace, ref.uid, COMPLETED, rendered.num_nodes, 0, 0, 0, 0, None, output
        )
        if operator.wait_for_completion:
            return operator._hand_on(context, _ended(context, job, result))
        self._detached[ref.name] = job, result
        return operator._hand_on(context, asdict(ref))

    def sense(self, sensor: JobSetSensor, context: Context) -> Any:
        other = JobSummary(sensor.name, sensor.namespace or "default", sensor.uid, COMPLETED)
        job, result = self._detached.get(sensor.name, (other, None))
        return publish(sensor.log, context, _ended(context, job, self._results.get(sensor.task_id, result)))

    def serve(self, operator: KonduktorServeOperator, context: Context) -> Any:
        rendered, result = self._render(operator, context)
        if isinstance(result, BaseException):
            raise result
        name, namespace = (rendered.objects[-1]["metadata"][key] for key in ("name", "namespace"))
        ports = [each["spec"]["ports"][0]["port"] for each in rendered.objects if each["kind"] == "Service"]
        endpoint = f"http://{name}.{namespace}.svc:{ports[0]}" if ports else None
        metadata = checked_metadata(operator.metadata, operator.only_if_better or {})
        tell_outlets(
            context,
            served := returned(DeploymentSummary(name, namespace, endpoint, 1, rendered.num_nodes, metadata)),
        )
        return served

    def _render(self, operator: SpecOperator, context: Context) -> tuple[Rendered, Any]:
        settings, _ = settings_if_any(operator.konduktor_conn_id)
        plan, ti = plan_run(operator, context, settings), context["ti"]
        namespace = operator.namespace or plan.namespace or settings.namespace or "default"
        draft = plan.draft(plan.identity(new_token(), namespace, origin_of(context)))
        label = ti.task_id if ti.map_index in (None, -1) else f"{ti.task_id}[{ti.map_index}]"
        rendered = self.rendered[label] = Rendered(draft.objects, draft.warnings)
        result = self._results.get(label, self._results.get(ti.task_id))
        return rendered, result(rendered) if callable(result) else result


def _ended(context: Context, job: JobSummary, result: Any) -> dict[str, Any]:
    if isinstance(result, JobFailed):
        failure = Failure(
            type(result).__name__,
            result.summary,
            result.rank,
            result.node,
            result.exit_code,
            result.last_lines,
        )
        fail_with(context, {"failure": asdict(failure)}, result)
    if isinstance(result, BaseException):
        raise result
    return asdict(job) | {"result": result, "map_index": context["ti"].map_index}
