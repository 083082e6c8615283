from contextlib import ExitStack, closing

import pytest

from tests.support.local_job import LocalJob


@pytest.fixture
def local_job(s3, tmp_path):
    """Return a function that makes the test's `LocalJob`."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(closing(LocalJob(tmp_path, s3, **settings)))
