"""Runs `airflow konduktor` commands as real processes."""

import json
import os
import subprocess
from dataclasses import dataclass

from sandbox import airflow_home


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()]


class Cli:
    """Runs `airflow konduktor` as a real process, with no database."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {"AIRFLOW_HOME": str(folder / "airflow"), "HOME": str(folder), "KUBECONFIG": os.devnull}

    def connect(self, kube, **fields):
        extra = {"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace} | fields
        self.env["AIRFLOW_CONN_KONDUKTOR_DEFAULT"] = json.dumps({"conn_type": "konduktor", "extra": extra})

    def write(self, name, content):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(content if isinstance(content, str) else json.dumps(content))

    def start(self, *words):
        command, pipe = [airflow_home.BIN / "airflow", "konduktor", *words], subprocess.PIPE
        env = airflow_home.environment(self.env)
        return subprocess.Popen(command, env=env, cwd=self.folder, stdout=pipe, stderr=pipe, text=True)

    def __call__(self, *words, code=0):
        out, err = (process := self.start(*words)).communicate()
        assert process.returncode == code, (out, err)
        assert "Traceback" not in out + err
        return Done(process.returncode, out, err)
