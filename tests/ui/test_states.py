"""Tests the status that the pages show for each state of a job or a server."""

import pytest

from airflow_provider_konduktor._core.serving.lookup import describe_servers
from airflow_provider_konduktor.ui import cluster_reader
from airflow_provider_konduktor.ui.jobs import Job
from airflow_provider_konduktor.ui.servers import Server
from airflow_provider_konduktor.ui.targets import Target
from sandbox.waiting import wait_until
from tests.support.servers import CRASH, HELD


def seen(hook, question):
    target = Target(hook.konduktor_conn_id)
    return cluster_reader.query_all([target], question)[0].get(target)


@pytest.mark.slow
def test_a_job_shows_as_queued_while_it_waits_for_quota_and_as_suspended_after_a_suspend(hook, launch, queue):
    def shown(job):
        snapshot = seen(hook, lambda line, namespace, _: line.namespace_cache(namespace).snapshot())
        is_listed = snapshot and job.name in snapshot.jobsets
        return is_listed and Job(Target(""), snapshot, snapshot.state(job.name), {})

    def wait_for(job, status, why=""):
        wait_until(lambda: (found := shown(job)) and found.status == status and why in found.why, status)

    wait_for(launch("sleep 999", **queue.keys()), "Running")
    wait_for(second := launch("sleep 999", **queue.keys()), "Queued", "insufficient unused quota")
    hook.suspend(second.name)
    wait_for(second, "Suspended")


@pytest.mark.slow
def test_a_server_shows_each_status_from_its_first_rollout_to_its_deletion(site):
    def wait_for(status, last_failure=None):
        def shown():
            found = seen(site.hook, lambda line, namespace, _: describe_servers(line.cluster, namespace))
            servers = [Server(*each, None) for each in found or ()]
            return [(each.status, each.last_failure) for each in servers] == [(status, last_failure)]

        wait_until(shown, status)

    deployed = site.task("one", HELD).start()
    wait_for("Rolling out")
    site.release()
    deployed.result()
    wait_for("Serving")
    failure = site.task("two", CRASH).failure().summary
    wait_for("Serving", failure)
    site.kube("delete", "pod", *site.pod_names())
    wait_for("Not ready", failure)
    site.kube("scale", "deployment/web", "--replicas=0")
    wait_for("Scaled to 0", failure)
    site.kube.patch("deployment", "web", {"metadata": {"finalizers": ["test.invalid/pin"]}})
    site.kube("delete", "deployment/web", "--wait=false")
    wait_for("Stopping", failure)
    site.kube.patch("deployment", "web", {"metadata": {"finalizers": None}})
