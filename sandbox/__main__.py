"""The commands behind the Makefile's targets."""

import argparse
import subprocess
import sys
from functools import partial

from sandbox import SandboxError, airflow_home, conda, images, lifecycle, programs, support, ui
from sandbox.buckets import Buckets
from sandbox.cache import say
from sandbox.layout import PROJECT, Layout

DEMO_DAG = "train_digits"
# The tasks' own lines, without the bookkeeping of the Airflow that runs them.
QUIET = {
    "AIRFLOW__LOGGING__LOG_FORMAT": "%(asctime)s %(message)s",
    "AIRFLOW__LOGGING__NAMESPACE_LEVELS": (
        "task=WARNING py.warnings=ERROR airflow.api_fastapi=WARNING airflow.dag_processing=WARNING "
        "airflow.models=WARNING airflow.sdk=WARNING airflow.serialization=WARNING"
    ),
}
DEMO_IMAGES = (images.PAUSE, images.PYTORCH, "busybox:1.37-musl")
ELSEWHERE = """\
To run the demo on a cluster that has the JobSet controller, name its context in your kubeconfig:
    make demo CONTEXT=<context>
The README has the commands for a cluster on a laptop."""


def up(layout: Layout) -> int:
    own = _prepare(layout, lifecycle.ALL_IMAGES)
    with lifecycle.running(layout, keep=True):
        lifecycle.add(layout, *lifecycle.PARTS)
        own |= _airflow(layout, {"kube_config_path": str(layout.kubeconfig), "log_store": "victorialogs"})
        own |= airflow_home.with_a_bucket(Buckets.of(layout), {"kube_config_path": str(layout.kubeconfig)})
        airflow_home.write_env_file(layout.home / "env", own, programs.kubernetes() / "bin" / "kubectl")
    say("Up. To use it: . .sandbox/env")
    return 0


def down(layout: Layout) -> int:
    if layout.node.exists():
        lifecycle.down(layout)
    return 0


def demo(layout: Layout, context: str) -> int:
    if context:
        own = _airflow(layout, {"cluster_context": context})
        airflow_home.migrate(own)
        return _run_demo(own)
    own = _prepare(layout, DEMO_IMAGES)
    with lifecycle.running(layout, DEMO_IMAGES):
        return _run_demo(own)


def shellcheck(*files: str) -> int:
    program = conda.programs("shellcheck", "shellcheck==0.11.0") / "bin/shellcheck"
    options = ("--external-sources", "--check-sourced", "--source-path=SCRIPTDIR")
    return subprocess.run([program, *options, *files]).returncode


def _airflow(layout: Layout, connection: dict[str, str]) -> dict[str, str]:
    return airflow_home.variables(layout.home / "airflow", PROJECT / "example_dags", connection)


def _prepare(layout: Layout, tags: tuple[str, ...]) -> dict[str, str]:
    """Install the sandbox and Airflow's database side by side. Returns the variables for using both."""
    _check_support()
    own = _airflow(layout, {"kube_config_path": str(layout.kubeconfig)}) | airflow_home.offline(
        layout.kubeconfig
    )
    lifecycle.install(tags, partial(airflow_home.migrate, own))
    return own


def _check_support() -> None:
    if reason := support.why_not():
        raise SandboxError(f"The sandbox cannot run here: {reason}.\n{ELSEWHERE}")


def _run_demo(own: dict[str, str]) -> int:
    say(f"Running example_dags/{DEMO_DAG}.py")
    command = [str(airflow_home.BIN / "airflow"), "dags", "test", DEMO_DAG]
    return subprocess.run(command, env=airflow_home.environment(own | QUIET)).returncode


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
            case "demo":
                return demo(Layout(), arguments.context)
            case "ui":
                _check_support()
                ui.serve(Layout(), arguments.port)
                return 0
            case "shellcheck":
                return shellcheck(*arguments.files)
        return up(Layout()) if arguments.command == "up" else down(Layout())
    except SandboxError as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
