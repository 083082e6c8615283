"""Tests that a job whose work failed or would be lost fails on a worker, deferred, and from the hook."""

import pytest

from airflow_provider_konduktor import KonduktorLaunchOperator, OOMKilled, OutputsNotSaved, SpecError
from tests.support.jobs import driver_and_workers, job_of, pod_config, pod_of, task
from tests.support.servers import Task

MODES = ["deferred", "worker"]
PYTHON = "python:3.12-slim"
GREEDY = "python -c \"x = bytearray(b'a') * (400 << 20)\""
SMALL = {"image_id": PYTHON, "cpus": "0.05+", "memory": "100Mi"}
# The script changes directory first, so only the pod can tell which outputs it writes.
WRITES = "cd $KONDUKTOR_OUTPUT_DIR; mkdir logs; echo a > model.pt; echo b > logs/.run; echo 1 > result.json"


def test_a_trainer_piped_to_tee_that_runs_out_of_memory_fails_the_job(launch):
    failure = launch(f"{GREEDY} | tee train.log\necho finished", **SMALL).failure(OOMKilled)
    assert "ran out of memory (limit 100Mi)" in failure.summary


@pytest.mark.slow
def test_a_manifests_container_that_is_oom_killed_and_exits_0_fails_the_task_and_a_retry_runs_it_again(
    hook, kube
):
    manifest = driver_and_workers("theirs", f"{GREEDY}; sleep 2", "")
    del manifest["spec"]["replicatedJobs"][1]
    pod_of(manifest)["containers"][0] |= {"image": PYTHON, "resources": {"limits": {"memory": "100Mi"}}}
    instance, names = Task(None, None, retries=1), set()
    for instance.ti.try_number in (1, 2):
        operator = KonduktorLaunchOperator(
            task_id="t", spec=manifest, konduktor_conn_id=hook.konduktor_conn_id, deferrable=False
        )
        with pytest.raises(OOMKilled):
            operator.execute({"ti": instance.ti, "task": operator, "task_state_store": instance.store})
        names.add(name := instance.store["konduktor.job"]["name"])
        assert hook.get_job(name).state == "Failed"
    assert len(names) == 2


def test_a_manifests_pod_that_is_evicted_and_exits_0_fails_the_task(hook, kube, start):
    manifest = driver_and_workers("theirs", "trap 'exit 0' TERM; echo ready; sleep 9999 & wait", "")
    del manifest["spec"]["replicatedJobs"][1]
    # With this policy, a Job waits for a pod that is being deleted, and takes its exit code.
    job_of(manifest)["podReplacementPolicy"] = "Failed"
    pod_of(manifest)["terminationGracePeriodSeconds"] = 60
    follower = start(hook.launch(manifest), ranks=(0,))
    follower.wait_for_line("ready")
    kube.evict(kube.names("pods")[0])
    outcome = follower.outcome()
    assert kube.get("jobsets")[0]["status"]["terminalState"] == "Completed"
    assert (outcome.job.state, outcome.failure.kind) == ("Failed", "JobDisrupted")


@pytest.mark.slow
def test_a_hidden_failure_uses_max_restarts_and_uploads_no_outputs_of_a_success(launcher, s3):
    run = "echo a > $KONDUKTOR_OUTPUT_DIR/model\npython -c 'exit(3)' | tee log\necho done"
    job = launcher(s3)(run, image_id=PYTHON, job_config={"max_restarts": 1})
    failure = job.failure()
    assert (failure.exit_code, job.attempt()) == (3, 1)
    assert s3.names("outputs") == [f"{job.name}.failed/attempt-{n}/rank-0/model" for n in range(2)]
    assert failure.last_lines[0] == "done"
    assert failure.last_lines[1].startswith("konduktor: line 2 of run: python ended with exit code 3")


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_under_airflow_a_hidden_failure_and_unsaved_outputs_fail_the_task(proxied, kube, mode):
    hidden = proxied.start(f"once_{mode}", kube, run="sh -c 'exit 3' | tee log\necho done").task()
    unsaved = proxied.start(f"twice_{mode}", kube, run=WRITES).task()
    assert (hidden.wait(), hidden.xcoms()["failure"]["exit_code"]) == ("failed", 3)
    assert (unsaved.wait(), unsaved.record()["try_number"]) == ("failed", 1)
    assert unsaved.error().startswith("OutputsNotSaved: ")


@pytest.mark.parametrize("image", ["busybox:1.37", "sandbox.invalid/sh-only:1"])
def test_outputs_with_no_bucket_are_named_and_fail_the_job_with_no_restart(launch, image):
    run = "cd $KONDUKTOR_OUTPUT_DIR; echo a > model.pt; echo b > .run; echo 1 > result.json; : > empty"
    job = launch(run, image_id=image, job_config={"max_restarts": 3})
    failure = job.failure(OutputsNotSaved)
    assert (
        "Give the connection a bucket, or set resources.job_config.discard_outputs: true" in failure.summary
    )
    assert failure.last_lines[-1].endswith("$KONDUKTOR_OUTPUT_DIR: model.pt, .run")
    assert job.attempt() == 0


@pytest.mark.slow
def test_a_long_job_with_no_bucket_fails_at_its_first_output(launch):
    failure = launch(f"[ $RANK = 0 ] || {{ {WRITES}; }}; sleep 9999", num_nodes=2).failure(OutputsNotSaved)
    assert (failure.rank, failure.last_lines[-1].rpartition(": ")[2]) == (1, "logs/.run, model.pt")


@pytest.mark.parametrize(
    "run", ["echo a > $KONDUKTOR_OUTPUT_DIR/model.pt", 'train --out="${KONDUKTOR_OUTPUT_DIR}/model.pt"']
)
def test_a_script_that_names_an_output_is_refused_before_anything_is_made(hook, kube, run):
    with pytest.raises(SpecError, match=r"run writes model\.pt to .* Give the connection a bucket, or set"):
        hook.launch(task(run))
    assert kube.names("jobsets,secrets") == []


@pytest.mark.slow
def test_files_that_are_discarded_kept_on_a_volume_or_renamed_to_the_result_do_not_fail_the_job(launch):
    kept = pod_config(
        volumes=[{"name": "own", "emptyDir": {}}],
        containers=[{"volumeMounts": [{"name": "own", "mountPath": "/konduktor/output"}]}],
    )
    jobs = [
        launch(WRITES, job_config={"discard_outputs": True}),
        launch(WRITES, **kept),
        launch(
            "true --cache $KONDUKTOR_OUTPUT_DIR/tmp; false && echo a > $KONDUKTOR_OUTPUT_DIR/a.pt\n"
            "echo 1 > $KONDUKTOR_OUTPUT_DIR/result.json"
        ),
        launch(
            "echo 1 > $KONDUKTOR_OUTPUT_DIR/new; mv $KONDUKTOR_OUTPUT_DIR/new "
            "$KONDUKTOR_OUTPUT_DIR/result.json"
        ),
    ]
    assert [job.wait().result for job in jobs] == [1] * 4
