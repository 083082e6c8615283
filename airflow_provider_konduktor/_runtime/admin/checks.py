"""Run every check for a connection."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

from airflow_provider_konduktor._core.checks import components
from airflow_provider_konduktor._core.checks.check import FAILED, OFF, OK, Check
from airflow_provider_konduktor._core.checks.permissions import AccessReviewer, check_roles
from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests.conventions import QUEUE_LABEL, Object
from airflow_provider_konduktor._core.plan.job import new_token
from airflow_provider_konduktor._core.spec.buckets import BucketUrl
from airflow_provider_konduktor._runtime.connection.buckets import Buckets
from airflow_provider_konduktor._runtime.connection.session import Session, open_session
from airflow_provider_konduktor._runtime.connection.settings import Settings
from airflow_provider_konduktor._runtime.prepare.render import plan_of
from airflow_provider_konduktor.exceptions import KonduktorError

# The one object that a check writes, under the bucket's prefix.
TEST_OBJECT = "konduktor-check"
RETRY_ADVICE = "Check again once the API server answers."


def run_checks(read_settings: Callable[[], Settings], namespace: str | None, log: Logger) -> list[Check]:
    """Run every check, trying each request only once.

    If the API server cannot be reached, that is the only result.
    """
    with ExitStack() as stack:
        try:
            session = stack.enter_context(open_session(read_settings(), retry_timeout=0))
            server, reviewer = session.call(components.check_server, session.namespace(namespace))
        except KonduktorError as error:
            remedy = "Check the connection's credentials, and that this machine can reach the cluster."
            return [Check("server", FAILED, str(error), remedy)]
        return [server, *_remaining_checks(session, reviewer, log)]


def _remaining_checks(session: Session, reviewer: AccessReviewer, log: Logger) -> Iterator[Check]:
    settings = session.settings
    try:
        jobset, bucket = _sample_job(settings, reviewer.namespace)
        formats = settings.gpu_formats()
    except KonduktorError as error:
        yield Check("configuration", FAILED, str(error), "Every task reads it. Fix it, and check again.")
        return
    yield Check("configuration", OK, "It makes a valid job.")
    queue = jobset["metadata"]["labels"].get(QUEUE_LABEL)
    api = _run_check("jobset-api", lambda: session.call(components.check_api))
    yield api
    if api.status == OK:
        yield _run_check("jobset-controller", lambda: session.call(components.check_controller, jobset))
    try:
        yield from session.call(check_roles, reviewer, bool(queue))
    except KonduktorError as error:
        yield Check("may-run-jobs", FAILED, str(error), RETRY_ADVICE)
    yield _run_check("queue", lambda: session.call(components.check_queue, reviewer, queue))
    yield _check_bucket(settings, bucket, log)
    yield session.call(components.check_log_store, reviewer, settings.log_store)
    yield _run_check("gpus", lambda: session.call(components.check_gpus, reviewer, formats))


def _run_check(name: str, check: Callable[[], Check]) -> Check:
    try:
        return check()
    except KonduktorError as error:
        return Check(name, FAILED, str(error), RETRY_ADVICE)


def _sample_job(settings: Settings, namespace: str) -> tuple[Object, BucketUrl | None]:
    """Return the smallest JobSet that a task would get with these settings, and its bucket."""
    installation = settings.installation()
    task = {"name": "check", "run": "true", "resources": {"image_id": installation.helper_image}}
    plan = plan_of(task, None, None, None, installation, settings.defaults)
    return plan.render(plan.identity(new_token(), namespace)).objects[-1], plan.layers.bucket


def _check_bucket(settings: Settings, bucket: BucketUrl | None, log: Logger) -> Check:
    if bucket is None:
        detail = "There is none, so local files hold 1 MB and only result.json comes back."
        return Check("bucket", OFF, detail)
    storage, url = Buckets(settings.storage_conn_id, log), bucket / TEST_OBJECT
    remedy = "Check that the bucket exists, and that the connection's storage_conn_id may read and write it."
    try:
        store = storage.cloud(url.scheme).connect()
        store.put(url, b"")
        if not store.written_at(url):
            return Check("bucket", FAILED, f"{url} was written, and cannot be read.", remedy)
        identity = storage.cloud(url.scheme).identity()
        return Check("bucket", OK, f"Airflow can write and read {bucket}, with {identity}.")
    except KonduktorError as error:
        return Check("bucket", FAILED, str(error), remedy)
