"""Tests how a connection becomes settings and a client, and the errors for a wrong connection."""

import asyncio
import json

import pytest

from airflow_provider_konduktor import ClusterError, KonduktorHook
from airflow_provider_konduktor._core.kube.credentials import CredentialSource
from airflow_provider_konduktor._core.spec.layers import Defaults
from airflow_provider_konduktor._runtime.connection.settings import Settings, aload_settings, load_settings

loaders = pytest.mark.parametrize(
    "load", [load_settings, lambda conn_id: asyncio.run(aload_settings(conn_id))], ids=["worker", "triggerer"]
)


def kubeconfig(server):
    return {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "users": [{"name": "u", "user": {"token": "canary"}}],
    }


@loaders
def test_a_linked_kubernetes_connection_gives_the_credentials_and_ours_the_rest(load, connection):
    linked = connection(
        "kubernetes", kube_config="text", kube_config_path="", namespace="theirs", cluster_context="c"
    )
    ours = connection(
        kubernetes_conn_id=linked, namespace="ours", queue="q", image="i", image_pull_auth="a, b"
    )
    assert load(ours) == Settings(
        CredentialSource(kube_config="text", context="c"), "ours", Defaults("i", "q"), ("a", "b")
    )


@loaders
def test_a_kubernetes_connection_works_with_legacy_field_names_and_booleans_as_strings(load, connection):
    extra = {"extra__kubernetes__kube_config_path": "/k", "in_cluster": "False", "disable_verify_ssl": "True"}
    assert load(connection("kubernetes", **extra)) == Settings(
        CredentialSource(kube_config_path="/k", verify_tls=False)
    )


@loaders
def test_a_missing_connection_never_falls_back_and_the_error_shows_how_to_add_it(load):
    with pytest.raises(ClusterError, match="airflow connections add konduktor_default --conn-type konduktor"):
        load("konduktor_default")


@pytest.mark.parametrize(
    ("conn_type", "extra", "message"),
    [
        ("postgres", {}, "has the type postgres. It must be konduktor or kubernetes."),
        ("konduktor", {"kube_config_pth": "/k"}, "Did you mean kube_config_path?"),
        ("konduktor", {"kube_config": "text"}, "Did you mean kube_config_secret?"),
        ("konduktor", {"aks_cluster": "prod"}, "sets aks_cluster, which this version does not know."),
        ("konduktor", {"eks_cluster": "prod", "in_cluster": True}, "sets in_cluster and eks_cluster."),
        ("konduktor", {"aws_conn_id": "aws"}, "sets aws_conn_id, which is for eks_cluster."),
        ("konduktor", {"gke_cluster": "a/b", "gcp_conn_id": "none"}, "Airflow has no connection named none."),
        ("konduktor", {"bucket": "models"}, "has a bucket that must start with s3:// or gs://."),
        ("konduktor", {"pod_credentials": "all"}, "one of connection, copy, service_account"),
        (
            "konduktor",
            {"in_cluster": True, "kube_config_path": "/k"},
            "sets in_cluster and kube_config_path.",
        ),
        ("konduktor", {"in_cluster": "perhaps"}, "has in_cluster set to neither true nor false."),
    ],
)
def test_a_connection_that_could_lead_to_the_wrong_cluster_is_refused(connection, conn_type, extra, message):
    with pytest.raises(ClusterError) as caught:
        load_settings(connection(conn_type, **extra))
    assert message in str(caught.value)


def test_get_conn_shares_no_configuration_between_connections(connection):
    from kubernetes.client import Configuration

    servers = ["https://127.0.0.1:1", "https://127.0.0.1:2"]
    clients = [
        KonduktorHook(connection(kube_config_secret=json.dumps(kubeconfig(each)))).get_conn()
        for each in servers
    ]
    assert [client.configuration.host for client in clients] == servers
    assert Configuration.get_default_copy().host not in servers


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"kube_config_path": "/missing"}, "Cannot use the kubeconfig /missing: "),
        ({"kube_config_secret": "token: canary: ["}, "it is not a valid kubeconfig."),
        (
            {"kube_config_secret": kubeconfig("https://127.0.0.1:1"), "cluster_context": "other"},
            "with name other",
        ),
        (
            {"kube_config_secret": kubeconfig("https://127.0.0.1:1")},
            "No answer from the API server at https://127.0.0.1:1",
        ),
        ({"in_cluster": True}, "Cannot use the pod's service account: "),
    ],
)
def test_the_connection_test_names_the_cause_and_no_secret(connection, extra, message):
    works, text = KonduktorHook(connection(**extra)).test_connection()
    assert (works, message in text, "canary" in text) == (False, True, False), text
