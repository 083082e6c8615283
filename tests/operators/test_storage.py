"""Tests checkpoints and secrets under a real scheduler."""

import base64
import hashlib
import json

import pytest

from tests.support.jobs import Pods

pytestmark = pytest.mark.usefixtures("s3")


@pytest.mark.slow
def test_a_job_resumes_from_its_checkpoint_across_retries_and_clears_until_it_succeeds(airflow, sandbox):
    def seen(task, attempt):
        [line] = [each.split(" ", 2)[2] for each in task.output(attempt) if " has [" in each]
        name, uri, _, found = line.split()
        assert uri == f"s3://sandbox/konduktor/checkpoints/{name}"
        return name, found

    def scenario(kube, resume):
        task = airflow.start("resuming", kube, resume=resume, succeed_at=3 if resume else 2).task()
        assert task.wait(attempt=2) == ("failed" if resume else "success")
        (first, nothing), (second, found) = seen(task, 1), seen(task, 2)
        assert (nothing, second == first, found) == ("[]", resume, "[1]" if resume else "[]")
        if not resume:
            return
        assert "[rank 0] konduktor: warning: envs changed since that checkpoint." in "\n".join(task.output(2))
        for attempt in (3, 4):
            task.clear()
            assert task.wait(attempt=attempt) == "success"
        assert seen(task, 3) == (first, "[2]")
        xcoms = task.xcoms()
        assert seen(task, 4) == (xcoms["name"], "[]")
        assert xcoms["output_uri"] == f"s3://sandbox/konduktor/outputs/{xcoms['name']}"

    sandbox.run_in_namespaces(scenario, [True, False])


def test_a_marked_secret_appears_nowhere_but_in_its_secret(airflow, sandbox, s3):
    """The job prints every secret and puts one in its result, so that each has a chance to leak."""
    for key in ("plain", "shared"):
        airflow.api("POST", "/variables", {"key": key, "value": f"hushed-{key}"})
    extra = json.dumps({"note": "hushed-connection"})
    airflow.api("POST", "/connections", {"connection_id": "db", "conn_type": "generic", "extra": extra})
    values = [f"hushed-{each}" for each in ("plain", "connection", "theirs", "shared", "written")]
    digest = hashlib.sha256(f"{' '.join(values)}\n".encode()).hexdigest()
    forms = ("hushed-", base64.b64encode(b"hushed-plain").decode(), s3.buckets.secrets["writer"])

    def assert_clean(text):
        assert not [line[:400] for line in str(text).splitlines() if any(form in line for form in forms)]

    def tables():
        names = airflow.database("select tablename from pg_tables where schemaname = 'public'")
        kept = (name for (name,) in names if name not in ("variable", "connection"))
        return "\n".join(
            f"{name} {row}" for name in kept for row in airflow.database(f'select t::text from "{name}" t')
        )

    def scenario(kube, case):
        mode, ending = case
        kube("create", "secret", "generic", "theirs", "--from-literal=key=hushed-theirs")
        task = airflow.start(
            f"secrets_{mode}", kube, start="hushed", code=3 if ending == "fails" else 0
        ).task()
        task.wait_for_line(f"[rank 0] {digest}")
        Pods(kube).wait_for_line(f"{digest}  -", 1)
        assert "FROM_SECRET=hushed-theirs" in Pods(kube).log(0)
        assert not [line for line in Pods(kube).log(0) if "hushed-registry" in line]
        assert_clean(tables())
        if ending == "is stopped":
            task.mark("failed")
            task.wait_for_line("The last lines of rank 1")
        else:
            for rank in (1,) if ending == "fails" else (0, 1):
                Pods(kube).release(rank)
            assert task.wait() == ("failed" if ending == "fails" else "success")
            xcoms = task.xcoms()
            assert (
                "FROM_VARIABLE=***" in xcoms["failure"]["last_lines"]
                if ending == "fails"
                else xcoms["result.token"] == "***"
            )
        assert "[rank 0] FROM_SECRET=***" in task.output()
        assert_clean(json.dumps(kube.get("jobsets,jobs,pods,services,events"), indent=0))
        assert_clean(json.dumps([each["metadata"] for each in kube.get("secrets")], indent=0))

    cases = [("deferred", "succeeds"), ("deferred", "fails"), ("deferred", "is stopped"), ("worker", "fails")]
    sandbox.run_in_namespaces(scenario, cases)
    assert_clean(tables())
    for file in (*airflow.home.glob("*.out"), *airflow.home.glob("logs/**/*.log*")):
        assert_clean(file.read_text(errors="replace"))
