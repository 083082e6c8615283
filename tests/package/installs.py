"""Installs the package from the network into clean environments, and runs a job from each.

`make package` runs these tests, because they are too slow for `make test`.
"""

import json
import re
import shutil
import subprocess
import tomllib

import pytest

from sandbox import airflow_home, conda
from sandbox.cache import run
from sandbox.layout import PROJECT
from tests.support.docs import save_files

UV = airflow_home.BIN / "uv"
PYTHONS = ("3.11", "3.13")
LOWEST = {
    "apache-airflow": "3.3.1",
    "apache-airflow-providers-cncf-kubernetes": "10.21.0",
    "kubernetes": "36.0.3",
}
FUNCTION = """

    @task.konduktor(spec={"resources": {"image_id": "python:3.12-slim"}}, deferrable=False)
    def double(score):
        print("Doubled:", 2 * score)

    double(greet.output["result.score"])
"""
# This script loads the parts of the package that running a job does not.
THE_REST = """
from airflow import plugins_manager
from fastapi import Request
import airflow_provider_konduktor as provider
from airflow_provider_konduktor import testing
from airflow_provider_konduktor._runtime.triggerer import finished_stream
from airflow_provider_konduktor.ui import app, pages

assert "site-packages" in provider.__file__
assert [each["url_prefix"] for each in plugins_manager.get_fastapi_plugins()[0]] == ["/konduktor"]
assert b"It is" in pages.render(Request({"type": "http"}), "note.html", embedded=True, note="It is").body
assert all(getattr(provider, name) for name in provider.__all__)
"""


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """Return the wheel's path and the git URL. The git URL installs only what is committed."""
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--out-dir", folder, PROJECT)
    return {"wheel": str(next(folder.glob("*.whl"))), "git": f"git+file://{PROJECT}"}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("versions", ["lowest", "newest"])
@pytest.mark.parametrize("python", PYTHONS)
def test_a_clean_install_runs_a_job(python, versions, source, sources, kube, tmp_path):
    def within(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert done.returncode == 0, done.stdout[-8000:]
        return done.stdout

    save_files("getting-started", dags := tmp_path / "dags")
    (dags / "hello.py").write_text((dags / "hello.py").read_text() + FUNCTION)
    own = airflow_home.variables(
        tmp_path / "home",
        dags,
        {"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace},
    )
    bin_folder = tmp_path / "env/bin"
    variables = airflow_home.environment(own | {"PYTHONPATH": "", "VIRTUAL_ENV": str(bin_folder.parent)})
    variables["PATH"] = variables["PATH"].replace(str(airflow_home.BIN), str(bin_folder))
    within(
        UV, "venv", "--python", conda.programs(f"python-{python}", f"python={python}") / "bin/python", "env"
    )
    # Our dependencies are listed explicitly, so that each gets the lowest version that Airflow allows.
    needs = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = [f"{name}=={version}" for name, version in LOWEST.items()]
    lowest = ["--resolution=lowest-direct", *pins, *needs] if versions == "lowest" else []
    within(UV, "pip", "install", sources[source], *lowest)
    listed = json.loads(within(UV, "pip", "list", "--quiet", "--format=json"))
    found = {each["name"]: each["version"] for each in listed if each["name"] in LOWEST}
    print(found)
    assert all((found[name] == version) == (versions == "lowest") for name, version in LOWEST.items())

    within(bin_folder / "python", "-c", THE_REST)
    within(bin_folder / "airflow", "db", "migrate")
    log = within(bin_folder / "airflow", "dags", "test", "hello")
    assert re.search(r"\[rank 1\] Run manual\S* from rank 1 of 2", log), log
    assert "[rank 0] Doubled: 1.8" in log
    kube.wait_until_empty()
    shutil.rmtree(bin_folder.parent)
