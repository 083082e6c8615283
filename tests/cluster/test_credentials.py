import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_provider_konduktor import ClusterError
from airflow_provider_konduktor.cluster import credentials


def test_a_source_that_hangs_takes_none_of_the_threads_on_which_a_triggerer_fires(monkeypatch):
    async def scenario():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        try:
            with pytest.raises(ClusterError, match="gave no token"):
                await credentials.Credentials(credentials.Access(managed=never.wait)).get()
            async with asyncio.timeout(60):
                return await asyncio.to_thread(never.is_set)
        finally:
            never.set()

    never = threading.Event()
    monkeypatch.setattr(credentials, "PLUGIN_SECONDS", 0.1)
    assert asyncio.run(scenario()) is False
