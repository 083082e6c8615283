"""Tests the commands check, gpus and serve, and which cluster a command uses."""

import json

import pytest

from sandbox.postgres import reserved_port
from tests.support.proxy import kubeconfig_for


@pytest.mark.slow
def test_with_no_connection_it_uses_the_kubeconfig_and_says_so(cli, kube):
    cli.env["KUBECONFIG"] = str(kube.account.kubeconfig)
    done = cli("gpus")
    assert done.rows[1] == ["unlabelled", "nvidia.com/gpu", "1", "8", "0", "-", "-"]
    context = kube.config()["current-context"]
    assert done.err.startswith(
        "Airflow has no connection konduktor_default, "
        f"so this uses the kubeconfig, with its context {context}.\n"
    )
    assert ["may-run-jobs", "failed"] in [row[:2] for row in cli("check", "-n", "kube-public", code=1).rows]


@pytest.mark.slow
def test_it_finds_a_connection_in_airflows_database(cli, kube, airflow):
    extra = json.dumps({"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace})
    airflow.api(
        "POST", "/connections", {"connection_id": "for_cli", "conn_type": "konduktor", "extra": extra}
    )
    cli.env["AIRFLOW_HOME"] = str(airflow.home)
    cli.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = f"postgresql+psycopg2://{airflow.database.address}"
    server, *_ = cli("check", "--conn-id", "for_cli", "--output", "json").json
    assert server["detail"].endswith(f"for the namespace {kube.namespace}.")


def test_an_unreachable_cluster_or_database_is_an_error_and_causes_no_fallback(cli):
    with reserved_port() as port:
        cli.write("config", kubeconfig_for(port))
        cli.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = (
            f"postgresql+psycopg2://airflow@127.0.0.1:{port}/airflow"
        )
        assert "Error: Airflow's database does not answer" in cli("status", code=3).err
        done = cli("status", "--kubeconfig", "config", code=3)
    assert (done.out, done.err.count("\n")) == ("", 1)
    assert done.err.startswith(f"Error: No answer from the API server at http://127.0.0.1:{port}")


@pytest.mark.slow
def test_servers_are_listed_and_deleted(cli, kube, site):
    cli.connect(kube)
    served = site.deploy("one")
    assert cli("serve", "status").rows[1] == ["web", "1/1", "yes", "1", served["endpoint"]]
    assert cli("serve", "down", "web").out == "web is deleted, and its pods are gone.\n"
    assert kube.names("deployments,pods,services") == []
    assert f"There is no Deployment {kube.namespace}/web." in cli("serve", "status", "web", code=4).err


@pytest.mark.slow
def test_a_servers_history_is_listed_and_rolled_back(cli, kube, site):
    cli.connect(kube)
    for command in ("history", "rollback"):
        assert f"There is no Deployment {kube.namespace}/web." in cli("serve", command, "web", code=4).err
    (first := site.task("one", metadata={"n": 1})).run()
    assert "web has no earlier good version" in cli("serve", "rollback", "web", code=2).err
    site.deploy("two")
    site.deploy("three", canary=10)
    heading, serving, kept = cli("serve", "history", "web").rows
    assert heading == ["REVISION", "STATE", "RELEASED", "DAG", "RUN", "METADATA"]
    assert (serving[:2], kept[:2], kept[3:5]) == (
        ["2", "serving"],
        ["1", "kept"],
        ["retrain", first.ti.run_id],
    )

    assert "The canary of web is aborted" in cli("serve", "rollback", "web").err
    assert cli("serve", "rollback", "web").out == "web is at revision 3, and 1 of 1 pods are ready.\n"
    site.wait_for_answer("one")
    assert "The revisions that it keeps are: 2, 3." in cli("serve", "rollback", "web", "--to=9", code=2).err
    cli("serve", "rollback", "web", "--to=2")
    site.wait_for_answer("two")
