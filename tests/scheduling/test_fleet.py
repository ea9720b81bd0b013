"""The fleet, given real report texts and pods."""

import json
import random
from collections.abc import Mapping

import pytest
from msgspec.structs import replace

from bench.scheduler_cluster import (
    GPU,
    NIC,
    STRICT,
    SimulatedNode,
    container,
    draw_pod,
    machine,
    managed,
    node_setup,
    ways_to_run,
)
from closeknit.admission.verdict import Verdict
from closeknit.formats.annotations.gpu_orders import read_orders
from closeknit.formats.reports.node_report import encode_usage
from closeknit.gpu.fractions.portions import MILLICORES, TILES
from closeknit.model.errors import InputError
from closeknit.model.gpu_claim import Order
from closeknit.model.kubelet import TopologyPolicy
from closeknit.model.pod import Pod, Role
from closeknit.model.policy import PolicySettings
from closeknit.scheduling.fit import NoRoomError
from closeknit.scheduling.fleet import Fleet
from closeknit.scheduling.report import NodeSetup
from closeknit.services.scheduler.fleet import new_fleet

# Two NUMA nodes of 8 CPUs and one GPU each. Two CPUs of the first are reserved.
SMALL = machine(1, 4, (0, 1))
FIRST, SECOND = (gpu.key for gpu in SMALL.gpus)
SINGLE = managed(TopologyPolicy.SINGLE_NUMA_NODE)
OURS = PolicySettings(reserved=2000)
KUBELETS = node_setup(SMALL, SINGLE)
FRACTIONS = node_setup(SMALL, fractions=True)
HALF = {GPU: 1, MILLICORES: 600}


def pod(uid: str, cpus: float, devices: Mapping[str, int] | None = None, **fields: object) -> Pod:
    main = container("main", int(cpus * 1000), devices=devices)
    return replace(Pod(name=uid, uid=uid, containers=(main,)), **fields)


def add(fleet: Fleet, name: str, setup: NodeSetup, *pods: Pod) -> SimulatedNode:
    node = SimulatedNode.empty(setup)
    for one in pods:
        assert node.start(one)
        fleet.put_pod(name, one, 0)
    fleet.set_report(name, node.setup, node.usage_text)
    return node


def verdict(fleet: Fleet, one: Pod, now: float = 0) -> Verdict:
    return fleet.fits(one, ["a"], now)["a"].verdict


@pytest.fixture
def fleet() -> Fleet:
    return new_fleet()


def test_fragmented_nodes_are_refused_for_one_reason(fleet: Fleet) -> None:
    add(fleet, "a", KUBELETS, pod("x", 4), pod("y", 4))
    add(fleet, "b", KUBELETS, pod("v", 3), pod("w", 5))
    add(fleet, "c", KUBELETS)
    reason = "no NUMA node has room for 5 exclusive CPUs (single-numa-node)"
    assert fleet.filter(pod("new", 5), ["a", "b", "c", "unknown"], 0) == (
        ["c", "unknown"],
        {"a": reason, "b": reason},
    )


@pytest.mark.parametrize(
    ("setup", "cpus", "devices"),
    [(KUBELETS, 5, {}), (node_setup(SMALL, policy=OURS), 5, {}), (FRACTIONS, 0.1, HALF)],
)
def test_pods_are_counted_once_from_reservation_to_deletion(
    fleet: Fleet, setup: NodeSetup, cpus: float, devices: dict[str, int]
) -> None:
    node = add(fleet, "a", setup)
    one, two, three = (pod(uid, cpus, devices) for uid in "123")
    one = replace(one, annotations=fleet.reserve(one, "a", 0))
    fleet.put_pod("a", one, 0)
    assert node.start(one)
    fleet.set_report("a", node.setup, node.usage_text)
    assert verdict(fleet, two) is Verdict.ADMITTED
    fleet.put_pod("a", two, 0)  # another scheduler's
    assert verdict(fleet, three) is Verdict.REFUSED
    with pytest.raises(NoRoomError):
        fleet.reserve(three, "a", 0)
    fleet.drop_pod("1")  # the report still has it
    fleet.reserve(three, "a", 0)
    assert verdict(fleet, pod("4", cpus, devices)) is Verdict.REFUSED
    fleet.drop_pod("3")  # its bind failed
    assert verdict(fleet, three) is Verdict.ADMITTED


@pytest.mark.parametrize("number", range(9))
def test_a_node_admits_all_of_a_burst_that_was_reserved(fleet: Fleet, number: int) -> None:
    node, draw, refusals = add(fleet, "a", ways_to_run(SMALL)[number]), random.Random(number), 0
    while refusals < 4:
        one = draw_pod(draw, aligned=True)
        if fleet.filter(one, ["a"], 0)[0]:
            assert node.start(replace(one, annotations=fleet.reserve(one, "a", 0)))
        else:
            refusals += 1
            assert not node.start(one)


def test_a_report_is_stale_when_a_running_pod_stays_out_of_it(fleet: Fleet) -> None:
    node = add(fleet, "a", KUBELETS)
    fleet.put_pod("a", pod("shared", 0.5, phase="Running"), 0)
    fleet.put_pod("a", late := pod("late", 8), 0)
    assert verdict(fleet, pod("new", 8), 500) is Verdict.REFUSED
    for now in (500, 550):
        fleet.put_pod("a", replace(late, phase="Running"), now)
    assert verdict(fleet, pod("new", 8), 559) is Verdict.REFUSED
    assert verdict(fleet, pod("new", 8), 560) is Verdict.UNDECIDED
    assert node.start(late)
    fleet.set_report("a", node.setup, node.usage_text)
    assert verdict(fleet, pod("new", 8), 600) is Verdict.REFUSED


def test_a_crashed_container_keeps_its_room_and_leaves_the_report_fresh(fleet: Fleet) -> None:
    node = add(fleet, "a", node_setup(SMALL, policy=OURS), pod("x", 10, phase="Running"))
    node.stop("x")
    fleet.set_report("a", node.setup, node.usage_text)
    assert verdict(fleet, pod("new", 8), 500) is Verdict.REFUSED


def test_only_an_unconfirmed_reservation_can_be_made_again(fleet: Fleet) -> None:
    add(fleet, "a", KUBELETS)
    fleet.reserve(pod("x", 8), "a", 0)
    fleet.reserve(pod("x", 8), "a", 0)
    fleet.put_pod("a", pod("x", 8), 0)
    with pytest.raises(NoRoomError, match="already bound"):
        fleet.reserve(pod("x", 8), "a", 0)


def test_a_node_that_sometimes_refuses_is_the_last_resort(fleet: Fleet) -> None:
    # The second needs two NICs of the second NUMA node, and the first takes any six of eight.
    both = (
        container("first", 100, devices={NIC: 6}),
        container("second", 7000, devices={NIC: 2}),
    )
    add(fleet, "a", node_setup(SMALL, managed(TopologyPolicy.RESTRICTED)))
    add(fleet, "b", node_setup(SMALL))
    one = pod("new", 0, containers=both)
    assert verdict(fleet, one) is Verdict.SOMETIMES
    assert fleet.filter(one, ["a", "unknown"], 0)[0] == ["a", "unknown"]
    assert fleet.filter(one, ["a", "b"], 0)[0] == ["b"]


def test_orders_are_written_as_the_plugin_reads_them(fleet: Fleet) -> None:
    add(fleet, "a", FRACTIONS)
    containers = (
        container("warm", 100, devices={GPU: 1}, role=Role.INIT),
        container("plain", 100),
        container("main", 100, devices={GPU: 2, TILES: 4}),
    )
    one = pod("x", 0, containers=containers)
    annotations = fleet.reserve(one, "a", 0)
    assert annotations.pop("gas-ts").isdigit()
    assert annotations["gas-container-cards"] == "|card0,card1"
    assert annotations["gas-container-tiles"] == "|card0:gt0+gt1,card1:gt0+gt1"
    bound = replace(one, annotations=annotations)
    assert read_orders(bound, containers[0]).gpus == (Order(FIRST),)
    assert read_orders(bound, containers[2]).gpus == (Order(FIRST, (0, 1)), Order(SECOND, (0, 1)))


@pytest.mark.parametrize(
    ("written", "cpus", "gets"),
    [
        (json.dumps({"main": [SECOND]}), 2, FIRST),  # the hint is the first NUMA node
        (json.dumps({"main": [FIRST]}), 8, SECOND),
        ("{", 8, SECOND),
        (json.dumps({"main": ["0000:ff:00.0"]}), 2, FIRST),
    ],
)
def test_only_cards_that_the_kubelet_offers_are_ordered(
    fleet: Fleet, written: str, cpus: int, gets: str
) -> None:
    add(fleet, "a", node_setup(SMALL, SINGLE, fractions=True))
    own = {"closeknit/gpus": written, "gas-container-tiles": "card7:gt0"}
    annotations = fleet.reserve(pod("x", cpus, HALF, annotations=own), "a", 0)
    assert json.loads(annotations["closeknit/gpus"]) == {"main": [gets]}
    assert annotations["gas-container-tiles"] == ""


def test_a_card_with_room_outside_the_hint_is_of_no_use(fleet: Fleet) -> None:
    add(fleet, "a", node_setup(SMALL, SINGLE, fractions=True), pod("x", 1, HALF))
    assert fleet.filter(pod("y", 1, HALF), ["a"], 0)[1] == {
        "a": f"no GPU that it could get has 600 millicores left ({GPU})"
    }


def test_orders_of_bound_pods_hold_after_a_restart(fleet: Fleet) -> None:
    for uid, card in (("x", FIRST), ("y", SECOND)):
        orders = {"closeknit/gpus": json.dumps({"main": [card]})}
        fleet.put_pod("a", pod(uid, 1, {GPU: 1, MILLICORES: 450}, annotations=orders), 0)
    add(fleet, "a", FRACTIONS)
    assert verdict(fleet, pod("z", 1, HALF)) is Verdict.REFUSED  # left alone, they would share one


def test_scores_and_strict_hints_follow_locality(fleet: Fleet) -> None:
    ours = node_setup(SMALL, policy=OURS)
    add(fleet, "a", ours, pod("x", 4, {GPU: 1}), pod("y", 4))
    add(fleet, "b", ours)
    assert fleet.scores(pod("new", 6, {GPU: 1}), ["a", "b", "c"], 0) == {"a": 5, "b": 10, "c": 0}
    passing, refused = fleet.filter(pod("new", 6, {GPU: 1}, annotations=STRICT), ["a", "b"], 0)
    assert passing == ["b"]
    assert "strict hints" in refused["a"]


def test_a_bad_report_leaves_no_state(fleet: Fleet) -> None:
    node = add(fleet, "a", node_setup(SMALL, policy=OURS), pod("x", 2))
    (placed,) = node.usage.placed
    lost = replace(placed, placement=replace(placed.placement, pool="nowhere"))
    for setup, usage in (
        ("junk", node.usage_text),
        (node.setup, "1:"),
        (node.setup, encode_usage(replace(node.usage, placed=(lost,)))),
    ):
        fleet.set_report("a", node.setup, node.usage_text)
        with pytest.raises(InputError):
            fleet.set_report("a", setup, usage)
        assert verdict(fleet, pod("new", 99)) is Verdict.UNDECIDED
    assert fleet.reserve(pod("new", 99), "a", 0) == {}


@pytest.mark.parametrize("devices", [{GPU: 10**30}, {GPU: -1}, {GPU: 1, TILES: 10**30}, {NIC: 0}])
def test_odd_pods_raise_nothing(fleet: Fleet, devices: dict[str, int]) -> None:
    names = [str(number) for number in range(9)]
    for name, setup in zip(names, ways_to_run(SMALL), strict=False):
        add(fleet, name, setup)
    for one in (pod("x", 1, devices), pod("y", 0, containers=())):
        assert len(fleet.fits(one, names, 0)) == len(names)
        for name in names:
            fleet.put_pod(name, one, 0)
            assert len(fleet.fits(pod("z", 1), names, 0)) == len(names)
