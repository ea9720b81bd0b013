"""Pods come and go under the agent while everything around it fails. `make soak` runs for long."""

import os
import random
import time
from contextlib import ExitStack

import pytest

from tests.cluster.harness.waiting import wait_for
from tests.cluster.soak.faults import FAIL_NO_POD, FAULTS
from tests.cluster.soak.invariants import Invariants
from tests.cluster.soak.pods import PROBES, Pods
from tests.cluster.soak.stage import CLOSEKNIT, CPUS, GATES, ORIGINAL_KHZ, Stage

MINUTES = float(os.environ.get("CLOSEKNIT_SOAK_MINUTES") or 0)
SEED = int(os.environ.get("CLOSEKNIT_SOAK_SEED") or (random.randrange(10**6) if MINUTES else 1))
# The kubelet may leave a pod alone for 90 s. After several kills of the API server, the controller
# that makes claims has been seen to wait for over two minutes.
RECOVERY_SECONDS = 300
GROWTH = {"KiB": 2048, "descriptors": 3, "threads": 3}  # in the warm-up, and again after it


class Soak:
    def __init__(self, stage):
        self.stage, self.chance = stage, random.Random(SEED)
        self.pods, self.invariants = Pods(stage.lab, self.chance), Invariants(stage)
        self.rounds = 0

    def half(self, kill):
        """Every fault once, two at a time, and then any. Return the footprint after each stage."""
        end = time.monotonic() + 60 * MINUTES / 2
        shuffled = self.chance.sample(FAULTS, len(FAULTS))
        for at in range(0, len(shuffled), 2):
            self.round(shuffled[at : at + 2], kill)
        warm = self.stage.footprint()
        while time.monotonic() < end:
            self.round(self.chance.sample(FAULTS, self.chance.randint(1, 2)), kill)
        return warm, self.stage.footprint()

    def round(self, faults, kill):
        started, faults = time.monotonic(), sorted(faults, key=FAULTS.index)
        names = [fault.__name__ for fault in faults] + ["agent_is_killed"] * kill
        print(f"Round {self.rounds}: {', '.join(names)}", end=" ", flush=True)
        self.invariants.may_lose_state = kill and any("state_dirs" in name for name in names)
        earlier = set(self.pods.names)
        self.churn()
        with ExitStack() as lasting:
            for fault in faults:
                lasting.enter_context(fault(self.stage, self.chance))
            self.churn()
            if kill:
                self.stage.kill_agent()
                self.churn()
                self.stage.start_agent()
                self.churn()
        self.recover()
        if not kill and set(faults) <= FAIL_NO_POD:
            failed = self.invariants.failed_pods()
            assert failed.keys() <= earlier, failed
        self.probe()
        self.rounds += 1
        print(f"({time.monotonic() - started:.0f} s, {self.stage.footprint()})")

    def churn(self):
        self.pods.churn()
        time.sleep(self.chance.uniform(0, 1.5))  # so that what follows meets any stage of a start

    def recover(self):
        def look():
            broken = self.invariants.broken()
            self.pods.delete(*set(self.invariants.losers) & set(self.pods.names))  # as advised
            self.pods.hurry([one for one in self.invariants.unprepared if one in self.pods.names])
            return broken

        wait_for("recovery", look, lambda broken: not broken, RECOVERY_SECONDS)

    def probe(self):
        """A new pod is served in full, from its first moment.

        After a restart of the API server, the scheduler may still have an old ResourceSlice.
        The agent then refuses the claim, and `recover` deletes its pod.
        """

        def new_pod():
            (name,) = self.pods.create(PROBES[self.rounds % 2])
            self.recover()
            return name

        name = wait_for("a pod that stays", new_pod, lambda one: one in self.pods.names, 120)
        assert name in self.invariants.running, self.stage.lab.get("pod", name)["status"]
        assert len(self.invariants.running[name].history[0]) == 2
        self.pods.delete(name)


@pytest.fixture
def gates():
    return GATES


@pytest.fixture
def stage(lab, tmp_path):
    stage = Stage(lab, tmp_path)
    yield stage
    stage.close()


@pytest.mark.timeout(60 * MINUTES + 900)
def test_the_agent_outlasts_every_fault(lab, stage):
    print(f"Seed {SEED}")
    soak = Soak(stage)
    soak.round([], kill=False)
    fresh = stage.footprint()
    warm, worn = soak.half(kill=False)  # a fault's first time loads code, and fills caches
    soak.half(kill=True)
    soak.pods.delete(*soak.pods.names)
    soak.recover()
    assert not soak.invariants.running
    assert soak.invariants.followed >= soak.rounds, "too few pods ran to show anything"
    assert stage.agent.stop() == 0
    assert stage.node.spawn("restore", CLOSEKNIT, "restore").process.wait() == 0
    assert stage.max_khz() == [ORIGINAL_KHZ] * len(CPUS)
    assert not [daemon.name for daemon in lab.daemons if "Traceback" in daemon.log()]
    print(f"{soak.rounds} rounds, {soak.pods.created} pods; the agent: {fresh}, {warm}, {worn}")
    for before, after in ((fresh, warm), (warm, worn)):
        assert all(after[what] - before[what] <= most for what, most in GROWTH.items())
