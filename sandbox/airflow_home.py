"""Configure a private Airflow, which never reads the developer's settings, connections or kubeconfig."""

import json
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from sandbox.buckets import BUCKET, Buckets
from sandbox.cache import progress, run

BIN = Path(sys.executable).parent
# With the default timeouts, Airflow would give up on a triggerer or a worker when the machine is busy.
LONG_TIMEOUTS = {
    "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "600",
    "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "60",
}


def variables(home: Path, dags: Path, connection: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that run the DAGs in `dags`, with `connection` as konduktor_default's extra."""
    return {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__API__HOST": "127.0.0.1",
        "AIRFLOW_CONN_KONDUKTOR_DEFAULT": json.dumps({"conn_type": "konduktor", "extra": dict(connection)}),
    }


def with_a_bucket(buckets: Buckets, connection: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that define the connections sandbox_s3 and konduktor_bucket.

    The extra of konduktor_bucket is `connection` plus a bucket in the sandbox's S3.
    """
    extra = {"bucket": f"s3://{BUCKET}/konduktor", "storage_conn_id": "sandbox_s3", **connection}
    return {
        "AIRFLOW_CONN_KONDUKTOR_BUCKET": json.dumps({"conn_type": "konduktor", "extra": extra}),
        "AIRFLOW_CONN_SANDBOX_S3": json.dumps(buckets.aws_connection()),
    }


def offline(kubeconfig: Path) -> dict[str, str]:
    """Return the variables that keep a process from the developer's clusters and from cloud metadata."""
    return {
        "KUBECONFIG": str(kubeconfig),
        "KONDUKTOR_CONFIG": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
    }


def environment(env: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment without its Airflow settings, and with `env` added."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
    return inherited | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | dict(env)


def migrate(env: Mapping[str, str]) -> None:
    with progress("Preparing Airflow's database"):
        run(BIN / "airflow", "db", "migrate", env=environment(env))


def write_env_file(path: Path, env: Mapping[str, str], kubectl: Path) -> None:
    """Write a shell script that exports `env`, and puts Airflow and `kubectl` on the PATH."""
    # Only kubectl is linked, so that the cluster's other programs do not shadow the developer's own.
    links = path.parent / "bin"
    links.mkdir(exist_ok=True)
    (links / "kubectl").unlink(missing_ok=True)
    (links / "kubectl").symlink_to(kubectl)
    lines = [f"export {name}={shlex.quote(value)}" for name, value in env.items()]
    lines.append(f'export PATH={shlex.quote(f"{BIN}:{links}")}:"$PATH"')
    path.write_text("\n".join(lines) + "\n")
