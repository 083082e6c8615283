import itertools

import pytest

from sandbox import busybox
from tests.support.local_pod import run_locally


@pytest.fixture(params=["bash", "dash", pytest.param("ash", marks=pytest.mark.sandbox)])
def shell(request):
    return (busybox.program(), "sh") if request.param == "ash" else (f"/bin/{request.param}",)


@pytest.fixture
def run(tmp_path):
    """Return a function that runs a spec as local processes, in a new folder each time."""
    count = itertools.count()
    return lambda spec, *shell, **arguments: run_locally(
        tmp_path / str(next(count)), spec, *shell, **arguments
    )
