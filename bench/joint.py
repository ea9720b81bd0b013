"""How often a GPU container is local: GPUs and CPUs chosen together, and chosen apart."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from bench.joint_churn import RESERVED, SHAPES, Arrival, Shape, arrivals
from bench.joint_oracle import Oracle, scattered_by_best_fit
from bench.report import Figure, Table, Target
from closeknit.gpu import allocation
from closeknit.gpu.labels import LabelSettings
from closeknit.gpu.settings import GpuSettings
from closeknit.gpu.settings import Policy as GpuPolicy
from closeknit.model.devices import Choice
from closeknit.model.idset import CpuSet
from closeknit.model.policy import PolicySettings
from closeknit.model.workload import NotPlacedError
from closeknit.placement import decide, joint
from closeknit.placement.ledger import Ledger
from closeknit.placement.policy import Policy
from closeknit.queries.gpu_use import stock_of

LOADS = (0.7, 0.9)
SEEDS, ARRIVALS = (1, 2, 3), 1000


@dataclass
class Tally:
    with_gpus: int = 0
    could: int = 0  # of those: a local placement existed
    did: int = 0  # of those that could
    far: int = 0  # not local on arrival or at any time after it, or refused
    scattered: int = 0  # of those: too few cards were free on any one NUMA node
    refused: int = 0  # with or without GPUs


class Node:
    def __init__(self, shape: Shape) -> None:
        machine = shape.machine()
        settings = GpuSettings(shares=shape.shares, policy=GpuPolicy.BALANCED)
        self.policy = policy = Policy(machine, PolicySettings(reserved=RESERVED))
        self.stock = stock_of(machine, settings, LabelSettings())
        (self.resource,) = self.stock.resources.values()
        pools = {pool.name: CpuSet(pool.cpus) for pool in policy.pools}
        self.oracle = Oracle(machine, policy.reserved, pools)

    def play(self, trace: Iterable[Arrival], tally: Tally, *, together: bool) -> None:
        ledger, oracle = Ledger(self.policy), self.oracle
        sites = joint.sites_of(self.policy, self.stock) if together else ()
        held: dict[str, list[str]] = {}
        local: set[str] = set()
        for arrival in trace:
            workload, ids, could = arrival.workload, [], False
            ledger = decide.release(ledger, arrival.after)
            held = {name: held[name] for name in held if name in ledger.placed}
            local.intersection_update(held)
            if arrival.gpus:
                busy = {id_ for own in held.values() for id_ in own}
                free = [id_ for id_ in self.resource.positions if id_ not in busy]
                cards = {id_.rpartition("-")[0] for id_ in free}
                could = oracle.could_be_local(ledger.placed.values(), workload, cards, arrival.gpus)
                tally.scattered += not oracle.homes(cards, arrival.gpus)
                ids = self._choose(ledger, arrival, free, together)
                gpus = filter(None, map(self.stock.gpu_of, ids))
                workload = joint.with_gpus(self.policy, workload, gpus)
            try:
                ledger = decide.admit(ledger, workload, sites)
            except NotPlacedError:
                tally.refused += 1
            if ids:
                held[workload.id] = ids
                local.add(workload.id)
            far = {
                n for n in local if n not in ledger.placed or not oracle.is_local(ledger.placed[n])
            }
            local -= far
            tally.with_gpus += bool(ids)
            tally.could += could
            tally.did += could and workload.id in local
            tally.far += len(far)

    def _choose(
        self, ledger: Ledger, arrival: Arrival, free: list[str], together: bool
    ) -> list[str]:
        choice = Choice(free, (), arrival.gpus)
        balanced = partial(allocation.prefer, GpuPolicy.BALANCED, self.resource)
        if together:
            return joint.choose_gpus(ledger, self.stock, arrival.workload, choice, balanced)
        return balanced(choice)


def run(quick: bool) -> Iterator[Table]:
    seeds, count = (SEEDS[:1], 300) if quick else (SEEDS, ARRIVALS)
    print("Measuring joint placement ...", file=sys.stderr)
    for shape in SHAPES:
        node, figures = Node(shape), []
        for load in LOADS:
            together, apart, loads, floor = Tally(), Tally(), [], 0
            for seed in seeds:
                trace = list(islice(arrivals(shape, load, seed), count))
                node.play(trace, together, together=True)
                node.play(trace, apart, together=False)
                loads += [arrival.load for arrival in trace]
                if shape.shares == 1:
                    floor += scattered_by_best_fit(shape.gpu_nodes, trace)
            figures += _figures(f"{load:.0%} load", together, apart, sum(loads) / len(loads))
            if shape.shares == 1:
                name = f"{load:.0%} load: not local even with endless CPUs"
                figures.append(Figure(name, 100 * floor / together.with_gpus, "%"))
        title = f"joint placement, {shape.name} ({len(seeds)} x {count:,} arrivals at each load)"
        yield Table(title, "chosen apart", figures)


def _figures(load: str, together: Tally, apart: Tally, mean: float) -> list[Figure]:
    far, far_apart = (100 * one.far / one.with_gpus for one in (together, apart))
    did, did_apart = (100 * one.did / one.could for one in (together, apart))
    split, split_apart = (100 * one.scattered / one.with_gpus for one in (together, apart))
    return [
        Figure(f"{load}: CPUs requested, mean", 100 * mean, "%"),
        Figure(f"{load}: GPU containers", together.with_gpus, "", None, apart.with_gpus),
        Figure(f"{load}: local where possible", did, "%", Target(100, at_least=True), did_apart),
        Figure(f"{load}: ever not local", far, "%", Target(far_apart / 2), far_apart),
        Figure(f"{load}: no free set of GPUs on one node", split, "%", None, split_apart),
        Figure(f"{load}: containers refused", together.refused, "", None, apart.refused),
    ]
