"""Runs `make ui` as a user would."""

import json
import re
import subprocess
from contextlib import contextmanager

import httpx

from sandbox.layout import PROJECT, Layout
from sandbox.waiting import wait_until
from tests.support.airflow_server import Airflow


class MakeUi(Airflow):
    def __init__(self, client, password, shut_down):
        super().__init__(Layout().home / "ui", client, None, None, None, [], shut_down)
        self.url, self.password = str(client.base_url), password
        client.headers.update(self.login("admin"))

    def login(self, user):
        token = self.client.post("/auth/token", json={"username": user, "password": self.password})
        return {"Authorization": f"Bearer {token.json()['access_token']}"}

    def disconnect(self):
        self.client.delete("/api/v2/connections/konduktor_default")

    def connect(self, kube):
        """Set the default connection, so that examples run in the test's namespace with the shipped roles."""
        extra = json.dumps({"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace})
        self.disconnect()
        self.api(
            "POST",
            "/connections",
            {"connection_id": "konduktor_default", "conn_type": "konduktor", "extra": extra},
        )

    def run(self, dag_id, kube, **params):
        self.set_paused(dag_id, False)
        return self.start(dag_id, kube, **params)


@contextmanager
def running_make_ui(folder):
    output = folder / "output"
    command = ["setpriv", "--pdeathsig=TERM", "make", "ui", "PORT=0"]
    with (
        output.open("w") as log,
        subprocess.Popen(command, cwd=PROJECT, stdout=log, stderr=log) as make,
    ):

        def ready():
            assert make.poll() is None, output.read_text()
            return re.search(r"Open (\S+) and log in .* password (\w+)\n", output.read_text())

        def shut_down():
            make.terminate()
            make.wait(120)

        try:
            url, password = wait_until(ready, "make ui", 900, every=0.5).groups()
            with httpx.Client(
                base_url=url, timeout=60, trust_env=False, headers={"Connection": "close"}
            ) as client:
                yield MakeUi(client, password, shut_down)
        finally:
            shut_down()
