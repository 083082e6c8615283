import pytest

from sandbox import programs


@pytest.mark.usefixtures("sandbox")
def test_an_install_shares_no_file_with_another():
    """Installs run side by side, and a new link to a file fails the tar that is reading it."""
    files = [path for path in (programs.kubernetes() / "bin").iterdir() if not path.is_symlink()]
    assert {path.stat().st_nlink for path in files} == {1}
