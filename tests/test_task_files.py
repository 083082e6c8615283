"""Checks task files of each kind, and those in the docs, against the real API server and the JSON Schema."""

import json
import re

import jsonschema
import pytest
import yaml

from airflow_provider_konduktor import SpecError, render
from airflow_provider_konduktor._core.spec import object_fields
from airflow_provider_konduktor._core.spec.config import Config, Kubernetes
from airflow_provider_konduktor._core.spec.resources import Autostop, JobConfig, JobRecovery, Resources
from airflow_provider_konduktor._core.spec.schema import schema_text
from airflow_provider_konduktor._core.spec.serving import Probe, Serving
from airflow_provider_konduktor._core.spec.sky_service import ReadinessProbe, ReplicaPolicy, SkyService
from airflow_provider_konduktor._core.spec.task import Task
from sandbox.layout import PROJECT
from tests.support.docs import PAGES, blocks

SCHEMA = PROJECT / "airflow_provider_konduktor" / "task.schema.json"
FILES = {path.name: path.read_text() for path in sorted((PROJECT / "tests" / "task_files").iterdir())}
TRAINING = "run: a\nnum_nodes: 2\nresources: {image_id: a, accelerators: 'H100:8'}\n"
RECIPES = {
    f"recipe {number}": TRAINING + text
    for number, text in enumerate(each for each in blocks("scheduling", "yaml") if each.startswith("config:"))
}
SERVING_GUIDE = blocks("serving", "yaml")
[SERVER] = (each for each in SERVING_GUIDE if each.startswith("# tasks/serve.yaml"))
# A block that names no file has keys to add to that server.
SERVER_ADDITIONS = [yaml.safe_load(each) for each in SERVING_GUIDE if not each.startswith("# tasks/")]


@pytest.mark.parametrize("text", (FILES | RECIPES).values(), ids=FILES | RECIPES)
def test_the_real_api_server_accepts_every_object_down_to_the_pods(sandbox, text):
    *dependents, jobset = render(text)
    made = [*dependents, jobset]
    # JobSet's webhook does not validate the templates, so each is also submitted as a Job and a Pod.
    for entry in jobset["spec"]["replicatedJobs"]:
        job = entry["template"]["spec"]
        pod = job["template"]["spec"]
        for policy in jobset["spec"].get("volumeClaimPolicies", ()):
            made += [
                {"apiVersion": "v1", "kind": "PersistentVolumeClaim"} | each for each in policy["templates"]
            ]
            pod = pod | {
                "volumes": pod["volumes"]
                + [{"name": each["metadata"]["name"]} for each in policy["templates"]]
            }
        template = {"metadata": job["template"]["metadata"] | {"name": "trial"}, "spec": pod}
        made.append(
            {
                "apiVersion": "batch/v1",
                "kind": "Job",
                "metadata": {"name": "trial"},
                "spec": job | {"template": template},
            }
        )
        made.append({"apiVersion": "v1", "kind": "Pod"} | template)
    assert all(map(sandbox.accepts, made))


def test_only_the_recipes_with_a_device_and_ipc_lock_get_no_warning_about_the_network(caplog):
    def warnings(text):
        caplog.clear()
        render(text)
        return [line for line in caplog.messages if "network" in line]

    infiniband, efa, topology = RECIPES.values()
    assert warnings(infiniband) == warnings(efa) == warnings(TRAINING.replace("2", "1")) == []
    assert warnings(TRAINING.replace("}", ", job_config: {completions: 9}}")) == []
    assert "GPUs in 2 pods and asks for no InfiniBand or EFA device" in warnings(topology)[0]
    assert "not for IPC_LOCK" in warnings(efa.replace("IPC_LOCK", "SYS_NICE"))[0]
    assert "IPC_LOCK" not in json.dumps(render(TRAINING))


def test_our_table_of_jobset_fields_matches_the_real_crd(sandbox):
    [crd] = sandbox.get("crd", "--field-selector=metadata.name=jobsets.jobset.x-k8s.io")

    def compare(kind, schema):
        container, item = object_fields.split_type(kind)
        if container:
            return compare(item, schema["items"])
        if kind in object_fields.JOBSET:
            assert object_fields.JOBSET[kind].keys() == schema["properties"].keys()
            return sum(
                compare(each, schema["properties"][name]) for name, each in object_fields.JOBSET[kind].items()
            )
        assert schema["type"] == {"int": "integer", "bool": "boolean", "str": "string"}.get(kind, "object")
        return 1

    assert (
        compare("JobSetSpec", crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"])
        > 20
    )


def test_the_shipped_schema_is_that_of_the_models():
    assert SCHEMA.read_text() == schema_text(), "Run `make schema`."


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(SCHEMA.read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_the_schema_accepts_the_task_files(validator):
    texts = [text for text in (FILES | RECIPES).values() if "kind: JobSet" not in text]
    assert [error.message for text in texts for error in validator.iter_errors(yaml.safe_load(text))] == []
    assert len(texts) > 5


@pytest.mark.parametrize(
    "addition",
    [
        "nme: a",
        "resources: {acelerators: H100}",
        "resources: {instance_type: a}",
        "envs: {a-b: c}",
        "config: {kubernetes: {pod_config: {spec: {containers: [{volumeMount: []}]}}}}",
    ],
)
def test_the_schema_and_the_reader_both_refuse_a_mistake(validator, addition):
    data = {"run": "a", "resources": {"image_id": "a"}} | yaml.safe_load(addition)
    assert not validator.is_valid(data)
    with pytest.raises(SpecError, match=r"known|virtual machine|variable name"):
        render(data)


@pytest.mark.parametrize("addition", SERVER_ADDITIONS)
def test_the_schema_accepts_the_servers_in_the_docs(validator, addition):
    assert validator.is_valid(yaml.safe_load(SERVER) | addition)


@pytest.mark.parametrize("addition", SERVER_ADDITIONS)
def test_the_real_api_server_accepts_the_servers_in_the_docs(sandbox, addition):
    # This cluster has no CRDs for these two kinds, so tests/releases checks them.
    items = [
        each
        for each in render(SERVER, overrides=addition)
        if each["kind"] not in ("HTTPRoute", "ScaledObject")
    ]
    assert all(map(sandbox.accepts, items))


def test_the_docs_name_every_key():
    docs = "".join(PAGES[page].read_text() for page in ("task-file", "migrating", "serving"))
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", docs))))
    sections = (Task, Resources, JobConfig, JobRecovery, Autostop, Kubernetes)
    sections += (Serving, Probe, SkyService, ReadinessProbe, ReplicaPolicy)
    keys = {key for each in sections for key in (*each.supported_keys(), *each.ignored, *each.refused)}
    assert (keys | Config.refused.keys()) - named == set()
