"""Tests which values Airflow is asked to mask, and what it then stores as a task's rendered fields."""

import json
import uuid

import pytest
import yaml
from airflow.sdk import DAG
from airflow.sdk._shared.secrets_masker import _secrets_masker
from airflow.sdk.execution_time.task_runner import _serialize_rendered_fields

from airflow_provider_konduktor import KonduktorLaunchOperator, KonduktorServeOperator
from airflow_provider_konduktor._runtime.connection.secret_values import mask_value
from tests.support.jobs import driver_and_workers, pod_config, pod_of, task
from tests.support.servers import server


def with_login(value):
    manifest = driver_and_workers("a", "true", "true")
    pod_of(manifest)["containers"][0]["env"] = login(value)
    return manifest


def login(password):
    given = {"USERNAME": "user", "PASSWORD": password}
    return [{"name": f"SKYPILOT_DOCKER_{key}", "value": value} for key, value in given.items()]


PLACES = {
    "a git password": lambda value: task("a", workdir={"url": f"https://u:{value}@git.invalid/r.git"}),
    "a git token": lambda value: task("a", workdir=f"https://{value}@git.invalid/r.git"),
    "a URL in a script": lambda value: task(f"pip install git+https://u:{value}@git.invalid/r.git"),
    "a manifest's registry password": with_login,
    "a pod_config's registry password": lambda value: task(
        "a", **pod_config(containers=[{"env": login(value)}])
    ),
    "a smoke header": lambda value: server(
        serving={"smoke": {"path": "/", "headers": {"X-Key": f"Bearer {value}"}}}
    ),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("argument", ["spec", "overrides", "text"])
@pytest.mark.parametrize("templated", [False, True], ids=["typed", "templated"])
def test_a_credential_is_not_in_the_rendered_fields(place, argument, templated):
    value = f"canary{uuid.uuid4().hex}"
    given = PLACES[place]("{{ value }}" if templated else value)
    arguments = {
        "spec": {"spec": given},
        "overrides": {"spec": {"kind": "JobSet"} if "kind" in given else {}, "overrides": given},
        "text": {"spec": yaml.safe_dump(given, width=999)},
    }[argument]
    kind = KonduktorServeOperator if "serving" in given else KonduktorLaunchOperator
    operator = kind(task_id="t", dag=DAG("d"), **arguments)
    operator.render_template_fields({"value": value})
    shown = json.dumps(_serialize_rendered_fields(operator))
    assert value not in shown
    assert "busybox" in shown


def test_the_job_still_gets_what_the_rendered_fields_hide(capsys):
    value = f"canary{uuid.uuid4().hex}"
    operator = KonduktorLaunchOperator(task_id="t", dag=DAG("d"), spec=with_login(value))
    operator.render_template_fields({})
    assert operator.spec == with_login(value)
    operator.dry_run()
    assert "-registry" in capsys.readouterr().out


def test_a_literal_multiline_secret_in_yaml_text_is_masked():
    lines = [f"canary{uuid.uuid4().hex}" for _ in range(3)]
    text = "run: a\nsecrets:\n  KEY: |\n" + "".join(f"    {line}\n" for line in lines)
    operator = KonduktorLaunchOperator(task_id="t", dag=DAG("d"), spec=text)
    operator.render_template_fields({})
    assert "canary" not in json.dumps(_serialize_rendered_fields(operator))


def test_the_number_of_mask_patterns_does_not_grow_with_a_secrets_lines():
    def added(lines):
        before = len(_secrets_masker().patterns)
        mask_value("\n".join(uuid.uuid4().hex for _ in range(lines)))
        return len(_secrets_masker().patterns) - before

    assert 0 < added(2000) == added(2)
