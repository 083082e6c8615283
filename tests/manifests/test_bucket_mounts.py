"""Tests for buckets in `file_mounts` that have `mode: MOUNT`."""

import pytest
import yaml

from airflow_provider_konduktor import SpecError, render
from sandbox.waiting import wait_until
from tests.support.jobs import HOLD, job_of, pod_of, task

SIDECAR = {"kubernetes": {"privileged_mounts": True}}


def test_a_bucket_that_cannot_be_mounted_is_refused_and_the_error_suggests_copy():
    with pytest.raises(SpecError, match=r"file_mounts./data is a mount of s3://sets/a.*set mode: COPY"):
        render(task("true", file_mounts={"/data": {"source": "s3://sets/a"}}))


def test_the_sidecars_mount_shows_the_bucket_and_its_last_write_arrives_before_the_job_ends(
    launcher, s3, kube, tmp_path
):
    s3.put("live/there", b"there\n")
    (tmp_path / "seed").write_text("seed\n")
    name = f"{s3.url}/seeded".removeprefix("s3://")
    mounts = {
        "/data": {"source": f"{s3.url}/live"},
        "~/seeded": {"name": name, "store": "s3", "source": str(tmp_path)},
    }
    run = f"""
        cat /data/there ~/seeded/seed; echo early > /data/early; {HOLD}
        echo more >> /data/early; mkdir /data/d; head -c 30000000 /dev/zero | tr '\\0' x > /data/d/last
    """
    launch = launcher(s3, bucket=None)
    job = launch(
        run,
        file_mounts=mounts,
        config=SIDECAR,
        envs={"HOME": "/tmp"},
        image_id="sandbox.invalid/busybox-nonroot:1",
    )
    wait_until(lambda: "early" in s3.names("live"), "a write while the job runs")
    job.release(0)
    job.wait()
    assert job.log(0) == ["there", "seed"]
    assert s3.texts(f"{s3.url}/live") == {
        "there": "there\n",
        "early": "early\nmore\n",
        "d/last": "x" * 30_000_000,
    }
    job.hook.delete(job.name)
    kube.wait_until_empty()
    assert len(s3.names("live")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("in_a_bucket", [False, True])
def test_a_workdir_is_not_written_to_a_mount_in_it_and_a_background_logger_does_not_block_the_end(
    launcher, s3, tmp_path, in_a_bucket
):
    for name in ("a [1]/set", "b/a [1]/set"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("sample\n")
        s3.put(f"code/{name}", b"sample\n")
    s3.put("live/set", b"real\n")
    job = launcher(s3, bucket=None)(
        "cat a*/set b/*/set; cd a*; exec > log; echo logged; trap '' TERM; sleep 600 &",
        workdir=f"{s3.url}/code" if in_a_bucket else str(tmp_path),
        file_mounts={"a [1]": {"source": f"{s3.url}/live"}},
        config=SIDECAR,
    )
    job.wait()
    assert job.log(0) == ["real", "sample"]
    assert s3.texts(f"{s3.url}/live") == {"set": "real\n", "log": "logged\n"}


def test_a_bucket_that_cannot_be_listed_or_written_fails_the_job(launcher, s3, connection):
    launch = launcher(storage_conn_id=connection(**s3.buckets.aws_connection("reader")))
    unlisted, unwritten = (
        launch("echo lost > /data/model", file_mounts={"/data": {"source": url}}, config=SIDECAR)
        for url in ("s3://no-such-bucket", s3.url)
    )
    assert "cannot list a bucket that it must mount: s3://no-such-bucket" in str(unlisted.failure())
    assert "what was written to a mount could not be uploaded" in str(unwritten.failure())


VOLUMES = """
kubernetes:
  privileged_mounts: true
  bucket_volumes:
    gs://:
      csi: {driver: gcsfuse.csi.storage.gke.io, volumeAttributes: {bucketName: $BUCKET}}
    s3://sets/team:
      persistentVolumeClaim: {claimName: sets}
"""


def test_a_volume_that_the_configuration_names_is_preferred_to_the_sidecar(kube):
    mounts = {
        "/a": {"name": "models", "store": "gcs"},
        "/b": {"source": "gs://models/x/y", "mode": "MOUNT_CACHED"},
        "c": {"source": "s3://sets/team/z"},
    }
    jobset = render(task("true", file_mounts=mounts, config=yaml.safe_load(VOLUMES)))[-1]
    pod = pod_of(jobset)
    assert [each for each in pod["volumes"] if "bucket" in each["name"]] == [
        {
            "name": "konduktor-bucket-0",
            "csi": {"driver": "gcsfuse.csi.storage.gke.io", "volumeAttributes": {"bucketName": "models"}},
        },
        {"name": "konduktor-bucket-2", "persistentVolumeClaim": {"claimName": "sets"}},
    ]
    assert [each for each in pod["containers"][0]["volumeMounts"] if "bucket" in each["name"]] == [
        {"name": "konduktor-bucket-0", "mountPath": "/a"},
        {"name": "konduktor-bucket-0", "mountPath": "/b", "subPath": "x/y"},
        {"name": "konduktor-bucket-2", "mountPath": "/konduktor/workdir/c", "subPath": "z"},
    ]
    assert "privileged" not in str(pod)
    template = job_of(jobset)["template"]
    assert template["metadata"]["annotations"]["gke-gcsfuse/volumes"] == "true"
    assert kube.accepts({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": pod})
