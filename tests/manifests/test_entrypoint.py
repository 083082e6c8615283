"""Tests for the entrypoint of a one-node job, run as local processes.

test_pod.py tests each feature in one real pod.
"""

import json

import pytest
from airflow.sdk import literal

from airflow_provider_konduktor._core.manifests.conventions import GIVE_UP_CODE
from airflow_provider_konduktor._core.pods.result import without_frames
from tests.support.jobs import task
from tests.support.local_pod import run_locally

RESULT = '"$KONDUKTOR_OUTPUT_DIR/result.json"'


def write_result(home, text):
    return run_locally(
        home, task(f'printf "no line feed"; printf %s "$TEXT" > {RESULT}', envs={"TEXT": text})
    )


@pytest.mark.parametrize("size", [2048, 2049, 48 * 1024])
def test_a_result_up_to_the_limit_arrives_whole(tmp_path, size):
    result = {"text": "é\\\n" + "x" * (size - 21)}
    text = json.dumps(result, ensure_ascii=False, indent=1)
    assert len(text.encode()) == size
    ended = write_result(tmp_path, text)
    assert len(ended.message.encode()) <= 4096, "Kubernetes would cut the termination message."
    assert ended.result() == result
    assert without_frames((tmp_path / "log").read_text().splitlines()) == ["no line feed"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("1" * 49_153, "has 49,153 bytes, and the limit is 49,152"), ('{"a": ', "is not valid JSON")],
    ids=["too large", "malformed"],
)
def test_a_result_that_cannot_be_used_is_an_error_with_its_cause(tmp_path, text, cause):
    ended = write_result(tmp_path, text)
    with pytest.raises(ValueError, match=cause):
        ended.result()


@pytest.mark.parametrize("code", [213, 214, 255])
def test_a_reserved_exit_code_from_run_is_reported_but_is_not_the_containers_exit_code(tmp_path, code):
    ended = run_locally(tmp_path, task(f"exit {code}"))
    assert ended.report["exit"] == code
    assert ended.code not in (0, 213, 255, GIVE_UP_CODE)


def test_literal_keeps_braces_as_they_are(tmp_path):
    spec = literal("run: echo '{{ x }}'\nresources: {image_id: 'busybox:1.37'}\n")
    assert run_locally(tmp_path, spec).lines == ["{{ x }}"]
