"""What an upgrade finds in Airflow and in the cluster. Add to these, and never change them."""

import json

from airflow_provider_konduktor import render
from airflow_provider_konduktor.cluster.logs import Cursor
from airflow_provider_konduktor.jobs.events import Bookmark, Progress
from airflow_provider_konduktor.jobs.outcome import JobRef, Outcome
from airflow_provider_konduktor.jobs.record import Record
from airflow_provider_konduktor.manifests.identity import Identity
from airflow_provider_konduktor.operators.ticket import Ticket
from tests.support.jobs import task

OURS = "airflow-provider-konduktor/"


def test_a_ticket_and_its_outcome_open_with_keys_missing_or_unknown():
    outcome = {"name": "a", "namespace": "ml", "uid": "u", "state": "Completed", "failure": None, "later": 1}
    stored = {"token": "t", "name": "a", "namespace": "ml", "max_tries": 2, "outcome": outcome, "later": 1}
    ticket = Ticket.load({"task_state_store": {"konduktor.job": stored}})
    assert (ticket.ref, ticket.max_tries) == (JobRef("a", "ml"), 2)
    assert ticket.queue_timeout is None
    assert (
        Ticket.load({"task_state_store": {"konduktor.job": stored | {"queue_timeout": 9}}}).queue_timeout == 9
    )
    assert Outcome.from_json(ticket.outcome).job.ref == JobRef("a", "ml", "u")


def test_a_bookmark_opens():
    stored = {"uid": "u", "attempt": 1, "said": ["running 1"], "cursors": {"0/p/c/0": ["stamp", 2, False]}}
    assert Bookmark.from_json(stored) == Bookmark(
        Progress("u", 1, ("running 1",)), {"0/p/c/0": Cursor("stamp", 2)}
    )
    assert Bookmark.from_json(stored).to_json() == stored


def test_a_record_opens_and_a_damaged_one_counts_as_none():
    def opened(text):
        return Record.of({"metadata": {"annotations": {OURS + "record": text}}})

    assert opened('{"run_seconds": 5, "until": 9.0, "disk_evictions": [0]}') == Record(5, 9, (0,))
    assert opened("edited") == opened("[]") == Record()


def test_a_jobs_limits_and_its_installation_are_on_its_objects():
    metadata = render(task("true", labels={"maxRunDurationSeconds": 60}, job_config={"stall_seconds": 9}))[
        -1
    ]["metadata"]
    assert metadata["annotations"] == {OURS + "stall-seconds": "9"}
    assert metadata["labels"]["maxRunDurationSeconds"] == "60"
    assert metadata["labels"]["kueue.x-k8s.io/max-exec-time-seconds"] == "60"
    labels = Identity("a", "ml", "t", installation="prod", detached=True).labels
    assert (labels[OURS + "installation"], labels[OURS + "detached"]) == ("prod", "true")


def test_a_ticket_names_the_work_that_its_job_goes_on_with():
    stored = {"token": "t", "name": "b", "namespace": "ml", "max_tries": 2}
    assert Ticket.load({"task_state_store": {"konduktor.job": stored}}).lineage is None
    assert Ticket.load({"task_state_store": {"konduktor.job": stored | {"lineage": "a"}}}).lineage == "a"


def test_a_jobs_places_in_the_bucket_and_its_secrets_are_on_its_objects():
    spec = task("true") | {"secrets": {"TOKEN": "value"}, "config": {"jobs": {"bucket": "s3://b/k"}}}
    *dependents, jobset = render(spec)
    name = jobset["metadata"]["name"]
    pod = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
    variables = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
    assert [each["metadata"]["name"] for each in dependents] == [f"{name}-scripts", f"{name}-secrets"]
    assert jobset["metadata"]["annotations"][OURS + "output-uri"] == f"s3://b/k/outputs/{name}"
    assert variables["KONDUKTOR_CHECKPOINT_URI"] == f"s3://b/k/checkpoints/{name}"
    assert json.loads(pod["metadata"]["annotations"][OURS + "hidden"]) == {f"{name}-secrets": ["TOKEN"]}
