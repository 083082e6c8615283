"""Runs jobs under random faults.

`make soak` runs 200 of them. docs/development/contributing.md describes the method, and
docs/guides/retries.md has the results.
"""

import itertools
import os
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_provider_konduktor._core.manifests.identity import PREFIX
from tests.soak.chaos import Chaos
from tests.support.numbered_lines import LineCounts

JOBS = int(os.environ.get("SOAK_JOBS", 6))
SEED = int(os.environ.get("SOAK_SEED", 1))
AT_ONCE = min(JOBS, 10)
LINES = 150
PRINT = f"for n in $(seq {LINES}); do echo line $n; sleep 0.1; done"
# Each entry has the script that ends the job, and the kind of failure that its task must report.
ENDINGS = {
    "completes": ('echo "{\\"job\\": \\"$KONDUKTOR_JOB_NAME\\"}" > $KONDUKTOR_OUTPUT_DIR/result.json', None),
    "fails": ('[ "$RANK" = 0 ] || sleep 999; exit 7', "JobFailed"),
    "hangs": ("sleep 999", "JobStalled"),
}


def plans(chance):
    """Yield each job's number, mode, ending and node count. Every six jobs cover each mode and ending."""
    for number, (mode, ending) in enumerate(
        itertools.cycle(itertools.product(("deferred", "worker"), ENDINGS))
    ):
        yield number, mode, ending, chance.choice((1, 2))


def duplicates(history, endings):
    """Return the number of duplicate JobSets in `history`.

    A task may start another job only after its previous one has failed, or has hung and been deleted.
    """
    count, latest = 0, defaultdict(dict)
    for event in history:
        jobset = event["object"]
        run_id, uid = jobset["metadata"]["annotations"][PREFIX + "run-id"], jobset["metadata"]["uid"]
        if uid not in latest[run_id]:
            allowed_end = {"fails": "Failed", "hangs": "DELETED"}.get(endings[run_id])
            count += any(allowed_end not in ends for ends in latest[run_id].values())
        latest[run_id][uid] = {event["type"], jobset.get("status", {}).get("terminalState") or "live"}
    return count


def orphans(kube):
    """Return the names of the objects that still run or would never be deleted, once all tasks have ended."""
    jobsets = [
        item["metadata"]["name"]
        for item in kube.get("jobsets")
        if not (item.get("status", {}).get("terminalState") or "deletionTimestamp" in item["metadata"])
    ]
    unowned = [
        item["metadata"]["name"]
        for item in kube.get("secrets,services")
        if not item["metadata"].get("ownerReferences")
    ]
    return jobsets + unowned


def is_right(task, ending):
    state, xcoms, kind = task.record()["state"], task.xcoms(), ENDINGS[ending][1]
    if kind is None:
        return state == "success" and xcoms.get("result.job") == xcoms["name"]
    failure = xcoms.get("failure", {})
    return (state, failure.get("kind"), failure.get("exit_code")) == (
        "failed",
        kind,
        7 if ending == "fails" else None,
    )


def count_lines(task):
    return LineCounts.of_tries([task.entries(n + 1) for n in range(task.record()["try_number"])], LINES)


@pytest.mark.slow
@pytest.mark.timeout(900 + JOBS * 30)
def test_no_duplicate_no_orphan_no_wrong_outcome_and_no_line_lost_or_repeated_unannounced(
    fault_airflow, kube
):
    over, began, tasks, lock = threading.Event(), time.monotonic(), [], threading.Lock()
    chaos, upcoming = Chaos(fault_airflow, random.Random(SEED), over), plans(random.Random(SEED))

    def run_jobs(_):
        while True:
            with lock:
                number, mode, ending, nodes = next(upcoming)
            if number >= JOBS and (chaos.has_made_each or breaking.done()):
                return
            conf = {
                "run": f"{PRINT}; {ENDINGS[ending][0]}",
                "nodes": nodes,
                "stall": 20 if ending == "hangs" else None,
            }
            tasks.append((task := fault_airflow.start(f"soaked_{mode}", kube, **conf).task(), ending))
            task.wait(seconds=800)

    with kube.history("jobsets") as history, ThreadPoolExecutor(AT_ONCE + 1) as pool:
        breaking = pool.submit(chaos.run)
        try:
            list(pool.map(run_jobs, range(AT_ONCE)))
        finally:
            over.set()
        breaking.result()
    took = time.monotonic() - began
    logs = {task.run.run_id: count_lines(task) for task, _ in tasks}
    total = sum(logs.values(), LineCounts())
    found = {
        "duplicates": duplicates(history, {task.run.run_id: ending for task, ending in tasks}),
        "orphans": orphans(kube),
        "wrong outcomes": [task.run.run_id for task, ending in tasks if not is_right(task, ending)],
        "logs with lines lost or repeated unannounced": [
            run for run, each in logs.items() if each.lost or each.repeated
        ],
    }
    tries = sum(task.record()["try_number"] for task, _ in tasks)
    jobsets = len({event["object"]["metadata"]["uid"] for event in history})
    print(f"\nSeed {SEED}, {took:.0f} s: {len(tasks)} tasks, {tries} tries, {jobsets} JobSets")
    print(Counter(ending for _, ending in tasks), chaos.made, total, found, sep="\n")
    assert not any(found.values()), found
    assert jobsets >= len(tasks)


@pytest.mark.parametrize(
    ("ending", "first_ends", "count"),
    [("completes", "Completed", 1), ("fails", None, 1), ("fails", "Failed", 0), ("hangs", None, 1)],
)
def test_the_count_of_duplicates_finds_a_second_job(ending, first_ends, count):
    def event(uid, state):
        metadata = {"uid": uid, "annotations": {PREFIX + "run-id": "run"}}
        return {"type": "MODIFIED", "object": {"metadata": metadata, "status": {"terminalState": state}}}

    assert duplicates([event("a", first_ends), event("b", None)], {"run": ending}) == count
