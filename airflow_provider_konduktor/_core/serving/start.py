"""Begin a rollout, unless it is another's turn, the new version is no better, or nothing would change."""

from collections.abc import Iterator

from airflow_provider_konduktor._core.jobs.status.ranks import seconds
from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.manifests.servers.deployment import FEWEST_LABEL, REVISION
from airflow_provider_konduktor._core.serving import (
    dependents,
    finish,
    only_if_better,
    service_check,
    takeover,
)
from airflow_provider_konduktor._core.serving.dependents import Packet, address_of, apply_over, owned
from airflow_provider_konduktor._core.serving.history import Address, Record, Rollout, Version
from airflow_provider_konduktor._core.serving.lookup import endpoint_of, read
from airflow_provider_konduktor._core.serving.preconditions import objection
from airflow_provider_konduktor._core.serving.request import Answer, Goods, Step, Wish
from airflow_provider_konduktor._core.serving.state import DeploymentState, template_digest
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import KonduktorError


async def begin(client: Client, wish: Wish, goods: Goods) -> Answer:
    """Cut off anywhere, it has either begun the rollout, or changed nothing that serves."""
    wrote = False

    async def attempt() -> Answer:
        nonlocal wrote
        state = await read(client, wish.ref)
        if state and _has_begun(state.record, wish):  # The reply was lost.
            return Answer(Step.BEGUN)
        if refusal := await objection(client, state, wish):
            if wrote:
                await finish.discard_unused(client, wish.ref)
            return refusal
        wrote = True
        return await _Attempt(client, wish, goods, state or await _claim(client, wish, goods)).run()

    answer = await finish.racing(attempt)
    if answer.step is Step.BEGUN:
        await finish.racing(lambda: _note_template(client, wish))
    return answer


def _has_begun(record: Record, wish: Wish) -> bool:
    return bool(record.verdict(wish.ref.rollout) or (record.new and record.new.id == wish.ref.rollout))


async def _claim(client: Client, wish: Wish, goods: Goods) -> DeploymentState:
    """A Deployment with no pods comes first, so that no crash can leave a Secret without an owner."""
    claim = {
        "metadata": {"annotations": Record(claimed_by=wish.ref.rollout).annotation},
        # Unless it is paused, Kubernetes would call this template rolled out before it has had a pod.
        "spec": {"replicas": 0, "paused": True},
    }
    return DeploymentState(
        await apply_over(client, merged(goods.objects(wish.identity.name)[-1], claim), None)
    )


class _Attempt:
    def __init__(self, client: Client, wish: Wish, goods: Goods, state: DeploymentState) -> None:
        self._client = client
        self._wish = wish
        self._goods = goods
        self._state = state
        self._is_foreign = not takeover.dag_of(state.deployment)
        self._managers = takeover.managers_of(state.deployment) if self._is_foreign else []

    async def run(self) -> Answer:
        client, wish, state, record = self._client, self._wish, self._state, self._state.record
        packets = [
            await dependents.read_packet(client, state.deployment, each) for each in (record.good, record.new)
        ]
        content = self._goods.digest
        stems = {key: stem for each in packets if each for key, stem in each.stems.items()}
        stem = stems.get(content, wish.identity.name)
        *objects, deployment = self._goods.objects(stem)
        placements = self._hold_place(deployment, stem, packets[0])
        secrets = [each for each in objects if each["kind"] == "Secret"]
        others = [each for each in objects if each["kind"] != "Secret"]
        found = await self._check(others)
        warnings = [
            *self._gaps(found, others, deployment),
            *only_if_better.doubts(wish.metadata, state.metadata, wish.goals),
        ]
        trial = await self._apply(deployment, record, dry_run=True)
        spared = await finish.discard(client, state, record.trash)
        for item in secrets:
            await dependents.apply(client, owned(item, state.deployment))
        if packets[0] and packets[0].others == others and await self._is_as_wished(trial):
            await finish.converge(client, state, others, wish.terms.take_over)
            return Answer(Step.UNCHANGED, f"{state.name} is as the spec has it already, so nothing changes.")
        good, before = self._last_good(packets[1])
        count = deployment["spec"].get("replicas")
        packet = Packet({content: stem}, others, before, count, placements, self._managers)
        stored = await dependents.apply(client, owned(self._as_secret(packet), state.deployment))
        made = {address_of(stored), *map(address_of, objects)}
        after = self._record(good, before, made, seconds(stored["metadata"]["creationTimestamp"]))
        after.trash = sorted({*after.trash, *spared})
        for item in others:  # Pods may need their Service in order to get ready.
            if item["kind"] == "Service" and address_of(item) not in found:
                await apply_over(client, owned(item, state.deployment), None)
        await self._apply(deployment, after)
        await finish.discard(client, state, after.trash)
        figures = only_if_better.compare(wish.metadata, state.metadata, wish.goals)[1]
        return Answer(Step.BEGUN, figures and f"It is better: {figures}.", warnings=warnings if good else [])

    def _gaps(self, found: dict[Address, Object], others: list[Object], deployment: Object) -> Iterator[str]:
        live = self._state.deployment
        old, new = (each["spec"]["template"] for each in (live, self._fitted(deployment, live, Record())))
        for item in others if self._state.count("readyReplicas") else ():
            if item["kind"] == "Service" and (there := found.get(address_of(item))):
                yield from service_check.check(there, item, old, new)

    def _hold_place(self, deployment: Object, stem: str, good: Packet | None) -> dict[str, Object | None]:
        """The affinity comes from today's nodes. Pods that serve must not restart when those change."""
        pod, key = deployment["spec"]["template"]["spec"], template_digest(self._goods.unplaced(stem)[-1])
        if good and key in good.placements and self._state.rolled_out:
            pod.pop("affinity", None)
            pod |= {"affinity": good.placements[key]} if good.placements[key] else {}
        return {key: pod.get("affinity")}

    async def _check(self, others: list[Object]) -> dict[Address, Object]:
        """They are applied once the pods are ready, which would be late to learn that they cannot be."""
        live = self._state.deployment
        found = await dependents.find_all(self._client, self._state.namespace, map(address_of, others))
        dependents.check_free(live, others, found, self._wish.terms.take_over)
        for item in others:
            if address_of(item) not in found or dependents.is_ours(found[address_of(item)], live):
                await dependents.apply(self._client, item, dry_run=True)
        return found

    async def _is_as_wished(self, trial: Object) -> bool:
        state, record = self._state, self._state.record
        if record.new or not (record.good and record.good.metadata == self._wish.metadata):
            return False
        serves = state.new_ready or not state.replicas
        same = _snapshot(trial) == _snapshot(state.deployment)
        return bool(same and serves and not (await endpoint_of(self._client, state)).awaited)

    def _last_good(self, unfinished: Packet | None) -> tuple[Version | None, Object | None]:
        """It, and the Deployment to go back to. A version that failed and was left may have recovered."""
        state, record = self._state, self._state.record
        if record.claimed_by:
            return None, None
        if record.new and unfinished and not (state.rolled_out or state.new_serves):
            good, before = record.good, unfinished.before
        else:
            good, before = record.good or Version(), _snapshot(state.deployment)
        if record.new and state.new_serves:
            good = Version(id=record.new.id, metadata=record.new.metadata)
        return good and good.model_copy(update={"objects": sorted(record.objects)}), before

    def _record(self, good: Version | None, before: Object | None, made: set[Address], now: float) -> Record:
        wish, record = self._wish, self._state.record
        assert wish.ref.rollout is not None
        left = set() if good else record.objects - made
        objects = made | {each for each in left if each[0] != "Secret"}
        new = Rollout(
            id=wish.ref.rollout,
            metadata=wish.metadata,
            objects=sorted(objects),
            terms=wish.terms,
            started_at=now,
            replaces=template_digest(before) if before else None,
        )
        return Record(
            good=good, new=new, verdicts=record.verdicts, trash=[name for _, name in sorted(left - objects)]
        )

    def _as_secret(self, packet: Packet) -> Object:
        ref = self._wish.ref
        about = self._wish.identity.metadata(dependents.packet_name(ref.name, ref.rollout or ""))
        return {"apiVersion": "v1", "kind": "Secret", "metadata": about, "data": packet.data}

    async def _apply(self, deployment: Object, record: Record, dry_run: bool = False) -> Object:
        live = await finish.as_it_is_now(self._client, self._state)
        if not self._is_foreign:
            return await apply_over(self._client, self._fitted(deployment, live, record), live, dry_run)
        if dry_run:
            return live  # Beside the fields of its present manager, ours may make no sense.
        live = await takeover.take_fields(self._client, "Deployment", live)
        try:
            return await apply_over(self._client, self._fitted(deployment, live, record), live)
        except KonduktorError:
            await finish.racing(lambda: takeover.give_fields_back(self._client, live, self._managers))
            raise

    def _fitted(self, deployment: Object, live: Object, record: Record) -> Object:
        """To what the live one has and must keep. Under the precondition, its count cannot be stale."""
        patch: Object = {}
        if "replicas" not in deployment["spec"]:
            count, labels = live["spec"]["replicas"], deployment["metadata"]["labels"]
            # An autoscaler of Kubernetes leaves alone what has no pods. KEDA scales to none on purpose.
            is_off = self._state.record.claimed_by or record.has_autoscaler
            patch["replicas"] = count or (int(labels.get(FEWEST_LABEL, 1)) if is_off else 0)
        patch = merged(patch, _aliases(deployment["spec"]))
        if self._wish.keeps_selector:
            selector = live["spec"]["selector"]
            patch = merged(patch, {"template": {"metadata": {"labels": selector.get("matchLabels", {})}}})
            deployment = deployment | {"spec": deployment["spec"] | {"selector": selector}}
        return merged(deployment, {"metadata": {"annotations": record.annotation}, "spec": patch})


def _aliases(spec: Object) -> Object:
    """The cluster fills these in, and an apply removes only what we wrote. Left behind, they would bind."""
    patch: Object = {}
    if account := dig(spec, "template", "spec", "serviceAccountName"):
        patch["template"] = {"spec": {"serviceAccount": account}}
    if dig(spec, "strategy", "type") != "Recreate" and not dig(spec, "strategy", "rollingUpdate"):
        patch["strategy"] = {"rollingUpdate": {"maxSurge": "25%"}}
    return patch


def _snapshot(deployment: Object) -> Object:
    about = deployment["metadata"]
    annotations = {key: each for key, each in about.get("annotations", {}).items() if key != REVISION}
    kept = {"name": about["name"], "namespace": about["namespace"], "labels": about.get("labels", {})}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": kept | {"annotations": annotations},
        "spec": deployment["spec"],
    }


async def _note_template(client: Client, wish: Wish) -> None:
    """As it was stored, with the cluster's defaults and whatever a webhook added."""
    live = await client.find("Deployment", wish.ref.namespace, wish.ref.name)
    record = live and Record.of(live)
    if live and record and (new := record.under_way) and new.id == wish.ref.rollout and not new.template:
        new.template = template_digest(live)
        await finish.write_record(client, live, record)
