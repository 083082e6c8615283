"""Tests what the demo and pytest do on a machine where the sandbox cannot run."""

import os
import subprocess
import sys

import pytest

from sandbox.layout import PROJECT

pytestmark = pytest.mark.slow

AS_A_USER = "import os, platform; os.geteuid = lambda: 1000; platform.system = lambda: 'Linux'"
ON_A_MAC = "import platform; platform.system = lambda: 'Darwin'"


def run(pretence, module, *arguments, ci=""):
    script = f"{pretence}; import runpy; runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, cwd=PROJECT, env=os.environ | {"CI": ci}, capture_output=True, text=True)


@pytest.mark.parametrize(("pretence", "reason"), [(AS_A_USER, "it needs root"), (ON_A_MAC, "it needs Linux")])
def test_the_demo_says_why_and_how_to_use_another_cluster(pretence, reason):
    done = run(pretence, "sandbox", "demo")
    assert done.returncode == 1
    assert f"The sandbox cannot run here: {reason}" in done.stderr
    assert "make demo CONTEXT=<context>" in done.stderr


@pytest.mark.parametrize(("ci", "code"), [("", 0), ("true", 1)])
def test_the_tests_say_what_they_left_out_and_under_ci_that_is_a_failure(ci, code):
    done = run(AS_A_USER, "pytest", "-p", "no:cacheprovider", "tests/manifests/test_identity.py", ci=ci)
    assert "Left out 3 tests, because the sandbox cannot run here: it needs root" in done.stdout
    assert "7 passed" in done.stdout
    assert done.returncode == code
