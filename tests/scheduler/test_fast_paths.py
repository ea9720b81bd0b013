"""Wherever a fast path answers, the full models agree, and so does a simulated node."""

import random
from collections import Counter
from contextlib import suppress

import pytest
from msgspec.structs import replace

from bench.scheduler_cluster import (
    GPU,
    NIC,
    STRICT,
    container,
    draw_pod,
    machine,
    managed,
    node_setup,
    renamed,
)
from bench.simulated_node import SimulatedNode
from closeknit.admission.verdict import Verdict
from closeknit.allocator.arrival import State
from closeknit.allocator.state import NodeState
from closeknit.cpupolicy.settings import PolicySettings
from closeknit.gpu.card_labels import read_labels
from closeknit.gpu.fractions.allocation import MILLICORES, TILES
from closeknit.model.idset import CpuSet
from closeknit.model.kubelet import KubeletSettings, Scope, TopologyPolicy
from closeknit.model.plugin_devices import PluginDevices
from closeknit.model.pod import Pod, Role
from closeknit.report.node import NodeSetup
from closeknit.report.node_report import decode_setup, decode_usage
from closeknit.scheduler.arrival import arrive, state_of
from closeknit.scheduler.cache import NodeCache
from closeknit.scheduler.fit import NoRoomError
from closeknit.scheduler.node_class import NodeClass
from closeknit.scheduler.prefilter import PreFilter
from closeknit.scheduler.summary import summary_of
from tests.support.sharing import draw_constraints, tas


def odd_setup(draw: random.Random) -> NodeSetup:
    hardware = draw.choice([machine(1, 6, (0, 0, 1)), machine(2, 4, (0, 1, 1, 3))])
    policy, fractions = draw.choice(list(TopologyPolicy)), draw.random() < 0.5
    kubelet = managed(
        policy, draw.choice(list(Scope)), memory=draw.random() < 0.5, full_cores=draw.random() < 0.2
    )
    if draw.random() < 0.6:
        setup = node_setup(hardware, kubelet, fractions=fractions)
    else:
        if draw.random() < 0.2:
            hardware = replace(hardware, isolated_cpus=CpuSet.of([4, 5]))
        cores = draw.random()
        ours = PolicySettings(reserved=1000 * (0.2 < cores < 0.7), full_cores_only=cores < 0.4)
        ours = replace(ours, pin_cpu=draw.random() < 0.85, pin_memory=draw.random() < 0.85)
        kubelet = KubeletSettings(policy=draw.choice([policy, TopologyPolicy.NONE]))
        setup = node_setup(hardware, kubelet, ours, fractions=fractions)
    assert setup.gpu
    return replace(setup, gpu=replace(setup.gpu, distinct=draw.random() < 0.2))


def following(setup: NodeSetup) -> NodeSetup:
    """The node's CPU policy follows the NICs."""
    nics = PluginDevices.of(setup.machine, {NIC: setup.devices[NIC]})
    return replace(setup, plugin_devices=nics.devices)


def odd_pod(draw: random.Random) -> Pod:
    if draw.random() < 0.3:
        return replace(draw_pod(draw, aligned=True), annotations=draw.choice([{}, STRICT]))
    roles = [draw.choice([Role.INIT, Role.INIT, Role.SIDECAR]) for _ in range(draw.randrange(3))]
    guaranteed, containers = draw.random() < 0.8, []
    for at, role in enumerate(roles + [Role.APP] * draw.choice((1, 1, 2))):
        devices = draw.choice(
            [
                *[dict[str, int]()] * 6,
                {NIC: draw.choice((0, 1, 1, 2, 3, 5))},
                {GPU: draw.choice((1, 2, 3))},
                {GPU: draw.choice((1, 1, 2)), MILLICORES: draw.choice((300, 601, 1001))},
                {GPU: draw.choice((1, 2)), TILES: draw.choice((1, 2, 3)), NIC: 1},
            ]
        )
        millicores = draw.choice((100, 500, 1000, 1500, 2000, 2000, 3000, 4000, 6000, 10000))
        mib = draw.choice((1, 1, 2, 4, 8, 14, 20, 40)) << 10
        containers.append(
            container(f"c{at}", millicores, mib, devices, role=role, guaranteed=guaranteed)
        )
    if draw.random() < 0.15:
        containers = [
            replace(one, limits=containers[0].limits, requests=containers[0].requests)
            for one in containers
        ]
    annotations = STRICT if draw.random() < 0.2 else {}
    return renamed(draw, Pod(name="", containers=tuple(containers), annotations=annotations))


def as_reported(node: SimulatedNode) -> tuple[NodeClass, State]:
    node_class = NodeClass(decode_setup(node.setup, ""), "")
    return node_class, state_of(node_class, decode_usage(node.usage_text, ""))


def held_by(node: NodeState) -> object:
    """Who has which GPUs, tiles, CPUs and memory nodes."""
    placed = node.cpus.placed.values() if node.policy else ()
    return (
        {one.container.title: replace(one.placement, why=(), warnings=()) for one in placed},
        {key: one.shares for key, one in node.devices.items()},
    )


def compare(seed: int, make_setup=odd_setup, make_pod=odd_pod) -> Counter[Verdict | None]:
    draw, answers = random.Random(seed), Counter[Verdict | None]()
    node = SimulatedNode(make_setup(draw))
    for _ in range(25):
        pod, (node_class, state) = make_pod(draw), as_reported(node)
        prefilter, summary = PreFilter(node_class, pod), summary_of(node_class, state)
        full, after = arrive(node_class, state, pod)
        if quick := prefilter.fit(summary):
            assert quick.verdict is full.verdict, (seed, pod)
            # Where several containers lack room, either may be named.
            assert quick == full or (prefilter.needs_agent and len(pod.containers) > 1), (seed, pod)
        if not prefilter.needs_agent:
            assert arrive(node_class, State(summary.assignments), pod)[0] == full, (seed, pod)
        assert 1 <= prefilter.score(summary) <= 10
        answers[quick.verdict if quick else None] += 1
        started = node.start(pod)
        assert full.verdict is not (Verdict.REFUSED if started else Verdict.ADMITTED), (seed, pod)
        if started and (node_class.layout or node_class.fractions) and not after.guessed:
            assert held_by(after.node) == held_by(node.state), (seed, pod)
        if not started and node.pods and draw.random() < 0.4:
            node.stop(draw.choice(list(node.pods)))
    return answers


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_fast_paths_agree_with_the_models(first: int) -> None:
    answers = sum(map(compare, range(first, first + 10)), Counter[Verdict | None]())
    assert min(answers[Verdict.ADMITTED], answers[Verdict.REFUSED]) > 25


@pytest.mark.parametrize("policy", TopologyPolicy)
def test_fast_paths_agree_where_other_plugins_devices_are_followed(policy: TopologyPolicy) -> None:
    def setup(draw: random.Random) -> NodeSetup:
        hardware = draw.choice([machine(1, 6, (0, 0, 1)), machine(2, 4, (0, 1, 1, 3))])
        kubelet = KubeletSettings(policy=policy, scope=draw.choice(list(Scope)))
        return following(node_setup(hardware, kubelet, PolicySettings(reserved=1000)))

    answers = sum((compare(seed, setup) for seed in range(3)), Counter[Verdict | None]())
    assert min(answers[Verdict.ADMITTED], answers[Verdict.REFUSED]) > 5


def labelled_setup(draw: random.Random) -> NodeSetup:
    setup = odd_setup(draw)
    texts = f"prefer-gpu=card{draw.randrange(3)}", f"tile-disable-card{draw.randrange(3)}_gt0=x"
    return replace(setup, gpu_labels=read_labels(tas(*texts), {}, with_fractions=True)[0])


def constrained_pod(draw: random.Random) -> Pod:
    pod = odd_pod(draw)
    return replace(pod, annotations={**pod.annotations, **draw_constraints(draw, pod)})


def test_fast_paths_agree_under_the_labels_and_annotations_of_gas() -> None:
    runs = (compare(seed, labelled_setup, constrained_pod) for seed in range(10))
    answers = sum(runs, Counter[Verdict | None]())
    assert min(answers[Verdict.ADMITTED], answers[Verdict.REFUSED], answers[None]) > 25


def test_the_report_says_enough_to_predict_a_moved_containers_return() -> None:
    """In this history, the end of an init container lets another go back to its socket."""
    assert compare(113, labelled_setup, constrained_pod)[Verdict.ADMITTED]


@pytest.mark.parametrize("full_cores", [False, True])
def test_the_fast_path_for_strict_hints_agrees(full_cores: bool) -> None:
    draw, answers = random.Random(1), Counter[Verdict]()
    ours = PolicySettings(reserved=1000, full_cores_only=full_cores)
    node = SimulatedNode(node_setup(machine(2, 6, (0, 1, 1, 3)), policy=ours, fractions=True))
    for _ in range(120):
        pod = replace(draw_pod(draw, aligned=True), annotations=STRICT)
        node_class, state = as_reported(node)
        if quick := PreFilter(node_class, pod).fit(summary_of(node_class, state)):
            assert quick.verdict is arrive(node_class, state, pod)[0].verdict, pod
            answers[quick.verdict] += 1
        if not node.start(draw.choice([pod, odd_pod(draw)])) and node.pods and draw.random() < 0.7:
            node.stop(draw.choice(list(node.pods)))
    assert min(answers[Verdict.ADMITTED], answers[Verdict.REFUSED]) > 10


def strict_pod(draw: random.Random) -> Pod:
    """One container has GPUs, and exclusive CPUs, shared CPUs or both."""
    guaranteed = draw.random() < 0.6
    gpus = {GPU: draw.choice((1, 1, 1, 2))} | draw.choice([{}, {}, {MILLICORES: 600}, {NIC: 1}])
    millicores = draw.choice((0, 100, 1000, 1500, 2000, 2500, 4000, 5500, 9000))
    mib = draw.choice((1, 1, 4, 16, 30, 50)) << 10
    containers = [container("main", millicores, mib, gpus, guaranteed=guaranteed)]
    while draw.random() < 0.35:
        role, millicores = draw.choice(list(Role)), draw.choice((100, 700, 1500, 2000, 3500))
        mib, name = draw.choice((1, 4, 20)) << 10, f"c{len(containers)}"
        other = container(name, millicores, mib, role=role, guaranteed=guaranteed)
        containers.insert(len(containers) if role is Role.APP else 0, other)
    return renamed(draw, Pod(name="", containers=tuple(containers), annotations=STRICT))


@pytest.mark.parametrize("full_cores", [False, True])
def test_the_fast_path_for_strict_hints_agrees_on_shared_cpus(full_cores: bool) -> None:
    answers = Counter[Verdict]()
    for draw in map(random.Random, range(6)):
        ours = PolicySettings(reserved=draw.choice((0, 1000, 2000)), full_cores_only=full_cores)
        hardware = draw.choice([machine(2, 4, (0, 1, 1, 3)), machine(1, 6, (0, 0, 1, 1))])
        node = SimulatedNode(node_setup(hardware, policy=ours, fractions=draw.random() < 0.5))
        for _ in range(12):
            node_class, state = as_reported(node)
            for pod in (strict_pod(draw) for _ in range(4)):
                if quick := PreFilter(node_class, pod).fit(summary_of(node_class, state)):
                    assert quick.verdict is arrive(node_class, state, pod)[0].verdict, pod
                    answers[quick.verdict] += 1
            if not node.start(draw.choice([pod, draw_pod(draw), odd_pod(draw)])) and node.pods:
                node.stop(draw.choice(list(node.pods)))
    assert min(answers[Verdict.ADMITTED], answers[Verdict.REFUSED]) > 30


def burst(seed: int) -> int:
    """Bind, delete and report at random. Return how many unreported pods were compared."""
    draw, compared = random.Random(seed), 0
    setup = odd_setup(draw)
    node = SimulatedNode(following(setup) if setup.cpu_policy and seed % 2 else setup)
    cache, bound = NodeCache(lambda: 1), dict[str, Pod]()
    cache.set_report("a", node.setup, usage := node.usage_text)
    for now in range(16):
        with suppress(NoRoomError):
            pod = odd_pod(draw)
            pod = replace(pod, annotations={**pod.annotations, **cache.reserve(pod, "a", 0)})
            cache.put_pod("a", bound.setdefault(pod.uid, pod), 0, bound_at=now)
            node.start(pod)
        if bound and draw.random() < 0.2:
            cache.drop_pod(uid := bound.pop(draw.choice(list(bound))).uid)
            if uid in node.pods:
                node.stop(uid)
        if draw.random() < 0.15:
            cache.set_report("a", node.setup, usage := node.usage_text)
        restarted = NodeCache(lambda: 1)
        restarted.set_report("a", node.setup, usage)
        for pod in bound.values():
            restarted.put_pod("a", pod, 0)
        kept, fresh = (one.node("a").state(one.node("a").report) for one in (cache, restarted))
        assert (kept.assignments, kept.guessed) == (fresh.assignments, fresh.guessed), seed
        assert held_by(kept.node) == held_by(fresh.node), seed
        compared += len(cache.unreported("a"))
    return compared


def test_the_state_that_is_kept_in_a_burst_is_that_of_a_replay_from_the_report() -> None:
    assert sum(map(burst, range(16))) > 200
