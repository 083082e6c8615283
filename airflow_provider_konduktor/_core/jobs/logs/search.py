"""Which job a name means, now that its JobSet may be gone. A store knows a job only by its pods' names."""

import re
from dataclasses import dataclass, replace

from airflow_provider_konduktor._core.jobs.status.outcome import JobRef
from airflow_provider_konduktor._core.jobs.status.ranks import groups_of
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.errors import NotFound
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.logstore.store import SECOND, SKEW, LogStore, Query, Scheme, Span
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.identity import SUFFIX, name_prefix
from airflow_provider_konduktor.exceptions import ClusterError

# After the replicated job's name: the Job's index, the pod's if it has one, and five random characters.
INDEXES, RANDOM = "-[0-9]+(?:-[0-9]+)?", "-[a-z0-9]{5}"
# With a hyphen, "train" would find the pods of "train-big" too.
ONE_WORD, ANY_WORDS = "[a-z][a-z0-9]*", "[a-z0-9-]+"
# Jobs of one name that run at once, as a sweep's do, of which none is "the latest" in any useful sense.
MAX_RIVALS = 20


@dataclass(frozen=True)
class FoundJob:
    """`jobset` is None for a job that only the store has. `scheme` is None if the store has nothing of it,
    or has the `trouble` that it does not answer.
    """

    name: str
    namespace: str
    span: Span
    jobset: Object | None = None
    scheme: Scheme | None = None
    trouble: str = ""

    @property
    def pods(self) -> str:
        """A pattern, whose group is the pod's place in its JobSet."""
        unique = re.search(f"{SUFFIX}$", self.name)
        groups = "|".join(groups_of(self.jobset)) if self.jobset else ANY_WORDS if unique else ONE_WORD
        return f"{_literally(self.name)}-((?:{groups}){INDEXES}){RANDOM}"

    def query(self, scheme: Scheme) -> Query:
        return Query({scheme.namespace: self.namespace}, {scheme.pod: self.pods})


async def find_job(client: Client, store: LogStore | None, ref: JobRef, since: float) -> FoundJob:
    """The one of that very name, or else the last to start of those whose task file has that name."""
    try:
        return await _find(client, store, ref, since)
    except ClusterError as error:
        if store is None or isinstance(error, NotFound):
            raise
        # The pods that are there can still be read.
        try:
            return replace(await _find(client, None, ref, since), trouble=str(error))
        except NotFound:
            raise error from None


async def _find(client: Client, store: LogStore | None, ref: JobRef, since: float) -> FoundJob:
    span = Span.last(since)
    jobset = await client.find("JobSet", ref.namespace, ref.name)
    if jobset and ref.uid in (None, jobset["metadata"]["uid"]):
        return await _with_scheme(store, _live(jobset, span))
    before = span._replace(end=_created(jobset)) if jobset else span
    if (found := await _with_scheme(store, FoundJob(ref.name, ref.namespace, before))).scheme:
        return found
    if not ref.uid and (latest := await _latest(client, store, ref, span)):
        return latest
    remedy = "Its logs went with its pods. To read those of later jobs, give the connection a log_store."
    if store:
        remedy = f"Nor has {store} a line of one from the last {since / 86400:.3g} days."
    raise NotFound(f"There is no JobSet {ref.namespace}/{ref.name}. {remedy}")


async def _latest(client: Client, store: LogStore | None, ref: JobRef, span: Span) -> FoundJob | None:
    names = name_prefix(ref.name) + SUFFIX
    jobsets, _ = await client.list("JobSet", ref.namespace)
    live = {
        each["metadata"]["name"]: each for each in jobsets if re.fullmatch(names, each["metadata"]["name"])
    }
    newest = max(live.values(), key=_created, default=None)
    best = await _with_scheme(store, _live(newest, span)) if newest else None
    began, seen = _created(newest) if newest else span.start, set(live)
    for scheme in store.schemes if store else ():
        assert store is not None
        query = Query(
            {scheme.namespace: ref.namespace}, {scheme.pod: f"{names}-{ANY_WORDS}{INDEXES}{RANDOM}"}
        )
        # The last to write need not be the last to start, but one that started later has written since.
        for _ in range(MAX_RIVALS):
            others = {scheme.pod: f"(?:{'|'.join(sorted(seen))})-.*"} if seen else {}
            entry = await store.edge(replace(query, unlike=others), span._replace(start=began), last=True)
            if not (entry and (name := re.match(names, entry.fields.get(scheme.pod, "")))):
                break
            seen.add(name[0])
            rival = FoundJob(name[0], ref.namespace, span, None, scheme)
            if (first := await store.edge(rival.query(scheme), span, last=False)) and first.time >= began:
                best, began = rival, first.time
    return best


async def _with_scheme(store: LogStore | None, found: FoundJob) -> FoundJob:
    for scheme in store.schemes if store else ():
        if store and await store.edge(found.query(scheme), found.span, last=True):
            return replace(found, scheme=scheme)
    return found


def _live(jobset: Object, span: Span) -> FoundJob:
    ref = JobRef.of(jobset)
    # A name of ours is never used twice. Another's may have been, a moment before.
    start = _created(jobset) - (SKEW if re.search(f"{SUFFIX}$", ref.name) else 0)
    return FoundJob(ref.name, ref.namespace, span._replace(start=start), jobset)


def _created(jobset: Object) -> int:
    return int(parse_time(jobset["metadata"]["creationTimestamp"])) * SECOND


def _literally(text: str) -> str:
    """Not re.escape, some of whose escapes Go refuses."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
