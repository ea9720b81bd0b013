from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from closeknit.deviceplugin.handlers import read_preferred_request
from closeknit.deviceplugin.proto import device_plugin_pb2 as pb
from closeknit.gpu.preference import closest, prefer
from closeknit.gpu.settings import AllocationPolicy
from closeknit.model.devices import Device, PackedIds, PreferredRequest, Resource
from closeknit.model.idset import NodeSet


def device(card, shares=11, node=0, path=""):
    ids = tuple(f"card{card}-{share}" for share in range(shares))
    way = (*path.split(), f"gpu{card}")
    return Device(name=f"card{card}", ids=ids, nodes=(), numa=NodeSet.of([node]), pci_path=way)


def ask(policy, available, size, must="", devices=None):
    resource = Resource("i915", tuple(devices or map(device, range(11))))
    words = [[f"card{word}" for word in text.split()] for text in (available, must)]
    return " ".join(
        prefer(AllocationPolicy(policy), resource, PreferredRequest(*words, size))
    ).replace("card", "")


@pytest.mark.parametrize(
    ("policy", "available", "size", "must", "expected"),
    [
        ("none", "0-0 0-1 1-0 1-1 1-2", 2, "", "0-0 1-0"),
        ("none", "2-0 10-2 10-10", 1, "", "2-0"),
        ("none", "1-0 0-0 0-1", 1, "", "1-0"),
        ("none", "0-0 0-1 1-0", 3, "", "0-0 0-1 1-0"),
        ("none", "0-0 0-1 1-0", 2, "0-1", "0-1 1-0"),
        ("balanced", "0-0 0-1 1-0 1-1 1-2", 1, "", "1-0"),
        ("balanced", "0-3 1-0 1-1 1-2", 2, "", "1-0 0-3"),  # never one GPU twice while one is free
        ("balanced", "0-3 1-0 1-1 1-2", 3, "", "1-0 1-1 0-3"),
        ("balanced", "0-0 1-0 1-1 1-2", 2, "1-2", "1-2 0-0"),
        ("balanced", "10-0 2-0", 1, "", "2-0"),
        ("packed", "0-0 0-1 0-2 1-2", 1, "", "1-2"),  # the fullest, not the lowest name
        ("packed", "0-3 1-0 1-1 1-2", 2, "", "0-3 1-0"),
        ("packed", "10-0 10-1 2-0 2-1", 2, "", "2-0 2-1"),
        ("packed", "0-0 1-0 1-1", 2, "1-1", "1-1 1-0"),
        ("balanced", "0-0 1-0", 0, "", ""),
        ("balanced", "0-0", 3, "", "0-0"),  # short, since an error would fail the pod
        ("balanced", "99-0 0-0", 2, "", "0-0"),
    ],
)
def test_policies(policy, available, size, must, expected):
    assert ask(policy, available, size, must) == expected


@pytest.mark.parametrize("policy", AllocationPolicy)
def test_equal_gpus_come_from_one_numa_node_then_one_switch(policy):
    devices = [
        device(0, node=0, path="rootA port1"),
        device(1, node=1, path="rootB port1 switch1"),
        device(2, node=1, path="rootB port2 switch2"),
        device(3, node=1, path="rootB port2 switch2"),
    ]
    assert ask(policy, "0-0 1-0 2-0 3-0", 2, devices=devices) == "2-0 3-0"
    assert ask(policy, "0-0 1-0 2-0 3-0", 3, devices=devices) == "1-0 2-0 3-0"
    assert ask(policy, "0-0 1-0 2-0 3-0", 2, must="3-0", devices=devices) == "3-0 2-0"


def test_load_outranks_locality_under_balanced():
    devices = [device(0, node=0), device(1, node=0), device(2, node=1)]
    assert ask("balanced", "0-0 0-1 1-0 2-0 2-1", 2, devices=devices) == "0-0 2-0"


@given(st.sampled_from(AllocationPolicy), st.data())
def test_every_answer_is_whole_and_as_distinct_as_can_be(policy, data):
    resource = Resource("i915", tuple(device(card, 3, node=card % 2) for card in range(5)))
    available = data.draw(
        st.lists(st.sampled_from(list(resource.positions)), min_size=1, unique=True)
    )
    must = data.draw(st.lists(st.sampled_from(available), max_size=3, unique=True))
    size = data.draw(st.integers(len(must), len(available)))
    chosen = prefer(policy, resource, PreferredRequest(available, must, size))

    def cards(ids):
        return Counter(resource.positions[id_] for id_ in ids)

    assert len(set(chosen)) == len(chosen) == size
    assert set(must) <= set(chosen) <= set(available)
    if policy is not AllocationPolicy.PACKED:
        assert len(cards(chosen)) == min(len(cards(available)), len(cards(must)) + size - len(must))


SHARES = st.builds("card{}-{}".format, st.sampled_from([0, 1, 10, 11, 111]), st.integers(0, 100))
STRANGERS = st.sampled_from(
    ["all", "card256-0", "card1.5-0", "card1-07", "card1", "card1-2-3", "", "x" * 200, "kört1-2"]
)


@given(
    st.sampled_from(AllocationPolicy),
    st.lists(SHARES, unique=True),
    st.lists(STRANGERS, max_size=1),
    st.integers(0, 1),
    st.sampled_from([1, 2, 5, 48]),
    st.sampled_from([101, 101, 50, 1]),  # with fewer, some of the IDs are no longer offered
)
def test_ids_as_they_arrive_get_the_answer_of_a_plain_list(policy, ours, odd, held, size, shares):
    cards = (0, 1, 10, 111, 256)
    resource = Resource("i915", tuple(device(card, shares, card % 2) for card in cards))
    asked = pb.ContainerPreferredAllocationRequest(
        available_ids=odd + ours, must_include_ids=ours[:held], allocation_size=size
    )
    asked.MergeFromString(b"\x7a\x011")  # a field of some later kubelet
    arrived, plain = read_preferred_request(asked), PreferredRequest(odd + ours, ours[:held], size)
    assert prefer(policy, resource, arrived) == prefer(policy, resource, plain)
    assert (list(arrived.available), arrived.must_include) == (odd + ours, ours[:held])


@pytest.mark.parametrize("policy", AllocationPolicy)
def test_shares_that_are_no_longer_offered_do_not_shorten_the_answer(policy):
    resource = Resource("i915", (device(0, 2), device(1, 2), device(2, 2)))
    free = ["card0-2", "card1-2", "card1-3", "card1-4", "card2-0", "card2-1"]
    asked = pb.ContainerPreferredAllocationRequest(available_ids=free, allocation_size=2)
    assert prefer(policy, resource, read_preferred_request(asked)) == ["card2-0", "card2-1"]


def test_ids_of_the_usual_form_are_counted_without_being_unpacked():
    resource = Resource("i915", (device(1), device(12)))
    available = PackedIds(b"\n\x08card12-7\n\x07card1-0\n\x09card12-10", ["unread"] * 3)
    assert prefer(AllocationPolicy.BALANCED, resource, PreferredRequest(available, [], 1)) == [
        "card12-7"
    ]


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=2, max_size=7), st.data())
def test_closest_equals_trying_every_pick(places, data):
    devices = [device(n, 1, node, f"root{a} port{b}") for n, (node, a, b) in enumerate(places)]
    held = data.draw(st.integers(0, 1))
    beside, candidates = devices[:held], devices[held:]
    count = data.draw(st.integers(1, len(candidates)))

    def spread(pick):
        ways = [places[position] for position in (*range(held), *(held + p for p in pick))]
        return [len({way[:depth] for way in ways}) for depth in (1, 2, 3)]

    best = min(combinations(range(len(candidates)), count), key=spread)
    assert tuple(closest(candidates, count, beside)) == best
