"""Lets `make test` run several tests at once on one sandbox, since most tests spend their time waiting."""

from contextlib import ExitStack

import pytest

from sandbox import images, lifecycle, support
from sandbox.layout import Layout

# Each of these is costly to start, so one process runs all the tests that use it.
COSTLY = ("two_clusters", "second_airflow", "airflow", "make_ui", "kueue", "second_cluster", "control_plane")


def images_for(config):
    """Return the images that this run needs. Only slow tests use PyTorch's, which takes long to build."""
    leaves_out_slow = "not slow" in config.getoption("markexpr")
    return [tag for tag in lifecycle.ALL_IMAGES if not (leaves_out_slow and tag == images.PYTORCH)]


def pytest_xdist_auto_num_workers():
    return 0 if support.unsupported_reason() else 4


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session):
    """Start the sandbox in xdist's controller process.

    If a worker started it, the first worker to finish would stop it while the others still use it.
    """
    if session.config.getoption("numprocesses") and not hasattr(session.config, "workerinput"):
        stack = ExitStack()
        session.config.add_cleanup(stack.close)
        stack.enter_context(lifecycle.running(Layout(), images_for(session.config)))


def pytest_itemcollected(item):
    # The sandbox's own tests share a checkout's files, so they must run in one process.
    alone = "sandbox_tests" if item.path.parent.name == "sandbox_tests" else None
    if "cluster" in item.fixturenames:  # Each of these modules has a cluster with several nodes.
        item.add_marker(pytest.mark.xdist_group(item.path.stem))
    elif group := next((name for name in COSTLY if name in item.fixturenames), alone):
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_modifyitems(items):
    """Move the tests that need Kueue, GCS or VictoriaLogs to the end.

    With a cold cache these take minutes to build, and the longest groups must not wait for that.
    """
    items.sort(key=lambda item: not {"kueue", "gcs", "victoria"}.isdisjoint(item.fixturenames))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Shut down an Airflow or a cluster after the last test of its group.

    A process runs a group's tests one after another. After that, the group's servers would only use CPU.
    """
    if hasattr(item.config, "workerinput") and nextitem:
        for name in (name for name in COSTLY if name != "kueue"):
            if name in item.funcargs and name not in nextitem.fixturenames:
                item.funcargs[name].shut_down()
