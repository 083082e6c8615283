"""Sends a steady stream of requests through the gateway, and checks what a release has left."""

import threading
import time
from collections import Counter
from contextlib import contextmanager

import httpx

from airflow_provider_konduktor._core.serving.dependents import possible_secrets
from airflow_provider_konduktor._core.serving.history import RolloutHistory
from sandbox.waiting import wait_until

GATEWAY = "gateway/public"


def route_for(kube):
    return {"gateway": GATEWAY, "hostnames": [hostname_of(kube)]}


def hostname_of(kube):
    return f"{kube.namespace}.models.test"


def get_page(client):
    return client.get("/").raise_for_status().text.strip()


class Load:
    """Holds the time and the answer of each request. A request that failed has its error in `errors`."""

    def __init__(self):
        self.answers, self.errors = [], []

    def next(self, count, seconds=300):
        """Wait for `count` more answers, and return how often each came."""
        start = len(self.answers)
        wait_until(lambda: self.errors or len(self.answers) >= start + count, f"{count} answers", seconds)
        assert self.errors == []
        return Counter(answer for _, answer in self.answers[start : start + count])

    def wait_for(self, answer):
        start = len(self.answers)
        wait_until(
            lambda: any(each == answer for _, each in self.answers[start:]), f"the answer {answer}", 300
        )

    def wait_for_only(self, answer, count=50):
        wait_until(lambda: self.next(count).keys() == {answer}, f"only the answer {answer}", 300)


@contextmanager
def steady_load(cluster, hostname, ask=get_page, pause=0.01, clients=2):
    """Yield a `Load` once a request has succeeded, and assert at the end that none has failed since."""
    load, done = Load(), threading.Event()

    def answers(client):
        try:
            return ask(client)
        except httpx.HTTPError:
            return None

    def send():
        with cluster.client(hostname, timeout=120) as client:
            while not done.wait(pause):
                sent_at = time.time()
                try:
                    load.answers.append((sent_at, ask(client)))
                except httpx.HTTPError as error:
                    load.errors.append((time.strftime("%X"), repr(error)[:120]))

    with cluster.client(hostname, timeout=120) as client:
        wait_until(lambda: answers(client), "the first answer", 120)
    threads = [threading.Thread(target=send, daemon=True) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield load
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert load.errors == []


def backends(kube):
    [route] = kube.get("httproutes")
    return {each["name"]: each["weight"] for each in route["spec"]["rules"][0]["backendRefs"]}


def assert_one_stable_version(site, version):
    """Assert that only this version's pods run, and that no object is left over."""
    wait_until(lambda: site.pod_names() == site.pods_of(version) != [], f"only pods of {version}")
    history = RolloutHistory.of(site.deployment())
    assert (history.new, history.open_canary) == (None, None)
    assert history.good.metadata == {"version": version}
    assert backends(site.kube) == {"web": 100}
    kept = sorted(history.secrets)
    # The next rollout deletes these, and a task that was killed may not have.
    later = {*history.trash, *(name for each in history.preparing for name in possible_secrets("web", each))}
    # The garbage collector deletes what a task that was killed had not deleted yet.
    wait_until(lambda: site.kube.names("services") == ["web"], "the canary's Service to go")
    wait_until(lambda: set(site.kube.names("secrets")) <= {*kept, *later}, "other Secrets to go")
    assert set(kept) <= set(site.kube.names("secrets"))
