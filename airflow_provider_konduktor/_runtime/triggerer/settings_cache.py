"""Let triggers that start together share one read of their connection.

Each read is a request that holds up the triggerer's supervisor.
"""

import time

from airflow_provider_konduktor._core.kube.locks import lock_for
from airflow_provider_konduktor._runtime.connection.settings import Settings, aload_settings

_cache: dict[str | None, tuple[float, Settings]] = {}


async def settings_since(since: float, conn_id: str | None) -> Settings:
    """Return the connection's settings, from a read that began after the monotonic time `since`.

    A trigger thus never has an older version of the connection than its task had.
    """
    async with lock_for((settings_since, conn_id)):
        if conn_id not in _cache or _cache[conn_id][0] <= since:
            _cache[conn_id] = time.monotonic(), await aload_settings(conn_id)
        return _cache[conn_id][1]
