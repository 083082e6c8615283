"""Tests for the objects that `render` builds for a job."""

import json

import pytest

from airflow_provider_konduktor import SpecError, render
from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor.provider_info import SETTINGS
from tests.support.jobs import task


def template(objects):
    return objects[-1]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]


@pytest.mark.parametrize(
    ("keys", "requests", "limits"),
    [
        ({}, {}, {}),
        ({"cpus": 4, "memory": 16}, {"cpu": "4", "memory": "16Gi"}, {"cpu": "4", "memory": "16Gi"}),
        ({"cpus": "4+", "memory": "8.5+"}, {"cpu": "4", "memory": "8704Mi"}, {}),
        ({"cpus": 0.5, "memory": "4x"}, {"cpu": "500m", "memory": "2Gi"}, {"cpu": "500m", "memory": "2Gi"}),
        ({"cpus": "250m+", "memory": "512Mi"}, {"cpu": "250m", "memory": "512Mi"}, {"memory": "512Mi"}),
        ({"memory": "16GB+"}, {"memory": "16Gi"}, {}),
        ({"memory": "1G+"}, {"memory": "954Mi"}, {}),
        (
            {"accelerators": "h100:2"},
            {"cpu": "8", "memory": "32Gi", "nvidia.com/gpu": "2"},
            {"nvidia.com/gpu": "2"},
        ),
        (
            {"accelerators": {"MI300X": 1}},
            {"cpu": "4", "memory": "16Gi", "amd.com/gpu": "1"},
            {"amd.com/gpu": "1"},
        ),
    ],
)
def test_resources_become_requests_and_limits(keys, requests, limits):
    [container] = template(render(task("true", **keys)))["spec"]["containers"]
    assert container["resources"] == {"requests": requests, "limits": limits}


def test_a_gpu_pod_tolerates_its_taint_and_asks_for_native_sidecars_and_no_eviction():
    pod = template(render(task("true", accelerators="H100:8")))
    assert {"key": "nvidia.com/gpu", "operator": "Exists"} in pod["spec"]["tolerations"]
    assert pod["metadata"]["annotations"] == {
        "karpenter.sh/do-not-disrupt": "true",
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "sidecar.istio.io/nativeSidecar": "true",
        "config.alpha.linkerd.io/proxy-enable-native-sidecar": "true",
        "config.beta.linkerd.io/proxy-enable-native-sidecar": "true",
    }
    assert pod["spec"]["terminationGracePeriodSeconds"] == 310


def test_labels_reach_the_jobset_and_its_pods_but_cannot_replace_ours():
    labels = {"team": "a", "kueue.x-k8s.io/queue-name": "q", "airflow-provider-konduktor/owner": "other"}
    objects = render(task("true", labels=labels))
    on_jobset, on_pods = objects[-1]["metadata"]["labels"], template(objects)["metadata"]["labels"]
    assert (on_jobset["team"], on_pods["team"], on_jobset["kueue.x-k8s.io/queue-name"]) == ("a", "a", "q")
    assert "kueue.x-k8s.io/queue-name" not in on_pods
    assert on_jobset["airflow-provider-konduktor/owner"] != "other"
    assert (on_jobset["trainy.ai/username"], on_jobset["trainy.ai/accelerator"]) == ("airflow", "None")


def test_the_jobset_comes_last_and_all_else_is_among_its_known_dependents(tmp_path):
    secrets = {"A": "a", "SKYPILOT_DOCKER_USERNAME": "u", "SKYPILOT_DOCKER_PASSWORD": "p"}
    *dependents, jobset = render(task("true", num_nodes=2, workdir=str(tmp_path), secrets=secrets))
    found = [(item["kind"], item["metadata"]["name"]) for item in dependents]
    name = jobset["metadata"]["name"]
    # Only a launch adds the Secret with the other entries of the resources.
    assert {*found, ("Secret", conventions.entries_secret(name))} == set(conventions.dependents(name))
    assert {name for _, name in found} <= conventions.needed_dependents(jobset)


def test_the_manifest_hardly_grows_with_the_number_of_nodes():
    few, many = (len(json.dumps(render(task("true", num_nodes=size)))) for size in (8, 1024))
    assert many - few < 100


def test_render_takes_a_path_text_or_a_dict_with_jinja(tmp_path, monkeypatch):
    text = "run: echo {{ word }}\nresources: {image_id: 'busybox:1.37'}\n"
    (tmp_path / "task.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    expected = render(task("echo hi", envs={"A": "hi"}, num_nodes=2))
    for spec in ("task.yaml", tmp_path / "task.yaml", text, task("echo {{ word }}")):
        arguments = {"envs": {"A": "{{ word }}"}, "overrides": {"num_nodes": "{{ n }}"}}
        assert render(spec, context={"word": "hi", "n": 2}, **arguments) == expected


def test_a_value_in_a_path_cannot_become_the_task():
    with pytest.raises(SpecError, match="a value that was put into it holds a line break"):
        render("{{ name }}.yaml", context={"name": "run: other\nresources: {image_id: a}\n#"})


def test_scripts_too_long_for_a_secret_are_refused():
    with pytest.raises(
        SpecError, match="spec: run and setup hold 1,000,001 bytes, and the limit is 1,000,000"
    ):
        render(task("x" * 1_000_000, setup="x"))


def test_the_documented_images_are_the_ones_used():
    config = {"jobs": {"bucket": "s3://b"}, "tailscale": {"secret_name": "tailnet"}}
    helpers = template(render(task("true", config=config)))["spec"]["initContainers"]
    documented = {default for name, (default, _) in SETTINGS.items() if name.endswith("_image")}
    assert {each["image"] for each in helpers} == documented
