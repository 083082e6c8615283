"""Tests JobSetFinishedTrigger by itself on a real cluster, and then in triggerers that die."""

import asyncio
import json
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from aiohttp import web

from airflow_provider_konduktor import JobSetFinishedTrigger, JobStalled
from airflow_provider_konduktor._core.jobs.status.outcome import JobSummary, Outcome
from airflow_provider_konduktor._core.jobs.watch import finished
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.triggerer import finished_stream
from sandbox.waiting import wait_until
from tests.support.finished_trigger import Store, running, with_store
from tests.support.jobs import HOLD, driver_and_workers, task

RESULT = "echo '{\"rows\": 5}' > $KONDUKTOR_OUTPUT_DIR/result.json"


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(timings, "finished_batch_pause", 0)


def test_it_reports_each_matching_jobset_once_and_none_that_ended_before_its_first_start(hook, kube, launch):
    ours, store, second = {"labels": {"team": "a"}, "name": "ingest"}, Store(), Store()
    old = launch("true", **ours)
    old.wait()

    def trigger():
        matching = JobSetFinishedTrigger("ingest-*", None, hook.konduktor_conn_id, label_selector="team=a")
        return with_store(matching, store, second)

    with running(trigger()) as next_event:
        wait_until(lambda: store.reported, "its first list")
        others = [
            launch("true", **ours | change) for change in ({"name": "other"}, {"labels": {"team": "b"}})
        ]
        stopped, stalled = (
            launch(HOLD, **ours),
            launch(f"{HOLD}; {RESULT}", job_config={"stall_seconds": 1}, **ours),
        )
        stalled.failure(JobStalled)
        hook.delete(stopped.name)
        for job in others:
            job.wait()
        stalled.release(0)
        event = next_event()
        assert (event["uid"], event["state"], event["result"]) == (stalled.ref.uid, "Completed", {"rows": 5})
        assert (event["labels"]["team"], event["failure"]) == ("a", None)
        wait_until(lambda: len(second.reported) == 2, "its record")
    failed = launch("echo private; exit 7", **ours)
    failed.failure()
    hook.delete(old.name)
    with running(trigger()) as next_event:
        event = next_event()
        assert (event["name"], event["state"], event["failure"]["exit_code"]) == (failed.name, "Failed", 7)
        assert "private" not in json.dumps(event)
        wait_until(
            lambda: store.reported == {job.ref.uid[-12:] for job in (stalled, failed)},
            "the deleted to be forgotten",
        )


def test_a_jobset_that_is_deleted_as_it_ends_is_reported_with_its_final_state(hook, kube):
    trigger = JobSetFinishedTrigger(konduktor_conn_id=hook.konduktor_conn_id, states=["Completed", "Deleted"])
    with running(with_store(trigger, store := Store())) as next_event:
        wait_until(lambda: store, "its first list")
        kube.request(
            "POST", "jobsets", body=driver_and_workers("brief", "true", "true", ttlSecondsAfterFinished=0)
        )
        assert next_event()["state"] == "Completed"
        kube.request("POST", "jobsets", body=driver_and_workers("dropped", "true", "true", suspend=True))
        kube.request("DELETE", "jobsets", "dropped")
        event = next_event()
        assert (event["name"], event["state"]) == ("dropped", "Deleted")


def test_the_last_event_of_a_burst_comes_alone_even_if_the_next_jobset_is_filtered_out(
    hook, kube, monkeypatch
):
    async def scenario():
        trigger = JobSetFinishedTrigger(konduktor_conn_id=hook.konduktor_conn_id, states=["Completed"])
        with_store(trigger, store := Store())
        options = finished_stream.FinishedJobsOptions(**trigger.serialize()[1])
        store[finished_stream.AssetReportedJobs(options, []).key] = {"told": []}
        async with aclosing(trigger.batches()) as batches:
            return [[event.payload["name"] for event in await anext(batches)] for _ in range(2)]

    async def at_once(_, match):
        name = match.jobset["metadata"]["name"]
        return match.jobset, Outcome(JobSummary(name, "", "", "Failed" if name == "d" else "Completed"))

    monkeypatch.setattr(finished, "_wait_for_end", at_once)
    for name in "abcd":
        kube.request("POST", "jobsets", body=driver_and_workers(name, "true", "true", suspend=True))
    assert asyncio.run(scenario()) == [["a", "b"], ["c"]]


def test_a_403_while_a_job_runs_does_not_lose_its_result(kube, launch, proxy, connection, monkeypatch):
    monkeypatch.setattr(timings, "finished_retry_interval", 0.1)
    job, refused = launch(f"{HOLD}; {RESULT}"), []

    def refuse_pods(request):
        if request.path.endswith("/pods"):
            refused.append(request)
            return web.Response(status=403)
        return None

    proxy.answer = refuse_pods
    conn_id = connection(kube_config_secret=proxy.config, namespace=kube.namespace)
    with running(JobSetFinishedTrigger(konduktor_conn_id=conn_id)) as next_event:
        wait_until(lambda: refused, "a refusal")
        proxy.reset()
        job.release(0)
        event = next_event()
    assert (event["result"], event["failure"]) == ({"rows": 5}, None)


def test_a_connection_that_is_missing_is_waited_for(hook, monkeypatch):
    monkeypatch.setattr(timings, "connection_retry_interval", 0.1)
    trigger, errors = JobSetFinishedTrigger(konduktor_conn_id="later"), []
    trigger._log = SimpleNamespace(error=lambda text, *values: errors.append(text % values))
    with running(with_store(trigger, store := Store())):
        assert "Airflow has no connection named later" in wait_until(lambda: errors, "its error message")[0]
        monkeypatch.setenv("AIRFLOW_CONN_LATER", hook.get_connection(hook.konduktor_conn_id).as_json())
        wait_until(lambda: store, "its first list")


@pytest.mark.parametrize(
    "arguments", [{"states": "Completed"}, {"states": []}, {"name": None}, {"label_selector": {"a": "b"}}]
)
def test_a_wrong_argument_is_refused_as_the_dag_is_parsed(arguments):
    with pytest.raises(ValueError, match=f"^{next(iter(arguments))} must be"):
        JobSetFinishedTrigger(**arguments)


@pytest.mark.slow
def test_a_dag_receives_each_jobset_once_across_a_triggerers_death(fault_airflow, kube, hook):
    airflow, rows, reported = fault_airflow, fault_airflow.database, "where key like 'konduktor.finished%%'"

    def reported_uids():
        return [
            json.loads(value)["told"] for (value,) in rows(f"select value from asset_state_store {reported}")
        ]

    def events():
        return rows("select 1 from asset_event join asset on asset.id = asset_id where name = 'ended'")

    def end(name):
        job = hook.launch(task("true", name=name))
        hook.wait(job.name, timeout=180)
        return job

    def received_names(count):
        """Wait until `count` events have had their DAG runs, and return the names that those runs got."""
        left = "select 1 from asset_dag_run_queue where target_dag_id = 'watching' union "
        left += "select 1 from dag_run where dag_id = 'watching' and state != 'success'"
        wait_until(lambda: len(events()) >= count and not rows(left), "the runs", 300, 0.5)
        lists = rows("select value from xcom where dag_id = 'watching' and key = 'return_value'")
        return sorted(name for (each,) in lists for name in each)

    extra = json.dumps({"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace})
    airflow.api(
        "POST", "/connections", {"connection_id": "watched", "conn_type": "konduktor", "extra": extra}
    )
    airflow.api("POST", "/pools", {"name": "watching", "slots": 0})
    airflow.wait_for_triggerers()
    with airflow.watching("watching"):
        wait_until(reported_uids, "the watcher's first list", 300, every=0.5)
        # The first run cannot end, so the other two events wait together.
        first = end("a")
        wait_until(
            lambda: rows("select 1 from dag_run where dag_id = 'watching' and state = 'running'"), "a run"
        )
        second, third = end("b"), end("c")
        wait_until(lambda: len(reported_uids()[0]) == 3, "its record")
        airflow.api("PATCH", "/pools/watching", {"pool": "watching", "slots": 1, "include_deferred": False})
        assert received_names(3) == [first.name, second.name, third.name]
        [(job_id,)] = rows("select triggerer_id from trigger where classpath like '%%Finished%%'")
        [holder] = [each for each in airflow.triggerers if airflow.runs_job(each, job_id)]
        holder.kill()
        # Make it look as if the triggerer died after the third job's event, and before it recorded that job.
        rows(
            f"update asset_state_store set value = %s {reported}",
            json.dumps({"told": [first.uid[-12:], second.uid[-12:]]}),
        )
        fourth = end("d")
        hook.delete(end("unseen").name)
        airflow.expire_heartbeat(holder)
        assert received_names(5) == [first.name, second.name, third.name, fourth.name]
        wait_until(lambda: len(reported_uids()[0]) == 4, "its record")
        assert len(events()) == 5
    wait_until(
        lambda: not rows("select 1 from trigger where classpath like '%%Finished%%'"),
        "the watcher to go",
        300,
    )
