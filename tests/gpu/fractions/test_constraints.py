"""gas-allow, gas-deny, gas-same-gpu and gas-allocate-single-numa, through the whole allocator."""

import pytest
from msgspec.structs import replace

from closeknit.allocator.devices import allocate_devices, prefer_devices
from closeknit.allocator.pods import KubeletDevices, PodRefusedError, admit_pod
from closeknit.allocator.state import NodeState
from closeknit.gpu.card_labels import read_labels
from closeknit.gpu.fractions.annotations import make_request
from closeknit.gpu.fractions.reasons import GpuWhy
from closeknit.gpu.settings import AllocationPolicy
from closeknit.model.devices import PreferredRequest
from closeknit.model.pod import Role
from tests.support.gpu_claims import by_plugin
from tests.support.sharing import I915, card, cards, container, gas, inventory_of, pod, tas

SAME, ONE_NUMA = {"gas-same-gpu": "a,b"}, {"gas-allocate-single-numa": "false"}


def node_of(*numa_nodes, **options):
    gpus = (card(at, numa_node=numa) for at, numa in enumerate(numa_nodes))
    return NodeState(inventory=inventory_of(*gpus, **options))


def admit(node, annotations, *containers):
    arriving = pod("p", *containers or [container()], annotations=annotations)
    return admit_pod(node, arriving, KubeletDevices())[0].devices_of(arriving.uid)


def got(*arguments):
    return [card for allocation in admit(*arguments) for card in cards(allocation)]


def refusal(*arguments):
    with pytest.raises(PodRefusedError) as caught:
        admit(*arguments)
    return caught.value.reason


@pytest.mark.parametrize(
    ("annotations", "card"),
    [
        ({"gas-allow": "card9, card2,"}, "card2"),
        ({"gas-deny": "card0,card1"}, "card2"),
        ({"gas-deny": ""}, "card0"),
        ({"gas-allow": "card0,card1", "gas-deny": "card0"}, "card1"),
        ({"gas-deny": "card0", "gas-container-cards": "card0"}, "card1"),
    ],
)
@pytest.mark.parametrize("millicores", [0, 100])
def test_allow_and_deny(annotations, card, millicores):
    assert got(node_of(0, 0, 0), annotations, container(millicores=millicores)) == [card]


def test_a_pod_is_refused_rather_than_given_an_excluded_card():
    node = by_plugin(node_of(0, 0), "card1-0", millicores=600)
    reason = refusal(node, {"gas-deny": "card0"}, container(millicores=600))
    assert (reason.code, reason.values["annotation"]) == (GpuWhy.CARD_EXCLUDED, "gas-deny")
    reason = refusal(node_of(0, 0), {"gas-allow": "card0"}, container(gpus=2, millicores=1200))
    assert "only 1 card has that much left (within gas-allow)" in str(reason)
    assert refusal(node, {"gas-allow": ""}).code is GpuWhy.CARD_EXCLUDED


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({"gas-deny": "card0 card1"}, "'card0 card1' is not like card0"),
        ({"gas-allow": "card0," * 3000}, "longer than 16384 bytes"),
        ({"gas-same-gpu": "a"}, "two or more containers, each once"),
        ({"gas-same-gpu": "a,b,a"}, "two or more containers, each once"),
        ({"gas-same-gpu": "a,z"}, "no app container or sidecar called 'z'"),
        ({"gas-same-gpu": "a,two"}, "a and two must each ask for exactly one GPU"),
    ],
)
def test_a_wrong_annotation_fits_no_card(annotations, words):
    specs = container("a"), container("b"), container("two", gpus=2)
    reason = refusal(node_of(0, 0), annotations, *specs)
    assert (reason.code, words in str(reason)) == (GpuWhy.BAD_CONSTRAINT, True)


@pytest.mark.parametrize("policy", AllocationPolicy)
def test_containers_share_the_card_that_has_room_for_their_sum(policy):
    node = by_plugin(node_of(0, 0, policy=policy), "card0-0", millicores=500)
    both = container("a", millicores=400, tiles=1), container("b", millicores=400, tiles=1)
    assert got(node, SAME, *both) == ["card1", "card1"]
    node = by_plugin(node, "card1-0", millicores=500)
    assert refusal(node, SAME, *both).code in (GpuWhy.NOT_SAME_GPU, GpuWhy.NO_ROOM)


def test_the_shared_card_has_a_share_for_each():
    node = by_plugin(node_of(0, 0, shares=2, policy=AllocationPolicy.PACKED), "card0-0")
    assert got(node, SAME, container("a"), container("b")) == ["card1", "card1"]
    whole = node_of(0, 0, shares=1)
    assert refusal(whole, SAME, container("a"), container("b")).code is GpuWhy.NOT_SAME_GPU


@pytest.mark.parametrize("policy", AllocationPolicy)
@pytest.mark.parametrize("order", ["xab", "axb"])
def test_another_container_leaves_them_their_room(policy, order):
    node = by_plugin(node_of(0, 0, policy=policy), "card0-0", millicores=600)
    placed = got(node, SAME, *(container(name, millicores=400) for name in order))
    assert dict(zip(order, placed, strict=True)) == {"x": "card0", "a": "card1", "b": "card1"}


def test_an_init_container_takes_a_card_that_suits_those_after_it():
    init = container("init", role=Role.INIT)
    node = by_plugin(node_of(0, 1, 1), "card0-0", millicores=500)
    both = container("a", millicores=400), container("b", millicores=400)
    assert got(node, SAME, init, *both) == ["card1"] * 3
    assert got(node, ONE_NUMA, init, container(gpus=2)) == ["card1", "card1", "card2"]


@pytest.mark.parametrize("millicores", [0, 1200])
def test_each_containers_cards_are_on_one_numa_node(millicores):
    two = container(gpus=2, millicores=millicores)
    assert got(node_of(0, 1, 1), ONE_NUMA, two) == ["card1", "card2"]
    assert got(node_of(None, None), ONE_NUMA, two) == ["card0", "card1"]
    assert refusal(node_of(0, 1, shares=1), ONE_NUMA, two).code is GpuWhy.NOT_ONE_NUMA_NODE


def test_what_cannot_be_kept_is_a_warning():
    (unread,) = admit(node_of(0, 0, fractions=False), {"gas-deny": "card0"})
    assert "gas-deny was not followed: this node reads no pods" in str(*unread.warnings)
    (linked,) = admit(node_of(0, 0), {"gas-allocate-xelink": "true"})
    assert "gas-allocate-xelink was not followed" in str(*linked.warnings)
    running = pod("p", container(), annotations={"gas-deny": "card0"})
    request = make_request(running, *running.containers, I915)
    node = allocate_devices(node_of(0, 0), I915, ["card0-0"], request, is_final=True)
    assert "gas-deny was not followed" in str(*node.devices[request.key].warnings)


@pytest.mark.parametrize("annotations", [gas("card1"), {"gas-allow": "card1"}, {}])
def test_a_share_that_is_no_longer_offered_is_not_preferred(annotations):
    inventory = inventory_of(card(0), card(1), shares=3)
    labels = read_labels(tas("prefer-gpu=card1"), {}, with_fractions=True)[0]
    node, asking = NodeState(inventory=replace(inventory, labels=labels)), container()
    request = make_request(pod("p", asking, annotations=annotations), asking, I915)
    offer = PreferredRequest(["card0-0", "card1-10", "card1-2"], (), 1)
    known = request if annotations else None
    assert prefer_devices(node, inventory.resources[I915], offer, known) == ["card1-2"]
