"""Begin a rollout, unless it is another's turn, the new version is no better, or nothing would change."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_konduktor.cluster.client import Client
from airflow_provider_konduktor.exceptions import SpecError
from airflow_provider_konduktor.jobs.ranks import seconds
from airflow_provider_konduktor.manifests.conventions import Object
from airflow_provider_konduktor.manifests.identity import INSTALLATION_LABEL, PREFIX, Identity
from airflow_provider_konduktor.manifests.merge import merged
from airflow_provider_konduktor.manifests.metadata import LAST_APPLIED
from airflow_provider_konduktor.manifests.servers.deployment import FEWEST_LABEL, REVISION
from airflow_provider_konduktor.serving import dependents, scores, settle
from airflow_provider_konduktor.serving.dependents import Packet, address_of, apply_over, owned
from airflow_provider_konduktor.serving.lookup import endpoint_of, read
from airflow_provider_konduktor.serving.outcome import RolloutRef
from airflow_provider_konduktor.serving.record import Record, Rollout, Terms, Version
from airflow_provider_konduktor.serving.state import DeploymentState, digest, template_digest
from airflow_provider_konduktor.spec.tree import dig

DAG_ID = PREFIX + "dag-id"
TAKE_OVER = "It is left as it is. Choose another name, or pass take_over=True once."


class Step(enum.Enum):
    BEGUN, UNCHANGED, NO_BETTER, ANOTHERS_TURN = range(4)


@dataclass(frozen=True)
class Answer:
    """With ANOTHERS_TURN, `rollout` is the one to wait for, or None for a deletion."""

    step: Step
    note: str = ""
    rollout: str | None = None


@dataclass(frozen=True)
class Wish:
    """What a run asks for.

    Attributes:
        ref: With the id that its rollout will have.
        goals: `only_if_better`.
        waits: Whether the run will see the rollout to its end.
        keeps_selector: Whether the pods may take the labels of a selector that the Deployment has already.
    """

    ref: RolloutRef
    identity: Identity
    terms: Terms = field(default_factory=Terms)
    metadata: dict[str, Any] = field(default_factory=dict)
    goals: Mapping[str, str] = field(default_factory=dict)
    take_over: bool = False
    waits: bool = True
    keeps_selector: bool = True


@dataclass(frozen=True)
class Goods:
    """`objects` takes the stem of the Secrets' names. `shared` has the cluster's Secrets that they use."""

    objects: Callable[[str], list[Object]]
    shared: Mapping[str, Object]

    @property
    def digest(self) -> str:
        """It would let a weak password be guessed, so it is kept only in a Secret."""
        own = [
            [each.get("data"), each.get("stringData")]
            for each in self.objects("any")
            if each["kind"] == "Secret"
        ]
        return digest([own, {name: each.get("data") for name, each in self.shared.items()}])


async def objection(client: Client, wish: Wish) -> Answer | None:
    """A first look, before any file is uploaded."""
    return _objection(await read(client, wish.ref), wish)


def _objection(state: DeploymentState | None, wish: Wish) -> Answer | None:
    if state is None:
        return None
    if state.is_leaving:
        return Answer(
            Step.ANOTHERS_TURN, f"The Deployment {state.name} is being deleted. Waiting until it has gone."
        )
    if not wish.take_over and (whose := _whose(state.deployment, wish.identity)):
        raise SpecError(f"The Deployment {state.namespace}/{state.name} exists, and {whose}. {TAKE_OVER}")
    if other := state.record.under_way:
        return Answer(
            Step.ANOTHERS_TURN,
            f"A rollout of {state.name} by {other.terms.by} has not ended. Waiting for it.",
            other.id,
        )
    is_better, figures = scores.compare(wish.metadata, state.metadata, wish.goals)
    return None if is_better else Answer(Step.NO_BETTER, f"{state.name} is left as it is: {figures}.")


def _whose(deployment: Object, identity: Identity) -> str | None:
    about = deployment["metadata"]
    dag, installation = dig(about, "annotations", DAG_ID), dig(about, "labels", INSTALLATION_LABEL)
    if not (dag and Record.of(deployment)):
        return "was not made by this provider"
    if installation and identity.labels.get(INSTALLATION_LABEL, installation) != installation:
        return f"belongs to another Airflow, whose installation_id is {installation}"
    return None if dag == identity.origin.get("dag-id") else f"belongs to the DAG {dag}"


async def begin(client: Client, wish: Wish, goods: Goods) -> Answer:
    """Cut off anywhere, it has either begun the rollout, or changed nothing that serves."""
    wrote = False

    async def attempt() -> Answer:
        nonlocal wrote
        state = await read(client, wish.ref)
        if state and _has_begun(state.record, wish):  # The reply was lost.
            return Answer(Step.BEGUN)
        if refusal := _objection(state, wish):
            if wrote:
                await settle.discard_unused(client, wish.ref)
            return refusal
        wrote = True
        return await _Attempt(client, wish, goods, state or await _claim(client, wish, goods)).run()

    answer = await settle.racing(attempt)
    if answer.step is Step.BEGUN:
        await settle.racing(lambda: _note_template(client, wish))
        if not wish.waits:
            await settle.racing(lambda: _converge_at_once(client, wish))
    return answer


def _has_begun(record: Record, wish: Wish) -> bool:
    return bool(record.verdict(wish.ref.rollout) or (record.new and record.new.id == wish.ref.rollout))


async def _claim(client: Client, wish: Wish, goods: Goods) -> DeploymentState:
    """A Deployment with no pods comes first, so that no crash can leave a Secret without an owner."""
    claim = {
        "metadata": {"annotations": Record(claimed_by=wish.ref.rollout).annotation},
        "spec": {"replicas": 0},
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
        self._is_foreign = not (
            Record.of(state.deployment) and dig(state.deployment, "metadata", "annotations", DAG_ID)
        )

    async def run(self) -> Answer:
        client, wish, state, record = self._client, self._wish, self._state, self._state.record
        packets = [
            await dependents.read_packet(client, state.deployment, each) for each in (record.good, record.new)
        ]
        content = self._goods.digest
        stems = {key: stem for each in packets if each for key, stem in each.stems.items()}
        stem = stems.get(content, wish.identity.name)
        *objects, deployment = self._goods.objects(stem)
        secrets = [each for each in objects if each["kind"] == "Secret"]
        others = [each for each in objects if each["kind"] != "Secret"]
        found = await self._check(others)
        trial = await self._apply(deployment, record, dry_run=True)
        await dependents.delete_secrets(client, state.namespace, record.trash)
        for item in secrets:
            await dependents.apply(client, owned(item, state.deployment))
        if packets[0] and packets[0].others == others and await self._is_as_wished(trial):
            await settle.converge(client, state, others)
            return Answer(Step.UNCHANGED, f"{state.name} is as the spec has it already, so nothing changes.")
        good, before = self._last_good(packets[1])
        packet = Packet({content: stem}, others, before, sets_count="replicas" in deployment["spec"])
        stored = await dependents.apply(client, owned(self._as_secret(packet), state.deployment))
        made = {address_of(stored), *map(address_of, objects)}
        after = self._record(good, made, seconds(stored["metadata"]["creationTimestamp"]))
        for item in others:  # Pods may need their Service in order to get ready.
            if item["kind"] == "Service" and address_of(item) not in found:
                await apply_over(client, owned(item, state.deployment), None)
        await self._apply(deployment, after)
        await dependents.delete_secrets(client, state.namespace, after.trash)
        figures = scores.compare(wish.metadata, state.metadata, wish.goals)[1] if good else ""
        return Answer(Step.BEGUN, figures and f"It is better: {figures}.")

    async def _check(self, others: list[Object]) -> dict[tuple[str, str], Object]:
        """They are applied once the pods are ready, which would be late to learn that they cannot be."""
        found = await dependents.find_all(self._client, self._state.namespace, map(address_of, others))
        for item in others:
            live = found.get(address_of(item))
            if live is None or dependents.is_ours(live, self._state.deployment):
                await dependents.apply(self._client, item, dry_run=True)
            elif not self._wish.take_over:
                raise SpecError(
                    f"A {item['kind']} named {item['metadata']['name']} exists, and is not this server's. "
                    + TAKE_OVER
                )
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
        if record.new and unfinished and not state.rolled_out:
            good, before = record.good, unfinished.before
        else:
            good, before = record.good or Version(), _snapshot(state.deployment)
        if record.new and state.rolled_out and not state.was_edited:
            good = Version(id=record.new.id, metadata=record.new.metadata)
        return good and good.model_copy(update={"objects": sorted(record.objects)}), before

    def _record(self, good: Version | None, made: set[tuple[str, str]], now: float) -> Record:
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
        )
        return Record(
            good=good, new=new, verdicts=record.verdicts, trash=[name for _, name in sorted(left - objects)]
        )

    def _as_secret(self, packet: Packet) -> Object:
        ref = self._wish.ref
        about = self._wish.identity.metadata(dependents.packet_name(ref.name, ref.rollout or ""))
        return {"apiVersion": "v1", "kind": "Secret", "metadata": about, "data": packet.data}

    async def _apply(self, deployment: Object, record: Record, dry_run: bool = False) -> Object:
        live = await settle.as_it_is_now(self._client, self._state)
        if self._is_foreign and dry_run:
            return live  # Beside the fields of its present manager, ours may make no sense.
        if self._is_foreign:
            live = await dependents.take_fields(self._client, "Deployment", live)
        return await apply_over(self._client, self._fitted(deployment, live, record), live, dry_run)

    def _fitted(self, deployment: Object, live: Object, record: Record) -> Object:
        """To what the live one has and must keep. Under the precondition, its count cannot be stale."""
        patch: Object = {}
        if "replicas" not in deployment["spec"]:
            count, labels = live["spec"]["replicas"], deployment["metadata"]["labels"]
            # An autoscaler of Kubernetes leaves alone what has no pods. KEDA scales to none on purpose.
            is_off = self._state.record.claimed_by or any(
                kind.endswith("Autoscaler") for kind, _ in record.objects
            )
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
    annotations = {
        key: each for key, each in about.get("annotations", {}).items() if key not in (REVISION, LAST_APPLIED)
    }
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
        await settle.write_record(client, live, record)


async def _converge_at_once(client: Client, wish: Wish) -> None:
    """No one will be there when the pods are ready."""
    state = await read(client, wish.ref)
    if not (state and (new := state.record.under_way) and new.id == wish.ref.rollout):
        return
    if packet := await dependents.read_packet(client, state.deployment, new):
        await settle.converge(client, state, packet.others)
