"""Adds to a failed test's report the objects in its namespace and the last lines of its tasks' logs.

Both are read before the teardown.
"""

import json

import pytest

KINDS = ("jobsets", "jobs", "pods", "workloads")
FIELDS = (
    "{.kind} {.metadata.name} {.spec.suspend}{.spec.active}{.spec.nodeName} {.status.phase}{.status.restarts}"
    " {range .status.conditions[*]}{.type}={.status} {.reason}, {end}"
)
LAST_EVENTS = 40
AIRFLOWS = ("airflow", "second_airflow", "make_ui")
LAST_LOGS, LAST_LINES = 10, 8


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call" and report.failed:
        if kube := next(
            filter(None, map(item.funcargs.get, ("kube", "second_cluster", "control_plane"))), None
        ):
            report.sections.append((f"The namespace {kube.namespace}", describe(kube)))
        for airflow in filter(None, map(item.funcargs.get, AIRFLOWS)):
            report.sections.extend(ends_of_logs(airflow.home, call.start))
    return report


def ends_of_logs(home, since):
    written = sorted((file.stat().st_mtime, file) for file in home.glob("*logs/dag_id=*/**/attempt=*"))
    for file in [file for at, file in written if at >= since][-LAST_LOGS:]:
        complete = [line for line in file.read_bytes().splitlines(True) if line.endswith(b"\n")]
        entries = map(json.loads, complete[-LAST_LINES:])
        lines = (f"{entry['timestamp'][11:23]} {entry['event'][:200]}" for entry in entries)
        yield str(file.relative_to(home)), "\n".join(lines)


def describe(kube):
    # Each kind gets its own command. If Kueue is not installed, one command for all would print nothing.
    template = f'--output=jsonpath={{range .items[*]}}{FIELDS}{{"\\n"}}{{end}}'
    objects = [kube("get", kind, template, "--request-timeout=10s", check=False) for kind in KINDS]
    events = kube("events", "--no-headers", "--request-timeout=10s", check=False).splitlines()
    return "".join(objects) + "\n".join(line[:250] for line in events[-LAST_EVENTS:])
