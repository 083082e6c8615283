"""Run a command: choose its cluster, and turn its errors into a line and an exit code."""

import io
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from importlib import import_module
from typing import Any

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_provider_konduktor import exceptions
from airflow_provider_konduktor._airflow import command_line
from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.credentials import CredentialSource
from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor._runtime.connection.session import Connector
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor.cli.console import Console
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError, SpecError
from airflow_provider_konduktor.hooks.konduktor import KonduktorHook

SUCCESS, FAILED, USAGE_ERROR, UNAVAILABLE, NOT_FOUND, INTERRUPTED, BROKEN_PIPE = 0, 1, 2, 3, 4, 130, 141
CODES = (
    (NotFound, NOT_FOUND),
    (SpecError, USAGE_ERROR),
    ((ClusterError, exceptions.StorageError, exceptions.SecretError), UNAVAILABLE),
    (KonduktorError, FAILED),
)
# Errors name the operator's arguments, which are flags here.
AS_FLAGS = {
    "overrides=:": "a flag:",
    "Pass secret_envs=": "Give --secret-env, as for secret_envs=",
    "through envs=": "with --env",
    "envs=:": "--env:",
}


def exit_code(error: KonduktorError) -> int:
    if "answered 400 to GET" in str(error) and "unable to parse requirement" in str(error):
        return USAGE_ERROR  # The label selector is not valid.
    return next(code for kinds, code in CODES if isinstance(error, kinds))


def cli_message(error: KonduktorError) -> str:
    """Return an error's message, with flags in place of the operator's arguments."""
    text = str(error)
    if isinstance(error, SpecError):
        for argument, flag in AS_FLAGS.items():
            text = text.replace(argument, flag)
    return text


class CommandHook(KonduktorHook):
    """A `KonduktorHook` that uses the command's own connector, and logs to the console."""

    def __init__(self, connector: Connector, console: Console) -> None:
        super().__init__()
        self.connector = self._connector = connector
        self._console = console

    @property
    def log(self) -> Any:
        return self._console


class Command:
    """One run of a command."""

    def __init__(self, args: Namespace, console: Console) -> None:
        self.args = args
        self.console = console

    @cached_property
    def _conn_id(self) -> str | None:
        args = self.args
        if args.conn_id is not None and (args.kubeconfig or args.context):
            raise SpecError("Give --conn-id, or else --kubeconfig and --context.")
        if "" in (args.conn_id, args.kubeconfig, args.context, args.namespace):
            # An unset shell variable gives an empty value, and the default could be another cluster.
            raise SpecError("--conn-id, --kubeconfig, --context and --namespace cannot be empty.")
        if args.kubeconfig or args.context:
            return None
        return args.conn_id or _default_connection()

    @cached_property
    def connector(self) -> Connector:
        """Return a connector for the cluster that the flags choose, without sending a request."""
        if conn_id := self._conn_id:
            return Connector.of(conn_id, timings.cli_retry_timeout)
        source = CredentialSource(kube_config_path=self.args.kubeconfig, context=self.args.context)
        return Connector(lambda: Settings(source), timings.cli_retry_timeout)

    def announce_cluster(self) -> None:
        """Say which cluster is used, if neither a flag nor the default connection has chosen one."""
        if self._conn_id or self.args.kubeconfig or self.args.context:
            return
        prefix = f"Airflow has no connection {DEFAULT_CONN_ID}, so this uses"
        try:
            with self.connector.open() as (session, _):
                context = session.call(Client.context)
        except ClusterError:
            self.console.info(f"{prefix} the kubeconfig.")
            raise
        source = f"the kubeconfig, with its context {context}" if context else "this pod's service account"
        self.console.info(f"{prefix} {source}.")

    @cached_property
    def hook(self) -> CommandHook:
        """Return a hook for the cluster, or raise at once if the cluster does not answer at all."""
        self.announce_cluster()
        self.require_an_answer()
        return CommandHook(self.connector, self.console)

    def require_an_answer(self) -> None:
        with self.connector.open() as (session, _):
            session.call(lambda client: client.request("GET", "/version", retry_timeout=0))

    @contextmanager
    def clusters(self) -> Iterator[tuple[Clusters, str]]:
        """Yield the command's cluster with those that its jobs may have moved to, and its namespace."""
        with Clusters(self.hook.connector) as clusters:
            yield clusters, clusters.session().namespace(self.args.namespace)

    def for_each_name(self, act: Callable[[Clusters, JobRef], str]) -> int:
        """Call `act` with each name, print its messages, and return the exit code.

        An error for one name does not stop the others.
        """
        results, code = [], SUCCESS
        with self.clusters() as (clusters, namespace):
            for name in self.args.names:
                try:
                    message, done = act(clusters, JobRef(name, namespace)), True
                    self.console.lines([] if self.console.as_json else [message])
                except KonduktorError as error:
                    message, done = str(error), False
                    self.console.error("%s", error)
                    code = code or exit_code(error)
                results.append({"name": name, "namespace": namespace, "done": done, "message": message})
        self.console.print_result(results)
        return code


def _default_connection() -> str | None:
    try:
        BaseHook.get_connection(DEFAULT_CONN_ID)
    except AirflowNotFoundException:
        # The kubeconfig may be for another cluster, so a database outage must not fall back to it.
        if cause := command_line.database_error():
            raise ClusterError(
                f"Airflow's database does not answer, so {DEFAULT_CONN_ID} cannot be looked up. "
                f"To do without it, give --kubeconfig or --context. {cause}"
            ) from None
        return None
    return DEFAULT_CONN_ID


def run(function: str, args: Namespace) -> None:
    """Run the function of this package that `function` names, such as "jobs.launch", and exit."""
    command_line.use_the_database()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    module, _, name = function.partition(".")
    console = Console(sys.stdout, args.output == "json")
    try:
        with redirect_stdout(sys.stderr):
            code = getattr(import_module(f"{__package__}.{module}"), name)(Command(args, console))
    except KonduktorError as error:
        console.error("%s", cli_message(error))
        code = exit_code(error)
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python would report the error again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = BROKEN_PIPE
    sys.exit(code)
