"""Tests how `ordered`, `any_of` and several accelerators become the entries of a task's resources."""

import pytest

from airflow_provider_konduktor import SpecError, render
from airflow_provider_konduktor._core.spec.buckets import BucketUrl
from airflow_provider_konduktor._core.spec.layers import Defaults
from tests.support.jobs import pod_of, task

BASE = "run: a\nresources:\n  image_id: a\n"


def described(loaded):
    resources = (entry.task.resources for entry in loaded.entries or [loaded])
    return [(str(each.accelerators), str(each.cpus), each.image_id) for each in resources]


def find_cluster(connection, context):
    if connection == "missing" or context == "forbidden":
        raise ValueError("It is not there.")
    bucket = BucketUrl.parse("s3://other") if connection == "with_bucket" else None
    return connection or context, Defaults(image="theirs", bucket=bucket)


def test_each_entry_has_the_keys_beside_the_list_unless_it_sets_them(loaded):
    text = "  cpus: 2\n  ordered:\n  - accelerators: [H100:4, MI300X:8]\n  - {cpus: 8, image_id: b}\n"
    assert described(loaded(BASE + text)) == [
        ("H100:4", "2", "a"),
        ("MI300X:8", "2", "a"),
        ("None", "8", "b"),
    ]


@pytest.mark.parametrize(
    ("text", "prefers_room"),
    [
        ("ordered: [{cpus: 1}, {cpus: 2}]", False),
        ("any_of: [{cpus: 1}, {cpus: 2}]", True),
        ("accelerators: [H100:4, A100:8]", True),
        ("accelerators: {H100: 4, A100: 8}", True),
    ],
)
def test_only_ordered_waits_for_an_entry_that_has_no_room(loaded, text, prefers_room):
    assert loaded(f"{BASE}  {text}\n").prefers_room is prefers_room


def test_entries_that_differ_only_in_ignored_keys_are_no_choice(loaded):
    assert loaded(BASE + "  any_of: [{cloud: aws}, {cloud: gcp}]\n").entries == ()


def test_an_override_wins_over_every_entry(loaded):
    text = BASE + "  any_of: [{accelerators: L4, cpus: 1}, {accelerators: T4, cpus: 2}]\n"
    found = loaded(text, overrides={"resources": {"accelerators": "H100"}})
    assert described(found) == [("H100:1", "1", "a"), ("H100:1", "2", "a")]


def test_an_entry_in_another_cluster_has_that_connections_defaults(loaded):
    text = "run: a\nresources:\n  ordered: [{}, {connection: west}]\n"
    found = loaded(text, defaults=Defaults(image="ours"), find_cluster=find_cluster)
    assert [(each.cluster, each.task.resources.image_id) for each in found.entries] == [
        (None, "ours"),
        ("west", "theirs"),
    ]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("connection: missing", "6: resources.connection cannot be used: It is not there."),
        ("infra: k8s/forbidden", "6: resources.infra cannot be used: It is not there."),
        (
            "connection: with_bucket",
            "6: resources has entries whose connections do not have the same bucket.",
        ),
    ],
)
def test_a_cluster_that_cannot_be_used_is_refused_with_its_line(error, entry, message):
    text = f"{BASE}  ordered:\n  - cpus: 1\n  - {entry}\n"
    assert message in error(text, find_cluster=find_cluster)


def test_a_context_outside_the_entries_is_ignored_unless_the_connection_allows_it(loaded):
    found = loaded(BASE + "  infra: k8s/forbidden\n", find_cluster=find_cluster)
    assert (found.cluster, found.warnings) == (
        None,
        ["task.yaml:4: resources.infra is ignored: It is not there."],
    )
    assert loaded(BASE + "  infra: k8s/prod\n", find_cluster=find_cluster).cluster == "prod"


@pytest.mark.parametrize(("claim", "entry"), [("{size: 5}", "cpus: 2"), ("shared", "connection: west")])
def test_a_checkpoint_claim_that_cannot_follow_the_job_needs_a_bucket(loaded, error, claim, entry):
    text = f"{BASE}  ordered: [{{cpus: 1}}, {{{entry}}}]\nvolumes:\n  /konduktor/checkpoint: {claim}\n"
    assert "is a claim that cannot follow the job" in error(text)
    assert len(loaded(text, defaults=Defaults(bucket=BucketUrl.parse("s3://b"))).entries) == 2


def test_one_login_is_not_sent_to_the_registries_of_several_images():
    login = {"SKYPILOT_DOCKER_USERNAME": "u", "SKYPILOT_DOCKER_PASSWORD": "p"}
    spec = task("a", ordered=[{"image_id": "a.example/x"}, {"image_id": "b.example/x"}], secrets=login)
    with pytest.raises(SpecError, match="has images from several registries"):
        render(spec)


def test_render_shows_the_first_entry_with_one_kind_of_gpu():
    pod = pod_of(render(task("a", accelerators=["H100:4", "A100:8"]))[-1])
    assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "4"
    assert "a100" not in str(pod).lower()
