import json

import pytest

from airflow_provider_konduktor import render
from airflow_provider_konduktor._core.kube.error_redaction import redacted
from tests.support.jobs import task


@pytest.mark.parametrize("name", ["KEY", "PLUTO_API_KEY"])
@pytest.mark.parametrize("value", ["hf_0123456789", "Tr0ub!4dor&3xyz", 'a "quoted" one'])
def test_a_variable_is_hidden_as_typed_and_as_json_and_the_jobs_name_is_not(name, value):
    jobset = render(task("true", envs={name: value}))[-1]
    job = jobset["metadata"]["name"]
    assert redacted(f"{job}: {value} {json.dumps(value)}", jobset) == f'{job}: *** "***"'


def test_a_script_is_hidden_in_a_create_and_in_a_patch():
    secret = render(task("login hunter2hunter2"))[0]
    for sent in (secret, [{"op": "add", "path": "/stringData", "value": secret["stringData"]}]):
        assert redacted("found hunter2hunter2", sent) == "found ***"
