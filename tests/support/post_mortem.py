"""A failed test's report says what its namespace held, since the teardown empties it."""

import pytest

KINDS = ("jobsets", "jobs", "pods", "workloads")
FIELDS = (
    "{.kind} {.metadata.name} {.spec.suspend}{.spec.active}{.spec.nodeName} {.status.phase}{.status.restarts}"
    " {range .status.conditions[*]}{.type}={.status} {.reason}, {end}"
)
LAST_EVENTS = 40


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    kube = item.funcargs.get("kube") or item.funcargs.get("own_sandbox")
    if call.when == "call" and report.failed and kube:
        report.sections.append((f"The namespace {kube.namespace}", describe(kube)))
    return report


def describe(kube):
    # Each kind by itself: there may be no Kueue, and then kubectl would print none of them.
    template = f'--output=jsonpath={{range .items[*]}}{FIELDS}{{"\\n"}}{{end}}'
    objects = [kube("get", kind, template, "--request-timeout=10s", check=False) for kind in KINDS]
    events = kube("events", "--no-headers", "--request-timeout=10s", check=False).splitlines()
    return "".join(objects) + "\n".join(line[:250] for line in events[-LAST_EVENTS:])
