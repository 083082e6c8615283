import io
import os
import tarfile

import pytest

from airflow_provider_konduktor import SpecError
from airflow_provider_konduktor.spec.load import load_spec
from airflow_provider_konduktor.storage.workdir import pack_workdir


@pytest.fixture
def pack(tmp_path):
    (tmp_path / "tasks" / "code").mkdir(parents=True)

    def pack(workdir="code", allowed=None):
        (tmp_path / "tasks" / "t.yaml").write_text(
            f"run: a\nworkdir: {workdir}\nresources: {{image_id: a}}\n"
        )
        packed = pack_workdir(load_spec("tasks/t.yaml", folder=tmp_path), allowed)
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            return {entry.name: entry for entry in archive}

    return pack


def test_it_is_relative_to_the_task_file_and_leaves_git_and_pycache_behind(pack, tmp_path):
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


@pytest.mark.parametrize("workdir", ["../outside", "escape"])
def test_a_folder_outside_the_allowed_ones_is_refused_even_through_a_link(pack, tmp_path, workdir):
    (tmp_path / "outside").mkdir()
    (tmp_path / "tasks/escape").symlink_to(tmp_path / "outside")
    with pytest.raises(SpecError, match=r"tasks/t.yaml:2: workdir is .*\[konduktor\] allowed_paths"):
        pack(workdir, allowed=[tmp_path / "tasks"])
    assert pack(workdir, allowed=[tmp_path / "tasks", tmp_path / "outside"]) == {}


@pytest.mark.parametrize(("workdir", "cause"), [("missing", "No such file"), ("t.yaml", "Not a directory")])
def test_what_is_not_a_folder_is_refused(pack, workdir, cause):
    with pytest.raises(SpecError, match=f"tasks/t.yaml:2: workdir cannot be read: .*{workdir}: {cause}"):
        pack(workdir)


def test_too_large_a_folder_names_the_limit_and_the_largest_files(pack, tmp_path):
    (tmp_path / "tasks/code/model.bin").write_bytes(os.urandom(2_000_000))
    (tmp_path / "tasks/code/train.py").write_text("pass")
    with pytest.raises(SpecError) as caught:
        pack()
    assert "holds 2,000,004 bytes, and the limit is 1,000,000" in str(caught.value)
    assert "The largest: model.bin (2,000,000 bytes), train.py (4 bytes)." in str(caught.value)
