"""Find the job that a name refers to, among the live JobSets and in the log store.

A log store knows a job only by the names of its pods, so a deleted job is found by a pattern for those names.
Log shippers differ in what they call the pod and namespace fields, so each known `Scheme` is tried in turn.
"""

import re
from dataclasses import dataclass, replace

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.ranks import groups_of
from airflow_provider_konduktor._core.jobs.status.replacements import Predecessors
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.logstore.store import SECOND, SKEW, LogStore, Query, Scheme, Span
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import SUFFIX, name_prefix
from airflow_provider_konduktor.exceptions import ClusterError

# A pod's name ends with its Job's index, its own index if it has one, and five random characters.
INDEXES, RANDOM = "-[0-9]+(?:-[0-9]+)?", "-[a-z0-9]{5}"
# These match a replicated job's name. If it may have a hyphen, "train" also finds the pods of "train-big".
ONE_WORD, ANY_WORDS = "[a-z][a-z0-9]*", "[a-z0-9-]+"
# If more jobs of one name ran at once, as in a sweep, none of them is "the latest" in any useful sense.
MAX_CANDIDATES = 20


@dataclass(frozen=True)
class FoundJob:
    """A job whose logs can be read.

    Attributes:
        span: The times between which to search the log store.
        jobset: None if the job is known only from the log store.
        scheme: The field names that the store uses, or None if it has no lines of the job or did not answer.
        store_error: The error, if the store did not answer.
    """

    name: str
    namespace: str
    span: Span
    jobset: Object | None = None
    scheme: Scheme | None = None
    store_error: str = ""

    @property
    def pod_pattern(self) -> str:
        """Return a regular expression for the job's pod names, which captures a part such as workers-0-3."""
        groups = ANY_WORDS if _is_generated(self.name) else ONE_WORD
        if self.jobset and not Predecessors.of(self.jobset):
            groups = "|".join(groups_of(self.jobset))
        # Go's regular expressions refuse some of the escapes that re.escape writes.
        name = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", self.name)
        return f"{name}-((?:{groups}){INDEXES}){RANDOM}"

    def query(self, scheme: Scheme) -> Query:
        return Query({scheme.namespace: self.namespace}, {scheme.pod: self.pod_pattern})


async def find_job(client: Client, store: LogStore | None, ref: JobRef, since: float) -> FoundJob:
    """Return the job with exactly that name, or else the latest job of a task file with that name.

    The store is searched for the last `since` seconds.
    """
    try:
        return await _find(client, store, ref, since)
    except ClusterError as error:
        if store is None or isinstance(error, NotFound):
            raise
        # If only the store is down, the pods that exist can still be read.
        try:
            return replace(await _find(client, None, ref, since), store_error=str(error))
        except NotFound:
            raise error from None


async def _find(client: Client, store: LogStore | None, ref: JobRef, since: float) -> FoundJob:
    span = Span.last(since)
    jobset = await client.find("JobSet", ref.namespace, ref.name)
    if jobset and ref.matches(jobset):
        return await _from_jobset(store, jobset, span)
    # If a later JobSet has taken the name, its lines must be left out.
    before = span._replace(end=_created_at(jobset)) if jobset else span
    found = await _with_scheme(store, FoundJob(ref.name, ref.namespace, before))
    if found.scheme:
        return found
    if not ref.uid and (latest := await _find_latest(client, store, ref, span)):
        return latest
    hint = "Its logs were deleted with its pods. To read later jobs' logs, give the connection a log_store."
    if store:
        hint = f"Nor has {store} any line of such a job from the last {since / 86400:.3g} days."
    raise NotFound(f"There is no JobSet {ref.namespace}/{ref.name}. {hint}")


async def _find_latest(client: Client, store: LogStore | None, ref: JobRef, span: Span) -> FoundJob | None:
    """Return the job that started last, of those whose names were generated from `ref.name`."""
    names = name_prefix(ref.name) + SUFFIX
    jobsets, _ = await client.list("JobSet", ref.namespace)
    live = [jobset for jobset in jobsets if re.fullmatch(names, jobset["metadata"]["name"])]
    newest = max(live, key=_created_at, default=None)
    latest = await _from_jobset(store, newest, span) if newest else None
    if not store:
        return latest
    began = _created_at(newest) if newest else span.start
    seen = {jobset["metadata"]["name"] for jobset in live}
    pods = f"{names}-{ANY_WORDS}{INDEXES}{RANDOM}"
    for scheme in store.schemes:
        # The last job to write need not be the last to start. But a job that started after `began` has
        # written since then, so those jobs are fetched one by one and their first lines compared.
        for _ in range(MAX_CANDIDATES):
            excluded = {scheme.pod: f"(?:{'|'.join(sorted(seen))})-.*"} if seen else {}
            query = Query({scheme.namespace: ref.namespace}, {scheme.pod: pods}, unlike=excluded)
            entry = await store.find_one(query, span._replace(start=began), last=True)
            if not (entry and (name := re.match(names, entry.fields.get(scheme.pod, "")))):
                break
            seen.add(name[0])
            candidate = FoundJob(name[0], ref.namespace, span, None, scheme)
            first = await store.find_one(candidate.query(scheme), span, last=False)
            if first and first.time >= began:
                latest, began = candidate, first.time
    return latest


async def _with_scheme(store: LogStore | None, found: FoundJob) -> FoundJob:
    """Return `found` with the first scheme under which the store has a line of the job, if there is one."""
    if store:
        for scheme in store.schemes:
            if await store.find_one(found.query(scheme), found.span, last=True):
                return replace(found, scheme=scheme)
    return found


async def _from_jobset(store: LogStore | None, jobset: Object, span: Span) -> FoundJob:
    ref = JobRef.of(jobset)
    # Allow for clock skew only if the name is unique. Any other name may have been in use a moment before.
    start = _created_at(jobset) - (SKEW if _is_generated(ref.name) else 0)
    return await _with_scheme(store, FoundJob(ref.name, ref.namespace, span._replace(start=start), jobset))


def _is_generated(name: str) -> bool:
    """Return whether the name ends with this provider's random suffix, and so is never used twice."""
    return bool(re.search(f"{SUFFIX}$", name))


def _created_at(jobset: Object) -> int:
    earlier = Predecessors.of(jobset)
    return (
        int(earlier.launched_at if earlier else parse_time(jobset["metadata"]["creationTimestamp"])) * SECOND
    )
