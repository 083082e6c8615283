"""Marks the tests that need the sandbox. Where it cannot run, says what was left out, and fails under CI."""

import os
from collections import Counter

import pytest

from sandbox import support

LEFT_OUT = pytest.StashKey[list]()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "sandbox" in item.fixturenames:
            item.add_marker(pytest.mark.sandbox)
    yield  # After -m and -k have chosen.
    needy = [item for item in items if item.get_closest_marker("sandbox")]
    if needy and (reason := support.unsupported_reason()):
        files = Counter(item.nodeid.partition("::")[0] for item in needy)
        config.stash[LEFT_OUT] = [
            f"Left out {len(needy)} tests, because the sandbox cannot run here: {reason}.",
            *(f"  {file}: {count}" for file, count in files.items()),
        ]
        config.hook.pytest_deselected(items=needy)
        items[:] = [item for item in items if item not in needy]


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):
        return
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if under_ci() and (LEFT_OUT in session.config.stash or reporter.stats.get("skipped")):
        session.config.stash.setdefault(LEFT_OUT, []).append("Under CI, leaving a test out is a failure.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash.get(LEFT_OUT, ()):
        terminalreporter.write_line(line, yellow=True)


def under_ci():
    return os.environ.get("CI", "").lower() not in ("", "0", "false")
