"""This baseline does the least that a task can: it creates pre-rendered objects and watches the JobSet."""

import json
import ssl
from typing import Any

import httpx
from airflow.sdk import DAG, BaseOperator, Context

API_ROOTS = {"Secret": "/api/v1", "JobSet": "/apis/jobset.x-k8s.io/v1alpha2"}


class CreateAndWatch(BaseOperator):
    def execute(self, context: Context) -> None:
        conf: Any = context["dag_run"].conf
        tls = ssl.create_default_context(cafile=f"{conf['keys']}/ca.crt")
        tls.load_cert_chain(f"{conf['keys']}/client.crt", f"{conf['keys']}/client.key")
        with httpx.Client(base_url=conf["server"], verify=tls, trust_env=False, timeout=120) as client:
            for item in conf["objects"]:
                path = f"{API_ROOTS[item['kind']]}/namespaces/{conf['namespace']}/{item['kind'].lower()}s"
                metadata = client.post(path, json=item).raise_for_status().json()["metadata"]
            params = {
                "watch": "true",
                "fieldSelector": f"metadata.name={metadata['name']}",
                "resourceVersion": metadata["resourceVersion"],
            }
            with client.stream("GET", path, params=params) as response:
                statuses = (json.loads(line)["object"].get("status", {}) for line in response.iter_lines())
                assert next(filter(None, (status.get("terminalState") for status in statuses))) == "Completed"


with DAG("bare"):
    CreateAndWatch(task_id="train")
