from functools import cache, partial, reduce
from itertools import islice

import pytest

from bench.joint import play
from bench.joint_churn import SHAPES, Shape, arrivals, two_sockets, with_intel
from bench.joint_nodes import Agent, KubeletManagers
from closeknit.agent.config import decode_agent_config
from closeknit.allocator import locality
from closeknit.allocator.containers import create_container
from closeknit.allocator.state import NodeState
from closeknit.api.gpu_use import inventory_of
from closeknit.cpupolicy.discovery import read_layout
from closeknit.cpupolicy.locality import is_local
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.topology_aware.policy import TopologyAware
from closeknit.cpupolicy.topology_aware.state import PoolState
from closeknit.gpu import preference
from closeknit.gpu.settings import AllocationPolicy, GpuSettings, LabelSettings
from closeknit.host.discovery.machine import discover_machine
from closeknit.model.devices import PreferredRequest
from closeknit.samples.roots import open_root
from tests.support.placement import GIB, admitted, container, empty_state, placement_of
from tests.support.shared import REPOSITORY


@cache
def machine(*gpu_nodes):
    """Two sockets of two NUMA nodes, each with 8 CPUs and 32 GiB. CPU 0 is reserved."""
    return Shape("small", with_intel(two_sockets(2, 4), *gpu_nodes)).machine


def inventory(state, shares=1):
    return inventory_of(state.layout.machine, GpuSettings(shares=shares), LabelSettings())


def node_of(state, shares=1):
    return NodeState(inventory=inventory(state, shares), policy=TopologyAware(state))


def created(state, *containers):
    """Unlike `admitted`, this knows where the GPUs are."""
    return reduce(create_container, containers, node_of(state)).cpus


def on_node(state, node, cpus, **fields):
    near = [state.layout.machine.numa_nodes[node].cpus]
    return admitted(state, container(f"on{node}", "G", cpus, near=near, **fields))


def choose(state, user, size=1, *, shares=1, policy=AllocationPolicy.BALANCED, busy=(), must=()):
    """Return the numbers of the cards."""
    node = node_of(state, shares)
    (resource,) = node.inventory.resources.values()
    choice = PreferredRequest([id_ for id_ in resource.positions if id_ not in busy], must, size)
    chooser = partial(preference.prefer, policy, resource)
    ids = locality.choose_gpus(node, user, choice, chooser)
    assert len(set(ids)) == size
    assert set(must) <= set(ids) <= set(choice.available)
    return sorted(int(id_.partition("-")[0].removeprefix("card")) for id_ in ids)


def with_card(state, user, card):
    return locality.with_gpus(state.layout, user, [inventory(state).by_card[f"card{card}"]])


@pytest.mark.parametrize("kind", ["G", "B"])
@pytest.mark.parametrize(("full", "card"), [(0, 1), (2, 0)])
def test_the_card_follows_the_free_cpus(kind, full, card):
    state, user = on_node(empty_state(machine(0, 2)), full, 6), container("a", kind, 4)
    assert choose(state, user) == [card]
    state = admitted(state, with_card(state, user, card))
    assert is_local(state, state.placed["a"])
    assert list(placement_of(state, "a").mems) == [2 - full]


def test_the_card_follows_the_free_memory():
    state = on_node(empty_state(machine(0, 2)), 0, 1, memory=30 * GIB)
    assert choose(state, container("a", "G", 2, memory=GIB)) == [0]
    assert choose(state, container("a", "G", 2, memory=8 * GIB)) == [1]


def test_the_card_follows_the_room_in_the_cpu_class():
    root, config = open_root("sample:server"), REPOSITORY / "examples/cpu-classes.yaml"
    settings = decode_agent_config(config.read_bytes(), config.name)[0].cpu_policy
    state = PoolState(read_layout(root, discover_machine(root), settings, config.name))
    fast = {"cpu-class/pod": "fast"}
    state = on_node(state, 0, 16, says=fast)  # all of the socket's high-priority cores
    assert choose(state, container("a", "G", 4, says={"cpu-class/pod": "calm"})) == [0]
    assert choose(state, container("a", "G", 4, says=fast)) == [2]


def test_a_card_that_uproots_nobody_goes_first():
    state = empty_state(machine(0, 2))
    state = admitted(state, with_card(state, container("resident", "B", 5), 0))
    assert choose(state, container("a", "G", 4), shares=2, policy=AllocationPolicy.PACKED) == [1]


@pytest.mark.parametrize(("taken", "card"), [((3, 1), 1), ((1, 3), 0)])
def test_an_unknown_pod_gets_the_card_with_the_most_free_cpus(taken, card):
    state = on_node(on_node(empty_state(machine(0, 2)), 0, taken[0]), 2, taken[1])
    assert choose(state, None) == [card]


@pytest.mark.parametrize(
    ("busy", "size", "cards"),
    [
        ((), 2, [3, 4]),
        (("card4-0",), 2, [0, 1]),
        (("card0-0", "card4-0"), 2, [2, 3]),
        ((), 3, [2, 3, 4]),
        (("card0-0", "card2-0", "card4-0"), 2, [1, 3]),
    ],
)
def test_several_gpus_come_from_one_numa_node_then_one_socket(busy, size, cards):
    state = empty_state(machine(0, 1, 2, 3, 3))
    assert choose(state, container("a", "G", 2), size, busy=busy) == cards


def test_one_gpu_does_not_break_up_a_free_pair():
    state = empty_state(machine(0, 0, 2, 2))
    assert choose(state, container("a", "G", 2), busy=["card2-0"]) == [3]


def test_locality_does_not_give_one_shared_card_twice():
    assert choose(empty_state(machine(0, 2)), container("a", "G", 2), 2, shares=4) == [0, 1]


@pytest.mark.parametrize("kind", ["G", "B"])
def test_others_keep_off_the_cpus_beside_free_gpus_while_there_is_room(kind):
    state = empty_state(machine(1, 2))
    for name in "abc":
        state = created(state, container(name, kind, 6, 6))
    first, second, third = (list(placement_of(state, name).mems) for name in "abc")
    assert sorted([first, second]) == [[0], [3]]
    assert third in ([1], [2])


def test_a_monitor_does_not_make_the_gpus_busy():
    state = empty_state(machine(1, 2))
    state = admitted(state, locality.with_gpus(state.layout, container("m"), inventory(state).gpus))
    for name in "ab":
        state = created(state, container(name, "G", 6))
    assert sorted(list(placement_of(state, name).mems) for name in "ab") == [[0], [3]]


def test_the_cpus_beside_a_busy_gpu_are_for_anyone():
    state = empty_state(machine(0, 1, 2, 3))
    state = admitted(state, with_card(state, container("user", "G", 2), 2))
    state = created(state, container("a", "G", 2))
    assert list(placement_of(state, "a").mems) == [2]


def test_exclusive_cpus_keep_off_busy_gpus_where_some_cpus_are_near_none():
    state = empty_state(machine(1, 2, 3))
    state = admitted(state, with_card(state, container("user", "G", 1), 0))
    placement = placement_of(created(on_node(state, 0, 2), container("a", "G", 2)), "a")
    assert list(placement.mems) == [0]
    assert Why.BESIDE_GPU(pools=("NUMA node #1", "socket #0")) in placement.why


@pytest.mark.parametrize(
    ("policy", "anywhere", "local"),
    [(AllocationPolicy.BALANCED, 0, 2), (AllocationPolicy.PACKED, 1, 3)],
)
def test_locality_outranks_the_policy_which_decides_among_equals(policy, anywhere, local):
    in_use = {1: 3, 2: 1, 3: 2}
    busy = [f"card{card}-{share}" for card, count in in_use.items() for share in range(count)]
    pick = partial(choose, user=container("a", "G", 4), shares=4, policy=policy, busy=busy)
    state = empty_state(machine(0, 0, 2, 2))
    assert pick(state) == [anywhere]
    assert pick(on_node(state, 0, 6)) == [local]
    assert pick(empty_state(machine(2, 2, 0, 0))) == [anywhere]


@pytest.mark.parametrize(
    ("must", "size", "cards"),
    [(["card1-0"], 1, [1]), (["card1-0"], 2, [0, 1]), (["card0-0", "card3-0"], 2, [0, 3])],
)
def test_what_must_be_included_is_even_far_from_the_free_cpus(must, size, cards):
    state = on_node(empty_state(machine(0, 0, 2, 2)), 0, 7)
    assert choose(state, container("a", "G", 4), size, must=must) == cards


@pytest.mark.parametrize(
    ("shape", "seed"), [(SHAPES[1], 3), (SHAPES[-1], 0)], ids=["nvidia", "intel"]
)
def test_under_churn_a_container_is_local_whenever_brute_force_finds_a_way(shape, seed):
    history = list(islice(arrivals(shape, 0.9, seed), 300))

    def misses(node):
        possible = [one for one in play(shape, node, history) if one.could_be_local]
        steered = [one for one in possible if shape.is_intel or one.job.exclusive_cpus]
        assert steered
        return [one.job for one in steered if not one.began_local]

    assert not misses(Agent(shape, seed))
    if shape.is_intel:  # the oracle can object
        assert misses(KubeletManagers(shape, seed))
