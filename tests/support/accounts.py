"""Creates service accounts with the roles that the provider ships. Tests run the provider as one of them."""

import functools
import tempfile
from pathlib import Path

import yaml

from sandbox.layout import PROJECT
from sandbox.waiting import wait_until

RBAC = "/apis/rbac.authorization.k8s.io/v1"
FILES = tempfile.TemporaryDirectory(prefix="konduktor-accounts-")


@functools.cache
def role(name):
    return yaml.safe_load((PROJECT / f"airflow_provider_konduktor/rbac/{name}.yaml").read_text())


class Account:
    def __init__(self, kube, name, *roles):
        self._kube, self._name = kube, name
        self.user = f"system:serviceaccount:{kube.namespace}:{name}"
        accounts = f"/api/v1/namespaces/{kube.namespace}/serviceaccounts"
        kube.post(accounts, {"metadata": {"name": name}}, may_exist=True)
        asked = {"spec": {"expirationSeconds": 7 * 86400}}
        self.token = kube.post(f"{accounts}/{name}/token", asked)["status"]["token"]
        self.kubeconfig = Path(tempfile.mkdtemp(dir=FILES.name), "kubeconfig")
        self.kubeconfig.write_text(kube.config_as({"token": self.token}))
        self.grant(kube.namespace, *roles)

    def grant(self, namespace, *names):
        for each in map(role, names):
            kind, name = each["kind"], each["metadata"]["name"]
            within = f"{RBAC}/namespaces/{namespace}" if kind == "Role" else RBAC
            binding = {
                "metadata": {"name": f"{name}-{self._kube.namespace}-{self._name}"},
                "roleRef": {"kind": kind, "name": name},
                "subjects": [{"kind": "User", "name": self.user}],
            }
            self._kube.post(f"{within}/{kind.lower()}s", each, may_exist=True)
            self._kube.post(f"{within}/{kind.lower()}bindings", binding, may_exist=True)
            may = functools.partial(self.may, each["rules"][0], namespace if kind == "Role" else "")
            wait_until(may, f"the role {name} to apply")

    def may(self, rule, namespace):
        resource, _, part = rule["resources"][0].partition("/")
        asked = {
            "namespace": namespace,
            "group": rule["apiGroups"][0],
            "resource": resource,
            "subresource": part,
            "name": rule.get("resourceNames", [""])[0],
            "verb": rule["verbs"][-1],
        }
        review = {"spec": {"user": self.user, "resourceAttributes": asked}}
        return self._kube.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"][
            "allowed"
        ]
