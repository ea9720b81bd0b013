import pytest
from msgspec.structs import replace

from closeknit.allocator.claim_masks import container_mask, request_view
from closeknit.allocator.claims import ClaimConflictError, NotPreparedError
from closeknit.allocator.devices import allocate_devices, prefer_devices
from closeknit.allocator.gpu_claims import unprepare
from closeknit.allocator.gpu_shares import plugin_offer, withheld_ids
from closeknit.allocator.gpu_slice import gpu_devices
from closeknit.allocator.locality import cards_of
from closeknit.deviceplugin.handlers import encode_list
from closeknit.deviceplugin.proto.device_plugin_pb2 import ListAndWatchResponse
from closeknit.gpu.fractions.annotations import make_request
from closeknit.gpu.labels import Labels, with_bookable_totals
from closeknit.gpu.slice_devices import device_name
from closeknit.model import dra
from closeknit.model.devices import PreferredRequest
from closeknit.model.errors import NotAllocatedError
from closeknit.model.pod import ContainerSpec, Role
from tests.allocator import test_locality
from tests.allocator.test_gpu_slice import with_unhealthy
from tests.support import sharing
from tests.support.gpu_claims import (
    SHAREABLE,
    by_plugin,
    card,
    claim,
    node_of,
    part,
    pod_of,
    prepare,
    user,
    whole,
)
from tests.support.placement import GIB, empty_state
from tests.support.sharing import I915

MASK, HIERARCHY = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY"


def tiles(node):
    return [one.share.tiles for claim in node.claims.values() for one in claim.gpus]


def listed(node, **options):
    devices = (device for one in plugin_offer(node, **options) for device in one.devices)
    listing = ListAndWatchResponse.FromString(encode_list(devices))
    return {one.id: one.health == "Healthy" for one in listing.devices}


def test_preparing_and_unpreparing_twice_changes_nothing():
    once = prepare(node_of(), allocated := claim("a", part(0, tiles=1)))
    assert prepare(once, allocated) is once
    (key,) = once.claims
    assert unprepare(unprepare(once, key), key) == node_of()


def test_the_driver_picks_tiles_that_neither_side_has():
    node = by_plugin(node_of([card(0, tiles=4)]), "card0-0", tiles=1)
    node = prepare(node, claim("a", part(0, tiles=1), part(0, "other", tiles=1)))
    assert tiles(node) == [(1,), (2,)]
    *_, last = by_plugin(node, "card0-1", tiles=1).devices.values()
    assert last.shares[0].tiles == (3,)


def test_an_alternative_goes_by_the_name_of_its_request():
    (prepared,) = prepare(node_of(), claim("a", whole(0, request="gpu/any"))).claims.values()
    assert [one.request for one in prepared.devices] == ["gpu"]


def test_an_admin_claim_books_nothing_and_gets_busy_and_unhealthy_cards():
    node = with_unhealthy(by_plugin(node_of(), *(f"card0-{at}" for at in range(4))), 1)
    results = (replace(part(at, shares=0, tiles=1), admin_access=True) for at in (0, 1))
    after = prepare(node, claim("monitor", *results))
    assert tiles(after) == [(), ()]
    assert not withheld_ids(after)
    assert gpu_devices(after, SHAREABLE) == gpu_devices(node, SHAREABLE)


@pytest.mark.parametrize(
    ("allocated", "words"),
    [
        (claim("a", part(0, shares=0)), "0 shares, which only adminAccess allows. Ask for 1"),
        (claim("a", part(0, tiles="500m")), "500m tiles. Ask for a whole number, such as 1"),
        (claim("a", part(0, shares="1500m")), "1500m shares. Ask for a whole number"),
        (claim("a", part(0, millicores="300m")), "300m millicores. Ask for a whole number"),
        (claim("a", part(0, memory="-1")), "-1 memory"),
        (claim("a", part(0, memory="lots")), "lots memory"),
        (claim("a", whole(0), device_class_name="gpu-vfio.intel.com"), "Use the class gpu.intel"),
        (claim("a", whole(0), whole(7)), "0000-08-00-0-0x0bd5, which this node does not offer"),
        (claim("a", replace(whole(0), device="gpu0")), "gpu0, which this node does not offer"),
        (claim("a", whole(1)), "card1, which has become unhealthy"),
        (claim("a", part(0), part(0)), "Add the constraint distinctAttribute"),
    ],
)
def test_a_claim_that_cannot_be_served_is_refused_in_words(allocated, words):
    with pytest.raises(NotPreparedError, match=words) as refusal:
        prepare(with_unhealthy(node_of(distinct=True), 1), allocated)
    assert not isinstance(refusal.value, ClaimConflictError)


def test_a_claim_that_tolerates_taints_gets_an_unhealthy_card():
    allocated = claim("a", whole(0), tolerations=(dra.Toleration(operator="Exists"),))
    assert prepare(with_unhealthy(node_of(), 0), allocated).claims


def test_a_claim_that_loses_the_last_card_waits_and_says_for_whom():
    with pytest.raises(ClaimConflictError) as refusal:
        prepare(by_plugin(node_of(shares=1), "card0-0"), claim("a", whole(0)))
    assert str(refusal.value).startswith(
        "Request gpu needs 1 share of card0, which has no shares left: the device plugin's pods "
    )
    with pytest.raises(ClaimConflictError, match=r"needs 1 tile of card0, .* other claims took"):
        prepare(prepare(node_of(), claim("a", part(0, tiles=2))), claim("b", part(0, tiles=1)))


def test_a_plugin_pod_that_loses_the_last_card_is_refused():
    node = prepare(node_of(shares=1, fractions=False), claim("a", whole(0)))
    with pytest.raises(NotAllocatedError, match="a ResourceClaim took the last of card0"):
        allocate_devices(node, I915, ["card0-0"], None)
    offer = PreferredRequest(["card0-0", "card1-0"], (), 1)
    assert prefer_devices(node, node.inventory.resources[I915], offer, None) == ["card1-0"]


def test_only_free_ids_turn_unhealthy_and_a_stale_choice_moves_them():
    node = prepare(by_plugin(node_of(1), "card0-3"), claim("a", part(0, shares=2)))
    assert listed(node) == {"card0-0": True, "card0-1": False, "card0-2": False, "card0-3": True}
    assert withheld_ids(by_plugin(node, "card0-2")) == {"card0-0", "card0-1"}


def test_a_retired_plugin_lists_only_what_its_pods_hold():
    node = node_of(shares=1)
    assert listed(by_plugin(node, "card1-0"), is_retired=True) == {
        "card0-0": False,
        "card1-0": True,
    }
    assert not listed(node, is_retired=True)


def test_the_nodes_fractions_leave_out_what_claims_hold():
    node = prepare(node_of(), claim("a", part(0, millicores=300, memory="4Gi", tiles=2)))
    node = prepare(node, claim("b", whole(1)), is_running=True)
    totals = with_bookable_totals(Labels({}, ()), node.inventory.gpus, node.claimed_gpus)
    assert list(totals.resources.values()) == [700, 12 * GIB, 0]


def test_a_peers_running_claim_has_the_whole_card_and_disturbs_no_pod():
    node = prepare(by_plugin(node_of(), "card0-1"), claim("a", whole(0), whole(7)), is_running=True)
    assert withheld_ids(node) == {"card0-0", "card0-2", "card0-3"}


def test_no_tile_is_given_beside_a_running_claim_whose_tiles_were_forgotten():
    node = prepare(node_of(1), claim("a", part(0, tiles=1)), is_running=True)
    assert not gpu_devices(node, SHAREABLE)
    with pytest.raises(ClaimConflictError):
        prepare(node, claim("b", part(0, tiles=1)))
    plain = prepare(node_of(1), claim("a", part(0, millicores=1)), is_running=True)
    assert len(withheld_ids(plain)) == 1


def test_a_claim_keeps_its_card_when_cards_are_renumbered():
    node = prepare(node_of(shares=1), claim("a", whole(0)))
    swapped = [card(at, address=sharing.address(1 - at)) for at in (0, 1)]
    assert withheld_ids(replace(node, inventory=node_of(swapped, shares=1).inventory)) == {
        "card1-0"
    }


def cdi_masks(node, pod):
    return [
        request_view(node, claim, one.request, {pod.uid: pod}).mask(node).get(MASK)
        for claim in node.claims.values()
        for one in claim.gpus
    ]


@pytest.mark.parametrize(
    ("stated", "mask"), [((), "0,2,3,5"), (("COMPOSITE",), "0.0,1.0,1.1,2.1")], ids=str
)
def test_one_mask_covers_all_of_a_containers_claims_and_plugin_gpus(stated, mask):
    limits = {I915: 1, "gpu.intel.com/tiles": 1}
    pod = pod_of("p", user("a", "b", limits=limits, tile_hierarchy=stated))
    node = by_plugin(node_of(3), "card2-0", tiles=1)
    node = allocate_devices(node, I915, ["card2-1"], make_request(pod, *pod.containers, I915))
    node = prepare(
        prepare(node, claim("a", part(1), pod="p")), claim("b", part(0, tiles=1), pod="p")
    )
    expected = {MASK: mask, HIERARCHY: next(iter(stated), "FLAT")}
    assert container_mask(node, pod, *pod.containers) == expected
    assert cdi_masks(node, pod) == [mask, mask]
    seen = ["card0", "card1", "card2"]
    assert sorted(cards_of(node, pod.uid, "main", seen)) == seen


def test_cdi_masks_each_request_alone_where_its_containers_differ():
    pod = pod_of("a", user("a", name="both"), user("a/x", name="x"), user("a/y", name="y"), user())
    node = prepare(node_of(), claim("a", part(0, "x", tiles=1), part(1, "y", tiles=1)))
    assert cdi_masks(node, pod) == ["0", "0"]
    masks = [container_mask(node, pod, spec).get(MASK) for spec in pod.containers]
    assert masks == ["0,2", "0", "0", None]


def test_a_claim_of_another_pod_with_the_same_name_gives_no_mask():
    node, pod = prepare(node_of(), claim("a", part(0, tiles=1))), pod_of("other", user("a"))
    assert container_mask(node, pod, *pod.containers) == {}


@pytest.fixture
def aligned():
    return test_locality.node_of(empty_state(test_locality.machine(0, 2)))


def guaranteed(spec):
    amounts = {"cpu": 4000, "memory": GIB}
    return replace(spec, requests=amounts, limits=amounts)


def on_card1(node, request="gpu"):
    return replace(whole(0, request=request), device=device_name(node.inventory.by_card["card1"]))


def reserved(node):
    near = node.cpus.layout.machine.numa_nodes[2].cpus
    own = {one.container.name: one.placement.exclusive for one in node.cpus.placed.values()}
    return {name: len(cpus & near) for name, cpus in own.items()}


def test_prepare_reserves_cpus_beside_the_gpu_for_the_containers_that_use_it(aligned):
    specs = user("a", name="init", role=Role.INIT), user("a"), user(name="other")
    pod = pod_of("a", *map(guaranteed, specs))
    assert reserved(prepare(aligned, claim("a", on_card1(aligned)), [pod])) == {"main": 4}


def test_a_claim_for_extended_resources_reserves_cpus_too(aligned):
    pod = sharing.pod("a", *(guaranteed(ContainerSpec(name=name)) for name in "xy"))
    allocated = claim("a", on_card1(aligned, "container-1-request-0"))
    assert reserved(prepare(aligned, allocated, [pod])) == {"y": 4}


def test_a_claim_with_cpus_of_its_own_reserves_none(aligned):
    cpus = dra.Result("cpus", dra.CPU_DRIVER, "node", "cpudevnuma002")
    pod = pod_of("a", guaranteed(user("a")))
    assert not reserved(prepare(aligned, claim("a", on_card1(aligned), cpus), [pod]))


def test_only_pods_count_as_the_users_of_a_claim():
    one = claim("a", whole(0))
    consumers = (*one.status.reserved_for, dra.Consumer("podgroups", "group", "uid-group"))
    node = prepare(node_of(), replace(one, status=replace(one.status, reserved_for=consumers)))
    assert [prepared.pod_uids for prepared in node.claims.values()] == [("uid-a",)]
