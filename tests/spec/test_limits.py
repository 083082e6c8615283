"""Tests that input over a limit is refused within a cap on memory and, for a template, on CPU time."""

import gc
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest
from airflow.sdk.execution_time import macros

from airflow_provider_konduktor import SpecError, render
from sandbox.layout import PROJECT
from tests.support.jobs import pod_of, task
from tests.support.oversized import CASES, EXPRESSIONS

CAP_SECONDS, CAP_BYTES = 1, 200_000_000


@pytest.fixture(scope="module")
def refusals():
    """Return how each case ended, by its name.

    The cases run in a separate process, because the caps must not apply to other tests' threads.
    """
    command = [sys.executable, "-m", "tests.spec.test_limits"]
    lines = subprocess.run(command, cwd=PROJECT, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(line.split("\t") for line in lines.splitlines())


@pytest.mark.parametrize("case", CASES)
def test_input_over_a_limit_is_refused_with_that_limit(refusals, case):
    assert refusals[case].startswith("SpecError")
    assert CASES[case][1] in refusals[case]


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("2 ** 10 + 7 % 4", "1027"),
        ("'%05.1f|%s' % (2.5, 'a') ~ '{:>3}'.format(1) ~ ('%d' | format(2))", "002.5|a  12"),
        ("rows | selectattr('n', 'lt', 2) | map(attribute='name') | join(',')", "row 0,row 1"),
        ("rows | length ~ rows[-1].name.replace(' ', '-').upper().center(10, '.')", "5000.ROW-4999."),
        ("rows | sort(attribute='n', reverse=true) | first | tojson", '{"n": 4999, "name": "row 4999"}'),
        ("(rows | tojson(indent=2) | indent(4)).count('name')", "5000"),
        ("'s3://b/{}/*.tar'.format('20260101') ~ ' %s/*' % 20260101", "s3://b/20260101/*.tar 20260101/*"),
        ("rows[:2] | map(attribute='n')", "[0, 1]"),
        ("missing | default('a') ~ (missing is defined) ~ (1.26 | round(1))", "aFalse1.3"),
    ],
)
def test_ordinary_expressions_are_well_within_the_limits(expression, text):
    context = {"rows": [{"n": n, "name": f"row {n}"} for n in range(5000)]}
    jobset = render(task("a"), envs={"A": f"{{{{ {expression} }}}}"}, context=context)[-1]
    assert {"name": "A", "value": text} in pod_of(jobset)["containers"][0]["env"]


def test_searches_in_a_loop_are_well_within_the_limits():
    paths = {f"data/part-{n}.tar": "x" * 50 for n in range(5000)}
    loop = "{% for p in list[:200] %}{% if p in map and p in list and 'z' not in p %}.{% endif %}{% endfor %}"
    jobset = render(task("a"), envs={"A": loop}, context={"map": paths, "list": list(paths)})[-1]
    assert {"name": "A", "value": "." * 200} in pod_of(jobset)["containers"][0]["env"]


def refuse_under_caps(spec, is_a_template):
    memory = psutil.Process().memory_info().vms + CAP_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    if is_a_template:
        signal.setitimer(signal.ITIMER_VIRTUAL, CAP_SECONDS)
    try:
        render(spec, context={"macros": macros})
    except (SpecError, MemoryError) as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
    return "It was not refused."


if __name__ == "__main__":
    render(task("{{ 'a' }}"))
    gc.freeze()  # Otherwise a child's first garbage collection would copy all of Airflow's memory.
    for name, (make, _) in CASES.items():
        if not os.fork():
            print(name, refuse_under_caps(make(), name in EXPRESSIONS), sep="\t", flush=True)
            os._exit(0)
        if os.wait()[1]:
            print(name, "It crashed, or passed the cap on time.", sep="\t", flush=True)
