"""Find out which entries of a task's resources have room, in whichever cluster each is."""

import time
from collections.abc import Sequence

from airflow_provider_konduktor._core.logger import Logger
from airflow_provider_konduktor._core.manifests.entries import Entries
from airflow_provider_konduktor._core.plan.fit import Fit, Room, read_fits
from airflow_provider_konduktor._core.plan.job import PREVIEW_TOKEN, Plan
from airflow_provider_konduktor._core.plan.node_inventory import read_inventory
from airflow_provider_konduktor._core.plan.ranking import choose
from airflow_provider_konduktor._core.timings import timings
from airflow_provider_konduktor._runtime.connection.clusters import Clusters
from airflow_provider_konduktor.exceptions import ClusterError


class Chooser:
    """Makes one choice. It asks a cluster only when the choice reaches one of that cluster's entries.

    The pods that have `own_label` are the job's or the server's own, so their room counts as free.
    """

    def __init__(
        self,
        clusters: Clusters,
        plan: Plan,
        entries: Entries,
        namespace: str | None,
        own_label: tuple[str, str],
    ) -> None:
        self._clusters = clusters
        self._plan = plan
        self._entries = entries
        self._namespace = namespace
        self._own_label = own_label
        self._fits: dict[int, Fit] = {}

    def first(self, candidates: Sequence[int], log: Logger) -> int:
        """Return the entry to start with, even if none has room, and log why others were skipped."""
        give_up_at = time.monotonic() + self._clusters.retry_timeout
        logged: list[str] = []
        while True:
            choice = choose(self._entries, candidates, self.fit)
            for text in choice.skipped:
                if text not in logged:
                    log.info("%s", text)
            logged = choice.skipped
            if choice.index is not None:
                return choice.index
            if answering := [index for index in candidates if self.fit(index).room is Room.NEVER]:
                entry = self._entries.all[answering[0]]
                log.warning(
                    "No entry of resources fits, so it waits with %s until nodes or quota are added.", entry
                )
                return answering[0]
            if time.monotonic() >= give_up_at:
                raise ClusterError(
                    f"No cluster of the task's resources answers. {self.fit(candidates[0]).reason}"
                )
            self._fits = {}
            self._clusters.session().sleep(timings.cluster_probe_timeout)

    def fit(self, index: int) -> Fit:
        if index not in self._fits:
            address = self._entries.all[index].connection
            indexes = [each for each, entry in enumerate(self._entries.all) if entry.connection == address]
            self._fits |= self._read_cluster(address, indexes)
        return self._fits[index]

    def _read_cluster(self, address: str | None, indexes: list[int]) -> dict[int, Fit]:
        # With only one cluster there is nowhere else to go, so its requests are retried as usual.
        has_others = self._entries.spans_clusters
        if not (has_others and (outage := self._clusters.outage(address))):
            try:
                return self._read_fits(address, indexes, timings.room_read_timeout if has_others else None)
            except (ClusterError, TimeoutError) as error:
                if not has_others:
                    raise
                outage = (
                    str(error) or f"It did not list its nodes and pods in {timings.room_read_timeout:g} s."
                )
        return dict.fromkeys(indexes, Fit(Room.UNREACHABLE, f"Its cluster cannot be used. {outage}"))

    def _read_fits(self, address: str | None, indexes: list[int], seconds: float | None) -> dict[int, Fit]:
        session, entries = self._clusters.session(address), self._entries.all
        identity = self._plan.identity(PREVIEW_TOKEN, session.namespace(self._namespace))
        inventory = session.call(read_inventory, seconds=seconds)
        items = {
            entries[index]: self._plan.for_entry(index).render(identity, None, inventory).objects[-1]
            for index in indexes
        }
        fits = session.call(read_fits, identity.namespace, inventory, items, self._own_label, seconds=seconds)
        return {index: fits[entries[index]] for index in indexes}
