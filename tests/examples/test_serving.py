"""Tests example_dags/retrain_and_serve.py over three weekly runs."""

import json

import pytest

from sandbox import airflow_home
from sandbox.layout import PROJECT
from tests.support.examples import dags_test

# Two of the runs watch their version for a minute.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_it_serves_a_new_model_only_if_it_is_better_and_the_server_predicts_correctly(
    site, kube, s3, tmp_path
):
    cluster = {"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace}
    own = airflow_home.variables(tmp_path, PROJECT / "example_dags", {}) | airflow_home.with_a_bucket(
        s3.buckets, cluster
    )
    airflow_home.migrate(own)

    def week(day, samples):
        log = dags_test(own, "retrain_and_serve", f"2026-01-{day}", samples=samples)
        return log, site.hook.get_deployment("line")

    _, weak = week("04", 3)
    log, strong = week("11", 2000)
    assert weak.metadata["accuracy"] < 0.97 < strong.metadata["accuracy"]
    assert (weak.revision, strong.revision, strong.ready_replicas) == (1, 2, 2)
    assert '[rank 0] {"above": true}' in log
    log, unchanged = week("18", 3)
    assert f"line is left as it is: accuracy is {weak.metadata['accuracy']} against" in log
    assert unchanged == strong
    url = f"{strong.endpoint}/predict?x=0&y=0.2"  # This point is just under the line.
    ask = f"import urllib.request as web; print(web.urlopen('{url}').read().decode())"
    assert json.loads(kube("exec", "deployment/line", "--", "python", "-c", ask)) == {"above": False}
