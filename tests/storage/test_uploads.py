"""Tests that a lifecycle rule on uploads/ removes nothing that a job or a server needs."""

import os
from datetime import UTC, datetime, timedelta

import pytest

from airflow_provider_konduktor import KonduktorStorageHook
from airflow_provider_konduktor._core.spec.buckets import BucketUrl
from airflow_provider_konduktor._core.storage import local_files
from sandbox.waiting import wait_until
from tests.support.jobs import pod_config
from tests.support.servers import SERVE, Site


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__KONDUKTOR__ALLOWED_PATHS", str(tmp_path))
    (tmp_path / "large").write_bytes(os.urandom(1_100_000))
    return str(tmp_path)


@pytest.mark.parametrize("cloud", ["s3", pytest.param("gcs", marks=pytest.mark.slow)])
def test_a_reused_part_gets_a_new_timestamp_unless_it_is_recent(
    request, launcher, connection, workdir, cloud, monkeypatch
):
    place = request.getfixturevalue(cloud)
    launch = launcher(place)
    launch("true", workdir=workdir, cpus="4000+")
    [part] = place.names("uploads")
    url = BucketUrl.parse(f"{place.url}/uploads/{part}")
    store = KonduktorStorageHook(connection(**place.connection))._buckets.store(url.scheme)
    first = store.written_at(url)
    # S3's timestamps have whole seconds, so a renewal shows only after one has passed.
    wait_until(lambda: datetime.now(UTC) - first > timedelta(seconds=1), "the part to age")
    launch("true", workdir=workdir, cpus="4000+")
    assert store.written_at(url) == first
    monkeypatch.setattr(local_files, "RENEW_AFTER", timedelta(seconds=1))
    # The fake GCS listens on the node's loopback, so the pod needs the host network.
    job = launch("wc -c < large", workdir=workdir, **pod_config(hostNetwork=cloud == "gcs"))
    assert store.written_at(url) > first
    job.wait()
    assert job.log(0) == ["1100000"]


@pytest.mark.slow
def test_a_server_needs_nothing_under_uploads(kube, s3, connection, workdir):
    own = {"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace}
    site = Site(kube, connection(bucket=s3.url, storage_conn_id=connection(**s3.connection), **own))
    site.deploy("v", f"[ -s large ] && {SERVE}", keys={"workdir": workdir})
    assert (s3.names("uploads"), len(s3.names("servers"))) == ([], 1)
