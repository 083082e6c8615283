"""Tests for the files that the decorator sends, run by the pod's script in a Python with no packages."""

import datetime
import enum
import functools
import json
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from urllib.parse import urlsplit

import pendulum
import pytest
from airflow.sdk import DAG, task

from airflow_provider_konduktor import SpecError
from airflow_provider_konduktor.testing import render_dag

SPEC = {"resources": {"image_id": "python:3.12-slim"}}
RATE = 0.1
format = "parquet"  # noqa: A001


def files_of(function, *args, decorator=None, context=None, **kwargs):
    with DAG("d", params={"epochs": 3}) as dag:
        task.konduktor(**{"spec": SPEC, "task_id": "t"} | (decorator or {}))(function)(*args, **kwargs)
    return render_dag(dag, context)["t"].objects[0]["stringData"]


@pytest.fixture
def call(tmp_path):
    """Return a runner that gives the text of result.json (or None) and all that the function printed."""

    def call(function, *args, rank="0", code=0, **kwargs):
        (job := tmp_path / "job").mkdir()
        for name, text in files_of(function, *args, **kwargs).items():
            (job / name).write_text(text)
        command = [sys.executable, "-S", "-E", job / "function.py"]
        variables = {"RANK": rank, "KONDUKTOR_OUTPUT_DIR": str(tmp_path / "out")}
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        result = tmp_path / "out/result.json"
        return result.read_text() if result.exists() else None, done.stdout + done.stderr

    return call


def test_arguments_arrive_as_the_standard_librarys_own_types(call):
    def show(*args, params, **kwargs):
        print(repr((args, params, kwargs["more"], "run_id" in kwargs)))

    moment, size = pendulum.datetime(2026, 1, 2, 3, tz="Asia/Tokyo"), enum.IntEnum("Size", "small").small
    given = (moment, moment.date(), pendulum.duration(days=1), Path("/a"), size, Decimal("1.10"), True)
    more = {1: (b"\0", {2}, [None, 1.5, "é $(x) \ud800"])}
    zone = datetime.timezone(datetime.timedelta(hours=9))
    plain = (
        datetime.datetime(2026, 1, 2, 3, tzinfo=zone),
        datetime.date(2026, 1, 2),
        datetime.timedelta(1),
        "/a",
        1,
    )
    assert call(show, *given, more=more) == (None, f"{((*plain, *given[5:]), {'epochs': 3}, more, True)!r}\n")


def test_the_function_is_sent_as_it_was_written(call, tmp_path):
    (tmp_path / "beside.py").write_text("NAME = 'from the workdir'")

    async def work(depth: pendulum.Duration = 2) -> Path:
        import dataclasses
        import pathlib

        import beside

        @dataclasses.dataclass
        class Score:
            value: "float"

        text = """
        # kept
  indented"""
        return await work(depth - 1) if depth else [text, beside.NAME, Score(1.0), pathlib.Path("/a"), {7}]

    assert json.loads(call(work)[0]) == [
        "\n        # kept\n  indented",
        "from the workdir",
        {"value": 1.0},
        "/a",
        [7],
    ]


def test_defaults_are_sent_as_values_and_annotations_in_the_body_still_resolve(call):
    def top(rate: pendulum.Duration = RATE, *, more: Path = Decimal("1.10")):
        import typing
        from fractions import Fraction

        class Arguments:
            share: Fraction

        return [rate, more, typing.get_type_hints(Arguments)["share"].__name__]

    assert json.loads(call(top)[0]) == [0.1, "1.10", "Fraction"]


def test_only_rank_0_writes_its_return_value(call):
    def one():
        import os

        os.environ["RANK"] = "0"
        return 1

    assert call(one, rank="1") == (None, "")


def test_a_traceback_has_the_dag_files_lines_and_none_of_ours(call):
    def fail():
        raise ValueError("the cause")

    assert call(fail, code=1)[1].splitlines() == [
        "Traceback (most recent call last):",
        f'  File "{__file__}", line {fail.__code__.co_firstlineno + 1}, in fail',
        '    raise ValueError("the cause")',
        "ValueError: the cause",
    ]


def takes(value=None):
    return value


def uses_globals():
    class Rates:
        first = RATE
        second = first

    return [os.sep, Rates.second]


def shadowed():
    return format


def generates():
    yield 1


def wants_the_task(ti):
    return ti


def enclosed(count=0):
    def reads():
        return count

    def changes():
        nonlocal count
        count += 1

    return reads, changes


@pytest.mark.parametrize(
    ("function", "result"), [(uses_globals, ["/", 0.1]), (shadowed, "parquet"), (enclosed(4)[0], 4)]
)
def test_a_name_from_outside_the_function_has_its_value(call, function, result):
    assert json.loads(call(function)[0]) == result


@pytest.mark.parametrize(
    ("function", "kwargs", "message"),
    [
        (takes, {"value": urlsplit("")}, "holds a value of the type SplitResult"),
        (enclosed()[1], {}, "changes changes a variable of the function around it"),
        (functools.wraps(takes)(lambda: 1), {}, "takes has a decorator under @task.konduktor"),
        (lambda: 1, {}, "takes a function that is written with def"),
        (generates, {}, "generates is a generator"),
        (wants_the_task, {}, "asks for ti, which exists only on a worker"),
        (takes, {"value": {"a": object()}}, "The argument value of takes holds a value of the type object"),
        (takes, {"value": "x" * 600_000}, "the limit is 786,432. Put large data in a bucket"),
        (
            takes,
            {"decorator": {"spec": SPEC | {"run": "python train.py"}}},
            "run would never call the function",
        ),
        (
            takes,
            {"decorator": {"spec": SPEC | {"run": "x $KONDUKTOR_FUNCTION"}, "torchrun": True}},
            "Keep one",
        ),
        (takes, {"decorator": {"spec": {"kind": "JobSet"}}}, "@task.konduktor needs a task file"),
        (takes, {"decorator": {"spec": None}}, "image_id is required"),
    ],
)
def test_what_cannot_work_in_a_pod_is_refused_before_one_is_made(function, kwargs, message):
    with pytest.raises(SpecError, match=message):
        files_of(function, **kwargs)


def test_a_task_files_own_run_may_start_the_function_or_be_removed_by_an_override():
    own = SPEC | {"run": 'accelerate launch "$KONDUKTOR_FUNCTION"'}
    assert files_of(takes, decorator={"spec": own})["run.sh"] == own["run"]
    other = {"spec": SPEC | {"run": "python train.py"}, "overrides": {"run": None}, "torchrun": True}
    assert files_of(takes, decorator=other)["run.sh"] == 'exec torchrun "$KONDUKTOR_FUNCTION"'


def test_an_image_with_no_python_fails_with_a_clear_message():
    done = subprocess.run(
        ["/bin/sh", "-c", files_of(takes)["run.sh"]], env={"PATH": "/none"}, capture_output=True
    )
    assert (done.returncode, b"the image has no Python 3" in done.stdout) == (127, True)


def test_wait_for_completion_cannot_be_false():
    with pytest.raises(ValueError, match="wait_for_completion cannot be false"):
        files_of(takes, decorator={"wait_for_completion": False})
