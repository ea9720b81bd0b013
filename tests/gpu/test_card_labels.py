"""The node's labels that disable or prefer cards and tiles, and the allocator's answers to them."""

import pytest
from msgspec.structs import replace

from closeknit.allocator.claims import NotPreparedError
from closeknit.allocator.devices import allocate_devices
from closeknit.allocator.gpu_shares import not_bookable, withheld_ids
from closeknit.allocator.gpu_slice import gpu_devices
from closeknit.allocator.pods import KubeletDevices, PodRefusedError, admit_pod
from closeknit.gpu import labels
from closeknit.gpu.card_labels import read_labels, relevant
from closeknit.gpu.inventory import with_labels
from closeknit.gpu.settings import AllocationPolicy
from closeknit.model import dra
from closeknit.model.errors import NotAllocatedError
from tests.support import gpu_claims as claims
from tests.support.sharing import GIB, I915, TAS, cards, container, pod, tas, tiles_of

TWO_CARDS = {"card0": 2, "card1": 2}


def read(given, with_fractions=True):
    found, ignored = read_labels(relevant(given), TWO_CARDS, with_fractions=with_fractions)
    return found, " ".join(map(str, ignored))


def labelled(node, *texts):
    return replace(node, inventory=with_labels(node.inventory, tas(*texts))[0])


def admit(node, name="p", **amounts):
    busy = KubeletDevices(busy={I915: withheld_ids(node)})
    node, _ = admit_pod(node, pod(name, container(**amounts)), busy)
    return node, node.devices_of(f"uid-{name}")[0]


def test_any_policy_and_any_value_disable_a_card():
    given = {"telemetry.aware.scheduling.a.b/gas-disable-card1": "false"}
    found, ignored = read(given | {"other/gas-disable-card0": "true", f"{TAS}load": "violating"})
    assert (found.disabled, ignored) == ({"card1": next(iter(given))}, "")


def test_a_pci_group_is_read_from_a_value_that_was_split():
    groups = "_".join(f"{n}.{n + 1}" for n in range(38, -2, -2))
    published = labels.split("gpu.intel.com/pci-groups", groups)
    found, ignored = read(tas("disable-card1=PCI_GROUP") | published)
    assert (len(published), sorted(found.disabled), ignored) == (2, ["card0", "card1"], "")


@pytest.mark.parametrize(
    ("text", "words", "disabled"),
    [
        ("disable-card1=PCI_GROUP", "Set GPU_PCI_GROUPING_LEVEL", {"card1"}),
        ("disable-card7=true", "names card7, which this node does not", {"card7"}),
        ("tile-disable-card0_gt2=true", "names tile 2 of card0", {"card0"}),
        ("tile-deschedule-card0_gt1=true", "Evict the tile's pod", {"card0"}),
        ("deschedule-pods-card1=true", "after gas-disable-card1 is set", set()),
        ("disable-Card1=true", "not a form that GAS knows", set()),
        ("prefer-gpu=1", "gas-prefer-gpu=1 is not a form", set()),
    ],
)
def test_what_is_not_followed_is_said(text, words, disabled):
    found, ignored = read(tas(text))
    assert words in ignored
    assert found.cards == disabled


def test_a_tile_label_says_that_it_needs_fractions():
    assert "set resourceManager" in read(tas("tile-disable-card0_gt1=x"), with_fractions=False)[1]


def test_only_the_free_shares_of_a_disabled_card_are_withheld_and_allocate_refuses_them():
    node = labelled(claims.by_plugin(claims.node_of(), "card0-1"), "disable-card0=true")
    assert withheld_ids(node) == {"card0-0", "card0-2", "card0-3"}
    assert cards(admit(node, gpus=2)[1]) == ["card1", "card1"]
    with pytest.raises(NotAllocatedError, match=f"{TAS}gas-disable-card0 disables it"):
        allocate_devices(node, I915, ["card1-0", "card0-0"], None)


@pytest.mark.parametrize("policy", AllocationPolicy)
@pytest.mark.parametrize("millicores", [0, 600])
def test_the_preferred_card_goes_first_until_it_is_full(policy, millicores):
    node = labelled(claims.node_of(3, shares=2, policy=policy), "prefer-gpu=card1")
    got = []
    for name in "abc":
        node, allocation = admit(node, name, millicores=millicores)
        got += cards(allocation)
    assert got.count("card1") == (1 if millicores else 2)
    assert got[0] == "card1"


@pytest.mark.parametrize("verb", ["disable", "deschedule"])
def test_a_tile_counts_as_taken_for_pods_and_claims(verb):
    node = labelled(claims.node_of(1), f"tile-{verb}-card0_gt0=true")
    (claim,) = claims.prepare(node, claims.claim("a", claims.part(0, tiles=1))).claims.values()
    node, allocation = admit(node, tiles=1)
    assert tiles_of(allocation) == [claim.gpus[0].share.tiles] == [(1,)]
    with pytest.raises(PodRefusedError, match="no card has that much left"):
        admit(node, "second", tiles=1)


def test_the_preferred_tile_goes_first():
    node, first = admit(labelled(claims.node_of(1), "tile-preferred-card0=gt1"), tiles=1)
    assert tiles_of(first) + tiles_of(admit(node, "second", tiles=1)[1]) == [(1,), (0,)]


def test_the_totals_keep_what_pods_hold_of_a_disabled_card():
    node = claims.by_plugin(claims.node_of(), "card0-0", millicores=300, gib=4, tiles=1)
    node = labelled(node, "disable-card0=true", "tile-disable-card1_gt0=true")
    totals = labels.with_bookable_totals(
        labels.Labels({}, ()), node.inventory.gpus, not_bookable(node)
    )
    assert list(totals.resources.values()) == [1300, 20 * GIB, 2]


@pytest.mark.parametrize(("count", "tiles"), [(1, (1,)), (2, (0, 1))])
def test_a_running_claim_gets_a_disabled_tile_only_if_it_needs_all(count, tiles):
    node = labelled(claims.node_of(1), "tile-disable-card0_gt0=true")
    node = claims.prepare(node, claims.claim("a", claims.part(0, tiles=count)), is_running=True)
    assert [one.share.tiles for claim in node.claims.values() for one in claim.gpus] == [tiles]


def test_no_claim_gets_a_disabled_card_and_none_is_evicted():
    node = labelled(claims.node_of(shares=1), "disable-card0=true")
    assert [one.name for one in gpu_devices(node, claims.PLAIN)] == [claims.name(1)]
    taints = {one.name: one.taints for one in gpu_devices(node, claims.TAINTS, evicts=True)}
    assert taints[claims.name(0)] == (dra.Taint("DisabledByLabel", "NoSchedule"),)
    tolerant = claims.claim("a", claims.whole(0), tolerations=(dra.Toleration(operator="Exists"),))
    with pytest.raises(NotPreparedError, match="gas-disable-card0 disables"):
        claims.prepare(node, tolerant)
    assert claims.prepare(node, tolerant, is_running=True).claims
    assert claims.prepare(node, claims.claim("monitor", claims.whole(0, admin_access=True))).claims
