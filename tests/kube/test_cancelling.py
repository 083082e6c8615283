"""Tests that no cancellation is lost, since a log would then be read forever while its task waits."""

import asyncio

import pytest

from airflow_provider_konduktor._core.jobs.cache import PODS
from airflow_provider_konduktor._core.kube.credentials import CredentialSource
from airflow_provider_konduktor._core.kube.pod_logs import Cursor, LogSource, read_log
from airflow_provider_konduktor._core.kube.pool import connect
from tests.support.proxy import kubeconfig_for

TURNS = 40
WORK = {
    "request": lambda cluster: cluster.find("Pod", "default", "pod"),
    "watch": lambda cluster: cluster.watch(PODS, "default")._run(),
    "log": lambda cluster: anext(read_log(cluster, LogSource("default", "pod", "main"), Cursor())),
}


@pytest.mark.parametrize("work", WORK)
def test_a_request_watch_or_log_read_ends_at_whichever_loop_iteration_it_is_cancelled(work):
    answered = []

    async def never_send_the_body(reader, writer):
        if await reader.readline():
            writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            answered.append(True)
            await reader.read()
        writer.close()

    async def survives(cluster, turns):
        task = asyncio.ensure_future(WORK[work](cluster))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=5)
        return not task.cancelled()

    async def turns_survived():
        async with (
            await asyncio.start_server(never_send_the_body, "127.0.0.1") as server,
            connect(
                CredentialSource(kube_config=kubeconfig_for(server.sockets[0].getsockname()[1]))
            ) as cluster,
        ):
            # Load the credentials first, since their thread takes any number of loop iterations.
            await cluster.default_namespace()
            return [turns for turns in range(TURNS) if await survives(cluster, turns)]

    assert asyncio.run(turns_survived()) == []
    assert len(answered) > 5, "TURNS is too few to reach the wait for the body"
