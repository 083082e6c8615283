"""The command line that the Makefile's targets call."""

import argparse
import subprocess
import sys
from functools import partial

from sandbox import SandboxError, airflow_home, conda, images, lifecycle, programs, support, ui, workers
from sandbox.buckets import Buckets
from sandbox.cache import log
from sandbox.layout import PROJECT, Layout

DEMO_DAG = "train_digits"
# The demo shows the tasks' log lines, and hides Airflow's own.
DEMO_LOGGING = {
    "AIRFLOW__LOGGING__LOG_FORMAT": "%(asctime)s %(message)s",
    "AIRFLOW__LOGGING__NAMESPACE_LEVELS": (
        "task=WARNING py.warnings=ERROR airflow.api_fastapi=WARNING airflow.dag_processing=WARNING "
        "airflow.models=WARNING airflow.sdk=WARNING airflow.serialization=WARNING"
    ),
}
DEMO_IMAGES = (images.PAUSE, images.PYTORCH, "busybox:1.37-musl")
OTHER_CLUSTER_HINT = """\
To run the demo on a cluster that has the JobSet controller, name its context in your kubeconfig:
    make demo CONTEXT=<context>
The README has the commands for a cluster on a laptop."""


def up(layout: Layout) -> int:
    """Start the sandbox with all its add-ons, leave it running, and write `.sandbox/env`."""
    env = _prepare(layout, lifecycle.ALL_IMAGES)
    connection = {"kube_config_path": str(layout.kubeconfig)}
    with lifecycle.running(layout, keep=True):
        lifecycle.add(layout, *lifecycle.ADDONS)
        env |= _airflow_env(layout, connection | {"log_store": "victorialogs"})
        env |= airflow_home.with_a_bucket(Buckets.of(layout), connection)
        airflow_home.write_env_file(layout.home / "env", env, programs.kubernetes() / "bin" / "kubectl")
    log("Up. To use it: . .sandbox/env")
    return 0


def down(layout: Layout) -> int:
    if layout.node.exists():
        lifecycle.down(layout)
    return 0


def demo(layout: Layout, context: str) -> int:
    """Run the demo DAG on the kubeconfig context `context`, or else on the sandbox with a second node."""
    if context:
        env = _airflow_env(layout, {"cluster_context": context})
        airflow_home.migrate(env)
        return _run_demo(env)
    if layout.ready.exists():  # Other jobs would lose their pods when the demo removes its second node.
        layout = Layout(layout.home / "demo")
        layout.checkout.mkdir(exist_ok=True)
    env = _prepare(layout, DEMO_IMAGES)
    with lifecycle.running(layout, DEMO_IMAGES), workers.added(layout, DEMO_IMAGES):
        return _run_demo(env)


def shellcheck(*files: str) -> int:
    program = conda.programs("shellcheck", "shellcheck==0.11.0") / "bin/shellcheck"
    options = ("--external-sources", "--check-sourced", "--source-path=SCRIPTDIR")
    return subprocess.run([program, *options, *files]).returncode


def _airflow_env(layout: Layout, connection: dict[str, str]) -> dict[str, str]:
    return airflow_home.variables(layout.home / "airflow", PROJECT / "example_dags", connection)


def _prepare(layout: Layout, tags: tuple[str, ...]) -> dict[str, str]:
    """Install the sandbox and migrate Airflow's database, and return the variables for using both."""
    _check_support()
    env = _airflow_env(layout, {"kube_config_path": str(layout.kubeconfig)})
    env |= airflow_home.offline(layout.kubeconfig)
    lifecycle.install(tags, partial(airflow_home.migrate, env))
    return env


def _check_support() -> None:
    if reason := support.unsupported_reason():
        raise SandboxError(f"The sandbox cannot run here: {reason}.\n{OTHER_CLUSTER_HINT}")


def _run_demo(env: dict[str, str]) -> int:
    log(f"Running example_dags/{DEMO_DAG}.py")
    command = [str(airflow_home.BIN / "airflow"), "dags", "test", DEMO_DAG]
    return subprocess.run(command, env=airflow_home.environment(env | DEMO_LOGGING)).returncode


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sandbox")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("up")
    commands.add_parser("down")
    commands.add_parser("demo").add_argument("--context", default="")
    commands.add_parser("ui").add_argument("--port", type=int, default=8080)
    commands.add_parser("shellcheck").add_argument("files", nargs="+")
    arguments = parser.parse_args()
    try:
        match arguments.command:
            case "up":
                return up(Layout())
            case "demo":
                return demo(Layout(), arguments.context)
            case "ui":
                _check_support()
                ui.serve(Layout(), arguments.port)
                return 0
            case "shellcheck":
                return shellcheck(*arguments.files)
        return down(Layout())
    except SandboxError as error:
        log(str(error))
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
