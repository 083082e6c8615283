"""Tests the helper with which the soak test finds a triggerer to break."""

import pytest

from sandbox.waiting import wait_until

pytestmark = pytest.mark.slow


def test_a_restarted_triggerer_is_not_mistaken_for_the_dead_one_of_the_same_name(fault_airflow):
    triggerer = fault_airflow.triggerers[0]
    newest = "select max(id) from job where hostname = %s"

    def own_job():
        [(job_id,)] = fault_airflow.database(newest, triggerer.name)
        return job_id if fault_airflow.runs_job(triggerer, job_id) else None

    job_id = wait_until(own_job, "the triggerer to start", 300, every=0.5)
    triggerer.kill()
    triggerer.start()
    assert not fault_airflow.runs_job(triggerer, job_id)
    fault_airflow.expire_heartbeat(triggerer)
