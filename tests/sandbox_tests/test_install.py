import pytest

from sandbox import SandboxError, programs
from sandbox.cache import run, side_by_side
from sandbox.waiting import wait_until


@pytest.mark.usefixtures("sandbox")
def test_an_install_shares_no_file_with_another():
    """Installs run side by side, and a new link to a file fails the tar that is reading it."""
    files = [path for path in (programs.kubernetes() / "bin").iterdir() if not path.is_symlink()]
    assert {path.stat().st_nlink for path in files} == {1}


def test_after_ctrl_c_no_step_starts_another_command():
    endings = []

    def interrupted():
        raise KeyboardInterrupt

    def many_commands():
        try:
            wait_until(lambda: run("true"), "a refusal")
        except SandboxError as error:
            endings.append(str(error))

    with pytest.raises(KeyboardInterrupt):
        side_by_side([interrupted, many_commands])
    assert endings == ["The install is stopping."]
    assert run("echo", "again") == "again\n"
