"""NUMA nodes that are a GPU's memory go to the containers of that GPU, and to no others."""

import pytest
from msgspec.structs import replace

from closeknit.agent.cpu.pins_format import PinRecord
from closeknit.agent.cpu.unpinning import _unpinned
from closeknit.agent.verifier.comparison import local_share
from closeknit.allocator.observation import compare
from closeknit.cpupolicy.pinning import difference
from closeknit.cpupolicy.topology_aware.policy import TopologyAware
from closeknit.cri.api import ContainerResources
from closeknit.model.devices import DeviceType
from closeknit.model.idset import NodeSet
from closeknit.model.machine import MemoryKind
from closeknit.model.pci import PciDevice
from closeknit.model.runtime import Cgroup, Pinning
from tests.support.admission import machine
from tests.support.placement import (
    GIB,
    admitted,
    container,
    empty_state,
    pinnings,
    placement_of,
    restarted,
    with_devices,
)

ADDRESSES = ("0009:01:00.0", "0019:01:00.0")
OF_GPUS = NodeSet.of([2, 3, 4])


def superchips(owners=ADDRESSES):
    """Nodes 2 and 3 are the memory of two GPUs. Node 4 is the first's too, and is empty."""
    plain = machine(5, cores={0: 4, 1: 4, 2: 0, 3: 0, 4: 0}, gib={0: 8, 1: 8, 2: 96, 3: 96, 4: 0})
    of_gpus = (
        replace(node, memory_kind=MemoryKind.GPU, gpu=owner)
        for node, owner in zip(plain.numa_nodes[2:], (*owners, owners[0]), strict=True)
    )
    devices = tuple(
        PciDevice(address=address, type=DeviceType.GPU, nodes=(f"/dev/gpu{n}",))
        for n, address in enumerate(ADDRESSES)
    )
    return replace(plain, numa_nodes=(*plain.numa_nodes[:2], *of_gpus), devices=devices)


GRACE = superchips()


@pytest.mark.parametrize("gpus", [[], [0]])
@pytest.mark.parametrize(
    "one",
    [
        container("a"),
        container("a", "G", 2),
        container("a", "B", 1, memory_limit=0),
        container("a", "B", 1, memory_limit=64 * GIB),
        container("a", "G", 1, memory=7 * GIB),
        container("a", "G", 1, says={"memory-type": "hbm"}),
        container("a", "G", 1, says={"memory-type": "dram,pmem", "cold-start": "{duration: 5s}"}),
        container("a", "G", 1, may_use_pages=True),
        container("a", "B", 0.1, namespace="kube-system"),
    ],
)
def test_a_container_has_the_memory_of_its_own_gpus_only(one, gpus):
    full = container("full", "G", 1, memory=7 * GIB)
    state = admitted(empty_state(GRACE), full, with_devices(one, GRACE, gpus))
    own = NodeSet.of([2] if gpus else [])
    for now in (state, restarted(state), restarted(state, remembers=False)):
        assert (pinnings(now)["a"].mems & OF_GPUS, pinnings(now)["full"].mems & OF_GPUS) == (
            own,
            NodeSet(),
        )
    assert placement_of(restarted(state), "a").mems == placement_of(state, "a").mems
    placed = state.placed["a"]
    widened = difference(state, pinnings(state)["a"], Pinning(), placed.container.gpus).mems
    assert (widened or pinnings(state)["a"].mems) == NodeSet.of([0, 1]) | own
    now = ContainerResources(Cgroup(), NodeSet(), NodeSet())
    left = _unpinned(GRACE, PinRecord(cpus=True, memory=True), placed, now)
    assert left.mems == NodeSet.of([0, 1]) | own


@pytest.mark.parametrize(
    ("on", "gpus", "is_privileged", "wanted"),
    [
        (GRACE, [], False, "0-1"),
        (GRACE, [0], False, "0-2"),
        (GRACE, [], True, "None"),
        (machine(2), [], False, "None"),
    ],
)
def test_preserved_memory_leaves_out_only_the_gpus_of_others(on, gpus, is_privileged, wanted):
    one = container("a", "G", 1, says={"memory.preserve": "true"}, is_privileged=is_privileged)
    state = admitted(empty_state(on), with_devices(one, on, gpus))
    assert [str(pinnings(now)["a"].mems) for now in (state, restarted(state))] == [wanted] * 2


def test_a_container_that_nobody_has_pinned_is_observed_on_the_memory_of_every_gpu():
    state = admitted(empty_state(GRACE), container("a", "G", 1))
    seen = compare(state, state.placed["a"], Pinning(), None, is_from_kernel=False)
    assert (str(seen.now.mems), seen.enforced.mems & OF_GPUS) == ("0-3", NodeSet())


def test_a_resync_takes_away_the_memory_of_another_gpu():
    one = with_devices(container("a", "G", 2), GRACE, [0])
    state = admitted(empty_state(GRACE), one)
    found = {"a": Pinning(pinnings(state)["a"].cpus, NodeSet.of([0, 3]))}
    for remembered in (state.placed, {}):
        after = TopologyAware(state).resync([one], found, remembered).policy.state
        assert str(pinnings(after)["a"].mems) == "0,2"


@pytest.mark.parametrize(
    ("owners", "wanted"),
    [((None, None), ["0,2-3", "0,2-3"]), ((ADDRESSES[0], None), ["0,2", "0,3"])],
)
def test_memory_of_an_unknown_owner_goes_with_any_gpu_that_may_own_it(owners, wanted):
    unsure = superchips(owners)
    users = [
        replace(with_devices(container(f"c{n}", "G", 1), unsure, [0]), gpus=(f"gpu{n}",))
        for n in (0, 1)
    ]
    found = pinnings(admitted(empty_state(unsure), *users, container("plain")))
    assert [str(found[name].mems) for name in ("c0", "c1", "plain")] == [*wanted, "0-1"]


def test_pages_in_a_gpu_are_not_remote():
    assert local_share(GRACE, GRACE.numa_nodes[0].cpus, {0: 3, 1: 1, 2: 96}) == 0.75
