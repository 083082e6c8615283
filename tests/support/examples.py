"""Runs an example DAG as a user would."""

import json
import subprocess

from sandbox import airflow_home


def dags_test(variables, dag_id, date, **conf):
    """Run `airflow dags test`, assert that it succeeds, and return its output."""
    command = [airflow_home.BIN / "airflow", "dags", "test", dag_id, date, "--conf", json.dumps(conf)]
    env = airflow_home.environment(variables)
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout
