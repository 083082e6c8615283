"""Tests the first examples of the guides, by saving and running them as their pages say."""

import subprocess

import pytest

from sandbox import airflow_home
from tests.support.docs import blocks, save_files
from tests.support.examples import dags_test

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "dags/guide").mkdir(parents=True)
    return folder


@pytest.fixture
def variables(kube, s3, folder, tmp_path):
    cluster = {"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace}
    variables = airflow_home.variables(tmp_path, folder.parent, cluster)
    variables |= airflow_home.with_a_bucket(s3.buckets, cluster)
    airflow_home.migrate(variables)
    return variables


def test_the_guide_to_data_sends_local_files(variables, folder):
    subprocess.run(["sh", "-ec", blocks("data", "sh")[0]], cwd=folder, check=True)
    save_files("data", folder)
    assert "[rank 0] Training on ['train.csv']" in dags_test(variables, "send_files", "2026-01-01")


def test_the_guide_to_serving_serves_its_model_and_skips_a_second_run(variables, folder):
    save_files("serving", folder)
    assert "[rank 0] weights" in dags_test(variables, "train_and_serve", "2026-01-01")
    log = dags_test(variables, "train_and_serve", "2026-01-02")
    assert "scorer is left as it is: accuracy is 0.93 against 0.93" in log
