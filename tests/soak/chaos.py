"""Injects faults into Airflow's workers, triggerers and connection to Kubernetes, in a seeded order."""

import signal
from collections import Counter
from contextlib import suppress

import psutil

from tests.support.proxy import status

# This is how often each fault occurs in one round. A triggerer is slow to start, so its faults are rarer.
FAULTS_PER_ROUND = {
    "kill_worker": 5,
    "terminate_worker": 2,
    "kill_triggerer": 1,
    "restart_triggerer": 1,
    "freeze_triggerer": 1,
    "cut_connections": 3,
    "refuse_all": 2,
    "lose_replies": 2,
    "throttle": 1,
}
PAUSE_SECONDS = (1, 4)
# Airflow waits 30 s before it reassigns a triggerer's work. This is shorter, but still outlasts our lease.
FREEZE_SECONDS = 16
TAKEOVER_SECONDS = 8


class Chaos:
    """Injects faults until `over` is set. `made` counts the faults that found something to break."""

    def __init__(self, airflow, random, over):
        self.made = Counter()
        self._airflow = airflow
        self._proxy = airflow.proxy
        self._random = random
        self._over = over

    @property
    def has_made_each(self):
        return self.made.keys() == FAULTS_PER_ROUND.keys()

    def run(self):
        while True:
            faults = list(Counter(FAULTS_PER_ROUND).elements())
            self._random.shuffle(faults)
            for fault in faults:
                if self._over.wait(self._random.uniform(*PAUSE_SECONDS)):
                    return
                if getattr(self, fault)() is not False:
                    self.made[fault] += 1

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
        self._proxy.cut()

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
        setattr(self._proxy, rule, applies)
        self._proxy.cut()
        self._over.wait(self._random.uniform(1, 8))
        self._proxy.reset()
