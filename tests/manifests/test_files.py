"""Tests for how `workdir` and `file_mounts` arrive in a pod."""

import hashlib
import os

import pytest

from tests.support.buckets import S3Prefix
from tests.support.jobs import HOLD, pod_config

NONROOT = "sandbox.invalid/busybox-nonroot:1"
ODD = ["a b", "-rf", "é\n*", "$(x)", "x" * 200, os.fsdecode(b"\xff")]
DESCRIBE = "find . -mindepth 1 | wc -l; stat -c '%a %u %F %n' go.sh private empty out; cat ./*/* | sha256sum"


def test_local_files_arrive_at_any_path_for_a_non_root_user_and_keep_the_images_files(launch, tmp_path):
    (tmp_path / "code/conf").mkdir(parents=True)
    (tmp_path / "code/conf/a.yaml").write_text("of the workdir\n")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows").write_text("rows\n")
    (tmp_path / "tool").write_text("echo tool\n")
    (tmp_path / "tool").chmod(0o750)
    mounts = {
        "/$WHERE/${WHERE}set": "$ROOT/data",
        "/data/dataset/more/tool": "$ROOT/tool",
        "/srv/tool": "$ROOT/tool",
        "/lib64/extra": "$ROOT/data",
        "conf/a.yaml": "$ROOT/tool",
        "~/sky_workdir/b": "$ROOT/data",
        "~/in/home": {"source": ["$ROOT/data", "$ROOT/tool"], "mode": "copy"},
    }
    envs = {"WHERE": "data", "ROOT": str(tmp_path), "HOME": "/tmp"}
    run = """
        cat /data/dataset/rows /lib64/extra/rows conf/a.yaml b/rows ~/in/home/data/rows
        stat -c '%a %u' /srv/tool /data/dataset/more/tool ~/in/home/tool
        echo new > /data/dataset/new && ls /lib64
    """
    job = launch(run, workdir="$ROOT/code", file_mounts=mounts, envs=envs, image_id=NONROOT)
    job.wait()
    assert job.log(0) == [
        "rows",
        "rows",
        "echo tool",
        "rows",
        "rows",
        *["750 4321"] * 3,
        "extra",
        "ld-linux-x86-64.so.2",
    ]


@pytest.mark.slow
def test_a_folder_is_added_to_what_the_image_has_there(launch, tmp_path):
    (tmp_path / "mine").write_text("mine")
    job = launch(
        "ls /usr/local/ssl | grep -c mine; python -c 'print(1)'",
        image_id="python:3.12-slim",
        file_mounts={"/usr/local/ssl": str(tmp_path), "/usr/local/bin": str(tmp_path)},
    )
    job.wait()
    assert job.log(0) == ["1", "1"]


def large_folder(root):
    for name in ("empty", "odd", "big"):
        (root / name).mkdir()
    for name in ODD:
        (root / "odd" / name).write_bytes(b"odd")
    (root / "big/weights").write_bytes(weights := os.urandom(20_000_000))
    for name, mode in (("go.sh", 0o755), ("private", 0o600)):
        (root / name).touch()
        (root / name).chmod(mode)
    (root / "empty").chmod(0o750)
    (root / "out").symlink_to("/etc/passwd")
    return hashlib.sha256(weights + b"odd" * len(ODD)).hexdigest()


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", "gcs"])
def test_a_large_workdir_and_a_buckets_objects_arrive_and_outputs_are_uploaded(
    launcher, tmp_path, store, s3, gcs
):
    place = {"s3": s3, "gcs": gcs}[store]
    digest = large_folder(tmp_path)
    for name in ("set/a", "set/deep/b c", "set-2/not", "one.txt"):
        place.put(name, f"{name}\n".encode())
    mounts = {
        "/data": f"{place.url}/set",
        "/one": f"{place.url}/one.txt",
        "/tmp/copy": {"source": f"{place.url}/set/", "mode": "COPY"},
    }
    run = f"""
        {DESCRIBE}; find /data /tmp/copy -type f | sort; cat /one
        rclone -q cat {place.url}/set/a; echo model > $KONDUKTOR_OUTPUT_DIR/model
    """
    # The fake GCS and its token endpoint listen on the node's loopback, so the pod needs the host network.
    on_the_node = pod_config(hostNetwork=True) if store == "gcs" else {}
    job = launcher(place)(run, workdir=str(tmp_path), file_mounts=mounts, image_id=NONROOT, **on_the_node)
    uri = job.wait().output_uri
    assert job.log(0) == [
        str(8 + len(ODD)),
        "755 4321 regular empty file go.sh",
        "600 4321 regular empty file private",
        "750 4321 directory empty",
        "777 4321 symbolic link out",
        f"{digest}  -",
        *("/data/a", "/data/deep/b c", "/tmp/copy/a", "/tmp/copy/deep/b c", "one.txt", "set/a"),
        f"konduktor: uploaded the outputs to {uri}",
    ]
    assert uri == f"{place.url}/outputs/{job.name}"
    assert place.texts(uri) == {"model": "model\n"}


@pytest.mark.slow
def test_a_source_that_is_missing_or_tampered_with_fails_the_job_and_is_named(launcher, s3, tmp_path, kube):
    launch = launcher(s3)
    missing = launch("echo ran", file_mounts={"/data": f"{s3.url}/nothing"})
    no_bucket = launch("echo ran", workdir="s3://no-such-bucket/code")
    (tmp_path / "weights").write_bytes(os.urandom(2_000_000))
    gate = {"config": {"kubernetes": {"jobset_config": {"spec": {"suspend": True}}}}}
    changed = launch("echo ran", workdir=str(tmp_path), **gate)
    [part] = s3.names("uploads")
    s3.put(f"uploads/{part}", b"something else")
    changed.hook.resume(changed.name)
    assert f"cannot read {s3.url}/nothing, for /data: there is no such object" in str(missing.failure())
    assert "for /konduktor/workdir: there is no such bucket" in str(no_bucket.failure())
    failure = changed.failure()
    assert "while fetching its files" in failure.summary
    assert f"{part} is missing or has been changed" in str(failure)


@pytest.mark.slow
def test_a_pod_with_no_credentials_reads_a_public_bucket_and_no_other(launcher, s3, connection):
    public = S3Prefix(s3.buckets, "public")
    public.put("rows", b"open to all")
    s3.put("rows", b"private")
    launch = launcher(storage_conn_id=connection(**s3.connection), pod_credentials="service_account")
    run = 'cat rows; echo; echo "[$AWS_SECRET_ACCESS_KEY]"'
    reads, refused = (launch(run, workdir=place.url) for place in (public, s3))
    assert reads.wait().output_uri is None
    assert reads.log(0)[-2:] == ["open to all", "[]"]
    assert f"cannot read {s3.url}, for /konduktor/workdir" in (message := str(refused.failure()))
    assert message.partition("for /konduktor/workdir:")[2].strip()


def test_a_pod_with_everything_but_a_privileged_mount_is_admitted_as_restricted(launcher, s3, kube, tmp_path):
    kube("label", "namespace", kube.namespace, "pod-security.kubernetes.io/enforce=restricted")
    security = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }
    config = pod_config(
        securityContext={
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        containers=[{"securityContext": security}],
    )
    (tmp_path / "rows").write_text("rows")
    run = f"cp /data/rows $KONDUKTOR_OUTPUT_DIR; echo ready; {HOLD}"
    job = launcher(s3)(
        run,
        file_mounts={"/data": str(tmp_path)},
        job_config={"checkpoint_seconds": 60},
        cpus="0.2",
        memory=1,
        **config,
    )
    job.wait_for_line("ready", 0)
    assert job.pod(0)["status"]["qosClass"] == "Guaranteed"
    job.release(0)
    assert s3.texts(job.wait().output_uri) == {"go": "", "rows": "rows"}
