"""Provides the shared fixtures: clusters, connections, buckets, log stores and Airflow servers."""

import json
import os
import shutil
import signal
import tempfile
import uuid
from contextlib import ExitStack, contextmanager

import pytest

from sandbox import airflow_home, images, lifecycle, support
from sandbox.buckets import Buckets
from sandbox.layout import PROJECT, Layout

# No test may see the developer's settings, connections or cluster, so this runs before Airflow is imported.
HOME = tempfile.TemporaryDirectory(prefix="konduktor-tests-")
for name in [
    name
    for name in os.environ
    if name.startswith(("AIRFLOW", "KUBERNETES_SERVICE", "AWS_", "GOOGLE_", "GIT_"))
]:
    del os.environ[name]
os.environ.update(airflow_home.offline(os.devnull), AIRFLOW_HOME=HOME.name)
os.environ.update(
    dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "GIT_CONFIG_GLOBAL"), os.devnull)
)
os.environ["CLOUDSDK_CONFIG"] = HOME.name
os.environ["PYTHONPATH"] = str(PROJECT / "tests" / "support" / "site")

pytest_plugins = ["tests.support.sandbox_marker", "tests.support.failure_report", "tests.support.parallel"]


@pytest.fixture(scope="session")
def sandbox(pytestconfig):
    from tests.support.kube import Kube
    from tests.support.parallel import images_for

    assert support.unsupported_reason() is None
    with lifecycle.running(Layout(), images_for(pytestconfig)):
        yield Kube(Layout().kubeconfig)


@contextmanager
def _another_cluster(folder, tags):
    """Run a separate cluster, and yield its `Kube`.

    Nodes and flavors belong to no namespace, so in the shared sandbox they would affect other tests' jobs.
    """
    from tests.support.kube import Kube

    layout = Layout(folder)
    with ExitStack() as stack:
        stack.enter_context(lifecycle.running(layout, tags))
        kube = Kube(layout.kubeconfig)
        kube.layout, kube.shut_down = layout, stack.close
        yield kube
    shutil.rmtree(layout.node)


@pytest.fixture(scope="session")
def control_plane(sandbox, tmp_path_factory):
    """Yield a cluster with an API server, a scheduler and the controllers, but no kubelet.

    Tests add their own Node objects.
    """
    with _another_cluster(tmp_path_factory.mktemp("control-plane"), []) as kube:
        yield kube


@pytest.fixture(scope="session")
def second_cluster(sandbox, tmp_path_factory):
    """Yield a second cluster, whose real node a test may label and taint."""
    tags = [images.PAUSE, images.CUDA, "busybox:1.37", "busybox:1.37-musl"]
    with _another_cluster(tmp_path_factory.mktemp("own"), tags) as kube:
        yield kube


@pytest.fixture
def nodes(second_cluster, connection, tmp_path):
    from tests.support.nodes import Nodes

    with second_cluster.fresh_namespace() as kube:
        nodes = Nodes(kube, connection, tmp_path)
        yield nodes
        nodes.restore()


@pytest.fixture
def victoria(sandbox):
    from tests.support.log_stores import Victoria

    lifecycle.add(Layout(), "logs")
    sandbox.account.grant("victoria-logs", "log-store")
    return Victoria()


@pytest.fixture
def loki():
    from tests.support.log_stores import running_loki

    with running_loki() as loki:
        yield loki


@pytest.fixture
def kube(sandbox, request):
    """Yield a client of the sandbox, in a new namespace for this test."""
    with sandbox.fresh_namespace(collected="victoria" in request.fixturenames) as kube:
        yield kube


@pytest.fixture
def connection(monkeypatch):
    """Return a function that creates a connection with the given extra, and returns its id."""

    def make(conn_type="konduktor", login=None, password=None, extra=None, **fields):
        conn_id = f"c{uuid.uuid4().hex}"
        given = {
            "conn_type": conn_type,
            "login": login,
            "password": password,
            "extra": (extra or {}) | fields,
        }
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps(given))
        return conn_id

    return make


@pytest.fixture
def hook(kube, connection):
    from airflow_provider_konduktor import KonduktorHook

    return KonduktorHook(connection(kube_config_path=str(kube.account.kubeconfig), namespace=kube.namespace))


@pytest.fixture
def launch(hook, kube):
    """Return a function that launches `run` on BusyBox. Its keywords are the task file's other keys."""
    from tests.support.jobs import Job, task

    return lambda run, **keys: Job(hook, kube, hook.launch(task(run, **keys)))


@pytest.fixture
def site(hook, kube):
    from tests.support.servers import Site

    return Site(kube, hook.konduktor_conn_id)


@pytest.fixture
def s3(sandbox):
    from tests.support.buckets import S3Prefix

    lifecycle.add(Layout(), "s3")
    return S3Prefix(Buckets.of(Layout()))


@pytest.fixture
def outage(s3, kube):
    """Make pods reach the `s3` bucket through an address that the test can turn off."""
    from tests.support.buckets import Outage

    return Outage(s3, kube)


@pytest.fixture
def gcs(sandbox, monkeypatch):
    from tests.support.buckets import GcsPrefix

    lifecycle.add(Layout(), "gcs")
    place = GcsPrefix(Buckets.of(Layout()))
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", place.endpoint)
    return place


@pytest.fixture
def launcher(kube, connection):
    """Return a factory of `launch` functions, whose connection has the given fields.

    If `place` is given, the connection also has that bucket.
    """
    from airflow_provider_konduktor import KonduktorHook
    from tests.support.jobs import Job, task

    def make(place=None, **fields):
        if place:
            fields = {"bucket": place.url, "storage_conn_id": connection(**place.connection)} | fields
        hook = KonduktorHook(
            connection(kube_config_path=str(kube.account.kubeconfig), namespace=kube.namespace, **fields)
        )
        return lambda run, secret_envs=None, **keys: Job(
            hook, kube, hook.launch(task(run, **keys), secret_envs=secret_envs)
        )

    return make


@contextmanager
def _airflow(sandbox, tmp_path_factory, ui_connections="", **options):
    from tests.support.airflow_server import running_airflow
    from tests.support.metrics import listening

    with listening() as metrics:
        settings = metrics.settings | {
            "AIRFLOW__CORE__AUTH_MANAGER": "per_dag_auth.PerDagAuthManager",
            "AIRFLOW__KONDUKTOR__UI_CONNECTIONS": ui_connections,
        }
        home = tmp_path_factory.mktemp("airflow")
        with running_airflow(home, sandbox.account.kubeconfig, settings=settings, **options) as server:
            server.metrics = metrics
            yield server


@pytest.fixture(scope="session")
def make_ui(sandbox, tmp_path_factory):
    from tests.support.make_ui import running_make_ui

    with running_make_ui(tmp_path_factory.mktemp("ui")) as server:
        yield server


@pytest.fixture(scope="session")
def airflow(sandbox, tmp_path_factory):
    with _airflow(sandbox, tmp_path_factory) as server:
        yield server


@pytest.fixture(scope="session")
def second_airflow(sandbox, tmp_path_factory):
    with _airflow(sandbox, tmp_path_factory, ui_connections="chosen", two_triggerers=True) as server:
        yield server


@pytest.fixture
def proxied(airflow):
    """Yield the usual Airflow, and afterwards remove any faults that the test has set on its proxy."""
    yield airflow
    airflow.proxy.reset()


@pytest.fixture
def fault_airflow(second_airflow):
    """Yield an Airflow with two triggerers that a test may stop, and a proxy that it may set to fail."""
    for triggerer in second_airflow.triggerers:
        triggerer.start()
    yield second_airflow
    second_airflow.proxy.reset()
    for triggerer in second_airflow.triggerers:
        triggerer.signal_all(signal.SIGCONT)


@pytest.fixture(scope="session")
def kueue(sandbox):
    lifecycle.add(Layout(), "kueue")


@pytest.fixture
def queue(kueue, kube):
    from tests.support.queues import fresh_queue

    with fresh_queue(kube) as queue:
        yield queue


@pytest.fixture
def start(proxy):
    """Yield a function that monitors jobs through the proxy, all on one event loop as in a triggerer."""
    from tests.support.following import followers

    with followers(proxy.config) as start:
        yield start


@pytest.fixture
def proxy(sandbox):
    from tests.support.proxy import running_proxy

    with running_proxy(sandbox.account.kubeconfig) as proxy:
        yield proxy


@pytest.fixture
def proxied_hook(kube, connection, proxy):
    """Return a hook that reaches the test's namespace through `proxy`."""
    from airflow_provider_konduktor import KonduktorHook

    return KonduktorHook(connection(kube_config_secret=proxy.config, namespace=kube.namespace))
