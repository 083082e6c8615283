import pytest

from airflow_provider_konduktor._core.manifests.identity import Identity, job_name, label_value
from airflow_provider_konduktor._core.manifests.inputs import InstallationSettings
from airflow_provider_konduktor._core.spec.layers import Defaults
from airflow_provider_konduktor._runtime.prepare.render import plan_of
from tests.support.jobs import task

LONGEST = {"dag-id": "D." * 125, "task-id": "_9" + "é.T" * 82 + "--", "run-id": "manual__:+" * 25}


def test_names_and_labels_stay_compatible_with_jobs_that_are_already_running():
    identity = Identity(
        job_name("Train", "token"), "ns", "token", {"run-id": "manual__2026-01-01T00:00:00+00:00"}
    )
    assert identity.name == "train-d1a35ea36a"
    assert identity.labels == {
        "app.kubernetes.io/managed-by": "airflow-provider-konduktor",
        "airflow-provider-konduktor/owner": "df9b5d8efb7a67977eb27ce8bf662bff",
        "airflow-provider-konduktor/run-id": "manual__2026-01-01T00-00-00-00-00-34ecef6dd9",
    }


@pytest.mark.parametrize(
    ("wanted", "stem"),
    [
        ("My_Model.v2", "my-model-v2"),
        ("9lives", "job-9lives"),
        ("café", "cafe"),
        ("训练", "job"),
        ("a" * 29 + ".b", "a" * 29),
    ],
)
def test_any_name_becomes_a_dns_name(wanted, stem):
    assert job_name(wanted, "token")[:-11] == stem


def test_ids_that_a_label_cannot_hold_stay_distinct():
    ids = ["a:b", "a+b", "a-b", "x" * 70 + "1", "x" * 70 + "2", "::", "++"]
    assert len({label_value(text) for text in ids}) == len(ids)
    assert label_value("a-b") == "a-b"


def longest(kube, **keys):
    plan = plan_of(
        task("true", name=LONGEST["task-id"], **keys), None, None, None, InstallationSettings(), Defaults()
    )
    return plan.render(plan.identity("token", kube.namespace, LONGEST)).objects


@pytest.mark.parametrize("keys", [{"num_nodes": 1024}, {"job_config": {"completions": 100_000}}])
def test_the_real_webhook_accepts_the_longest_ids_with_the_most_pods(kube, keys):
    assert {len(text) for text in LONGEST.values()} == {250}
    objects = longest(kube, **keys)
    created = [kube.create(item, "--dry-run=server") for item in objects]
    assert len(created[-1]["metadata"]["name"]) == 41
    objects[-1]["metadata"]["name"] += "xx"
    with pytest.raises(AssertionError, match="JobSet name is too long"):
        kube.create(objects[-1], "--dry-run=server")


def test_a_job_with_the_longest_ids_runs(kube, hook):
    *_, jobset = [kube.create(item) for item in longest(kube, num_nodes=2)]
    assert hook.wait(jobset["metadata"]["name"], timeout=120).state == "Completed"
