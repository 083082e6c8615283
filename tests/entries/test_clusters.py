"""Tests that a job which changes cluster stays one job, and that everything else finds it there."""

import json
import signal

import pytest

from airflow_provider_konduktor import (
    ClusterError,
    JobFailed,
    JobSetFinishedTrigger,
    KonduktorHook,
    QueueTimeout,
    SpecError,
)
from airflow_provider_konduktor._core.kube import locations
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor.links import LinkTarget
from sandbox.waiting import wait_until
from tests.entries.ways import (
    REPORT,
    USES_MEMORY,
    Deferred,
    FromCommandLine,
    OnWorker,
    created,
    task,
    wait_until_nothing_is_left,
)
from tests.support.finished_trigger import Store, running, with_store
from tests.support.jobs import HOLD, Pods
from tests.support.proxy import status
from tests.support.training import Launch
from tests.support.two_clusters import hold_gpus

pytestmark = pytest.mark.slow
ENTRIES = [{"accelerators": "H100:8"}, {"accelerators": "H100:8", "connection": "west"}]


def moving(world, run=REPORT, seconds=2, **keys):
    """Return a task whose first entry has no room, and whose second is in the other cluster."""
    hold_gpus(world.home, "node-1")
    return task(run, ordered=ENTRIES, job_config={"fallback_seconds": seconds, "grace_seconds": 1}, **keys)


class Crash(Exception):
    pass


def crash_once(monkeypatch, step, when):
    """End a try before or after the first time that it takes this step of a move."""
    call, seen = Session.call, []

    def crashing(session, function, *arguments, **keywords):
        seen.append(function.__name__)
        is_due = function.__name__ == step and "store_choice" in seen and "crashed" not in seen
        result = None if is_due and when == "before" else call(session, function, *arguments, **keywords)
        if is_due:
            seen.append("crashed")
            raise Crash
        return result

    monkeypatch.setattr(Session, "call", crashing)


@pytest.mark.parametrize(
    ("step", "when"),
    [
        ("store_choice", "after"),
        ("write", "before"),
        ("delete", "before"),
        ("delete", "after"),
        ("update", "after"),
        ("submit", "before"),
        ("submit", "after"),
    ],
)
def test_after_a_crash_at_any_step_of_a_move_the_retry_finishes_the_same_job(world, monkeypatch, step, when):
    launch = Launch("proxied", moving(world), namespace=world.home.namespace, retries=1)
    crash_once(monkeypatch, step, when)
    with world.home.history("jobsets") as at_home, world.west.history("jobsets") as in_west:
        with pytest.raises(Crash):
            launch.begin().result()
        assert len(world.home.names("jobsets") + world.west.names("jobsets")) <= 1
        summary = launch.begin().result()
    [first], [second] = created(at_home), created(in_west)
    assert summary["uid"] == first["metadata"]["uid"]
    assert summary["name"] == second["metadata"]["name"]
    wait_until_nothing_is_left(world)


@pytest.mark.parametrize("step", ["waits", "is deleted"])
def test_a_job_never_leaves_a_cluster_that_cannot_be_reached(world, monkeypatch, step):
    monkeypatch.setattr(timings, "api_retry_timeout", 2)
    launch = Launch("proxied", moving(world), namespace=world.home.namespace, retries=5)
    crash_once(monkeypatch, *(("store_choice", "before") if step == "waits" else ("delete", "before")))
    with pytest.raises(Crash):
        launch.begin().result()
    world.home_proxy.refuse = lambda request: True
    with pytest.raises(ClusterError, match="503"):
        launch.begin().result()
    assert not world.west.names("jobsets,secrets")
    world.home_proxy.reset()
    assert launch.begin().result()["resources"]["connection"] == "west"


def test_a_create_that_got_no_answer_keeps_the_task_in_that_cluster(world, monkeypatch):
    monkeypatch.setattr(timings, "api_retry_timeout", 2)
    proxy = world.west_proxy

    def is_create(request):
        return (
            request.method == "POST" and request.path.endswith("/jobsets") and "dryRun" not in request.query
        )

    proxy.lose_reply = is_create
    launch = Launch("proxied", task(REPORT, ordered=ENTRIES[::-1]), namespace=world.home.namespace, retries=5)
    with pytest.raises(ClusterError, match="504"):
        launch.begin().result()
    proxy.refuse = lambda request: True
    with pytest.raises(ClusterError, match="503"):
        launch.begin().result()
    assert not world.home.names("jobsets")
    proxy.reset()
    [jobset] = world.west.get("jobsets")
    assert launch.begin().result()["uid"] == jobset["metadata"]["uid"]


def test_a_retry_leaves_a_cluster_that_is_down_once_its_job_there_has_failed(world):
    run = f"[ $KONDUKTOR_RESOURCES_ENTRY = 2 ] || exit 7\n{REPORT}"
    launch = Launch(
        "proxied",
        task(run, ordered=ENTRIES[::-1], job_config={"grace_seconds": 2}),
        namespace=world.home.namespace,
        retries=1,
    )
    with pytest.raises(JobFailed):
        launch.begin().result()
    world.west_proxy.refuse = lambda request: True
    assert launch.begin().result()["result"]["node"] == "node-1"


def test_a_job_keeps_its_jobset_if_the_other_cluster_would_refuse_it(world):
    world.west_proxy.answer = lambda request: (
        status(403, "exceeded quota") if request.method == "POST" else None
    )
    job = OnWorker(world, moving(world))
    assert "exceeded quota" in job.wait_for("Skipping entry 2")
    [jobset] = world.home.get("jobsets")
    world.west_proxy.reset()
    assert job.summary()["uid"] == jobset["metadata"]["uid"]


def test_a_job_that_is_deleted_between_two_clusters_does_not_start(world):
    proxy = world.west_proxy
    proxy.hold = lambda request: (
        "before"
        if request.path.endswith("/jobsets") and request.method == "POST" and "dryRun" not in request.query
        else None
    )
    job = OnWorker(world, moving(world, HOLD))
    wait_until(lambda: proxy.held, "the create in the other cluster")
    [location] = map(
        locations.Location.of, world.home.get("services", "--selector=airflow-provider-konduktor/location")
    )
    world.hook.delete(location.name, namespace=world.home.namespace)
    proxy.release(proxy.held[0])
    assert "was deleted before it was seen to finish" in job.error()
    wait_until_nothing_is_left(world)


def test_the_hook_finds_a_job_in_a_cluster_that_has_another_namespace(world, connection):
    with world.west.fresh_namespace() as west:
        other = connection(kube_config_secret=world.west_proxy.config, namespace=west.namespace)
        hook = KonduktorHook(
            connection(kube_config_secret=world.home_proxy.config, namespace=world.home.namespace)
        )
        spec = moving(world, f"echo training; {HOLD}")
        spec["resources"]["ordered"] = [ENTRIES[0], ENTRIES[1] | {"connection": other}]
        ref = hook.launch(spec)
        assert (ref.namespace, west.names("jobsets")) == (west.namespace, [ref.name])
        Pods(west).wait_for_line("training", 0)
        assert "training" in hook.logs(ref.name)
        assert [job.uid for job in hook.list_jobs()] == [ref.uid]
        hook.suspend(ref.name)
        assert hook.get_job(ref.name, namespace=ref.namespace, uid=ref.uid).state == "Suspended"
        hook.resume(ref.name)
        hook.delete(ref.name)
        west.wait_until_empty()
    wait_until_nothing_is_left(world)


def test_a_job_whose_launcher_died_just_after_creating_it_can_be_deleted(world, monkeypatch):
    launch = Launch("proxied", moving(world, HOLD), namespace=world.home.namespace, retries=1)
    crash_once(monkeypatch, "submit", "after")
    with pytest.raises(Crash):
        launch.begin().result()
    world.hook.delete(*world.west.names("jobsets"), namespace=world.home.namespace)
    wait_until_nothing_is_left(world)


def test_a_job_stays_in_its_cluster_if_its_entries_change_just_before_it_moves(world, monkeypatch):
    launch = Launch("proxied", moving(world), namespace=world.home.namespace, retries=1)
    crash_once(monkeypatch, "write", "before")
    with pytest.raises(Crash):
        launch.begin().result()
    [first] = world.home.get("jobsets")
    launch.arguments["spec"]["resources"]["cpus"] = "lots"
    assert "resources.cpus" in launch.begin().wait_for("stays in its cluster")
    world.home.request("DELETE", "pods", "holder-node-1", gracePeriodSeconds=0)
    summary = launch.result()
    assert (summary["uid"], summary["result"]["entry"]) == (first["metadata"]["uid"], 1)
    wait_until_nothing_is_left(world)


def test_more_memory_in_another_cluster_is_taken_after_a_brief_outage_of_it(world):
    proxy, entries = world.west_proxy, [{"memory": 0.125}, {"memory": 0.5, "connection": "west"}]
    proxy.refuse = lambda request: len(proxy.requests) < 3
    assert (
        OnWorker(world, task(f"{USES_MEMORY} && {REPORT}", ordered=entries)).summary()["result"]["entry"] == 2
    )


def test_a_job_that_returns_to_its_own_cluster_survives_a_lost_reply(world):
    hold_gpus(world.west, "sandbox")
    proxy = world.home_proxy

    def is_first_delete(request):
        return (
            request.method == "DELETE"
            and "konduktor-location" in request.path
            and proxy.requests.count(("DELETE", request.path_qs)) == 1
        )

    proxy.lose_reply = is_first_delete
    job = OnWorker(world, task(REPORT, ordered=ENTRIES[::-1], job_config={"fallback_seconds": 3}))
    assert job.summary()["result"]["node"] == "node-1"
    wait_until_nothing_is_left(world)


def test_a_service_with_another_uid_does_not_lead_to_the_job(world):
    ref = world.hook.launch(task(HOLD, ordered=ENTRIES[::-1]), namespace=world.home.namespace)
    [service] = world.home.get("services")
    forged = {
        key: text.replace(ref.uid, "guessed") for key, text in service["metadata"]["annotations"].items()
    }
    world.home.patch("service", service["metadata"]["name"], {"metadata": {"annotations": forged}})
    world.hook.delete(ref.name, namespace=world.home.namespace)
    assert world.west.names("jobsets") == [ref.name]


def test_the_hook_stops_a_job_that_no_cluster_has_room_for(world):
    hold_gpus(world.west, "sandbox")
    with pytest.raises(QueueTimeout):
        world.hook.launch(
            moving(world, config={"kubernetes": {"provision_timeout": 8}}), namespace=world.home.namespace
        )
    wait_until_nothing_is_left(world)


def test_the_commands_follow_a_job_to_another_cluster(world):
    cli, flags = world.cli, world.flags
    cli.write("task.yaml", moving(world, f"echo training; {HOLD}", name="train"))
    name = cli("launch", "task.yaml", "--detach-run", *flags).out.strip()
    Pods(world.west).wait_for_line("training", 0)
    assert [job["name"] for job in cli("status", "--output", "json", *flags).json] == [name]
    assert "Its resources are entry 2" in cli("status", "train", *flags).out
    assert "training" in cli("logs", name, *flags).out
    # The proxy has no WebSockets, and the shipped roles have no right to exec.
    cli.env["AIRFLOW_CONN_WEST"] = json.dumps(
        {"conn_type": "konduktor", "extra": {"kube_config_path": str(world.west.kubeconfig)}}
    )
    assert cli("exec", name, "--command", "echo $KONDUKTOR_NODENAME", *flags).out == "sandbox\n"
    cli("down", name, *flags)
    wait_until_nothing_is_left(world)


def test_ctrl_c_between_two_clusters_stops_the_job_and_says_so(world):
    proxy = world.west_proxy
    proxy.hold = lambda request: "before" if request.path.endswith("/secrets") and not proxy.held else None
    job = FromCommandLine(world, moving(world, HOLD))
    wait_until(lambda: proxy.held, "the first Secret in the other cluster")
    job.process.send_signal(signal.SIGINT)
    assert "was between two clusters, so it is stopped" in job.error()
    wait_until_nothing_is_left(world)


def test_sensors_links_and_the_page_follow_a_deferred_job(world):
    world.west_proxy.refuse = lambda request: True
    job = Deferred(world, moving(world, f"echo training; {HOLD}\n{REPORT}"))
    job.wait_for("Created JobSet")
    [name] = world.home.names("jobsets")
    sensor = world.airflow.start("entries_sensor", world.home, name=name).task("sense")
    sensor.wait_for_line("Rank 0 has no node")
    follower = world.cli.start("logs", name, "--follow", *world.flags)
    assert any("has no node" in line for line in follower.stderr)
    world.west_proxy.reset()
    job.wait_for("[rank 0] training")
    link = job.task.links()["Konduktor"]
    assert LinkTarget.in_link(link) == LinkTarget("JobSet", name, world.home.namespace, "west")
    ids = {"dag_id": "entries_deferred", "run_id": job.task.run.run_id, "task_id": "train"}
    wait_until(
        lambda: (
            "entry 2 (H100:8"
            in world.airflow.client.get("/konduktor/task", params=ids, follow_redirects=True).text
        ),
        "the page",
        60,
    )
    sensor.wait_for_line("[rank 0] training")
    Pods(world.west).release(0)
    assert job.summary()["result"]["entry"] == 2
    assert (sensor.wait(), sensor.xcoms()["result.entry"]) == ("success", 2)
    assert ("training" in follower.communicate()[0], follower.returncode) == (True, 0)
    assert job.task.record()["try_number"] == 1
    wait_until_nothing_is_left(world)


def test_a_detached_launch_returns_once_a_cluster_has_given_the_job_its_nodes(world):
    job = Deferred(world, moving(world, f"{HOLD}\n{REPORT}"), "entries_detached")
    assert job.summary()["resources"]["connection"] == "west"
    sensor = job.task.run.task("sense")
    sensor.wait_for("deferred")
    Pods(world.west).release(0)
    assert (sensor.wait(), sensor.xcoms()["result.node"]) == ("success", "sandbox")


@pytest.mark.parametrize("dag_id", ["entries_deferred", "entries_worker"])
def test_a_task_that_is_marked_failed_stops_its_job_in_the_other_cluster(world, dag_id):
    job = Deferred(world, moving(world, f"echo training; {HOLD}"), dag_id)
    job.wait_for("[rank 0] training")
    if dag_id == "entries_deferred":
        job.task.wait_for_a_trigger_to_start()
    job.task.mark("failed")
    wait_until_nothing_is_left(world)


def test_cleanup_stops_an_orphan_in_the_other_cluster(world):
    job = Deferred(world, moving(world, f"echo training; {HOLD}"), "entries_worker")
    job.wait_for("[rank 0] training")
    [name] = world.west.names("jobsets")
    job.task.kill_worker()
    job.task.wait_for("failed")
    cleanup = world.airflow.start("cleanup", world.home).task("cleanup")
    assert (cleanup.wait(), cleanup.xcoms()["stopped"]) == ("success", [name])
    wait_until_nothing_is_left(world)


def test_the_finished_trigger_reports_a_job_that_left_only_once_it_has_returned_and_ended(world):
    trigger = JobSetFinishedTrigger("*", world.home.namespace, "proxied", states=["Completed", "Deleted"])
    hold_gpus(world.west, "sandbox")
    with running(with_store(trigger, store := Store())) as next_event:
        wait_until(lambda: store, "its first list")
        job = OnWorker(world, moving(world, seconds=4), on_finish_action="keep")
        job.wait_for("Its resources are entry 2")
        world.home.request("DELETE", "pods", "holder-node-1", gracePeriodSeconds=0)
        event = next_event()
        assert (event["state"], event["uid"]) == ("Completed", job.summary()["uid"])


def both_contexts(world):
    servers = {
        name: json.loads(proxy.config)["clusters"][0]["cluster"]
        for name, proxy in (("a", world.home_proxy), ("b", world.west_proxy))
    }
    contexts = [{"name": name, "context": {"cluster": name}} for name in servers]
    clusters = [{"name": name, "cluster": cluster} for name, cluster in servers.items()]
    return json.dumps({"current-context": "a", "contexts": contexts, "clusters": clusters})


def test_an_entry_may_name_a_context_only_if_the_connection_allows_it(world, connection):
    spec = moving(world)
    spec["resources"] |= {"accelerators": "H100:8", "ordered": [{"infra": "k8s/a"}, {"infra": "k8s/b"}]}
    fields = {"kube_config_secret": both_contexts(world), "namespace": world.home.namespace}
    with pytest.raises(SpecError, match="does not allow the context b"):
        KonduktorHook(connection(**fields)).launch(spec)
    conn_id = connection(**fields, config={"kubernetes": {"allowed_contexts": ["a", "b"]}})
    ref = KonduktorHook(conn_id).launch(spec)
    job = KonduktorHook(conn_id).wait(ref.name, timeout=120)
    assert (job.result["node"], job.resources["connection"]) == ("sandbox", f"{conn_id}@b")
