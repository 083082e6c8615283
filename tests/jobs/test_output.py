"""Tests that real containers' log lines arrive once and in order, and that each gap gets a note."""

import itertools
import tracemalloc
from contextlib import suppress
from dataclasses import replace

import pytest
from aiohttp import web

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.kube.pod_logs import CUT_MARK, MAX_LINE_BYTES
from airflow_provider_konduktor._core.monitor.events import Output
from airflow_provider_konduktor._core.timings import timings
from sandbox.layout import Layout
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, Pods, driver_and_workers
from tests.support.proxy import is_log, status

GAPS = ("missing", "cannot be read", "deleted with")


def step(name):
    return f"until [ -e /konduktor/output/{name} ]; do sleep 0.1; done"


def gaps(follower):
    return [note for part in GAPS for note in follower.notes(part)]


def log_files(job):
    """Return the node's files of rank 0's log: the current one, and any that were rotated."""
    metadata = job.pod(0)["metadata"]
    pod = "_".join(metadata[key] for key in ("namespace", "name", "uid"))
    return list((Layout().run / "log" / "pods" / pod / "konduktor-container").iterdir())


def rotation_is_due(job):
    with suppress(FileNotFoundError):  # The file is missing during a rotation.
        return log_files(job)[0].with_name("0.log").stat().st_size >= 10 << 20
    return True


def test_connections_that_break_inside_lines_and_characters_lose_and_repeat_nothing(launch, proxy, start):
    sizes = itertools.chain([45, 1001, 4002, 9003, 20004], itertools.repeat(None))
    proxy.limit = lambda request: next(sizes) if is_log(request) else None
    job = launch(f"seq 1000 | sed 's/$/ éééé/'; {HOLD}")
    follower = start(job.ref, ranks={0})
    follower.wait_for_line("1000 éééé")
    job.release(0)
    assert follower.outcome().failure is None
    assert follower.lines() == [f"{number} éééé" for number in range(1, 1001)]
    assert next(sizes) is None


@pytest.mark.parametrize("fault", ["a clean end", "one 401", "an error from the kubelet"])
def test_later_lines_still_arrive_after(launch, proxy, start, fault, monkeypatch):
    monkeypatch.setattr(timings, "log_reopen_after", 3600)
    job = launch(f"echo one; {HOLD}; echo two; sleep 999")
    follower = start(job.ref, ranks={0})
    follower.wait_for_line("one")
    answers = {"a clean end": [], "one 401": [status(401)]}.get(fault, [web.Response(text="no watcher")])
    proxy.answer = lambda request: answers.pop() if answers and is_log(request) else None
    proxy.close(is_log)
    job.release(0)
    follower.wait_for_line("two")
    assert (follower.lines(), answers) == (["one", "two"], [])


def test_a_stream_that_stays_open_and_silent_neither_hangs_the_wait_nor_loses_lines(launch, proxy, start):
    job = launch(f"echo one; {HOLD}; echo two")
    follower = start(job.ref, ranks={0})
    follower.wait_for_line("one")
    proxy.mute(is_log)
    job.release(0)
    assert follower.outcome().last_lines == {"rank 0": ["one", "two"]}
    assert follower.lines() == ["one", "two"]


def test_a_line_that_took_seconds_to_write_does_not_come_back_in_pieces(launch, proxy, start):
    job = launch(f"printf %20000s a; sleep 2; printf %20000s b; echo; echo next; {HOLD}; echo last")
    follower = start(job.ref, ranks={0})
    follower.wait_for_line("next")
    proxy.cut(is_log)
    job.release(0)
    follower.outcome()
    assert [line.split() for line in follower.lines()] == [["a", "b"], ["next"], ["last"]]


def test_bad_bytes_progress_bars_and_a_huge_line_do_no_harm(launch, start):
    run = r"printf 'a\306b\n10%%\r50%%\r100%%\n'; head -c 3000000 /dev/zero | tr '\0' x; echo; echo after"
    follower = start(launch(run).ref, ranks={0})
    assert max(map(len, follower.outcome().last_lines["rank 0"])) == 1000
    bad, bar, huge, after = follower.lines()
    assert (bad, bar, after) == ("a\ufffdb", "100%", "after")
    assert huge.endswith("x" + CUT_MARK.decode())
    assert len(huge) < MAX_LINE_BYTES + 100


def fill(first, last):
    """Return a command that prints numbered lines of 1 KiB each."""
    return f'seq {first} {last} | sed "s/$/ $(printf %1016s x)/"'


def numbers_only(event):
    return (
        replace(event, lines=[int(line.split()[0]) for line in event.lines])
        if isinstance(event, Output)
        else event
    )


@pytest.mark.slow
def test_128_mib_across_rotations_and_a_new_monitor_take_little_memory_and_come_once(launch, start):
    part = 32 * 1024
    job = launch(
        "; ".join(f"{step(n)}; {fill(n * part, (n + 1) * part - 1)}" for n in range(4)) + f"; {HOLD}"
    )
    options = {"ranks": {0}, "keep": numbers_only}
    followers = [start(job.ref, **options)]
    tracemalloc.start()
    try:
        for number in range(4):
            job.shell(0, f"touch /konduktor/output/{number}")
            followers[-1].wait_for_line((number + 1) * part - 1)
            if number == 1:
                followers.append(start(job.ref, position=followers[0].stop(), **options))
            # A rotation in the middle of the part may have left too little in the log to cause another.
            wait_until(lambda: not rotation_is_due(job), "a rotation", every=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [number for follower in followers for number in follower.lines()] == list(range(4 * part))
    assert peak < 48 << 20


@pytest.mark.slow
def test_rotated_lines_come_once_if_followed_and_are_otherwise_reported_as_missing(launch, start):
    # A rotation can fall inside a line. Here it must, since only the last line takes the log past 10 MiB.
    unended = r"head -c 2200000 /dev/zero | tr '\0' ."
    job = launch(f"echo 0; {step('fill')}; {fill(1, 8000)}; {unended}; {HOLD}; echo end; echo last")
    first, live = (start(job.ref, ranks={0}) for _ in range(2))
    for follower in (first, live):
        follower.wait_for_line("0")
    position = first.stop()
    job.shell(0, "touch /konduktor/output/fill")
    wait_until(lambda: len(log_files(job)) > 1, "a rotation")
    job.shell(0, "sleep 6; touch /konduktor/output/go")
    resumed, late = (start(job.ref, ranks={0}, **options) for options in ({"position": position}, {}))
    for follower, words in (
        (resumed, "was rotated while it was not being read"),
        (late, "If the node has rotated"),
    ):
        follower.outcome()
        assert [line.lstrip(".") for line in follower.lines()] == ["end", "last"]
        assert [words in note for note in gaps(follower)] == [True]
    live.outcome()
    assert [line[:4].rstrip() for line in live.lines()][8000:] == ["8000", "....", "last"]


def test_a_new_monitor_repeats_no_line_and_no_note(launch, start):
    job = launch(f"seq 3; {HOLD}; echo 4")
    first = start(job.ref, ranks={0})
    first.wait_for_line("3")
    first.wait_for(lambda: first.position.progress.reported == ("running 0",), "the note that it runs")
    second = start(job.ref, ranks={0}, position=first.stop())
    second.wait_for(lambda: second.events, "the first reconcile")
    job.release(0)
    assert second.outcome().last_lines == {"rank 0": ["1", "2", "3", "4"]}
    assert (second.lines(), second.notes()) == (["4"], [])


@pytest.mark.slow
def test_each_of_three_attempts_shows_its_output_and_the_failed_ranks_last_lines(launch, start):
    run = f"n=$RESTART_ATTEMPT; echo attempt $n; [ $RANK = 0 ] && sleep 999; {HOLD}; echo cause $n; exit 3"
    job = launch(run, num_nodes=2, job_config={"max_restarts": 2})
    follower = start(job.ref, ranks={0})
    for attempt in range(3):
        follower.wait_for_line(f"attempt {attempt}")
        job.release(1, attempt)
    assert follower.outcome().failure.last_lines == ["attempt 2", "cause 2"]
    assert follower.lines() == [
        line for n in range(3) for line in (f"attempt {n}", "konduktor: rank 1 failed")
    ]
    for attempt in range(2):
        [note] = follower.notes(
            f"Attempt {attempt + 1} failed: rank 1 on node sandbox ended with exit code 3"
        )
        assert note.endswith(f"\n    cause {attempt}")


@pytest.mark.slow
def test_a_restart_while_no_monitor_ran_is_reported_as_a_gap(launch, start):
    job = launch(
        f'echo attempt $RESTART_ATTEMPT; {HOLD}; [ "$RESTART_ATTEMPT" = 1 ]', job_config={"max_restarts": 1}
    )
    first = start(job.ref, ranks={0})
    first.wait_for_line("attempt 0")
    position = first.stop()
    job.release(0)
    job.release(0, attempt=1)
    resumed, late = start(job.ref, ranks={0}, position=position), start(job.ref, ranks={0})
    assert [each.outcome().job.restarts for each in (resumed, late)] == [1, 1]
    assert resumed.lines() == late.lines() == ["attempt 1"]
    assert resumed.notes("A pod of rank 0 was deleted while unwatched")
    assert resumed.notes(
        "Attempt 1 failed: the cause is unknown. The pod that failed is gone, so its log is lost."
    )
    assert late.notes("This is attempt 2. Earlier logs were deleted with their pods.")


def test_a_single_poke_of_an_idle_job_ends_though_the_pod_in_its_log_position_is_gone(launch, kube, start):
    job = launch("echo started; sleep 999")
    first = start(job.ref, ranks={0})
    first.wait_for_line("started")
    position = first.stop()
    kube.patch("jobset", job.name, {"spec": {"suspend": True}})
    wait_until(lambda: not kube.get("pods"), "its pod to go")
    poke = start(job.ref, ranks={0}, position=position, seconds=0)
    poke.wait_for(poke.future.done, "the single reconcile to end")
    assert poke.notes("A pod of rank 0 was deleted while unwatched")


def test_a_pod_that_is_deleted_during_an_outage_has_its_failure_and_its_log_gap_reported(
    launch, proxy, start
):
    run = f"echo attempt $RESTART_ATTEMPT; {HOLD}; echo unseen; exit 3"
    job = launch(run, job_config={"max_restarts": 1})
    follower = start(job.ref, ranks={0})
    follower.wait_for_line("attempt 0")
    proxy.refuse = lambda request: True
    proxy.cut()
    job.release(0)
    job.pod(0, attempt=1)
    proxy.refuse = lambda request: False
    follower.wait_for_line("attempt 1")
    assert follower.lines() == ["attempt 0", "attempt 1"]
    follower.wait_for_note("The rest of the log of rank 0 cannot be read: its pod is gone")
    follower.wait_for_note("Attempt 1 failed: rank 0 on node sandbox ended with exit code 3")


@pytest.mark.slow
def test_an_old_pod_that_runs_beside_its_replacement_gets_its_own_log_label(kube, start):
    manifest = driver_and_workers(
        "theirs", f"trap '' TERM; echo $HOSTNAME started; {HOLD}; echo saved", "sleep 999"
    )
    job = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]
    job["backoffLimit"], job["template"]["spec"]["terminationGracePeriodSeconds"] = 3, 600
    follower = start(JobRef.of(kube.create(manifest)), ranks={0})
    follower.wait_for(follower.lines, "the driver to start")
    old = Pods(kube, "driver").pod_name(0)
    kube("delete", "pod", old, "--wait=false")
    follower.wait_for(lambda: len(follower.lines()) == 2, "its successor to start")
    kube("exec", old, "--", "sh", "-c", "mkdir -p /konduktor/output; touch /konduktor/output/go", check=False)
    follower.wait_for_line("saved", f"rank 0, old pod {old}")
    assert "saved" not in follower.lines()


@pytest.mark.slow
def test_a_container_that_restarts_in_its_pod_has_each_of_its_logs_once(kube, proxy, start):
    run = (
        f"[ -e /kept/ran ] || {{ touch /kept/ran; echo one; {HOLD}; echo two; exit 1; }}; echo three; {HOLD}"
    )
    manifest = driver_and_workers("theirs", run, "sleep 999")
    job = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]
    pod, job["backoffLimit"] = job["template"]["spec"], 3
    pod |= {"restartPolicy": "OnFailure", "volumes": [{"name": "kept", "emptyDir": {}}]}
    pod["containers"][0]["volumeMounts"] = [{"name": "kept", "mountPath": "/kept"}]
    follower, driver = start(JobRef.of(kube.create(manifest)), ranks={0}), Pods(kube, "driver")
    follower.wait_for_line("one")
    proxy.mute(is_log)
    proxy.refuse = lambda request: is_log(request) and request.query["previous"] == "false"
    driver.release(0)
    follower.wait_for_line("two")
    proxy.reset()
    follower.wait_for_line("three")
    assert follower.lines() == ["one", "two", "three"]


def test_a_stream_that_goes_silent_while_the_job_runs_is_replaced(launch, proxy, start, monkeypatch):
    monkeypatch.setattr(timings, "log_reopen_after", 5)
    job = launch("until [ -e /konduktor/output/go ]; do echo one; sleep 0.5; done; echo two; sleep 999")
    follower = start(job.ref, ranks={0})
    follower.wait_for_line("one")
    proxy.mute(is_log)
    job.release(0)
    follower.wait_for_line("two")
    assert follower.lines() == job.log(0)


def test_the_node_keeps_the_last_line_of_a_container_that_exits_in_a_burst(launch, kube):
    """An older containerd loses that line, which makes every test of a log's end flaky."""
    launch("yes '' | head -n 100000; echo end", num_nodes=2).wait()
    assert [kube("logs", pod, "--tail=1").strip() for pod in kube.names("pods")] == ["end", "end"]
