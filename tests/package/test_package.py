"""Tests the package's metadata, its public names, its wheel, and the examples that a new user starts from."""

import re
import runpy
import tomllib
import zipfile
from importlib import import_module

import pytest
from airflow.sdk import Connection
from packaging.requirements import Requirement

import airflow_provider_konduktor
from sandbox import airflow_home, images
from sandbox.cache import run
from sandbox.layout import PROJECT


def test_airflow_discovers_the_provider_and_its_connection_type():
    from airflow.providers_manager import ProvidersManager

    manager = ProvidersManager()
    info = manager.providers["airflow-provider-konduktor"].data
    assert (
        type(Connection(conn_id="any", conn_type="konduktor").get_hook())
        is airflow_provider_konduktor.KonduktorHook
    )
    assert set(dict(manager.provider_configs)["airflow-provider-konduktor"]) == {"konduktor"}
    for kind in ("hooks", "operators", "sensors", "triggers"):
        assert import_module(info[kind][0]["python-modules"][0])


def test_it_does_not_install_beside_an_airflow_on_which_a_clear_would_not_stop_a_job():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    [airflow] = [each for each in map(Requirement, project["dependencies"]) if each.name == "apache-airflow"]
    assert list(airflow.specifier.filter(["3.3.2", "3.4.0b2", "3.4.0"], prereleases=True)) == ["3.3.2"]


@pytest.mark.parametrize("name", airflow_provider_konduktor.__all__)
def test_each_public_name_loads(name):
    assert getattr(airflow_provider_konduktor, name).__name__ == name


def test_the_readmes_dag_and_task_file_make_a_jobset(tmp_path, capsys):
    readme = (PROJECT / "README.md").read_text()
    (tmp_path / "tasks" / "digits").mkdir(parents=True)
    (tmp_path / "dag.py").write_text(dag := re.search(r"```python\n(.*?)```", readme, re.S)[1])
    (tmp_path / "tasks" / "train.yaml").write_text(re.search(r"```yaml\n(.*?)```", readme, re.S)[1])
    assert len(dag.splitlines()) <= 10
    runpy.run_path(str(tmp_path / "dag.py"))["train"].dry_run()
    assert "kind: JobSet" in capsys.readouterr().out


def test_the_sandbox_has_a_stand_in_for_each_image_that_an_example_names():
    files = [*(PROJECT / "example_dags").glob("*.py"), *(PROJECT / "example_dags/tasks").glob("*.yaml")]
    named = {
        image for file in files for image in re.findall(r'image(?:_id)?"?: "?([^\s"]+)', file.read_text())
    }
    assert named
    assert named <= set(images.RECIPES)


def test_a_dry_run_accepts_a_file_source_that_is_known_only_at_run_time(capsys):
    dag = runpy.run_path(str(PROJECT / "example_dags/train_from_a_bucket.py"))["train"].get_dag()
    dag.get_task("evaluate").dry_run()
    assert "# Shown without /model, whose source depends on the run." in capsys.readouterr().out


def test_the_wheel_has_every_file_of_the_package_and_nothing_else(tmp_path):
    run(airflow_home.BIN / "uv", "build", "--wheel", "--offline", "--out-dir", tmp_path, PROJECT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    package = PROJECT / "airflow_provider_konduktor"
    files = (each for each in package.rglob("*") if each.is_file() and "__pycache__" not in each.parts)
    assert packed == {str(each.relative_to(PROJECT)) for each in files}
    kinds = (
        "py.typed",
        "task.schema.json",
        "_core/manifests/scripts/entrypoint.sh",
        "ui/templates/jobs.html",
        "rbac/ui.yaml",
    )
    assert {f"{package.name}/{each}" for each in kinds} <= packed
