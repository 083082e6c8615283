import io
import logging
import os
import subprocess
import sys
import tarfile
import threading
from unittest.mock import Mock

import pytest

from airflow_provider_konduktor import SpecError, StorageError
from airflow_provider_konduktor._core.spec.load import load_spec
from airflow_provider_konduktor._core.storage import store
from airflow_provider_konduktor._core.storage.archive import LocalSource
from airflow_provider_konduktor._core.storage.local_files import LocalFiles
from airflow_provider_konduktor._core.timings import timings
from benchmarks import upload
from sandbox.layout import PROJECT


@pytest.fixture
def pack(tmp_path):
    (tmp_path / "tasks" / "code").mkdir(parents=True)

    def pack(workdir="code", allowed=None, key="workdir: {}"):
        (tmp_path / "tasks" / "t.yaml").write_text(
            f"run: a\n{key.format(workdir)}\nresources: {{image_id: a}}\n"
        )
        [archive] = (
            LocalFiles(load_spec("tasks/t.yaml", folder=tmp_path), allowed).preview().archives.values()
        )
        with tarfile.open(fileobj=io.BytesIO(archive.packed)) as tar:
            return {entry.name: entry for entry in tar}

    return pack


def test_a_workdir_is_relative_to_the_task_file_and_excludes_git_and_pycache(pack, tmp_path):
    for name in ("a/b.py", "a/__pycache__/b.pyc", ".git/config"):
        (tmp_path / "tasks/code" / name).parent.mkdir(parents=True)
        (tmp_path / "tasks/code" / name).touch()
    assert list(pack()) == ["a", "a/b.py"]


def test_a_link_that_leaves_the_folder_is_not_followed_and_a_pipe_is_not_read(pack, tmp_path):
    (tmp_path / "secret").write_text("key")
    (tmp_path / "tasks/code/file").symlink_to(tmp_path / "secret")
    (tmp_path / "tasks/code/folder").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "tasks/code/pipe")
    assert {name: entry.issym() for name, entry in pack().items()} == {"file": True, "folder": True}
    with pytest.raises(SpecError, match="pipe: Neither a file nor a folder"):
        pack("code/pipe", key="file_mounts: {{/a: {}}}")


@pytest.mark.parametrize("key", ["workdir: {}", "file_mounts: {{/a: {}}}", "workdir: {{url: {}}}"])
@pytest.mark.parametrize("workdir", ["../outside", "escape"])
def test_a_folder_outside_the_allowed_ones_is_refused_even_through_a_link(pack, tmp_path, workdir, key):
    (tmp_path / "outside").mkdir()
    (tmp_path / "tasks/escape").symlink_to(tmp_path / "outside")
    with pytest.raises(
        SpecError, match=r"tasks/t.yaml:2: (workdir|file_mounts./a) is .*\[konduktor\] allowed_paths"
    ):
        pack(workdir, [tmp_path / "tasks"], key)
    assert pack(workdir, allowed=[tmp_path / "tasks", tmp_path / "outside"]) == {}


@pytest.mark.parametrize(("workdir", "cause"), [("missing", "No such file"), ("t.yaml", "Not a directory")])
def test_what_is_not_a_folder_is_refused(pack, workdir, cause):
    with pytest.raises(SpecError, match=f"tasks/t.yaml:2: workdir cannot be read: .*{workdir}: {cause}"):
        pack(workdir)


def test_with_no_bucket_too_large_a_folder_names_its_size_and_the_largest_files(pack, tmp_path):
    (tmp_path / "tasks/code/model.bin").write_bytes(os.urandom(2_000_000))
    (tmp_path / "tasks/code/train.py").write_text("pass")
    with pytest.raises(SpecError) as caught:
        pack()
    assert "hold 2,000,004 bytes, and with no bucket the limit is 1,000,000" in str(caught.value)
    assert "The largest: model.bin (2,000,000 bytes), train.py (4 bytes)." in str(caught.value)
    (tmp_path / "tasks/code/.gitignore").write_text("*.bin")
    assert list(pack()) == [".gitignore", "train.py"]


def test_a_change_to_the_code_or_to_dates_leaves_a_large_files_parts_as_they_were(tmp_path):
    for name, data in (("a.py", b"a"), ("model", os.urandom(5 << 20)), ("z.py", b"z")):
        (tmp_path / name).write_bytes(data)
    before = list(LocalSource(tmp_path).parts())
    (tmp_path / "a.py").write_bytes(b"a" * 1000)
    os.utime(tmp_path / "model", (1, 1))
    after = list(LocalSource(tmp_path).parts())
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, True, True]


def test_a_file_that_changes_size_as_it_is_read_is_an_error(tmp_path):
    (tmp_path / "log").write_bytes(bytes(20 << 20))
    parts = LocalSource(tmp_path).parts()
    next(parts)
    os.truncate(tmp_path / "log", 18 << 20)
    with pytest.raises(StorageError, match="log changed while it was being read"):
        list(parts)


def test_transfers_run_concurrently_log_progress_and_can_be_interrupted(monkeypatch):
    monkeypatch.setattr(timings, "transfer_progress_interval", 0)
    together, log = threading.Barrier(store.MAX_CONCURRENCY, timeout=60), Mock()
    store.Transfers(log).run("Sending", 8 << 20, [lambda: together.wait() * 0 + (1 << 20)] * 8)
    assert log.info.call_args.args[1:] == ("Sending", "8 MiB", "8 MiB")
    never = threading.Event()
    with pytest.raises(InterruptedError):
        store.Transfers(logging.getLogger(), Mock(side_effect=InterruptedError)).run("", 1, [never.wait])
    never.set()


def test_many_files_upload_and_download_under_a_low_limit_on_open_files(s3, connection, tmp_path):
    (tmp_path / "in").mkdir()
    for index in range(100):
        (tmp_path / "in" / str(index)).write_text(str(index))
    script = f"""
import os, resource
from airflow_provider_konduktor import KonduktorStorageHook
hook = KonduktorStorageHook({connection(**s3.connection)!r})
limit = len(os.listdir("/dev/fd")) + 8
resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
hook.download(hook.upload("{tmp_path}/in", "{s3.url}"), "{tmp_path}/out")
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PROJECT)
    assert sorted(int(each.read_text()) for each in (tmp_path / "out").iterdir()) == list(range(100))


@pytest.mark.slow
def test_a_gibibyte_uploads_in_little_memory_and_a_second_launch_uploads_nothing(s3, kube):
    first, second = upload.measure(
        s3.buckets, s3.url, kube.account.kubeconfig, kube.namespace, lambda: s3.versions("uploads")
    )
    assert first.extra_megabytes < 200
    assert sum(size for size, _ in first.stored.values()) > 1 << 30
    assert second.stored == first.stored
    assert "Uploaded nothing: the bucket has it already." in second.log
    assert second.writes == 0 < first.writes
    for name in first.stored:
        s3.remove(f"uploads/{name}")


@pytest.mark.parametrize("place", [".", "code/sub"])
def test_an_ignore_file_that_is_not_read_is_named(tmp_path, place):
    (tmp_path / "code/sub").mkdir(parents=True)
    (file := tmp_path / place / ".konduktorignore").touch()
    loaded = load_spec({"run": "a", "workdir": "code", "resources": {"image_id": "a"}}, folder=tmp_path)
    assert LocalFiles(loaded, None).notes == [
        f"{file} is not read for the workdir, which has no such file at its top."
    ]
    (tmp_path / "code/.konduktorignore").touch()
    assert LocalFiles(loaded, None).notes == []
