"""Runs the released version of the provider, which it takes from git."""

import json
import subprocess
import sys

import yaml

from sandbox.layout import PROJECT

RELEASED = "b268599"
PREAMBLE = """
import json, os, sys
import airflow_provider_konduktor as provider
assert provider.__file__.startswith(os.getcwd())
given = json.load(sys.stdin)
"""


def released_role(name):
    path = f"{RELEASED}:airflow_provider_konduktor/rbac/{name}.yaml"
    return yaml.safe_load(subprocess.check_output(["git", "show", path], cwd=PROJECT))


def run_as_released(folder, code, given):
    """Run `code` with the names `provider` and `given`."""
    archive = subprocess.check_output(["git", "archive", RELEASED, "airflow_provider_konduktor"], cwd=PROJECT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    command = [sys.executable, "-c", PREAMBLE + code]
    subprocess.run(command, input=json.dumps(given), text=True, cwd=folder, check=True)
