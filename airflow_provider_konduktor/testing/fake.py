"""Replace the cluster with a fake while a DAG runs in a test."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any
from unittest.mock import patch

from airflow.sdk import Context

from airflow_provider_konduktor._core.conversions import known_keys
from airflow_provider_konduktor._core.jobs.status.outcome import COMPLETED, Failure, JobRef, JobSummary
from airflow_provider_konduktor._core.kube.credentials import Credentials
from airflow_provider_konduktor._core.manifests.checkpoints import checkpoint_uri
from airflow_provider_konduktor._core.manifests.identity import OUTPUT_ANNOTATION
from airflow_provider_konduktor._core.manifests.servers.canary import canary_name
from airflow_provider_konduktor._core.plan.job import new_token
from airflow_provider_konduktor._core.plan.server import rollout_id
from airflow_provider_konduktor._core.serving.only_if_better import validate_metadata
from airflow_provider_konduktor._core.serving.outcome import DeploymentSummary
from airflow_provider_konduktor._runtime import reporting
from airflow_provider_konduktor._runtime.prepare.dry_run import settings_or_default
from airflow_provider_konduktor._runtime.prepare.plan import origin_of, plan_run
from airflow_provider_konduktor.exceptions import ClusterError, JobFailed
from airflow_provider_konduktor.operators.base import SpecOperator
from airflow_provider_konduktor.operators.jobset import JobSetDeleteOperator
from airflow_provider_konduktor.operators.launch import KonduktorLaunchOperator
from airflow_provider_konduktor.operators.release import KonduktorPromoteOperator, KonduktorRollbackOperator
from airflow_provider_konduktor.operators.serve import KonduktorServeDeleteOperator, KonduktorServeOperator
from airflow_provider_konduktor.sensors.jobset import JobSetSensor
from airflow_provider_konduktor.testing.rendered import Rendered


@contextmanager
def fake_cluster(results: Mapping[str, Any] | None = None) -> Iterator[dict[str, Rendered]]:
    """Make jobs end at once, without running, for a `dag.test()` inside this block.

    Each job is still validated and rendered.

    Args:
        results: For each task id, the job's result, or an exception for the task to raise, or a function that
            takes the `Rendered` and returns one of those.

    Yields:
        A dict to which each task adds what it rendered, under the same keys as `render_dag` uses.
    """
    fake = _FakeCluster(results or {})
    methods = {
        KonduktorLaunchOperator: fake.launch,
        KonduktorServeOperator: fake.serve,
        **dict.fromkeys((KonduktorPromoteOperator, KonduktorRollbackOperator), fake.release),
        JobSetSensor: fake.wait,
        **dict.fromkeys((JobSetDeleteOperator, KonduktorServeDeleteOperator), lambda *_: None),
    }
    with ExitStack() as stack:
        for kind, execute in methods.items():
            stack.enter_context(patch.object(kind, "execute", _as_method(execute)))
        refusal = ClusterError(
            "fake_cluster() fakes only launches, servers, their releases, deletes and JobSetSensor."
        )
        stack.enter_context(patch.object(Credentials, "get", side_effect=refusal))
        yield fake.rendered
    if fake.unused:
        unused = ", ".join(sorted(fake.unused))
        warnings.warn(f"No task took fake_cluster's results for {unused}.", stacklevel=3)


def _as_method(function: Any) -> Any:
    return lambda operator, context, **_: function(operator, context)


class _FakeCluster:
    def __init__(self, results: Mapping[str, Any]) -> None:
        self.rendered: dict[str, Rendered] = {}
        self.unused = set(results)
        self._results = results
        self._servers: dict[str, dict[str, Any]] = {}
        self._detached: dict[str, tuple[JobSummary, Rendered | None, Any]] = {}

    def launch(self, operator: KonduktorLaunchOperator, context: Context) -> Any:
        rendered, has_connection = self._render(operator, context)
        result = self._result(context, rendered)
        metadata = rendered.objects[-1]["metadata"]
        ref = JobRef(metadata["name"], metadata["namespace"], new_token())
        # If the connection could not be read, assume that the real one has a bucket.
        fake_output = None if has_connection else f"s3://fake-bucket/outputs/{ref.name}/"
        output = metadata.get("annotations", {}).get(OUTPUT_ANNOTATION, fake_output)
        job = JobSummary(**asdict(ref), state=COMPLETED, num_nodes=rendered.num_nodes, output_uri=output)
        job = replace(job, queued_seconds=0, run_seconds=0, gpu_seconds=0)
        job = replace(job, checkpoint_uri=checkpoint_uri(rendered.objects[-1], output))
        if operator.wait_for_completion:
            return operator.publish_result(context, _summary_or_raise(context, job, result))
        self._detached[ref.name] = job, rendered, result
        return operator.publish_result(context, asdict(ref))

    def wait(self, sensor: JobSetSensor, context: Context) -> Any:
        other = JobSummary(sensor.name, sensor.namespace or "default", sensor.uid, COMPLETED)
        job, rendered, result = self._detached.get(sensor.name, (other, None, None))
        result = self._result(context, rendered, result)
        return reporting.publish(sensor.log, context, _summary_or_raise(context, job, result))

    def serve(self, operator: KonduktorServeOperator, context: Context) -> Any:
        rendered, _ = self._render(operator, context)
        if isinstance(result := self._result(context, rendered), BaseException):
            raise result
        name, namespace = (rendered.objects[-1]["metadata"][key] for key in ("name", "namespace"))
        ports = [item["spec"]["ports"][0]["port"] for item in rendered.objects if item["kind"] == "Service"]
        endpoint = f"http://{name}.{namespace}.svc:{ports[0]}" if ports else None
        metadata = validate_metadata(operator.metadata, operator.only_if_better or {})
        summary = DeploymentSummary(name, namespace, endpoint, 1, rendered.num_nodes, metadata)
        served = self._servers[name] = reporting.server_summary(summary)
        if operator.canary and ports:
            served = served | {"endpoint": f"http://{canary_name(name)}.{namespace}.svc:{ports[0]}"}
            served |= {"canary": rollout_id(new_token()), "revision": None}
        reporting.update_outlet_events(context, served)
        return served

    def release(
        self, operator: KonduktorPromoteOperator | KonduktorRollbackOperator, context: Context
    ) -> Any:
        if isinstance(result := self._result(context, None), BaseException):
            raise result
        name = str(operator.name)
        unknown = reporting.server_summary(DeploymentSummary(name, operator.namespace or "default"))
        reporting.update_outlet_events(context, served := self._servers.get(name, unknown))
        return served

    def _render(self, operator: SpecOperator, context: Context) -> tuple[Rendered, bool]:
        """Return what the task renders, and whether its connection could be read."""
        settings, notes = settings_or_default(operator.konduktor_conn_id)
        for note in notes:
            operator.log.warning("%s", note)
        plan = plan_run(operator.spec_options(), context, settings, operator.log)
        namespace = operator.namespace or plan.namespace or settings.namespace or "default"
        built = plan.render(plan.identity(new_token(), namespace, origin_of(context)))
        rendered = self.rendered[_label(context)] = Rendered(built.objects, built.warnings)
        return rendered, not notes

    def _result(self, context: Context, rendered: Rendered | None, default: Any = None) -> Any:
        key = _label(context) if _label(context) in self._results else context["ti"].task_id
        self.unused.discard(key)
        result = self._results.get(key, default)
        if callable(result) and not isinstance(result, type):
            result = result(rendered)
        return result("fake_cluster() was told to raise this.") if isinstance(result, type) else result


def _label(context: Context) -> str:
    ti = context["ti"]
    return ti.task_id if ti.map_index in (None, -1) else f"{ti.task_id}[{ti.map_index}]"


def _summary_or_raise(context: Context, job: JobSummary, result: Any) -> dict[str, Any]:
    if isinstance(result, JobFailed):
        failure = Failure(type(result).__name__, **known_keys(Failure, vars(result)))
        reporting.push_and_raise(context, {"failure": asdict(failure)}, result)
    if isinstance(result, BaseException):
        raise result
    return asdict(job) | {"result": result, "map_index": context["ti"].map_index}
