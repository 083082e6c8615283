"""Start a rollout, unless another is in progress, the new version is no better, or nothing would change.

The rollout starts with one apply, which changes both the pod template and the history annotation under the
Deployment's resourceVersion. The steps before it only check the spec and create what no pod uses yet, so a
crash at any point has either started the rollout or left the serving version untouched.
"""

from collections.abc import Iterator

from airflow_provider_konduktor._core.kube.client import Client
from airflow_provider_konduktor._core.kube.objects import parse_time
from airflow_provider_konduktor._core.manifests.conventions import Object
from airflow_provider_konduktor._core.manifests.merge import merged
from airflow_provider_konduktor._core.manifests.servers.deployment import MIN_REPLICAS_LABEL
from airflow_provider_konduktor._core.serving import dependents, finish, lookup, service_check, takeover
from airflow_provider_konduktor._core.serving.conflicts import retry_on_conflict
from airflow_provider_konduktor._core.serving.dependents import ByKey, RollbackData, apply_over, object_key
from airflow_provider_konduktor._core.serving.history import ObjectKey, Rollout, RolloutHistory, Version
from airflow_provider_konduktor._core.serving.only_if_better import compare, comparison_warnings
from airflow_provider_konduktor._core.serving.preconditions import blocking_reason
from airflow_provider_konduktor._core.serving.request import (
    DesiredObjects,
    RolloutRequest,
    StartResult,
    StartStatus,
)
from airflow_provider_konduktor._core.serving.state import DeploymentState, snapshot, template_digest
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import KonduktorError


async def start_rollout(client: Client, request: RolloutRequest, desired: DesiredObjects) -> StartResult:
    """Start the rollout, or return why it was not started."""
    ref = request.ref
    may_have_written = False

    @retry_on_conflict
    async def attempt() -> StartResult:
        nonlocal may_have_written
        state = await lookup.read_state(client, ref)
        if state and _has_started(state.history, ref.rollout):  # The reply to an earlier apply was lost.
            return StartResult(StartStatus.STARTED)
        if blocked := await blocking_reason(client, state, request):
            if may_have_written:
                await finish.delete_unused_objects(client, ref)
            return blocked
        may_have_written = True
        state = state or await _create_placeholder(client, request, desired)
        return await _RolloutStart(client, request, desired, state).run()

    result = await attempt()
    if result.status is StartStatus.STARTED:
        await finish.record_template(client, ref)
    return result


def _has_started(history: RolloutHistory, rollout: str | None) -> bool:
    return bool(history.result_of(rollout) or (history.new and history.new.id == rollout))


async def _create_placeholder(
    client: Client, request: RolloutRequest, desired: DesiredObjects
) -> DeploymentState:
    """Create the Deployment with no pods, so that every Secret has an owner from its creation."""
    metadata = {"annotations": RolloutHistory(claimed_by=request.ref.rollout).annotation}
    # Unless it is paused, Kubernetes would report this template as rolled out before it has had a pod.
    patch = {"metadata": metadata, "spec": {"replicas": 0, "paused": True}}
    deployment = merged(desired.objects(request.identity.name)[-1], patch)
    return DeploymentState(await apply_over(client, deployment, None))


class _RolloutStart:
    """Tries once to start a rollout from `state`. It fails with a 409 if another run gets there first."""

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
        good_data = await dependents.read_rollback_data(client, state.deployment, history.good)
        new_data = await dependents.read_rollback_data(client, state.deployment, history.new)

        # Secrets with unchanged content keep their names, so that the pod template does not change.
        digest = self._desired.secrets_digest
        stems = (good_data.stems if good_data else {}) | (new_data.stems if new_data else {})
        stem = stems.get(digest, request.identity.name)
        *objects, deployment = self._desired.objects(stem)
        placements = self._keep_affinity(deployment, stem, good_data)
        secrets = [item for item in objects if item["kind"] == "Secret"]
        others = [item for item in objects if item["kind"] != "Secret"]

        # Check everything before the first write.
        existing = await self._validate(others)
        warnings = list(self._service_warnings(existing, others, deployment))
        warnings += comparison_warnings(request.metadata, state.metadata, request.goals)
        dry_run = await self._apply(deployment, history, dry_run=True)

        in_use = await finish.delete_secrets_not_in_use(client, state, history.trash)
        for secret in secrets:
            await dependents.apply(client, dependents.owned_by(secret, state.deployment))
        if good_data and good_data.others == others and await self._is_unchanged(dry_run):
            await finish.converge(client, state, others, request.policy.take_over)
            note = f"{state.name} already matches the spec, so nothing changes."
            return StartResult(StartStatus.UNCHANGED, note)

        # Store what any run needs in order to promote or roll back this version, and then apply it.
        good, before = self._last_good(new_data)
        replicas = deployment["spec"].get("replicas")
        rollback = RollbackData({digest: stem}, others, before, replicas, placements, self._managers)
        stored = await self._store(rollback)
        now = parse_time(stored["metadata"]["creationTimestamp"])
        after = self._next_history(good, before, set(map(object_key, [stored, *objects])), now)
        after.trash = sorted({*after.trash, *in_use})
        for item in others:  # A new Service is created early, since the pods may need it to get ready.
            if item["kind"] == "Service" and object_key(item) not in existing:
                await apply_over(client, dependents.owned_by(item, state.deployment), None)
        await self._apply(deployment, after)
        await finish.delete_secrets_not_in_use(client, state, after.trash)
        _, figures = compare(request.metadata, state.metadata, request.goals)
        note = f"The new version is better: {figures}." if figures else ""
        return StartResult(StartStatus.STARTED, note, warnings=warnings if good else [])

    def _service_warnings(self, existing: ByKey, others: list[Object], deployment: Object) -> Iterator[str]:
        live = self._state.deployment
        template = self._adapt_to_live(deployment, live, RolloutHistory())["spec"]["template"]
        if not self._state.count("readyReplicas"):
            return
        for item in others:
            if item["kind"] == "Service" and (service := existing.get(object_key(item))):
                yield from service_check.check(service, item, live["spec"]["template"], template)

    def _keep_affinity(self, deployment: Object, stem: str, good: RollbackData | None) -> Object:
        """Give `deployment` the serving version's affinity if the pod is otherwise the same.

        The affinity is computed from the cluster's current nodes, and serving pods must not restart because
        those have changed. Returns the value for `RollbackData.placements`.
        """
        pod = deployment["spec"]["template"]["spec"]
        key = template_digest(self._desired.unplaced(stem)[-1])
        # The pods are counted, since the status lags behind every write, even one to an annotation.
        if good and key in good.placements and self._state.new_ready >= self._state.replicas:
            pod.pop("affinity", None)
            if good.placements[key]:
                pod["affinity"] = good.placements[key]
        return {key: pod.get("affinity")}

    async def _validate(self, others: list[Object]) -> ByKey:
        """Dry-run the Services and the autoscaler, and return those that already exist.

        They are applied only once the pods are ready, which would be late to learn that they are invalid.
        """
        live, namespace = self._state.deployment, self._state.namespace
        existing = await dependents.find_existing(self._client, namespace, map(object_key, others))
        dependents.check_names_are_free(live, others, existing, self._request.policy.take_over)
        for item in others:
            if object_key(item) not in existing or dependents.is_ours(existing[object_key(item)], live):
                await dependents.apply(self._client, item, dry_run=True)
        return existing

    async def _is_unchanged(self, dry_run: Object) -> bool:
        """Return whether the apply would change nothing, and the server is up and has its address."""
        state, history = self._state, self._state.history
        if history.new or not (history.good and history.good.metadata == self._request.metadata):
            return False
        if snapshot(dry_run) != snapshot(state.deployment) or (state.replicas and not state.new_ready):
            return False
        return not (await lookup.find_endpoint(self._client, state)).pending_service

    def _last_good(self, unfinished: RollbackData | None) -> tuple[Version | None, Object | None]:
        """Return the last good version, and the Deployment to roll back to.

        A version that failed and was not rolled back may have recovered, and then counts as good.
        """
        state, history = self._state, self._state.history
        if history.claimed_by:
            return None, None
        if history.new and unfinished and not (state.rolled_out or state.new_serves):
            good, before = history.good, unfinished.before
        else:
            good, before = history.good or Version(), snapshot(state.deployment)
        if history.new and state.new_serves:
            good = Version(id=history.new.id, metadata=history.new.metadata)
        return good and good.model_copy(update={"objects": sorted(history.objects)}), before

    def _next_history(
        self, good: Version | None, before: Object | None, objects: set[ObjectKey], now: float
    ) -> RolloutHistory:
        request, history = self._request, self._state.history
        assert request.ref.rollout is not None
        # With no good version to list them, the objects of a failed first version would be forgotten.
        leftovers = set() if good else history.objects - objects
        new = Rollout(
            id=request.ref.rollout,
            metadata=request.metadata,
            objects=sorted(objects | dependents.without_secrets(leftovers)),
            terms=request.policy,
            started_at=now,
            replaces=template_digest(before) if before else None,
        )
        trash = sorted(name for kind, name in leftovers if kind == "Secret")
        return RolloutHistory(good=good, new=new, verdicts=history.verdicts, trash=trash)

    async def _store(self, rollback: RollbackData) -> Object:
        """Create the Secret that holds the rollback data, and return it."""
        ref, identity = self._request.ref, self._request.identity
        metadata = identity.metadata(dependents.rollback_secret_name(ref.name, ref.rollout or ""))
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": rollback.data}
        return await dependents.apply(self._client, dependents.owned_by(secret, self._state.deployment))

    async def _apply(self, deployment: Object, history: RolloutHistory, dry_run: bool = False) -> Object:
        client = self._client
        live = await finish.reread_deployment(client, self._state)
        if not self._is_foreign:
            return await apply_over(client, self._adapt_to_live(deployment, live, history), live, dry_run)
        if dry_run:
            return live  # A dry run would merge our fields with its current manager's, which may be invalid.
        live = await takeover.take_fields(client, "Deployment", live)
        try:
            return await apply_over(client, self._adapt_to_live(deployment, live, history), live)
        except KonduktorError:
            await takeover.restore_managers(client, live, self._managers)
            raise

    def _adapt_to_live(self, deployment: Object, live: Object, history: RolloutHistory) -> Object:
        """Return `deployment` with the history, and with the live replica count and selector where needed.

        The apply is made under the resourceVersion of `live`, so the copied count cannot be stale.
        """
        patch = _defaulted_fields(deployment["spec"])
        if "replicas" not in deployment["spec"]:
            # An HPA never scales up from 0, so a placeholder or a server with our autoscaler gets its
            # minimum. Any other server may be at 0 on purpose, as under KEDA.
            labels = deployment["metadata"]["labels"]
            needs_minimum = self._state.history.claimed_by or history.has_autoscaler
            patch["replicas"] = live["spec"]["replicas"]
            if needs_minimum and not patch["replicas"]:
                patch["replicas"] = int(labels.get(MIN_REPLICAS_LABEL, 1))
        if self._request.keeps_selector:
            selector = live["spec"]["selector"]
            patch = merged(patch, {"template": {"metadata": {"labels": selector.get("matchLabels", {})}}})
            deployment = deployment | {"spec": deployment["spec"] | {"selector": selector}}
        return merged(deployment, {"metadata": {"annotations": history.annotation}, "spec": patch})


def _defaulted_fields(spec: Object) -> Object:
    """Return a patch that sets two fields which the API server would otherwise fill in.

    An apply removes only the fields that we wrote. If the server wrote these, they would outlive the spec
    that caused them, and would keep the old service account or conflict with the strategy Recreate.
    """
    patch: Object = {}
    if account := dig(spec, "template", "spec", "serviceAccountName"):
        patch["template"] = {"spec": {"serviceAccount": account}}
    if dig(spec, "strategy", "type") != "Recreate" and not dig(spec, "strategy", "rollingUpdate"):
        patch["strategy"] = {"rollingUpdate": {"maxSurge": "25%"}}
    return patch
