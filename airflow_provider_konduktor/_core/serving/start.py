"""Begin a rollout, unless it is another's turn, the new version is no better, or nothing would change."""

from collections.abc import Iterator

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.manifests.servers.deployment import MIN_REPLICAS_LABEL, REVISION
from airflow_provider_konduktor._core.serving import (
    dependents,
    finish,
    only_if_better,
    service_check,
    takeover,
)
from airflow_provider_konduktor._core.serving.dependents import RollbackData, address_of, apply_over, owned
from airflow_provider_konduktor._core.serving.history import Address, Rollout, RolloutHistory, Version
from airflow_provider_konduktor._core.serving.lookup import endpoint_of, read_state
from airflow_provider_konduktor._core.serving.preconditions import blocking_reason
from airflow_provider_konduktor._core.serving.request import (
    DesiredObjects,
    RolloutRequest,
    StartResult,
    StartStatus,
)
from airflow_provider_konduktor._core.serving.state import DeploymentState, template_digest
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import KonduktorError


async def start_rollout(client: Client, request: RolloutRequest, desired: DesiredObjects) -> StartResult:
    """Cut off anywhere, it has either begun the rollout, or changed nothing that serves."""
    wrote = False

    async def attempt() -> StartResult:
        nonlocal wrote
        state = await read_state(client, request.ref)
        if state and _has_begun(state.history, request):  # The reply was lost.
            return StartResult(StartStatus.STARTED)
        if refusal := await blocking_reason(client, state, request):
            if wrote:
                await finish.delete_unused_objects(client, request.ref)
            return refusal
        wrote = True
        return await _Attempt(client, request, desired, state or await _claim(client, request, desired)).run()

    answer = await finish.retry_on_conflict(attempt)
    if answer.step is StartStatus.STARTED:
        await finish.retry_on_conflict(lambda: _note_template(client, request))
    return answer


def _has_begun(history: RolloutHistory, request: RolloutRequest) -> bool:
    return bool(
        history.result_of(request.ref.rollout) or (history.new and history.new.id == request.ref.rollout)
    )


async def _claim(client: Client, request: RolloutRequest, desired: DesiredObjects) -> DeploymentState:
    """A Deployment with no pods comes first, so that no crash can leave a Secret without an owner."""
    claim = {
        "metadata": {"annotations": RolloutHistory(claimed_by=request.ref.rollout).annotation},
        # Unless it is paused, Kubernetes would call this template rolled out before it has had a pod.
        "spec": {"replicas": 0, "paused": True},
    }
    return DeploymentState(
        await apply_over(client, merged(desired.objects(request.identity.name)[-1], claim), None)
    )


class _Attempt:
    def __init__(
        self, client: Client, request: RolloutRequest, desired: DesiredObjects, state: DeploymentState
    ) -> None:
        self._client = client
        self._request = request
        self._desired = desired
        self._state = state
        self._is_foreign = not takeover.dag_of(state.deployment)
        self._managers = takeover.managers_of(state.deployment) if self._is_foreign else []

    async def run(self) -> StartResult:
        client, request, state, history = self._client, self._request, self._state, self._state.history
        rollbacks = [
            await dependents.read_rollback_data(client, state.deployment, each)
            for each in (history.good, history.new)
        ]
        content = self._desired.digest
        stems = {key: stem for each in rollbacks if each for key, stem in each.stems.items()}
        stem = stems.get(content, request.identity.name)
        *objects, deployment = self._desired.objects(stem)
        placements = self._hold_place(deployment, stem, rollbacks[0])
        secrets = [each for each in objects if each["kind"] == "Secret"]
        others = [each for each in objects if each["kind"] != "Secret"]
        found = await self._check(others)
        warnings = [
            *self._gaps(found, others, deployment),
            *only_if_better.comparison_warnings(request.metadata, state.metadata, request.goals),
        ]
        trial = await self._apply(deployment, history, dry_run=True)
        spared = await finish.delete_secrets_not_in_use(client, state, history.trash)
        for item in secrets:
            await dependents.apply(client, owned(item, state.deployment))
        if rollbacks[0] and rollbacks[0].others == others and await self._is_unchanged(trial):
            await finish.converge(client, state, others, request.terms.take_over)
            return StartResult(
                StartStatus.UNCHANGED, f"{state.name} is as the spec has it already, so nothing changes."
            )
        good, before = self._last_good(rollbacks[1])
        count = deployment["spec"].get("replicas")
        rollback = RollbackData({content: stem}, others, before, count, placements, self._managers)
        stored = await dependents.apply(client, owned(self._as_secret(rollback), state.deployment))
        made = {address_of(stored), *map(address_of, objects)}
        after = self._next_history(good, before, made, parse_time(stored["metadata"]["creationTimestamp"]))
        after.trash = sorted({*after.trash, *spared})
        for item in others:  # Pods may need their Service in order to get ready.
            if item["kind"] == "Service" and address_of(item) not in found:
                await apply_over(client, owned(item, state.deployment), None)
        await self._apply(deployment, after)
        await finish.delete_secrets_not_in_use(client, state, after.trash)
        figures = only_if_better.compare(request.metadata, state.metadata, request.goals)[1]
        return StartResult(
            StartStatus.STARTED, figures and f"It is better: {figures}.", warnings=warnings if good else []
        )

    def _gaps(self, found: dict[Address, Object], others: list[Object], deployment: Object) -> Iterator[str]:
        live = self._state.deployment
        old, new = (
            each["spec"]["template"] for each in (live, self._fitted(deployment, live, RolloutHistory()))
        )
        for item in others if self._state.count("readyReplicas") else ():
            if item["kind"] == "Service" and (there := found.get(address_of(item))):
                yield from service_check.check(there, item, old, new)

    def _hold_place(
        self, deployment: Object, stem: str, good: RollbackData | None
    ) -> dict[str, Object | None]:
        """The affinity comes from today's nodes. Pods that serve must not restart when those change."""
        pod, key = deployment["spec"]["template"]["spec"], template_digest(self._desired.unplaced(stem)[-1])
        if good and key in good.placements and self._state.rolled_out:
            pod.pop("affinity", None)
            pod |= {"affinity": good.placements[key]} if good.placements[key] else {}
        return {key: pod.get("affinity")}

    async def _check(self, others: list[Object]) -> dict[Address, Object]:
        """They are applied once the pods are ready, which would be late to learn that they cannot be."""
        live = self._state.deployment
        found = await dependents.find_all(self._client, self._state.namespace, map(address_of, others))
        dependents.check_free(live, others, found, self._request.terms.take_over)
        for item in others:
            if address_of(item) not in found or dependents.is_ours(found[address_of(item)], live):
                await dependents.apply(self._client, item, dry_run=True)
        return found

    async def _is_unchanged(self, trial: Object) -> bool:
        state, history = self._state, self._state.history
        if history.new or not (history.good and history.good.metadata == self._request.metadata):
            return False
        serves = state.new_ready or not state.replicas
        same = _snapshot(trial) == _snapshot(state.deployment)
        return bool(same and serves and not (await endpoint_of(self._client, state)).awaited)

    def _last_good(self, unfinished: RollbackData | None) -> tuple[Version | None, Object | None]:
        """It, and the Deployment to go back to. A version that failed and was left may have recovered."""
        state, history = self._state, self._state.history
        if history.claimed_by:
            return None, None
        if history.new and unfinished and not (state.rolled_out or state.new_serves):
            good, before = history.good, unfinished.before
        else:
            good, before = history.good or Version(), _snapshot(state.deployment)
        if history.new and state.new_serves:
            good = Version(id=history.new.id, metadata=history.new.metadata)
        return good and good.model_copy(update={"objects": sorted(history.objects)}), before

    def _next_history(
        self, good: Version | None, before: Object | None, made: set[Address], now: float
    ) -> RolloutHistory:
        request, history = self._request, self._state.history
        assert request.ref.rollout is not None
        left = set() if good else history.objects - made
        objects = made | {each for each in left if each[0] != "Secret"}
        new = Rollout(
            id=request.ref.rollout,
            metadata=request.metadata,
            objects=sorted(objects),
            terms=request.terms,
            started_at=now,
            replaces=template_digest(before) if before else None,
        )
        return RolloutHistory(
            good=good, new=new, verdicts=history.verdicts, trash=[name for _, name in sorted(left - objects)]
        )

    def _as_secret(self, rollback: RollbackData) -> Object:
        ref = self._request.ref
        about = self._request.identity.metadata(dependents.rollback_secret_name(ref.name, ref.rollout or ""))
        return {"apiVersion": "v1", "kind": "Secret", "metadata": about, "data": rollback.data}

    async def _apply(self, deployment: Object, history: RolloutHistory, dry_run: bool = False) -> Object:
        live = await finish.reread_deployment(self._client, self._state)
        if not self._is_foreign:
            return await apply_over(self._client, self._fitted(deployment, live, history), live, dry_run)
        if dry_run:
            return live  # Beside the fields of its present manager, ours may make no sense.
        live = await takeover.take_fields(self._client, "Deployment", live)
        try:
            return await apply_over(self._client, self._fitted(deployment, live, history), live)
        except KonduktorError:
            await finish.retry_on_conflict(
                lambda: takeover.give_fields_back(self._client, live, self._managers)
            )
            raise

    def _fitted(self, deployment: Object, live: Object, history: RolloutHistory) -> Object:
        """To what the live one has and must keep. Under the precondition, its count cannot be stale."""
        patch: Object = {}
        if "replicas" not in deployment["spec"]:
            count, labels = live["spec"]["replicas"], deployment["metadata"]["labels"]
            # An autoscaler of Kubernetes leaves alone what has no pods. KEDA scales to none on purpose.
            is_off = self._state.history.claimed_by or history.has_autoscaler
            patch["replicas"] = count or (int(labels.get(MIN_REPLICAS_LABEL, 1)) if is_off else 0)
        patch = merged(patch, _aliases(deployment["spec"]))
        if self._request.keeps_selector:
            selector = live["spec"]["selector"]
            patch = merged(patch, {"template": {"metadata": {"labels": selector.get("matchLabels", {})}}})
            deployment = deployment | {"spec": deployment["spec"] | {"selector": selector}}
        return merged(deployment, {"metadata": {"annotations": history.annotation}, "spec": patch})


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


async def _note_template(client: Client, request: RolloutRequest) -> None:
    """As it was stored, with the cluster's defaults and whatever a webhook added."""
    live = await client.find("Deployment", request.ref.namespace, request.ref.name)
    history = live and RolloutHistory.of(live)
    if (
        live
        and history
        and (new := history.in_progress)
        and new.id == request.ref.rollout
        and not new.template
    ):
        new.template = template_digest(live)
        await finish.write_history(client, live, history)
