"""Tests connections to EKS and GKE.

Each cloud's API is a fake that follows its documentation. The API server behind the endpoint is real.
"""

import asyncio
import base64
import hashlib
import hmac
import itertools
import json
import ssl
from urllib.parse import parse_qsl, quote, urlsplit

import pytest
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.hashes import SHA256

from airflow_provider_konduktor import KonduktorHook
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.settings import aload_settings, load_settings
from sandbox import certificates
from tests.support.buckets import private_key, service_account_key
from tests.support.jobs import task
from tests.support.proxy import running_proxy, status
from tests.support.web import answering


@pytest.fixture
def front(sandbox, tmp_path):
    """Yield a proxy that acts as the cluster's endpoint, with its own certificate authority."""
    certificates.write_certificates(tmp_path, ["127.0.0.1"])
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "tls.crt", tmp_path / "tls.key")
    with running_proxy(sandbox.account.kubeconfig, tls) as proxy:
        proxy.authority = certificates.encoded(tmp_path / "ca.crt")
        yield proxy


def unpadded(text):
    return base64.urlsafe_b64decode(text + "=" * (-len(text) % 4))


def is_signed(token, cluster, secret):
    """Check the token's Signature Version 4, as STS does once the cluster has added its name as a header."""
    url = urlsplit(unpadded(token.removeprefix("k8s-aws-v1.")).decode())
    query = dict(parse_qsl(url.query))
    signature, scope = query.pop("X-Amz-Signature"), query["X-Amz-Credential"].partition("/")[2]
    canonical = "&".join(f"{key}={quote(value, safe='')}" for key, value in sorted(query.items()))
    headers = f"host:{url.netloc}\nx-k8s-aws-id:{cluster}\n\nhost;x-k8s-aws-id"
    request = f"GET\n/\n{canonical}\n{headers}\n{hashlib.sha256().hexdigest()}"
    text = f"AWS4-HMAC-SHA256\n{query['X-Amz-Date']}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return (key.hex(), url.netloc, query["Action"], "=" in token) == (
        signature,
        "sts.eu-west-1.amazonaws.com",
        "GetCallerIdentity",
        False,
    )


def bearer(request):
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def test_eks_is_found_by_name_or_arn_and_each_token_is_signed_afresh(front, kube, connection, monkeypatch):
    monkeypatch.setattr(timings, "token_check_interval", 0)
    tokens, lookups = set(), []

    def eks(request, _):
        lookups.append(request.headers["Authorization"])
        if request.path != "/clusters/training":
            return 404, {"__type": "ResourceNotFoundException", "message": "No cluster found"}
        return 200, {
            "cluster": {
                "endpoint": f"https://127.0.0.1:{front.port}",
                "certificateAuthority": {"data": front.authority},
            }
        }

    def check(request):
        tokens.add(bearer(request))
        return None if is_signed(bearer(request), "training", "secret") else status(401)

    front.answer = check
    with answering(eks) as url:

        def hook(cluster, password="secret", **extra):
            aws = connection("aws", "AKID", password, service_config={"eks": {"endpoint_url": url}}, **extra)
            return KonduktorHook(connection(eks_cluster=cluster, aws_conn_id=aws, namespace=kube.namespace))

        by_name = hook("training", region_name="eu-west-1")
        job = by_name.launch(task("sleep 1"))
        tokens.clear()
        assert by_name.wait(job.name).state == "Completed"
        assert (len(tokens) > 1, len(lookups)) == (True, 1)
        assert "Credential=AKID/" in lookups[0]
        arn = "arn:aws:eks:eu-west-1:123456789012:cluster/training"
        assert hook(arn).test_connection()[0]
        assert "401" in hook(arn, password="wrong").test_connection()[1]
        assert (
            "Cannot log in to the EKS cluster gone with the connection"
            in hook("gone", region_name="eu-west-1").test_connection()[1]
        )
        conn_id = by_name.konduktor_conn_id
        # The credential sources must be equal, so that all triggers in a triggerer share one client.
        assert {asyncio.run(aload_settings(conn_id)).access} == {load_settings(conn_id).access}


def test_gke_is_found_and_a_token_is_renewed_before_it_expires_or_once_it_is_refused(
    front, kube, connection, monkeypatch
):
    monkeypatch.setattr(timings, "token_check_interval", 0)
    numbers, issued, life = itertools.count(), set(), {"expires_in": 3600}

    def google(request, body):
        if request.path == "/token":
            signed, _, signature = dict(parse_qsl(body))["assertion"].rpartition(".")
            private_key().public_key().verify(unpadded(signature), signed.encode(), PKCS1v15(), SHA256())
            assert "userinfo.email" in json.loads(unpadded(signed.partition(".")[2]))["scope"]
            issued.add(token := f"token-{next(numbers)}")
            return 200, {"access_token": token} | life
        if (request.path, bearer(request) in issued) != (
            "/v1/projects/ml/locations/us-central1/clusters/training",
            True,
        ):
            return 404, {"error": {"message": "Not found"}}
        return 200, {
            "endpoint": f"127.0.0.1:{front.port}",
            "masterAuth": {"clusterCaCertificate": front.authority},
        }

    refused = []
    front.answer = lambda request: (
        None if bearer(request) in issued else refused.append(request) or status(401)
    )
    with answering(google) as url:
        monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_CONTAINER", url)
        gcp = connection("google_cloud_platform", keyfile_dict=service_account_key(f"{url}/token"))

        def hook(cluster):
            return KonduktorHook(connection(gke_cluster=cluster, gcp_conn_id=gcp, namespace=kube.namespace))

        with hook("us-central1/training")._connector.open() as (session, _):

            def ask():
                return session.call(lambda client: client.request("GET", "/version"))["major"]

            assert (ask(), ask(), issued) == ("1", "1", {"token-0"})
            issued.clear()
            life["expires_in"] = 60
            assert (ask(), len(refused)) == ("1", 1)
            issued.clear()
            assert (ask(), len(refused)) == ("1", 1)
        assert hook("projects/ml/locations/us-central1/clusters/training").test_connection()[0]
        assert "GKE answered 404" in hook("us-central1/gone").test_connection()[1]
        assert "give gke_cluster as us-central1/name" in hook("training").test_connection()[1]
