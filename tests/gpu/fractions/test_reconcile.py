import pytest
from msgspec.structs import replace

from closeknit.allocator.devices import book_devices
from closeknit.allocator.state import NodeState
from closeknit.gpu.fractions.allocation import AllocationKey
from closeknit.gpu.fractions.reasons import GpuWhy
from closeknit.gpu.fractions.reconcile import reconcile
from tests.support.sharing import I915, Node, card, container, gas, inventory_of, pod, tiles_of

A, B = (pod(name, container(millicores=400, tiles=1)) for name in "ab")
KEY_A, KEY_B = (AllocationKey(one.uid, "main", I915) for one in (A, B))
NODE = Node(card(0), card(1))
(BOOKED_A,), (BOOKED_B,) = NODE.admit(A), NODE.admit(B)  # tiles 0 and 1 of card0


def corrected(allocations, held, pods, recent=(), masks=None):
    pods = None if pods is None else {one.uid: one for one in pods}
    known = NODE.inventory, {c.key: c for c in allocations}, held, pods, recent
    return reconcile(*known, lambda key: (masks or {}).get(key, ""))


@pytest.mark.parametrize("pods", [[B], None])
def test_the_checkpoint_confirms_an_allocation_and_its_tiles_stay(pods):
    after = corrected([BOOKED_B], {KEY_B: BOOKED_B.ids}, pods)
    assert after == {KEY_B: replace(BOOKED_B, confirmed=True)}


def test_nothing_is_dropped_while_nothing_is_known():
    assert corrected([BOOKED_A], None, None) == {KEY_A: BOOKED_A}


@pytest.mark.parametrize("held", [None, {KEY_A: BOOKED_A.ids}])
@pytest.mark.parametrize(
    "pods",
    [[], [replace(A, phase="Succeeded")], [replace(A, phase="Failed")], [replace(A, uid="new")]],
)
def test_an_allocation_ends_with_its_pod_though_the_checkpoint_lags(held, pods):
    assert corrected([BOOKED_A], held, pods, [KEY_A]) == {}


def test_an_allocation_that_the_kubelet_never_saves_lapses():
    assert corrected([BOOKED_A], {}, [A], [KEY_A]) == {KEY_A: BOOKED_A}
    assert corrected([BOOKED_A], {}, [A]) == {}


def test_the_kubelets_cards_win():
    (allocation,) = corrected([BOOKED_A], {KEY_A: ("card1-3",)}, [A], [KEY_A]).values()
    assert (allocation.ids, allocation.shares[0].gpu) == (("card1-3",), card(1).address)


def test_a_lost_state_file_is_rebuilt_and_then_stays_put():
    held = {KEY_A: BOOKED_A.ids, KEY_B: BOOKED_B.ids}
    after = corrected([], held, [A, B])
    assert [tiles_of(allocation) for allocation in after.values()] == [[(0,)], [(1,)]]
    assert corrected(after.values(), held, [A, B]) == after


def test_a_lost_allocation_gets_the_tile_of_its_mask_before_any_is_guessed():
    held = {KEY_A: BOOKED_A.ids, KEY_B: BOOKED_B.ids}
    for tile in (0, 1):
        after = corrected([], held, [A, B], masks={KEY_B: str(tile)})
        assert (tiles_of(after[KEY_A]), tiles_of(after[KEY_B])) == ([(1 - tile,)], [(tile,)])


@pytest.mark.parametrize(
    ("tiles", "mask", "of_card0", "of_card1"),
    [
        (2, "1,2", (1,), (0,)),
        (2, "0.0,1.1", (0,), (1,)),
        (3, "1,2,3", (1,), (0, 1)),
        (1, "0,1,3", (), (1,)),  # a card with none of its tiles is wholly visible
    ],
)
def test_a_mask_over_two_cards_is_read_back(tiles, mask, of_card0, of_card1):
    wide, held = replace(A, containers=(container(gpus=2, tiles=tiles),)), ("card0-0", "card1-0")
    (allocation,) = corrected([], {KEY_A: held}, [wide], masks={KEY_A: mask}).values()
    found = {share.gpu: share.tiles for share in allocation.shares}
    assert found == {card(0).address: of_card0, card(1).address: of_card1}


def test_a_mask_outranks_an_annotation_that_was_not_followed():
    named = replace(A, annotations=gas("card0", "card0:gt0"))
    assert tiles_of(corrected([], {KEY_A: BOOKED_A.ids}, [named], masks={KEY_A: "1"})[KEY_A]) == [
        (1,)
    ]


@pytest.mark.parametrize(
    ("ids", "mask"), [(("card1-0", "card7-0"), "1,2"), (("card1-0", "card1-1"), "0,1")]
)
def test_a_mask_that_cannot_be_split_by_share_books_all_that_it_may_show(ids, mask):
    wide = replace(A, containers=(container(gpus=2, tiles=2),))
    allocation = corrected([], {KEY_A: ids}, [wide], masks={KEY_A: mask})[KEY_A]
    assert ({tile for share in allocation.shares for tile in share.tiles}, allocation.warnings) == (
        {0, 1},
        (),
    )


def test_a_running_container_that_does_not_fit_is_booked_with_a_warning():
    big = replace(B, containers=(container(millicores=700),))
    allocation = corrected([BOOKED_A], {KEY_A: BOOKED_A.ids, KEY_B: ("card0-5",)}, [A, big])[KEY_B]
    assert allocation.shares[0].millicores == 700
    assert "card0 is over-committed" in str(allocation.warnings[0])


def test_replicas_that_were_mixed_up_keep_the_tiles_that_they_were_told():
    after = corrected([BOOKED_A, BOOKED_B], {KEY_A: BOOKED_B.ids, KEY_B: BOOKED_A.ids}, [A, B])
    assert (tiles_of(after[KEY_A]), tiles_of(after[KEY_B])) == ([(1,)], [(0,)])
    assert not any(allocation.warnings for allocation in after.values())


def test_a_mix_up_of_unlike_pods_is_reported():
    other = replace(B, containers=(container(tiles=2),))
    after = corrected([BOOKED_A], {KEY_B: BOOKED_A.ids}, [A, other], [KEY_A])
    assert list(after) == [KEY_B]
    assert after[KEY_B].warnings == (GpuWhy.MISTAKEN(),)


def test_other_plugins_devices_and_cards_that_are_gone_book_nothing():
    held = {KEY_A._replace(resource="example.com/nic"): ("nic-0",), KEY_B: ("card7-0",)}
    assert corrected([], held, [A, B]) == {}


def on(gpus, allocations, held, *pods):
    return reconcile(inventory_of(*gpus), allocations, held, {p.uid: p for p in pods}, ())


def test_tiles_stay_booked_while_their_gpu_goes_and_returns_under_another_number():
    allocations, held = {KEY_A: BOOKED_A}, {KEY_A: BOOKED_A.ids}
    returned = card(5, address=card(0).address)
    for gpus in ([card(1)], [], [returned]):
        allocations = on(gpus, allocations, held, A)
        assert allocations == {KEY_A: replace(BOOKED_A, confirmed=True)}
    node = Node(returned)
    node.allocations = list(allocations.values())
    assert tiles_of(node.run(tiles=1)) == [(1,)]


@pytest.mark.parametrize("ids", [("card0-0",), ("card0-0", "card1-0")])
def test_a_gpu_that_was_away_when_the_state_file_was_rebuilt_is_booked_on_its_return(ids):
    user = replace(A, containers=(container(gpus=len(ids), tiles=len(ids)),))
    away = on([card(1)], {}, {KEY_A: ids}, user)
    back = on([card(0), card(1)], away, {KEY_A: ids}, user)
    booked = sorted((share.gpu, share.tiles) for share in back[KEY_A].shares)
    assert booked == [(card(number).address, (0,)) for number in range(len(ids))]


def test_an_allocation_without_an_owner_lasts_until_the_checkpoint_names_one():
    start = NodeState(inventory=NODE.inventory)
    (unowned,) = book_devices(start, I915, ["card0-0"], None).devices.values()
    assert corrected([unowned], {}, [A], [unowned.key]) == {unowned.key: unowned}
    assert corrected([unowned], {}, [A]) == corrected([unowned], None, None) == {}
    after = corrected([unowned], {KEY_A: ("card0-0",)}, [A], [unowned.key])
    assert (list(after), after[KEY_A].warnings) == ([KEY_A], ())


def test_an_allocation_is_booked_anew_when_fractions_are_switched_on():
    (whole,) = Node(card(0), fractions=False).admit(A)
    assert (whole.shares[0].millicores, tiles_of(whole)) == (0, [()])
    after = corrected([replace(whole, confirmed=True)], {KEY_A: whole.ids}, [A])[KEY_A]
    assert (after.shares[0].millicores, tiles_of(after)) == (400, [(0,)])


def test_a_mask_tells_the_tiles_even_if_a_claim_is_recorded_for_them():
    ended = replace(BOOKED_A, key=AllocationKey("claim", "gpu", "gpu.intel.com"))
    known = NODE.inventory, {}, {KEY_B: BOOKED_B.ids}, {B.uid: B}, ()
    after = reconcile(*known, lambda _: "0", [ended])
    assert after[KEY_B].shares == ended.shares
