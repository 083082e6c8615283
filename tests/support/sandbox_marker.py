"""Marks the tests that need the sandbox.

Where the sandbox cannot run, this plugin deselects those tests and reports them. Under CI it also fails the
run.
"""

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
    yield  # The rest runs after -m and -k have selected the tests.
    sandbox_tests = [item for item in items if item.get_closest_marker("sandbox")]
    if sandbox_tests and (reason := support.unsupported_reason()):
        files = Counter(item.nodeid.partition("::")[0] for item in sandbox_tests)
        config.stash[LEFT_OUT] = [
            f"Left out {len(sandbox_tests)} tests, because the sandbox cannot run here: {reason}.",
            *(f"  {file}: {count}" for file, count in files.items()),
        ]
        config.hook.pytest_deselected(items=sandbox_tests)
        items[:] = [item for item in items if item not in sandbox_tests]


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
