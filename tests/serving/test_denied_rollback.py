"""Tests a rollback that the cluster refuses."""

import asyncio

import pytest

from airflow_provider_konduktor import SpecError
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from airflow_provider_konduktor._core.serving.outcome import RolloutOutcome
from airflow_provider_konduktor.triggers.deployment import DeploymentTrigger
from tests.support.proxy import status
from tests.support.servers import CRASH, Site


def test_a_denied_rollback_raises_the_same_error_in_both_modes_with_the_rollouts_cause(
    kube, proxy, connection
):
    site = Site(kube, connection(kube_config_secret=proxy.config, namespace=kube.namespace))
    site.deploy("good")
    task = site.task("bad", CRASH, retries=1, wait_for_completion=False)
    task.run()
    proxy.answer = lambda request: (
        status(400, 'admission webhook "gate" denied the request')
        if "fieldManager" in request.query
        else None
    )
    rollout = RolloutHistory.of(site.deployment()).in_progress.id
    trigger = DeploymentTrigger("web", kube.namespace, site.conn_id, rollout=rollout)

    async def event():
        return (await anext(trigger.run())).payload

    deferred = RolloutOutcome.from_json(asyncio.run(event())).failure.error()
    task.arguments["wait_for_completion"] = True
    with pytest.raises(SpecError) as on_a_worker:
        task.run()
    for error in (deferred, on_a_worker.value):
        assert type(error) is SpecError
        assert "ended with exit code 3" in str(error)
        assert "It could not be rolled back." in str(error)
        assert "denied the request" in str(error)
