"""Tests a server's PodDisruptionBudget, and the other objects that a manifest may bring."""

import pytest
import yaml

from airflow_provider_konduktor import SpecError
from sandbox.waiting import wait_until
from tests.support.accounts import Account
from tests.support.released import released_role
from tests.support.servers import CRASH, Promote, Rollback, Site, Task, manifest, service

TWO = {"min_replicas": 2}


def item(api, kind, name, **content):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **content}


def test_a_drain_may_evict_only_one_of_two_pods(site):
    site.deploy("one", serving=TWO)
    wait_until(lambda: site.kube.get("poddisruptionbudgets")[0]["status"]["disruptionsAllowed"], "the budget")
    site.kube("create", "quota", "no-replacement", "--hard=pods=0")
    wait_until(lambda: site.kube.get("resourcequotas")[0]["status"].get("hard"), "the quota")
    first, second = site.pod_names()
    site.kube.evict(first)
    with pytest.raises(AssertionError, match="would violate the pod's disruption budget"):
        site.kube.evict(second)


@pytest.mark.slow
def test_the_released_role_can_deploy_release_a_canary_and_go_back(kube, connection):
    account = Account(kube, "released", "jobs")
    kube.create(released_role("serving") | {"metadata": {"name": "released"}})
    kube("create", "rolebinding", "released", "--role=released", f"--user={account.user}")
    wait_until(lambda: account.may(released_role("serving")["rules"][0], kube.namespace), "the role")
    site = Site(kube, connection(kube_config_path=str(account.kubeconfig), namespace=kube.namespace))
    (task := site.task("one", serving=TWO)).run()
    assert "apply the provider's serving.yaml again" in task.wait_for_line("gets no PodDisruptionBudget")
    [check] = (each for each in site.hook.check() if each.name == "may-serve")
    assert (check.status, check.detail.startswith("To keep a server up during a drain")) == ("warning", True)
    (task := site.task("two", serving=TWO, canary=10)).run()
    task.then(Promote).run()
    Rollback(site.conn_id).run()
    site.wait_for_answer("one")
    site.delete()
    assert kube.names("deployments,secrets,services") == []


@pytest.mark.slow
def test_a_budget_that_the_team_has_made_is_not_doubled(site):
    site.deploy("one", serving=TWO)
    selector = {
        "matchExpressions": [{"key": "trainy.ai/deployment-name", "operator": "In", "values": ["web"]}]
    }
    site.kube.create(
        item("policy/v1", "PodDisruptionBudget", "theirs", spec={"selector": selector, "minAvailable": 1})
    )
    site.deploy("one", serving=TWO)
    assert site.kube.names("poddisruptionbudgets") == ["theirs"]


@pytest.mark.slow
def test_a_manifests_config_map_belongs_to_its_version(site):
    def task(text, run="exec busybox httpd -f -p 8000 -h /www", **arguments):
        deployment = manifest("")
        pod = deployment["spec"]["template"]["spec"]
        pod["volumes"] = [{"name": "www", "configMap": {"name": "pages"}}]
        pod["containers"][0] |= {
            "command": ["sh", "-c", run],
            "volumeMounts": [{"name": "www", "mountPath": "/www"}],
        }
        backend = {"service": {"name": "web", "port": {"number": 80}}}
        documents = [
            item("v1", "ConfigMap", "pages", data={"index.html": f"{text}\n", "port": 8000}),
            item("v1", "ConfigMap", "dashboard", data={"title": text}),
            item("networking.k8s.io/v1", "Ingress", "web", spec={"defaultBackend": backend}),
            item(
                "policy/v1",
                "PodDisruptionBudget",
                "own",
                spec={"selector": deployment["spec"]["selector"], "maxUnavailable": 1},
            ),
        ]
        return Task(site.conn_id, yaml.safe_dump_all([*documents, service(), deployment]), **arguments)

    def contents():
        own = site.kube.get("configmaps", "--selector=airflow-provider-konduktor/server")
        return sorted(text.strip() for each in own for key, text in each["data"].items() if key != "port")

    task("one").run()
    assert site.kube.names("ingresses,poddisruptionbudgets") == ["own", "web"]
    task("bad", CRASH).failure()
    assert contents() == ["one", "one"]
    endpoint = (canary := task("two", canary=50)).run()["endpoint"]
    assert site.answers(endpoint) == {"two"}
    canary.then(Promote).run()
    site.wait_for_answer("two")
    assert contents() == ["two", "two"]
    site.roll_back()
    site.wait_for_answer("one")
    assert contents() == ["one", "one"]
    site.delete()
    assert (contents(), site.kube.names("ingresses,poddisruptionbudgets")) == ([], [])


@pytest.mark.parametrize(
    ("serving", "message"),
    [
        (
            {"route": {"gateway": "public", "hostnames": "a.test"}},
            "no HTTPRoute API. Install the Gateway API",
        ),
        ({"min_replicas": 0, "schedule": {"start": "0 8 * * *", "end": "0 9 * * *"}}, "Install KEDA"),
    ],
)
def test_a_missing_controller_is_named_and_nothing_is_created(site, serving, message):
    with pytest.raises(SpecError, match=message):
        site.deploy("one", serving=serving)
    assert site.kube.names("deployments,secrets,services") == []
