"""Triggers that start together read their connection once, since each read holds up the supervisor."""

import time

from airflow_provider_konduktor._core.kube.locks import lock_for
from airflow_provider_konduktor._runtime.connection.settings import Settings, aload_settings

_read: dict[str | None, tuple[float, Settings]] = {}


async def settings_since(since: float, conn_id: str | None) -> Settings:
    """From a read that began after `since`, so that no trigger has an older connection than its task had."""
    async with lock_for((settings_since, conn_id)):
        if conn_id not in _read or _read[conn_id][0] <= since:
            _read[conn_id] = time.monotonic(), await aload_settings(conn_id)
        return _read[conn_id][1]
