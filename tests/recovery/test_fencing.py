"""Tests that nothing from a replaced attempt counts, although its cut-off node still reaches the bucket."""

import pytest

from sandbox.buckets import S3_PORT
from sandbox.waiting import wait_until
from tests.support.jobs import Pods
from tests.support.training import HANG, REPORT, node_of, on_whole_nodes

pytestmark = pytest.mark.slow
# A cut-off pod cannot be reached, so the test signals to it through the bucket.
AWAIT = "until rclone -q lsf $SIGNALS | grep -qx {0}; do sleep 0.3; done"
TELL = "rclone -q touch $SIGNALS/{0}"


def signals(s3):
    return {"envs": {"SIGNALS": f"{s3.url}/signals"}}


def wait_for_signal(s3, name):
    wait_until(lambda: name in s3.names("signals"), f"a pod to signal {name}")


def test_a_replaced_attempt_that_goes_on_saving_is_never_restored_and_stops_itself(cluster, kube, launch, s3):
    run = f"""
        cd $KONDUKTOR_CHECKPOINT_DIR
        echo "attempt $RESTART_ATTEMPT has [$(cat state 2>/dev/null)]"
        case $RESTART_ATTEMPT in
            0) trap 'echo late > state; {TELL.format("stopped")}; exit 0' TERM; echo early > state; {HANG} ;;
            1) {HANG} ;;
        esac
    """
    spec = on_whole_nodes(run, job_config={"checkpoint_seconds": 1}, **signals(s3))
    task = launch(spec).begin(until="saved a checkpoint")
    node = node_of(kube, 0)
    cluster[node].partition(except_port=S3_PORT)
    task.wait_for("attempt 1 has")
    wait_for_signal(s3, "stopped")
    wait_until(lambda: any("/parts/000001-9999999999-" in name for name in s3.names()), "its final save")
    [current] = [pod for pod in kube.get("pods") if pod["spec"]["nodeName"] != node]
    kube.evict(current["metadata"]["name"])
    assert task.result()["restarts"] == 2
    assert task.lines("] attempt") == [
        "[rank 0] attempt 0 has []",
        "[rank 0] attempt 1 has [early]",
        "[rank 0] attempt 2 has [early]",
    ]
    cluster[node].reconnect()
    wait_until(lambda: not kube.names("pods"), "the cut-off pod to end")


def test_an_attempt_that_reaches_its_restore_late_does_not_displace_the_one_that_replaced_it(
    cluster, kube, launch, s3
):
    setup = f"[ $RESTART_ATTEMPT != 0 ] || {{ echo waiting; {AWAIT.format('go')}; }}"
    run = f"""
        echo $RESTART_ATTEMPT > $KONDUKTOR_CHECKPOINT_DIR/state
        {TELL.format("ran-$RESTART_ATTEMPT")}
        {AWAIT.format("save")}
        echo again > $KONDUKTOR_CHECKPOINT_DIR/state
        {AWAIT.format("end")}
    """
    spec = on_whole_nodes(run, setup=setup, job_config={"checkpoint_seconds": 1}, **signals(s3))
    task = launch(spec).begin(until="waiting")
    cluster[node_of(kube, 0)].partition(except_port=S3_PORT)
    task.wait_for("saved a checkpoint")
    s3.put("signals/go", b"")
    wait_until(lambda: any("/runs/000000-000000-" in name for name in s3.names()), "the late claim")
    s3.put("signals/save", b"")
    task.wait_for("saved a checkpoint", count=2)
    s3.put("signals/end", b"")
    assert task.result()["restarts"] == 1
    assert "ran-0" not in s3.names("signals")


def test_outputs_that_a_replaced_attempt_uploads_later_do_not_reach_output_uri(cluster, kube, launch, s3):
    run = f"""
        echo "attempt $RESTART_ATTEMPT runs"; step=0
        [ $RESTART_ATTEMPT != 0 ] || {{ {AWAIT.format("go")}; touch $KONDUKTOR_OUTPUT_DIR/stale; }}
        echo $RESTART_ATTEMPT > $KONDUKTOR_OUTPUT_DIR/model; {REPORT}
    """
    task = launch(on_whole_nodes(run, **signals(s3))).begin(until="attempt 0 runs")
    cluster[node_of(kube, 0)].partition(except_port=S3_PORT)
    job = task.result()
    s3.put("signals/go", b"")
    wait_until(lambda: len(s3.names(f"outputs/{job['name']}")) == 3, "the replaced attempt to upload")
    assert job["result"] == {"attempt": 1, "step": 0}
    assert job["output_uri"] == f"{s3.url}/outputs/{job['name']}.attempt-1"
    assert s3.texts(job["output_uri"]) == {"model": "1\n", "result.json": '{"attempt": 1, "step": 0}\n'}


def test_a_loss_during_the_upload_leaves_only_the_next_attempts_outputs(cluster, kube, launch, s3):
    run = """
        cd $KONDUKTOR_OUTPUT_DIR
        echo $RESTART_ATTEMPT > "a-$RANK-$RESTART_ATTEMPT"
        [ "$RANK $RESTART_ATTEMPT" != "1 0" ] || head -c 100000000 /dev/zero > large
    """
    task = launch(on_whole_nodes(run, num_nodes=2, envs={"RCLONE_BWLIMIT": "1M"})).begin()
    node = node_of(kube, 1)
    wait_until(lambda: any(name.endswith("/a-1-0") for name in s3.names()), "rank 1 to be uploading")
    cluster[node].cut_power()
    job = task.result()
    assert s3.texts(job["output_uri"]) == {"a-0-1": "1\n", "a-1-1": "1\n"}
    assert s3.names(f"outputs/{job['name']}") == []


def queue(s3, hold):
    run = f"""
        echo "item $RANK attempt $RESTART_ATTEMPT"
        {hold}
        echo $RESTART_ATTEMPT > $KONDUKTOR_OUTPUT_DIR/item-$RANK
        [ $RANK != 0 ] || echo $RESTART_ATTEMPT > $KONDUKTOR_OUTPUT_DIR/result.json
    """
    return on_whole_nodes(run, job_config={"completions": 2}, **signals(s3))


def test_an_item_that_finishes_on_a_cut_off_node_before_it_runs_again_is_kept(cluster, kube, launch, s3):
    task = launch(queue(s3, f"[ $RANK != 0 ] || {AWAIT.format('go')}"), log_ranks="all").begin(until="item 0")
    cluster[node_of(kube, 0)].partition(except_port=S3_PORT)
    s3.put("signals/go", b"")
    job = task.result()
    assert job["result"] == 0
    assert s3.texts(job["output_uri"]) == {"item-0": "0\n", "item-1": "0\n", "result.json": "0\n"}
    assert task.lines("] item 0") == ["[rank 0] item 0 attempt 0"]


def test_an_item_that_finishes_on_a_cut_off_node_after_it_has_begun_again_does_not_count(
    cluster, kube, launch, s3
):
    hold = f"[ $RANK != 0 ] || {AWAIT.format('go-$RESTART_ATTEMPT')}"
    task = launch(queue(s3, hold), log_ranks="all").begin(until="item 0")
    node = node_of(kube, 0)
    old = Pods(kube).pod_name(0)
    cluster[node].partition(except_port=S3_PORT)
    task.wait_for("item 0 attempt 1")
    s3.put("signals/go-0", b"")
    logs = cluster.layout.run / node / "log" / "pods"

    def has_given_up():
        return any(
            "do not count" in log.read_text() for log in logs.glob(f"*_{old}_*/konduktor-container/*.log")
        )

    wait_until(has_given_up, "the cut-off pod to finish")
    s3.put("signals/go-1", b"")
    job = task.result()
    assert job["result"] == 1
    assert s3.texts(job["output_uri"]) == {"item-0": "1\n", "item-1": "0\n", "result.json": "1\n"}


def test_a_retry_restores_nothing_that_the_last_trys_cut_off_pod_saves_afterwards(cluster, kube, launch, s3):
    run = f"""
        cd $KONDUKTOR_CHECKPOINT_DIR
        echo "job $_KONDUKTOR_SEQUENCE attempt $RESTART_ATTEMPT has [$(cat state 2>/dev/null)]"
        case $_KONDUKTOR_SEQUENCE$RESTART_ATTEMPT in
            00) trap 'echo late > state; exit 0' TERM; echo early > state; {HANG} ;;
            10) {HANG} ;;
        esac
    """
    task = launch(on_whole_nodes(run, job_config={"checkpoint_seconds": 1}), retries=1)
    task.begin(until="saved a checkpoint")
    node = node_of(kube, 0)
    cluster[node].partition(except_port=S3_PORT)
    kube.request("DELETE", "jobsets")
    with pytest.raises(Exception, match="was deleted"):
        task.result()
    task.begin(until="job 1 attempt 0 has [early]")
    wait_until(lambda: any("/parts/000001-9999999999-" in name for name in s3.names()), "its final save")
    [current] = [pod for pod in kube.get("pods") if pod["spec"]["nodeName"] != node]
    kube.evict(current["metadata"]["name"])
    task.result()
    assert task.lines("] job 1 attempt 1") == ["[rank 0] job 1 attempt 1 has [early]"]
