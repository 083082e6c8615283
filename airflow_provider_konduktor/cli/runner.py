"""Run a command: choose its cluster, and turn its errors into a line and an exit code."""

import io
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cached_property
from importlib import import_module

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_provider_konduktor import exceptions
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.credentials import CredentialSource
from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.arguments import DEFAULT_CONN_ID
from airflow_provider_konduktor._runtime.connection.session import Session
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor.cli.console import Console
from airflow_provider_konduktor.exceptions import ClusterError, KonduktorError, SpecError
from airflow_provider_konduktor.hooks.konduktor import KonduktorHook

DONE, FAILED, MISTAKE, UNUSABLE, NOT_FOUND, INTERRUPTED, BROKEN_PIPE = 0, 1, 2, 3, 4, 130, 141
CODES = (
    (NotFound, NOT_FOUND),
    (SpecError, MISTAKE),
    ((ClusterError, exceptions.StorageError, exceptions.SecretError), UNUSABLE),
    (KonduktorError, FAILED),
)
# An error names the operator's arguments.
AS_FLAGS = {
    "overrides=:": "a flag:",
    "Pass secret_envs=": "Give --secret-env, as for secret_envs=",
    "through envs=": "with --env",
    "envs=:": "--env:",
}


def code_of(error: KonduktorError) -> int:
    if "answered 400 to GET" in str(error) and "unable to parse requirement" in str(error):
        return MISTAKE  # A label selector.
    return next(code for kinds, code in CODES if isinstance(error, kinds))


def worded(error: KonduktorError) -> str:
    text = str(error)
    for argument, flag in AS_FLAGS.items() if isinstance(error, SpecError) else ():
        text = text.replace(argument, flag)
    return text


class Call:
    """One run of a command."""

    def __init__(self, args: Namespace, console: Console) -> None:
        self.args = args
        self.console = console

    @cached_property
    def offline_hook(self) -> KonduktorHook:
        """It has not touched the cluster."""
        args, by_hand = self.args, self.args.kubeconfig or self.args.context
        if args.conn_id is not None and by_hand:
            raise SpecError("Give --conn-id, or else --kubeconfig and --context.")
        if "" in (args.conn_id, args.kubeconfig, args.context, args.namespace):
            # As an unset shell variable gives. The default could be another cluster.
            raise SpecError("--conn-id, --kubeconfig, --context and --namespace cannot be empty.")
        hook = KonduktorHook(args.conn_id or (None if by_hand else _default_connection()))
        if by_hand:
            hook._settings = Settings(
                CredentialSource(kube_config_path=args.kubeconfig, context=args.context)
            )
        hook._log, hook._patience = self.console, timings.cli_retry_timeout  # type: ignore[assignment]
        return hook

    @property
    def has_fallen_back(self) -> bool:
        return not (self.offline_hook.konduktor_conn_id or self.args.kubeconfig or self.args.context)

    def name_the_cluster(self) -> None:
        if not self.has_fallen_back:
            return
        lacking = f"Airflow has no connection {DEFAULT_CONN_ID}, so this uses"
        try:
            with self.offline_hook._session(None) as (session, _):
                context = session.call(Client.context)
        except ClusterError:
            self.console.info(f"{lacking} the kubeconfig.")
            raise
        source = f"the kubeconfig, with its context {context}" if context else "this pod's service account"
        self.console.info(f"{lacking} {source}.")

    @cached_property
    def hook(self) -> KonduktorHook:
        """A cluster that does not answer at all is an error at once."""
        self.name_the_cluster()
        with self.offline_hook._session(None) as (session, _):
            session.call(lambda client: client.request("GET", "/version", retry_timeout=0))
        return self.offline_hook

    @contextmanager
    def session(self) -> Iterator[tuple[Session, str]]:
        with self.hook._session(self.args.namespace) as opened:
            yield opened

    def for_each_name(self, act: Callable[[Session, str, str], str]) -> int:
        """`act` takes a name and its namespace, and says what it did. One that fails stops no other."""
        done, code = [], DONE
        with self.session() as (session, namespace):
            for name in self.args.names:
                told = {"name": name, "namespace": namespace, "done": True}
                try:
                    done.append(told | {"message": (message := act(session, name, namespace))})
                    self.console.lines([] if self.console.as_json else [message])
                except KonduktorError as error:
                    self.console.error("%s", error)
                    done.append(told | {"done": False, "message": str(error)})
                    code = code or code_of(error)
        self.console.answer(done)
        return code


def _default_connection() -> str | None:
    try:
        BaseHook.get_connection(DEFAULT_CONN_ID)
    except AirflowNotFoundException:
        _check_the_database()
        return None
    return DEFAULT_CONN_ID


def _check_the_database() -> None:
    """Airflow reports its outage as a missing connection, and the kubeconfig may be another cluster's."""
    from airflow import settings
    from sqlalchemy.exc import SQLAlchemyError

    if settings.engine is None or settings.engine.dialect.name == "sqlite":
        return
    try:
        settings.engine.connect().close()
    except SQLAlchemyError as error:
        raise ClusterError(
            f"Airflow's database does not answer, so {DEFAULT_CONN_ID} cannot be looked up. "
            f"To do without it, give --kubeconfig or --context. {str(error).splitlines()[0]}"
        ) from None


def run(function: str, args: Namespace) -> None:
    # Without it, Airflow does not look for a connection or a variable in its database.
    os.environ.setdefault("_AIRFLOW_PROCESS_CONTEXT", "server")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    module, _, name = function.partition(".")
    console = Console(sys.stdout, args.output == "json")
    try:
        with redirect_stdout(sys.stderr):
            code = getattr(import_module(f"{__package__}.{module}"), name)(Call(args, console))
    except KonduktorError as error:
        console.error("%s", worded(error))
        code = code_of(error)
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        # As after `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = BROKEN_PIPE
    sys.exit(code)
