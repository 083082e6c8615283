"""Tests the example DAGs under the scheduler that `make ui` starts."""

import pytest

from sandbox.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def ui(make_ui, kube):
    make_ui.connect(kube)
    return make_ui


def test_first_job_and_driver_and_workers(ui, kube):
    count, pi = (
        ui.run("first_job", kube, steps=2).task("count"),
        ui.run("driver_and_workers", kube).task("estimate_pi"),
    )
    assert (count.wait(), count.xcoms()["result.steps"]) == ("success", 2)
    assert count.output() == ["[rank 0] Step 1 of 2", "[rank 0] Step 2 of 2"]
    assert (pi.wait(), pi.xcoms()["num_nodes"]) == ("success", 3)


def test_sweep_runs_two_at_a_time_and_picks_the_best_despite_a_failure(ui, kube):
    with kube.history("jobsets") as history:
        run = ui.run("sweep", kube)
        assert run.wait() == "success"
    assert [run.task("train", index).wait() for index in range(3)] == ["success", "success", "failed"]
    best = run.task("best").xcoms()["return_value"]
    assert (best["rate"], best["accuracy"] > 0.99) == (0.1, True)
    live, most = set(), 0
    for event in history:
        has_ended = event["object"].get("status", {}).get("terminalState")
        (live.discard if has_ended else live.add)(event["object"]["metadata"]["name"])
        most = max(most, len(live))
    assert most <= 2
    assert len({event["object"]["metadata"]["name"] for event in history}) == 3


def test_launch_then_sense_leaves_no_objects_behind(ui, kube):
    run = ui.run("launch_then_sense", kube)
    assert (run.wait(), run.task("delete").wait()) == ("success", "success")
    wait = run.task("wait")
    assert wait.xcoms()["result.accuracy"] > 0.99
    assert f"name={wait.xcoms()['name']}&" in wait.links()["Konduktor"]
    kube.wait_until_empty()


def test_train_a_function(ui, kube):
    fit = ui.run("train_a_function", kube).task("fit")
    assert fit.wait() == "success"
    assert fit.xcoms()["return_value"] == pytest.approx(
        {"slope": 3, "intercept": 1, "processes": 2}, abs=0.05
    )


def test_retrain_on_new_data(ui, kube):
    def events(name):
        return ui.api("GET", "/assets/events", name_pattern=name)["asset_events"]

    with ui.watching("retrain_on_new_data"):
        [asset] = ui.api("GET", "/assets", name_pattern="points")["assets"]
        store = f"/assets/{asset['id']}/state-store"
        wait_until(lambda: ui.api("GET", store)["total_entries"], "the watcher's first list", 300, every=0.5)
        ingest = ui.run("ingest", kube).task("ingest")
        [model] = wait_until(lambda: events("line-model"), "the model", 300, every=1)
    assert [each["extra"]["payload"]["uid"] for each in events("points")] == [ingest.xcoms()["uid"]]
    assert model["extra"]["result"]["accuracy"] > 0.97
