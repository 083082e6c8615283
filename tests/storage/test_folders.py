"""Tests for ignore files, whose rules must leave out the same files as they do in git."""

import os
import random
import subprocess

import pytest

from airflow_provider_konduktor._core.storage.folders import Folder

NAMES = ["a", "b", "a.x", "b.y", "#c", "!d", "e f", "g ", "é", "h\ni"]
PARTS = ["a", "b", "*", "**", "*.x", "?.y", "[ab]", "[!a]", "a*", "\\#c", "\\!d", "e f", "g\\ ", "h*", "é"]


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True).stdout


def make(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


def sent(root):
    return sorted(str(path.relative_to(root)) for path in Folder(root).walk() if not path.is_dir())


def test_random_rules_at_three_levels_keep_the_same_files_as_git(tmp_path):
    folders = ["", "a/", "b/", "a/a/", "a/b/", "b/a.x/", "a/a/b/"]
    paths = [folder + name for folder in folders for name in NAMES if f"{folder}{name}/" not in folders]
    make(tmp_path, dict.fromkeys(paths, ""))
    git(tmp_path, "init")
    draw = random.Random(1)

    def rule():
        middle = "/".join(draw.choices(PARTS, k=draw.choice([1, 1, 2, 3])))
        return "".join(
            (draw.choice(["", "", "!"]), draw.choice(["", "", "/"]), middle, draw.choice(["", "", "/", " "]))
        )

    for _ in range(300):
        files = (".git/info/exclude", ".gitignore", "a/.gitignore")
        rules = {name: draw.choice(["\n", "\r\n"]).join(rule() for _ in range(3)) for name in files}
        make(tmp_path, rules)
        kept = git(tmp_path, "ls-files", "-z", "--others", "--exclude-standard").split(b"\0")[:-1]
        assert set(sent(tmp_path)) ^ set(map(os.fsdecode, kept)) == set(), rules


def test_the_repositorys_rules_apply_to_a_subfolder_but_not_to_tracked_files(tmp_path):
    files = {f"code/{name}": "" for name in ("train.py", "a.log", "kept.log", "out/old", "out/tracked")}
    make(tmp_path, files | {".gitignore": "*.log\nout/\ncode/\n"})
    git(tmp_path, "init")
    git(tmp_path, "add", "--force", "code/kept.log", "code/out/tracked")
    assert sent(tmp_path / "code") == ["kept.log", "out/tracked", "train.py"]


@pytest.mark.parametrize("own", [".konduktorignore", ".skyignore"])
def test_konduktorignore_or_skyignore_replaces_gitignore(tmp_path, own):
    rules = {own: "\ufeff.*\r\n*.bin\r\n!small.bin\r\n", ".gitignore": "data\n", f"sub/{own}": "note\n"}
    make(tmp_path, rules | dict.fromkeys(("data", "big.bin", "small.bin", "sub/note", "note"), ""))
    assert sent(tmp_path) == ["data", "note", "small.bin"]


def test_skyignore_may_be_a_symlink(tmp_path):
    make(tmp_path, {".gitignore": ".*\n", ".env": "", "a": ""})
    (tmp_path / ".skyignore").symlink_to(".gitignore")
    assert sent(tmp_path) == ["a"]


def test_a_submodule_has_its_own_rules_and_a_checkout_may_belong_to_another_user(tmp_path, monkeypatch):
    rules = {".gitignore": "*.json\nlib/\n", "sub/.gitignore": "*.log\n"}
    make(tmp_path, rules | dict.fromkeys(("a.json", "b.json", "sub/c.json", "sub/lib/d", "sub/e.log"), ""))
    for folder in (tmp_path / "sub", tmp_path):
        git(folder, "init")
    git(tmp_path, "add", "--force", "a.json")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    assert sent(tmp_path) == [".gitignore", "a.json", "sub/.gitignore", "sub/c.json", "sub/lib/d"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ignore_file_is_read_as_windows_saves_it(tmp_path, encoding):
    for name in ("données", "key.pem", "kept"):
        (tmp_path / name).touch()
    (tmp_path / ".konduktorignore").write_bytes("données\r\n*.pem\r\n".encode(encoding))
    assert [each.name for each in Folder(tmp_path).walk()] == [".konduktorignore", "kept"]
