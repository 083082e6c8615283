"""Tests what the decorator takes along from the DAG file, by running the pod's script without that file."""

import json
import runpy
import subprocess
import sys
import textwrap

import pytest

from airflow_provider_konduktor import SpecError
from airflow_provider_konduktor.testing import render_dag

HEADER = """
from airflow.sdk import DAG, Variable, dag, task
on_cluster = task.konduktor(spec={"resources": {"image_id": "python:3.12-slim"}})
"""


@pytest.fixture
def run(tmp_path):
    """Return a function that gives the result of a DAG file's `work`, in a Python with no packages."""

    def run(text, call="work()", **variables):
        future = "from __future__ import annotations\n" * variables.pop("lazy", False)
        ending = f"\nwith DAG('d') as made:\n    {call}\n" if call else ""
        (file := tmp_path / "dag.py").write_text(future + HEADER + textwrap.dedent(text) + ending)
        [rendered] = render_dag(runpy.run_path(str(file), run_name="unusual_prefix_dag")["made"]).values()
        file.unlink()
        run.payload = json.loads(rendered.objects[0]["stringData"]["function.json"])
        run.payload["is_mapped"] = variables.pop("is_mapped", False)
        (tmp_path / "function.json").write_text(json.dumps(run.payload))
        (tmp_path / "function.py").write_text(rendered.objects[0]["stringData"]["function.py"])
        variables |= {"RANK": "0", "KONDUKTOR_OUTPUT_DIR": str(tmp_path / "out")}
        (tmp_path / "out").mkdir(exist_ok=True)
        command = [sys.executable, "-S", "-E", tmp_path / "function.py"]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        run.log = done.stdout + done.stderr
        return json.loads((tmp_path / "out/result.json").read_text()) if done.returncode == 0 else run.log

    return run


def test_imports_constants_helpers_and_classes_come_along_and_nothing_else_does(run):
    text = """
        import os, math, pendulum
        import os.path as paths
        import xml.dom.minidom
        import functools, re
        from dataclasses import dataclass, field
        from fractions import *
        from pathlib import Path
        try:
            import no_such_module as json
        except ImportError:
            import json

        PASSWORD = "not for the pod"
        YEAR = pendulum.datetime(2026, 1, 1).year
        RATES = {"a": 1}
        for name in "bc":
            RATES[name] = 2
        ROOT = Path("/data") / str(YEAR); WORD = re.compile("[a-z]+")

        @functools.cache
        def double(x, by=RATES["b"]):
            return x * by if x < 100 else halve(x)

        def halve(x):
            return double(x // 1000)

        @dataclass
        class Base:
            rates: dict = field(default_factory=lambda: RATES)

        class Config(Base):
            def total(self):
                return math.fsum(super().__getattribute__("rates").values())

        DEFAULT = Config()

        @on_cluster
        def work():
            tag = xml.dom.minidom.parseString("<a/>").firstChild.tagName
            return [double(4000), DEFAULT.total(), ROOT / "x", WORD.findall("1ab"), json.dumps(tag),
                    paths.sep, str(Fraction(1, 2))]
    """
    assert run(text) == [8, 5.0, "/data/2026/x", ["ab"], '"a"', "/", "1/2"]
    assert "not for the pod" not in str(run.payload)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_pickling_and_multiprocessing_work(run, method):
    text = """
        import multiprocessing, pickle

        class Model:
            weight = 3

        def scale(model):
            return model.weight * 2

        @on_cluster
        def work(method):
            with multiprocessing.get_context(method).Pool(2) as pool:
                return pool.map(scale, [pickle.loads(pickle.dumps(Model()))] * 2)
    """
    assert run(text, f"work({method!r})") == [6, 6]


@pytest.mark.parametrize("lazy", [False, True])
def test_an_argument_may_be_an_instance_or_a_function_of_the_file(run, lazy):
    text = """
        import enum, pendulum
        from dataclasses import dataclass, fields
        from typing import ClassVar, NamedTuple

        class Size(enum.Enum):
            small = 1

        class Shape(NamedTuple):
            width: int

        @dataclass(frozen=True)
        class Config:
            known: ClassVar[int] = 1
            size: Size
            shape: Shape
            day: object

        def negate(x):
            return -x

        @on_cluster
        def work(config, change):
            return [config.size.name, change(config.shape.width), config.day, len(fields(config))]
    """
    call = "work(Config(Size.small, Shape(5), pendulum.date(2026, 1, 2)), negate)"
    assert run(text, call, lazy=lazy) == ["small", -5, "2026-01-02", 3]


def test_conditions_loops_and_optional_imports_decide_as_they_do_in_the_file(run, tmp_path):
    (tmp_path / "only_in_the_pod.py").write_text("NAME = 'found'")
    text = """
        from pathlib import Path
        try:
            import only_in_the_pod
        except ImportError:
            only_in_the_pod = None

        PRODUCTION = True
        if PRODUCTION:
            ROOT = Path("/production")
        else:
            ROOT = Path("/trial")
        FOLDERS = {}
        for name in "ab":
            FOLDERS[name] = ROOT / name

        @on_cluster
        def work():
            return [FOLDERS, only_in_the_pod.NAME]
    """
    assert run(text) == [{"a": "/production/a", "b": "/production/b"}, "found"]


def test_a_registry_has_its_entries(run):
    text = """
        LOSSES = {}

        def register(function):
            LOSSES[function.__name__] = function
            return function

        @register
        def one():
            return 1

        LOSSES["two"] = lambda: 2

        @on_cluster
        def work():
            return {name: loss() for name, loss in LOSSES.items()}
    """
    assert run(text) == {"one": 1, "two": 2}


def test_the_names_of_the_function_that_makes_the_dag_come_along(run):
    text = """
        def make(rate):
            import math
            offset = 1

            def helper(x):
                return math.floor(x * rate) + offset

            @on_cluster
            def work():
                return helper(10)

            return work
    """
    assert run(text, "make(0.55)()") == 6


def test_a_helpers_traceback_has_the_files_lines(run):
    text = "def helper():\n    raise ValueError(1)\n\n@on_cluster\ndef work():\n    helper()"
    assert run(text).splitlines()[-3:] == [
        f'  File "{run.payload["file"]}", line 5, in helper',
        "    raise ValueError(1)",
        "ValueError: 1",
    ]


def test_logging_shows_info_and_can_still_be_configured(run):
    text = """
        import logging
        log = logging.getLogger(__name__)

        @on_cluster
        def work():
            log.debug("hidden")
            log.info("first")
            logging.basicConfig(format="> %(message)s")
            logging.info("second")
            return 1
    """
    run(text)
    assert run.log == "first\n> second\n"


@pytest.mark.parametrize(
    ("is_mapped", "writes", "added"),
    [(True, True, {"output_uri": "s3://b/j"}), (True, False, {}), (False, True, {})],
)
def test_a_mapped_functions_result_says_where_its_outputs_are(run, is_mapped, writes, added):
    text = """
        import os

        @on_cluster
        def work(writes):
            writes and open(os.environ["KONDUKTOR_OUTPUT_DIR"] + "/model.bin", "w").close()
            return {"loss": 1}
    """
    assert (
        run(text, f"work({writes})", is_mapped=is_mapped, KONDUKTOR_OUTPUT_URI="s3://b/j")
        == {"loss": 1} | added
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def helper():\n    return Variable.get('a')", "work needs Variable, which comes from airflow.sdk"),
        ("for helper in [open]:\n    pass", "needs helper, which is not set by an import, a def"),
    ],
)
def test_a_name_that_cannot_go_to_the_pod_is_refused(run, text, message):
    with pytest.raises(SpecError, match=rf"dag.py:\d+: .*{message}"):
        run(f"{text}\n\n@on_cluster\ndef work():\n    return helper()")
