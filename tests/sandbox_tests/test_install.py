"""Tests that the steps which install the sandbox's programs can run in parallel and be interrupted."""

import subprocess
from contextlib import ExitStack

import pytest

from sandbox import SandboxError, busybox, images, programs
from sandbox.cache import run, run_in_parallel
from sandbox.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("sandbox")
def test_an_install_shares_no_file_with_another():
    """Installs run in parallel, and a new hard link to a file makes a tar that is reading it fail."""
    files = [path for path in (programs.kubernetes() / "bin").iterdir() if not path.is_symlink()]
    assert {path.stat().st_nlink for path in files} == {1}


@pytest.mark.usefixtures("sandbox")
@pytest.mark.parametrize(
    "install",
    [
        images._add_busybox,
        lambda root: images._copy(busybox.program().parent, root, "busybox", "bin/busybox"),
    ],
    ids=["busybox", "any"],
)
def test_a_program_runs_though_another_step_started_a_command_as_it_was_copied(
    install, tmp_path, monkeypatch
):
    """A child process inherits our open files until its exec, and Linux runs no file open for writing."""
    plain_open = open

    def open_as_a_command_starts(*arguments, **options):
        file = plain_open(*arguments, **options)
        commands.enter_context(subprocess.Popen("cat", stdin=subprocess.PIPE, pass_fds=[file.fileno()]))
        return file

    with ExitStack() as commands:
        with monkeypatch.context() as patch:
            patch.setattr("builtins.open", open_as_a_command_starts)
            install(tmp_path)
        assert run(tmp_path / "bin" / "busybox", "echo", "it runs") == "it runs\n"


def test_after_ctrl_c_no_step_starts_another_command():
    errors = []

    def interrupted():
        raise KeyboardInterrupt

    def many_commands():
        try:
            wait_until(lambda: run("true"), "a refusal")
        except SandboxError as error:
            errors.append(str(error))

    with pytest.raises(KeyboardInterrupt):
        run_in_parallel([interrupted, many_commands])
    assert errors == ["The install is stopping."]
    assert run("echo", "again") == "again\n"
