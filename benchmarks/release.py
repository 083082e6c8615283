"""Measure a canary's share of the requests through a gateway, and how soon an abort ends that."""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from benchmarks.figures import Figure
from tests.support.load import hostname_of, route_for, steady_load
from tests.support.servers import Rollback, Site
from tests.support.serving_cluster import serving_cluster

RUNS = 5
PERCENT = 10
REQUESTS = 1000


def figures() -> Iterator[Figure]:
    errors, delays = [], []
    with (
        tempfile.TemporaryDirectory(prefix="konduktor-bench-") as folder,
        serving_cluster(Path(folder)) as cluster,
        cluster.kube.fresh_namespace() as kube,
    ):
        cluster.add("gateway")
        extra = {"kube_config_path": str(kube.account.kubeconfig), "namespace": kube.namespace}
        with patch.dict(
            os.environ, AIRFLOW_CONN_BENCH=json.dumps({"conn_type": "konduktor", "extra": extra})
        ):
            site = Site(kube, "bench")
            serving = {"min_replicas": 2, "drain_seconds": 10, "route": route_for(kube)}
            site.deploy("stable", serving=serving)
            with steady_load(cluster, hostname_of(kube)) as load:
                for version in map(str, range(RUNS)):
                    site.deploy(version, serving=serving, canary=PERCENT)
                    load.wait_for(version)
                    errors.append(abs(100 * load.next(REQUESTS)[version] / REQUESTS - PERCENT))
                    began = time.time()
                    Rollback(site.conn_id).run()
                    load.wait_for_only("stable", REQUESTS)
                    last = max(sent_at for sent_at, answer in load.answers if answer == version)
                    delays.append(max(last - began, 0))
    yield Figure(f"The distance of a canary's share from its weight of {PERCENT}%", "points", errors, goal=2)
    yield Figure("From the start of a rollback until the canary's last request", "s", delays, goal=5)
