"""Tests the parts of `make bench`, which is slow and so is rarely run.

The tests also enforce the benchmarks' goals that are counts rather than timings.
"""

import pkgutil
import subprocess
import sys
from importlib import import_module

import pytest

import benchmarks
from benchmarks import log_lines, manifest_size, parsing
from benchmarks.figures import Figure


@pytest.mark.parametrize("name", [each.name for each in pkgutil.iter_modules(benchmarks.__path__)])
def test_each_module_loads(name):
    assert import_module(f"benchmarks.{name}").__doc__


def test_the_objects_for_1024_nodes_are_within_twice_the_size_of_those_for_8():
    assert [1 <= figure.ratio <= 2 for figure in manifest_size.figures()] == [True, True]


def test_building_the_operator_loads_few_modules_beyond_those_of_any_operator_with_a_link():
    script = """
import sys
from airflow.sdk import DAG, BaseOperator, BaseOperatorLink
with DAG("train"):
    BaseOperator(task_id="any")
    before = set(sys.modules)
    from {module} import {name}
    {name}(task_id="train", {arguments})
print(*(name + "." * hasattr(sys.modules[name], "__path__") for name in set(sys.modules) - before))
"""
    output = subprocess.check_output([sys.executable, "-c", script.format(**parsing.OURS)], text=True)
    loaded = output.splitlines()[-1].split()
    assert {name.partition(".")[0] for name in loaded} == {"airflow_provider_konduktor"}
    packages = [name for name in loaded if name.endswith(".")]
    assert len(packages) <= 4
    assert len(loaded) - len(packages) <= 6


@pytest.mark.parametrize(
    ("figure", "row"),
    [
        (
            Figure("a", "s", [1, 2.345, 9], "b", [1500, 2345], goal=1 / 100),
            "| a | 2.35 s (1 to 9) | b | 1,922 s (1,500 to 2,345) | 1/820 | 1/100 |",
        ),
        (Figure("a", "s", [6], "b", [5], goal=1.15), "| a | 6 s | b | 5 s | 1.20 | 1.15: **missed** |"),
        (Figure("a", "", [0, 0, 3], goal=0), "| a | 0 (0 to 3) |  |  |  | 0: **missed** |"),
    ],
)
def test_a_row_has_the_median_the_spread_and_whether_the_goal_holds(figure, row):
    assert figure.row() == row


@pytest.mark.parametrize(("found", "count"), [([1, 2, 3], 0), ([1, 2, 1, 2, 3], 2), ([1, 1, 3], 2), ([3], 2)])
def test_a_repeated_line_does_not_cancel_out_a_lost_line(found, count):
    assert log_lines.lost_or_repeated(found, 3) == count
