"""Injects faults into Airflow's workers, triggerers and connection to Kubernetes, in a seeded order."""

import signal
from collections import Counter
from contextlib import suppress
from typing import ClassVar

import psutil

from tests.support.proxy import status

# Airflow waits 30 s before it reassigns a triggerer's work. This is shorter, but still outlasts our lease.
FREEZE_SECONDS = 16
TAKEOVER_SECONDS = 8


class Chaos:
    """Injects faults until `over` is set. `made` counts the faults that found something to break.

    Each fault is a method, and `faults_per_round` says how often it occurs in one round.
    """

    faults_per_round: ClassVar = Counter()
    pause_seconds = (3, 9)

    def __init__(self, random, over):
        self.made = Counter()
        self._random = random
        self._over = over

    @property
    def has_made_each(self):
        return self.made.keys() == self.faults_per_round.keys()

    def run(self):
        while True:
            faults = list(self.faults_per_round.elements())
            self._random.shuffle(faults)
            for fault in faults:
                if self._over.wait(self._random.uniform(*self.pause_seconds)):
                    return
                if getattr(self, fault)() is not False:
                    self.made[fault] += 1


class AirflowChaos(Chaos):
    # A triggerer is slow to start, so its faults are rarer.
    faults_per_round: ClassVar = Counter(
        kill_worker=5,
        terminate_worker=2,
        kill_triggerer=1,
        restart_triggerer=1,
        freeze_triggerer=1,
        cut_connections=3,
        refuse_all=2,
        lose_replies=2,
        throttle=1,
    )

    def __init__(self, airflow, other_proxy, random, over):
        super().__init__(random, over)
        self._airflow = airflow
        # The other cluster has fewer jobs, and gets a third of the faults.
        self._proxies = [airflow.proxy, airflow.proxy, other_proxy]

    def kill_worker(self, number=signal.SIGKILL):
        if not (workers := self._airflow.workers()):
            return False
        with suppress(psutil.NoSuchProcess):
            return self._random.choice(workers).send_signal(number)
        return False

    def terminate_worker(self):
        return self.kill_worker(signal.SIGTERM)

    def kill_triggerer(self):
        return self._to_a_triggerer(self._airflow.crash)

    def restart_triggerer(self):
        return self._to_a_triggerer(lambda triggerer: triggerer.stop())

    def freeze_triggerer(self):
        def freeze(triggerer):
            self._airflow.freeze(triggerer)
            self._over.wait(FREEZE_SECONDS)
            self._airflow.expire_heartbeat(triggerer)
            self._over.wait(TAKEOVER_SECONDS)
            triggerer.signal_all(signal.SIGCONT)

        return self._to_a_triggerer(freeze)

    def cut_connections(self):
        self._random.choice(self._proxies).cut()

    def refuse_all(self):
        self._for_a_while("refuse", lambda request: True)

    def lose_replies(self):
        self._for_a_while("lose_reply", lambda request: request.method != "GET")

    def throttle(self):
        self._for_a_while("answer", lambda request: status(429, "slow down", **{"Retry-After": "1"}))

    def _to_a_triggerer(self, harm):
        if not (busy := self._airflow.busy_triggerers()):
            return False
        harm(triggerer := self._random.choice(busy))
        return triggerer.start()

    def _for_a_while(self, rule, applies):
        proxy = self._random.choice(self._proxies)
        setattr(proxy, rule, applies)
        proxy.cut()
        self._over.wait(self._random.uniform(1, 8))
        proxy.reset()
