"""Tests that the provider can read what earlier releases stored in Airflow and in the cluster.

An upgrade finds these formats, so add to the stored values here and never change them.
"""

import asyncio
import base64
import hashlib
import json
import zlib
from dataclasses import asdict
from unittest.mock import AsyncMock, Mock

from airflow_provider_konduktor import JobSetFinishedTrigger, JobSetTrigger, render
from airflow_provider_konduktor._airflow import deferrals
from airflow_provider_konduktor._core.jobs.status.node_failures import bad_nodes, stored_failures
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef, Outcome
from airflow_provider_konduktor._core.jobs.status.replacements import Predecessors, Replacement
from airflow_provider_konduktor._core.jobs.status.run_history import RunHistory
from airflow_provider_konduktor._core.jobs.watch.finished import short_uid
from airflow_provider_konduktor._core.kube.locations import Location
from airflow_provider_konduktor._core.kube.pod_logs import Cursor
from airflow_provider_konduktor._core.manifests.avoided_nodes import AvoidedNodes
from airflow_provider_konduktor._core.manifests.entries import Entries
from airflow_provider_konduktor._core.manifests.identity import (
    CANARY_LABEL,
    TEMPORARY_STRATEGY_ANNOTATION,
    Identity,
)
from airflow_provider_konduktor._core.manifests.probe import Probe
from airflow_provider_konduktor._core.manifests.servers.canary import canary_name
from airflow_provider_konduktor._core.monitor.events import LogPosition, Progress
from airflow_provider_konduktor._core.nodes.kernel import digest
from airflow_provider_konduktor._core.nodes.taints import gpus_of, has_our_taint
from airflow_provider_konduktor._core.plan.server import rollout_id
from airflow_provider_konduktor._core.serving.dependents import read_rollback_data
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._runtime.submission_record import SubmissionRecord
from airflow_provider_konduktor._runtime.triggerer.finished_stream import (
    AssetReportedJobs,
    FinishedJobsOptions,
)
from airflow_provider_konduktor.links import KONDUKTOR_KEY, LinkTarget
from airflow_provider_konduktor.triggers.deployment import DeploymentTrigger
from tests.support.jobs import task
from tests.support.servers import server

OURS = "airflow-provider-konduktor/"


def test_a_submission_record_and_its_outcome_load_with_missing_or_unknown_keys():
    outcome = {"name": "a", "namespace": "ml", "uid": "u", "state": "Completed", "failure": None, "later": 1}
    stored = {"token": "t", "name": "a", "namespace": "ml", "max_tries": 2, "outcome": outcome, "later": 1}
    record = SubmissionRecord.load({"task_state_store": {"konduktor.job": stored}})
    assert (record.ref, record.max_tries) == (JobRef("a", "ml"), 2)
    assert record.queue_timeout is None
    assert (
        SubmissionRecord.load(
            {"task_state_store": {"konduktor.job": stored | {"queue_timeout": 9}}}
        ).queue_timeout
        == 9
    )
    assert Outcome.from_json(record.outcome).job.ref == JobRef("a", "ml", "u")


def test_a_log_position_loads_and_is_saved_in_the_same_format():
    stored = {"uid": "u", "attempt": 1, "said": ["running 1"], "cursors": {"0/p/c/0": ["stamp", 2, False]}}
    assert LogPosition.from_json(stored) == LogPosition(
        Progress("u", 1, ("running 1",)), {"0/p/c/0": Cursor("stamp", 2)}
    )
    assert LogPosition.from_json(stored).to_json() == stored


def test_a_run_history_loads_and_a_damaged_one_counts_as_empty():
    def opened(text):
        return RunHistory.of({"metadata": {"annotations": {OURS + "record": text}}})

    assert opened('{"run_seconds": 5, "until": 9.0, "disk_evictions": [0]}') == RunHistory(5, 9, (0,))
    assert opened("edited") == opened("[]") == RunHistory()


def test_a_jobs_limits_and_its_installation_are_on_its_objects():
    metadata = render(task("true", labels={"maxRunDurationSeconds": 60}, job_config={"stall_seconds": 9}))[
        -1
    ]["metadata"]
    assert metadata["annotations"] == {OURS + "stall-seconds": "9"}
    assert metadata["labels"]["maxRunDurationSeconds"] == "60"
    assert metadata["labels"]["kueue.x-k8s.io/max-exec-time-seconds"] == "60"
    labels = Identity("a", "ml", "t", installation="prod", detached=True).labels
    assert (labels[OURS + "installation"], labels[OURS + "detached"]) == ("prod", "true")


def test_a_submission_record_loads_with_or_without_a_checkpoint_lineage():
    stored = {"token": "t", "name": "b", "namespace": "ml", "max_tries": 2}
    assert SubmissionRecord.load({"task_state_store": {"konduktor.job": stored}}).lineage is None
    assert (
        SubmissionRecord.load({"task_state_store": {"konduktor.job": stored | {"lineage": "a"}}}).lineage
        == "a"
    )


def test_a_jobs_bucket_uris_and_its_secrets_are_on_its_objects():
    spec = task("true") | {"secrets": {"TOKEN": "value"}, "config": {"jobs": {"bucket": "s3://b/k"}}}
    *dependents, jobset = render(spec)
    name = jobset["metadata"]["name"]
    pod = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
    variables = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
    assert [each["metadata"]["name"] for each in dependents] == [f"{name}-scripts", f"{name}-secrets"]
    assert jobset["metadata"]["annotations"][OURS + "output-uri"] == f"s3://b/k/outputs/{name}"
    assert variables["KONDUKTOR_CHECKPOINT_URI"] == f"s3://b/k/checkpoints/{name}"
    assert json.loads(pod["metadata"]["annotations"][OURS + "hidden"]) == {f"{name}-secrets": ["TOKEN"]}


def test_a_rollout_history_and_its_rollback_data_load_with_missing_or_unknown_keys():
    stored = {
        "good": {"id": "a", "metadata": {"accuracy": 0.9}, "objects": [["Service", "web"]]},
        "new": {
            "id": "b",
            "terms": {"timeout": 60, "rollback": False, "by": "run"},
            "started_at": 5,
            "template": "t",
            "later": 1,
        },
        "verdicts": [{"id": "a", "at": 3, "revision": 2}],
        "trash": ["web-c-scripts"],
    }
    deployment = {
        "metadata": {"name": "web", "namespace": "ml", "annotations": {OURS + "rollout": json.dumps(stored)}}
    }
    history = RolloutHistory.of(deployment)
    assert (history.in_progress.terms.timeout, history.result_of("a").revision, history.objects) == (
        60,
        2,
        {("Service", "web")},
    )
    del stored["new"]["later"]
    assert json.loads(history.annotation[OURS + "rollout"]) == stored

    rollback_data = {
        "stems": {"digest": "web-b"},
        "others": [],
        "before": None,
        "count": 2,
        "placements": {"digest": None},
        "managers": [],
    }
    packed = base64.b64encode(zlib.compress(json.dumps(rollback_data | {"later": 1}).encode()))
    client = Mock(find=AsyncMock(return_value={"data": {"packet.json.z": packed}}))
    assert asdict(asyncio.run(read_rollback_data(client, deployment, history.new))) == rollback_data | {
        "after_watch": {},
        "release": [],
    }
    client.find.assert_awaited_once_with("Secret", "ml", "web-b-rollout")


def test_a_servers_kept_versions_and_canaries_load():
    version = {
        "id": "a",
        "made_by": {"dag_id": "retrain", "run_id": "monday"},
        "fingerprint": "f",
        "revisions": [1, 3],
        "released_at": 1,
        "serving_since": 2,
        "rolled_back_at": 3,
        "rolled_back_by": "task",
    }
    canary = {
        "id": "c",
        "percent": 10,
        "state": "aborted",
        "cause": "x",
        "rolled_back_by": "task",
        "rolled_back_at": 1,
        "promoted_as": "b",
        "takes_over": True,
    }
    terms = {"watch_seconds": 60, "needs_pod": True}
    stored = {
        "new": {"id": "b", "terms": terms, "restores": "a", "promotes": "c", "retried_at": 4},
        "earlier": [version],
        "rejected": [version],
        "canaries": [canary],
        "preparing": ["d"],
    }
    history = RolloutHistory.of({"metadata": {"annotations": {OURS + "rollout": json.dumps(stored)}}})
    assert json.loads(history.annotation[OURS + "rollout"]) == stored
    assert (canary_name("web"), CANARY_LABEL) == ("web-canary", OURS + "canary-of")
    assert TEMPORARY_STRATEGY_ANNOTATION == OURS + "temporary-strategy"


def test_a_servers_names_selector_and_serialized_trigger_do_not_change():
    *dependents, deployment = render(server(serving={"min_replicas": 1, "max_replicas": 2}))
    stem = deployment["spec"]["template"]["metadata"]["annotations"][OURS + "secrets"]
    assert [each["metadata"]["name"] for each in dependents] == [
        f"{stem}-scripts",
        "web",
        "web-hpa",
        "web-pdb",
    ]
    assert deployment["spec"]["selector"] == {"matchLabels": {OURS + "server": "web"}}
    assert rollout_id("token") == "df9b5d8efb"
    stored = {
        "name": "web",
        "namespace": "ml",
        "konduktor_conn_id": "c",
        "min_seconds": 10,
        "rollout": "b",
        "owns_rollout": True,
        "until_gone": False,
    }
    path = "airflow_provider_konduktor.triggers.deployment.DeploymentTrigger"
    assert DeploymentTrigger(**stored).serialize() == (path, stored)


def test_a_stored_taint_is_recognized_and_a_node_probe_keeps_its_name():
    stamp = "2026-01-01T00:00:00Z"
    record = {"line": "12b73ec6", "cause": "Xid 79", "tainted_at": stamp, "gpus": 8, "later": 1}
    taint = {"key": "trainy.konduktor.ai/faulty", "value": "true", "effect": "NoSchedule", "timeAdded": stamp}
    metadata = {"name": "gpu-7", "uid": "u", "annotations": {OURS + "health": json.dumps(record)}}
    node = {"metadata": metadata, "spec": {"taints": [taint]}}
    assert (has_our_taint(node), gpus_of(node)) == (True, 8)
    assert digest("[1.5] NVRM: Xid") == "cb8cc38b2bf517d8"
    assert Probe(node, "label", "image", "script").name == "konduktor-label-f3a6f8b4225c"


def test_a_tasks_link_still_says_where_its_job_is():
    link = "/dags/d/runs/r/tasks/t/plugin/konduktor-job?kind=JobSet&name=a&namespace=ml&conn_id=prod&later=1"
    assert (KONDUKTOR_KEY, LinkTarget.in_link(link)) == (
        "_link_konduktor",
        LinkTarget("JobSet", "a", "ml", "prod"),
    )
    assert LinkTarget.in_link("") is LinkTarget.in_link("s3://xcoms/reference") is None


def test_an_asset_watcher_loads_the_jobs_that_it_has_reported():
    stored = {
        "name": "a-*",
        "namespace": "ml",
        "konduktor_conn_id": "c",
        "label_selector": "x=y",
        "states": ["Failed"],
    }
    trigger = JobSetFinishedTrigger(**stored)
    assert trigger.serialize() == (
        "airflow_provider_konduktor.triggers.finished.JobSetFinishedTrigger",
        stored,
    )
    store = {"konduktor.finished.4bc54c58d534": {"told": ["0123456789ab"], "later": 1}}
    trigger.asset_state_store = Mock(_by_name={"asset": store})
    assert asyncio.run(
        AssetReportedJobs(FinishedJobsOptions(**trigger.serialize()[1]), trigger.asset_state_stores()).load()
    ) == {short_uid({"metadata": {"uid": "ffff-0123456789ab"}})}


def test_a_failure_of_a_kind_that_a_later_release_adds_is_a_job_failure():
    failure = {"kind": "NodeMelted", "summary": "It melted.", "rank": 3}
    error = Outcome.from_json(
        {"name": "a", "namespace": "b", "uid": "c", "state": "Failed", "failure": failure}
    ).failure.error()
    assert (type(error).__name__, str(error), error.rank) == ("JobFailed", "It melted.", 3)


def test_the_fingerprints_of_a_secret_still_find_it():
    from airflow_provider_konduktor._core.kube.masks import Fingerprint, Mask

    (mask := Mask()).add_fingerprints([Fingerprint("ry-", 12, "4d3155c8d6301760")])
    assert mask("a canary-value, a canary-other") == "a ***, a canary-other"


def test_a_deferral_is_resumed_by_its_own_try_and_by_any_if_its_try_was_not_stored():
    def is_anothers(stored):
        return deferrals.another_try_deferred({"ti": Mock(try_number=2), "task_state_store": stored})

    assert not is_anothers({})
    assert not is_anothers({"konduktor.deferred_try": 2})
    assert is_anothers({"konduktor.deferred_try": 1})


def test_the_annotations_of_a_job_that_is_being_moved_load_with_missing_or_unknown_keys():
    replacement = {
        "cause": "c",
        "noticed_at": 5,
        "attempt": 1,
        "next_attempt": 2,
        "counted_restarts": 0,
        "later": 1,
    }
    queue = {"items": "3:4:1:0", "size": 2, "failed": [1], "failure": {"kind": "JobFailed", "summary": "s"}}
    earlier = {
        "count": 1,
        "losses": 1,
        "launched_at": 1,
        "last_uid": "u",
        "replacement": replacement,
        "queue": queue,
    }
    stored = {
        "replacement": replacement | {"lost_nodes": ["a"], "avoided": {"bad": ["b"]}},
        "predecessors": earlier,
        "avoided-nodes": {"lost": [], "bad": ["b"], "last_resort": ["c"]},
        "node-failures": [{"pod": "p", "node": "b", "kind": "gpu"}],
    }
    jobset = {"metadata": {"annotations": {OURS + key: json.dumps(value) for key, value in stored.items()}}}
    assert Replacement.of(jobset) == Replacement("c", 5, 1, 2, 0, ("a",), AvoidedNodes(bad=("b",)))
    assert Predecessors.of(jobset).queue.failure.kind == "JobFailed"
    assert AvoidedNodes.of(jobset) == AvoidedNodes((), ("b",), ("c",))
    assert list(bad_nodes(stored_failures(jobset))) == ["b"]


def test_the_entries_of_a_jobs_resources_and_the_record_of_its_cluster_load():
    entry = {
        "number": 1,
        "accelerators": "H100:8",
        "cpus": "4",
        "memory": "16Gi",
        "image_id": "a",
        "use_spot": None,
    }
    entry |= {"queue": None, "connection": "west@b", "memory_size": 17179869184, "has_autoscaler": False}
    stored = {"all": [entry], "current": 0, "fallback_seconds": 600, "prefers_room": True, "since": 5.5}
    stored |= {"out_of_memory": 8, "refused": [0], "waited": [0], "later": 1}
    entries = Entries.of({"metadata": {"annotations": {OURS + "entries": json.dumps(stored)}}})
    assert (entries.entry.connection, entries.out_of_memory, entries.refused) == ("west@b", 8, (0,))
    location = {
        "kind": "JobSet",
        "name": "a",
        "connection": "west",
        "namespace": "ml",
        "uid": "u",
        "owner": "o",
        "moving_since": 0,
    }
    name = "konduktor-location-" + hashlib.sha256(b"JobSet/a").hexdigest()[:16]
    service = {"metadata": {"name": name, "annotations": {OURS + "location": json.dumps(location)}}}
    assert Location.of(service) == Location("JobSet", "a", "west", "ml", "u", "o")


def test_a_trigger_for_a_job_with_no_choice_of_resources_has_only_the_arguments_of_version_1():
    assert JobSetTrigger("a", owns_job=True).serialize()[1].keys() == {
        *("name", "namespace", "konduktor_conn_id", "min_seconds", "uid", "log_ranks"),
        *("queue_timeout", "startup_timeout", "owns_job"),
    }
