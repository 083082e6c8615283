"""Provides a StatsD server on loopback that receives only the provider's metrics."""

import socket
from contextlib import contextmanager, suppress


class Metrics:
    def __init__(self, listener):
        self._listener, self._received = listener, []
        self.settings = {
            "AIRFLOW__METRICS__STATSD_ON": "true",
            "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
            "AIRFLOW__METRICS__STATSD_PORT": str(listener.getsockname()[1]),
            "AIRFLOW__METRICS__STATSD_INFLUXDB_ENABLED": "true",
            "AIRFLOW__METRICS__METRICS_ALLOW_LIST": "^konduktor",
            "AIRFLOW__METRICS__STAT_NAME_HANDLER": "stat_names.shortened",
        }

    def clear(self):
        """Discard the metrics so far. This also drains the socket, which drops datagrams when it is full."""
        self.of("")
        self._received.clear()

    def endings(self, dag_id):
        return [state for state, name, _ in self.of(dag_id) if name == "ended"]

    def of(self, dag_id):
        """Return the state, name and value of each of the DAG's metrics, sorted."""
        with suppress(BlockingIOError):
            while True:
                self._received.append(self._listener.recv(4096, socket.MSG_DONTWAIT).decode())
        found = []
        for line in self._received:
            head, _, value = line.partition("|")[0].rpartition(":")
            name, *pairs = head.split(",")
            if (tags := dict(pair.split("=") for pair in pairs)).get("dag_id") == dag_id:
                found.append((tags["state"], name.removeprefix("airflow.konduktor.job."), float(value)))
        return sorted(found)


@contextmanager
def listening():
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        yield Metrics(listener)
