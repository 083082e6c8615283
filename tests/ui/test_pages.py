"""Tests the pages as a real Airflow API server serves them."""

import html
import json
import re
from contextlib import contextmanager
from urllib.parse import quote

import pytest

from airflow_provider_konduktor import render
from airflow_provider_konduktor._core.manifests.identity import INSTALLATION_LABEL, PREFIX
from sandbox.waiting import wait_until
from tests.support.accounts import Account
from tests.support.jobs import HOLD, Pods, pod_of, task
from tests.support.servers import SERVE


class Viewer:
    """Requests pages as an admin, or as a user of the tests' auth manager with the permissions in `may`."""

    def __init__(self, airflow, may=None):
        self._client = airflow.client
        self._headers = {} if may is None else {"Authorization": f"Bearer may:{may}"}

    def get(self, path, **query):
        return self._client.get(f"/konduktor/{path}", params=query, headers=self._headers)

    def text(self, path, **query):
        answer = self.get(path, **query).raise_for_status()
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", answer.text.rpartition("<main>")[2])).split())

    def wait_for(self, words, path, **query):
        seen = []
        try:
            wait_until(lambda: seen.append(self.text(path, **query)) or words in seen[-1], words, every=0.5)
        except Exception as error:
            error.add_note(str(seen[-1:]))
            raise
        return seen[-1]


@contextmanager
def stored_connection(airflow, kube, conn_id=None, **extra):
    """Store a connection in Airflow. By default, its account has the Role that is shipped for the pages."""
    extra = {
        "kube_config_path": str(Account(kube, "pages", "ui").kubeconfig),
        "namespace": kube.namespace,
    } | extra
    conn_id = conn_id or kube.namespace
    fields = {"connection_id": conn_id, "conn_type": "konduktor", "extra": json.dumps(extra)}
    airflow.api("POST", "/connections", fields)
    yield {"conn_id": conn_id}
    airflow.api("DELETE", f"/connections/{conn_id}")


def ids_of(task):
    return {"dag_id": task.run.dag_id, "run_id": task.run.run_id, "task_id": task.record()["task_id"]}


def plant(kube, name, installation, **origin):
    """Create a JobSet that no controller runs."""
    jobset = render(task("true"))[-1]
    notes = {PREFIX + key.replace("_", "-"): value for key, value in origin.items()}
    jobset["metadata"] = {"name": name, "labels": {INSTALLATION_LABEL: installation}, "annotations": notes}
    pod_of(jobset)["containers"][0]["resources"] = {
        "limits": {"nvidia.com/gpu": "500m"}
    }  # No real pod could have a fraction of a GPU.
    jobset["spec"]["managedBy"] = "test.invalid/nobody"
    kube.request("POST", "jobsets", body=jobset)


def test_a_task_on_a_worker_links_to_its_job_and_each_user_sees_what_they_are_permitted(airflow, kube):
    run = f"echo I am rank $RANK; [ $RANK = 0 ] || {{ {HOLD}; exit 7; }}; sleep 999"
    task = airflow.start("launch_worker", kube, run=run, nodes=2).task()
    task.wait_for_line("[rank 0] I am rank 0")
    [name], admin, ids = kube.names("jobsets"), Viewer(airflow), ids_of(task)
    job = {"name": name, "conn_id": "konduktor_default", "namespace": kube.namespace}
    tab = f"/dags/launch_worker/runs/{quote(ids['run_id'])}/tasks/train/plugin/konduktor-job"
    query = f"kind=JobSet&name={name}&namespace={kube.namespace}&conn_id=konduktor_default"
    assert task.links() == {"Konduktor": f"{tab}?{query}", "Grafana": None}
    # No connection names this namespace, so the page finds it through the task's link.
    listed = admin.wait_for(f"{name} {kube.namespace} Running 2 0 ", "", q=kube.namespace)
    assert "0 launch_worker.train manual__" in listed
    admin.wait_for("Log of rank 1 I am rank 1", "job", rank=1, **job)
    admin.wait_for("Log of rank 0 I am rank 0", "task", map_index="{MAP_INDEX}", **ids)
    assert "has no job or server" in admin.text("task", map_index=3, **ids)
    assert "has no pod now" in admin.text("job", rank=2, **job)

    owner, no_logs, other = (
        Viewer(airflow, may) for may in ("launch_worker,logs", "launch_worker", "other,logs")
    )
    for path, query in (("job", job), ("task", ids)):
        owner.wait_for("I am rank 0", path, **query)
        assert "Rank 1 Running sandbox" in (text := no_logs.text(path, **query))
        assert ("I am rank" in text, "may not read the logs" in text) == (False, True)
    assert name in owner.text("")
    assert (name in other.get("").text, "All 0" in other.text("")) == (False, True)
    assert (
        other.text("job", **job)
        == f"{name} is gone, or is not yours to see. Its task's log says how it ended."
    )
    assert [other.get(path, **ids).status_code for path in ("task", "gpus")] == [403, 403]
    for path in ("", "job", "task", "servers", "gpus"):
        assert Viewer(airflow, "").get(path, **job, **ids).json() == {"detail": "Forbidden"}

    Pods(kube).release(1)
    assert task.wait() == "failed"
    failed = admin.wait_for("Failed rank 1 on node sandbox ended with exit code 7", "task", **ids)
    assert "Rank 1 Failed exit code 7" in failed
    admin.wait_for("Log of rank 1 I am rank 1", "task", **ids)


@pytest.mark.slow
def test_a_long_list_is_filtered_and_paged_from_one_watch_and_hides_other_users_jobs(proxied, kube):
    admin, ours = Viewer(proxied), proxied.home.name
    for number in range(101):
        plant(
            kube,
            f"many-{number:03}",
            ours,
            dag_id="sweep",
            task_id="train",
            run_id="r",
            map_index=str(number),
        )
    plant(kube, "markup", ours, dag_id="<b>", task_id='"><i>', run_id="<script>")
    plant(kube, "elsewhere", "another-airflow", dag_id="sweep", task_id="train", run_id="r")
    through_proxy = {"kube_config_path": None, "kube_config_secret": proxied.proxy.config}
    with stored_connection(proxied, kube, **through_proxy) as target:
        first = admin.wait_for("All 103 Pending 103", "", q=kube.namespace)
        before = len(proxied.proxy.requests)
        last = admin.text("", q=kube.namespace, page=99)
        assert (first.count(" Pending "), "Page 1 of 2 Next" in first) == (101, True)
        assert (last.count(" Pending "), "Previous Page 2 of 2" in last) == (4, True)
        assert "All 1 Pending 1 " in admin.text("", q=f"{kube.namespace} MANY-007")
        assert "No job matches" in admin.text("", q=kube.namespace, state="Running")
        asked = [path for _, path in proxied.proxy.requests[before:] if kube.namespace in path]
        assert [path for path in asked if "watch=true" not in path] == []

        assert '/dags/sweep/runs/r/tasks/train/mapped/7"' in admin.get("", q="many-007").text
        admin.wait_for("markup Pending", "job", name="markup", **target)
        for page in (admin.get("", q=f"markup {kube.namespace}"), admin.get("job", name="markup", **target)):
            assert "&lt;b&gt;" in page.text
            assert not re.search("<b>[^0-9]|<i>|<script>", page.text)
            assert page.headers["Content-Security-Policy"].startswith(
                "default-src 'none'; script-src 'nonce-"
            )
        assert "<i>" not in admin.get("", q='"><i>', state='"><i>').text + admin.get("job", name="<i>").text

        sweeper = Viewer(proxied, "sweep,logs")
        assert "All 101 " in sweeper.text("", q=kube.namespace)
        assert "not yours" in sweeper.text("job", name="elsewhere", **target)
        assert "Task None" in admin.text("job", name="elsewhere", **target)
        # The pages do not read a target that no connection or task has named.
        assert "not yours" in admin.text("job", name="markup", conn_id="proxied", namespace=kube.namespace)

        proxied.proxy.refuse = lambda request: kube.namespace in request.path
        proxied.proxy.cut(proxied.proxy.refuse)
        assert "All 103" in admin.wait_for(
            f"{kube.namespace}: This is what was last seen.", "", q=kube.namespace
        )
        assert "503" not in sweeper.wait_for("A cluster cannot be read", "", q="no such job")


def test_a_cluster_that_answers_403_is_named_and_is_read_once_the_role_is_granted(airflow, kube):
    account = Account(kube, "newcomer")
    plant(kube, "late", "any")
    with stored_connection(airflow, kube, kube_config_path=str(account.kubeconfig)):
        Viewer(airflow).wait_for(f"{kube.namespace}: The API server answered 403", "", q=kube.namespace)
        account.grant(kube.namespace, "ui")
        Viewer(airflow).wait_for(f"late {kube.namespace} Pending", "", q=kube.namespace)


def test_with_ui_connections_no_other_connection_is_used(second_airflow, kube, sandbox):
    admin = Viewer(second_airflow)
    with (
        sandbox.fresh_namespace() as other,
        stored_connection(second_airflow, other) as target,
        stored_connection(second_airflow, kube, "chosen"),
    ):
        plant(kube, "shown", "any")
        plant(other, "unseen", "any")
        assert other.namespace not in admin.wait_for(f"shown {kube.namespace} Pending", "")
        assert "not yours" in admin.text("job", name="unseen", **target)


def test_an_invalid_connection_is_named_and_breaks_no_page(airflow, kube):
    with stored_connection(airflow, kube, image_pull_auth=True):
        for path in ("", "servers", "gpus"):
            Viewer(airflow).wait_for(f"{kube.namespace}: 'bool' object", path, q="nothing")


def test_a_secret_in_a_log_is_masked_and_a_waiting_job_shows_its_wait_reason(airflow, kube, launch, hook):
    kube("create", "secret", "generic", "theirs", "--from-literal=key=a-long-canary")
    leaky = hook.launch(task('echo "it is $KEY"; sleep 999'), secret_envs={"KEY": "secret:theirs/key"})
    greedy = launch("true", cpus="4000+")
    with stored_connection(airflow, kube) as target:
        assert "canary" not in Viewer(airflow).wait_for("it is ***", "job", name=leaky.name, **target)
        Viewer(airflow).wait_for("Pending Rank 0 has no node: 0/1 nodes are available", "", q=greedy.name)


@pytest.mark.slow
def test_a_server_shows_on_its_page_and_its_tasks_tab(airflow, site):
    task = airflow.start("serve_worker", site.kube, run=SERVE, version="<new>").task("serve")
    assert task.wait() == "success"
    shown = f"web {site.kube.namespace} Serving 1 of 1 1 0 "
    for path, query in (("servers", {"q": site.kube.namespace}), ("task", ids_of(task))):
        text = Viewer(airflow, "serve_worker").wait_for(shown, path, **query)
        assert f"http://web.{site.kube.namespace}.svc:8000 version: <new> serve_worker Serving 1 " in text
        assert text.endswith(f"version: <new> {task.run.run_id}")
    assert site.kube.namespace not in Viewer(airflow, "other").get("servers").text
    with stored_connection(airflow, site.kube):
        Viewer(airflow).wait_for(site.kube.namespace, "gpus")  # Wait until the connection is a target.
        assert f"{site.kube.namespace}: " not in Viewer(airflow).wait_for(
            shown, "servers", q=site.kube.namespace
        )


@pytest.mark.slow
def test_the_page_lists_a_servers_versions_and_hides_the_runs_of_other_dags(airflow, site):
    (hidden := site.task("one", metadata={"model": "theirs"})).run()
    task = airflow.start("serve_worker", site.kube, run=SERVE, version="ours").task("serve")
    assert task.wait() == "success"
    text = Viewer(airflow, "serve_worker").wait_for("Kept 1", "servers", q=site.kube.namespace)
    assert f"version: ours {task.run.run_id} Kept 1" in text
    assert ("theirs" in text, hidden.ti.run_id in text) == (False, False)


@pytest.mark.parametrize("role", [None, "cluster-usage"])
def test_gpus_are_counted(airflow, kube, role):
    account = Account(kube, "counter", "cluster-placement", *filter(None, [role]))
    with stored_connection(airflow, kube, kube_config_path=str(account.kubeconfig)):
        text = Viewer(airflow, "gpus").wait_for(f"{kube.namespace} Type", "gpus").partition(kube.namespace)[2]
    if role:
        used, free = re.search(r"unlabelled nvidia.com/gpu (\d) (\d) 0 8 1 ", text).groups()
        assert int(used) + int(free) == 8
    else:
        assert "unlabelled nvidia.com/gpu Not known without the role cluster-usage 0 8 1" in text
