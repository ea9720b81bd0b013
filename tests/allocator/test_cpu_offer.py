import random
from collections import Counter
from contextlib import suppress
from functools import cache, reduce

import pytest
from msgspec.structs import replace

from bench.joint_churn import Shape, two_sockets, with_intel
from closeknit.allocator.containers import create_container, release, release_pods, synchronize
from closeknit.allocator.cpu_offer import allocate_cpus, free_cpus, offered_cpus, prefer_cpus
from closeknit.allocator.devices import prefer_devices
from closeknit.allocator.promises import (
    TokenWhy,
    hold_tokens,
    is_waiting,
    mismatches,
    settle,
)
from closeknit.allocator.state import NodeState
from closeknit.api.gpu_use import inventory_of
from closeknit.cpupolicy.topology_aware.policy import TopologyAware
from closeknit.gpu.settings import GpuSettings, LabelSettings
from closeknit.model.devices import PreferredRequest
from closeknit.model.errors import NotPlacedError
from closeknit.model.kubelet import Owner
from closeknit.model.tokens import by_numa_node, token_id
from tests.support.placement import container, empty_state

EMPTY = {0: 6, 1: 8, 2: 8, 3: 8}


@cache
def machine(*gpu_nodes):
    """Two sockets of two NUMA nodes, each with 4 cores of 2 threads."""
    return Shape("small", with_intel(two_sockets(2, 4), *gpu_nodes)).machine


def new_node(*gpu_nodes, **settings):
    """The first core is reserved."""
    state = empty_state(machine(*gpu_nodes), **{"reserved": 2000} | settings)
    inventory = inventory_of(state.layout.machine, GpuSettings(), LabelSettings())
    return NodeState(inventory=inventory, policy=TopologyAware(state))


def near(numa):
    return [machine().numa_nodes[numa].cpus]


def created(node, *containers):
    return reduce(create_container, containers, node)


def tokens(**counts):
    """`n1=3` stands for the first three tokens of NUMA node 1."""
    return [token_id(int(key[1:]), n) for key, count in counts.items() for n in range(count)]


def admitted(node, name, pod=None, is_init=False, **counts):
    return allocate_cpus(node, Owner(pod or name, name), tokens(**counts), is_init=is_init)


def held(node):
    return {id_ for one in node.tokens.values() for id_ in one.ids}


def available(node):
    """Return the tokens that the kubelet may give to the next pod."""
    healthy = [one.id for one in offered_cpus(node) if one.healthy]
    assert held(node) <= set(healthy)
    return [id_ for id_ in healthy if id_ not in held(node)]


def free(node):
    counts = by_numa_node(available(node))
    assert counts == +Counter(free_cpus(node))
    return {numa: counts[numa] for numa in EMPTY}


def runs_on(node, name):
    cpus = node.cpus.placed[name].placement.exclusive
    return {one.id: len(one.cpus & cpus) for one in machine().numa_nodes if one.cpus & cpus}


def test_taken_cpus_stay_listed_as_unhealthy():
    node = new_node()
    assert free(node) == EMPTY
    after = created(node, container("a", "G", 5, near=near(2)))
    assert free(after) == EMPTY | {2: 3}
    assert [one.id for one in offered_cpus(after)] == [one.id for one in offered_cpus(node)]
    assert all(list(one.numa) == [int(one.id[4])] for one in offered_cpus(after))
    assert free(release(after, ["a"])) == EMPTY


def test_shared_requests_count():
    node = created(new_node(), container("a", "B", 2.5, 3, near=near(1)))
    assert free(node) == EMPTY | {1: 5}
    assert sum(free(created(node, container("b", "B", 4))).values()) == 30 - 7


@pytest.mark.parametrize(("shared", "beside_gpus"), [(17, {0: 6, 3: 8}), (25, {0: 5, 3: 5})])
def test_a_node_with_a_free_gpu_offers_all_that_it_could_give(shared, beside_gpus):
    node = created(new_node(0, 3), container("a", "B", shared))
    assert free(node) == beside_gpus | {1: 0, 2: 0}
    for numa, count in beside_gpus.items():
        after = created(node, container("b", "G", count, near=near(numa)))
        assert runs_on(after, "b") == {numa: count}


def test_with_full_cores_only_idle_siblings_are_not_offered():
    node = admitted(new_node(full_cores_only=True), "a", n1=3)
    assert free(node) == EMPTY | {1: 4}
    assert free(created(node, container("a", "G", 3))) == EMPTY | {1: 4}
    assert sum(free(created(node, container("b", "B", 0.1))).values()) == 30 - 4 - 2


def test_a_policy_that_does_not_pin_offers_only_what_pods_hold():
    assert not offered_cpus(new_node(pin_cpu=False))
    node = admitted(new_node(pin_cpu=False), "a", n1=2)
    assert [(one.id, one.healthy) for one in offered_cpus(node)] == [
        ("numa1-0", True),
        ("numa1-1", True),
    ]
    assert not node.cpus.placed


@pytest.mark.parametrize("counts", [{2: 5}, {1: 3, 2: 3}, {0: 6, 3: 2}])
def test_a_container_with_only_tokens_goes_where_they_are(counts):
    before = new_node()
    node = admitted(before, "a", **{f"n{numa}": count for numa, count in counts.items()})
    assert is_waiting(node)
    assert offered_cpus(node) == offered_cpus(before)  # so the kubelet's list cannot lag
    node = created(node, container("a", "G", sum(counts.values())))
    assert runs_on(node, "a") == counts
    assert offered_cpus(node) == offered_cpus(before)
    assert list(node.cpus.placed) == ["a"]
    assert not is_waiting(node)
    assert not list(mismatches(node))


def test_a_real_device_outranks_the_tokens():
    node = created(admitted(new_node(), "a", n1=8), container("a", "G", 8, near=near(3)))
    assert runs_on(node, "a") == {3: 8}
    assert free(node) == EMPTY | {3: 0}


def test_cpus_are_spread_over_the_devices_wherever_the_tokens_are():
    spread = container("a", "G", 8, near=near(2) + near(3))
    assert runs_on(created(admitted(new_node(), "a", n3=8), spread), "a") == {2: 4, 3: 4}


def test_a_containers_own_tokens_do_not_keep_it_from_a_gpu():
    node = created(new_node(1, 2), container("other", "G", 4, near=near(1)))
    node = allocate_cpus(node, Owner("", "unknown"), tokens(n2=8))
    (resource,) = node.inventory.offered
    offer = PreferredRequest(sorted(resource.ids), (), 1)
    (gpu,) = node.inventory.gpus_of(prefer_devices(node, resource, offer, None))
    assert gpu.numa_node == 2


def test_promised_cpus_go_to_no_other_pod_and_come_back():
    node = admitted(new_node(), "a", n1=8)
    assert 1 not in runs_on(created(node, container("b", "G", 4, near=near(1))), "b")
    with pytest.raises(NotPlacedError):
        created(node, container("b", "G", 23))
    for after in (hold_tokens(node, {}), release_pods(node, ["a"])):
        assert (free(after), after.cpus.placed) == (EMPTY, {})


def test_promises_outlast_a_resync():
    node, _ = synchronize(admitted(new_node(), "a", n1=8), [], {}, {})
    assert free(node) == EMPTY | {1: 0}
    assert 1 not in runs_on(created(node, container("b", "G", 4, near=near(1))), "b")


def test_an_ended_container_frees_its_cpus_before_the_kubelet_frees_its_tokens():
    node = created(admitted(new_node(), "a", n1=8), container("a", "G", 8))
    node = settle(release(node, ["a"]))
    assert offered_cpus(node) == offered_cpus(new_node())
    assert runs_on(created(node, container("b", "G", 8, near=near(1))), "b") == {1: 8}


@pytest.mark.parametrize(("init", "app"), [(2, 6), (6, 6), (6, 2)])
def test_an_init_container_and_its_successor_share_their_cpus(init, app):
    node = admitted(new_node(), "init", "p", is_init=True, n1=init)
    node = admitted(node, "app", "p", n1=app)
    assert free(node) == EMPTY | {1: 2}
    node = created(node, container("init", "G", init, pod="p"))
    assert (runs_on(node, "init"), free(node)) == ({1: init}, EMPTY | {1: 2})
    node = created(release(node, ["init"]), container("app", "G", app, pod="p"))
    assert (runs_on(node, "app"), free(node)) == ({1: app}, EMPTY | {1: 8 - app})
    restarted = replace(
        node, tokens={owner: replace(one, was_created=False) for owner, one in node.tokens.items()}
    )
    assert free(restarted) == free(node)


def test_an_init_container_without_tokens_borrows_the_promise_of_a_full_node():
    node = admitted(new_node(), "app", "p", n1=8)
    node = created(node, container("other", "G", 22), container("init", "G", 3, pod="p"))
    assert not available(node)
    node = created(release(node, ["init"]), container("app", "G", 8, pod="p"))
    assert runs_on(node, "app") == {1: 8}


@pytest.mark.parametrize(
    ("kind", "cpus", "code"),
    [
        ("G", 2, TokenWhy.CPUS_REQUEST_DIFFERS),
        ("G", 7, TokenWhy.CPUS_REQUEST_DIFFERS),
        ("B", 3, TokenWhy.CPUS_REQUEST_UNUSED),
    ],
)
def test_a_wrong_request_is_named_and_leaves_the_count_true(kind, cpus, code):
    node = created(admitted(new_node(), "a", n1=5), container("a", kind, cpus))
    assert sum(free(node).values()) == 30 - cpus
    ((named, reason),) = mismatches(node)
    assert (named.name, reason.code) == ("a", code)
    assert "asks for 5 of closeknit/cpus" in str(reason)


@pytest.mark.parametrize(
    ("offered", "reused", "size", "wanted"),
    [
        (EMPTY, {}, 7, {1: 7}),
        (EMPTY, {}, 10, {0: 5, 1: 5}),
        (EMPTY, {"n3": 2}, 6, {3: 6}),
        ({2: 8, 3: 8}, {}, 6, {2: 3, 3: 3}),
    ],
)
def test_preferred_tokens(offered, reused, size, wanted):
    ids = tokens(**{f"n{numa}": count for numa, count in offered.items()})
    offer = PreferredRequest(ids, tokens(**reused), size)
    assert by_numa_node(prefer_cpus(new_node(), offer)) == wanted


@pytest.mark.parametrize("full_cores", [False, True])
def test_whatever_is_offered_can_be_had(full_cores):
    draw, node, waiting = random.Random(7), new_node(full_cores_only=full_cores), []
    for number in range(150):
        name, step, size = f"c{number}", draw.random(), draw.randint(1, 6)
        there = [id_ for id_ in available(node) if id_.startswith(f"numa{number % 4}")]
        if step < 0.35 and len(there) >= size:
            node = allocate_cpus(node, Owner(name, name), there[:size])
            waiting.append((name, size, number % 4))
        elif step < 0.55 and waiting:
            name, size, numa = waiting.pop(draw.randrange(len(waiting)))
            node = created(node, container(name, "G", size, near=near(numa)))
            assert runs_on(node, name) == {numa: size}
        elif step < 0.75:
            with suppress(NotPlacedError):
                node = created(node, container(name, draw.choice("GB"), size))
        elif real := [id_ for id_, one in node.cpus.placed.items() if one.container.pod_id]:
            node = release_pods(node, [draw.choice(real)])
        rest = [(numa, count) for numa, count in free(node).items() if count]
        full = created(node, *(container(f"n{n}", "G", c, near=near(n)) for n, c in rest))
        assert [runs_on(full, f"n{n}") for n, _ in rest] == [{n: c} for n, c in rest]
        assert not available(full)
