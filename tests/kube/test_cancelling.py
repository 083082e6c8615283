"""A cancellation that is lost leaves a log being read for ever, and its task waiting for that."""

import asyncio

import pytest

from airflow_provider_konduktor._core.jobs.watch.cache import PODS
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
def test_it_ends_at_whichever_turn_of_the_loop_it_is_cancelled(work):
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
            await cluster.default_namespace()  # The login runs in a thread, where turns do not count.
            return [turns for turns in range(TURNS) if await survives(cluster, turns)]

    assert asyncio.run(turns_survived()) == []
    assert len(answered) > 5, "TURNS is too few to reach the wait for the body"
