"""The driver dra.cpu: what it publishes, what a claim gets, and where its containers run."""

import pytest
from msgspec.structs import replace

from closeknit.allocator import containers, cpu_claims
from closeknit.allocator.claims import ClaimConflictError, ClaimKey, NotPreparedError
from closeknit.allocator.containers import create_container, release
from closeknit.allocator.cpu_offer import allocate_cpus, free_cpus
from closeknit.allocator.cpu_slice import cpu_devices
from closeknit.allocator.describe import describe
from closeknit.allocator.state import NodeState
from closeknit.cpuclass.config import ClassSettings, CpuClass
from closeknit.cpupolicy import journal_format
from closeknit.cpupolicy.kinds import nearest_layout, new_policy
from closeknit.cpupolicy.pinning import exported, pinning_of
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.settings import NO_RESERVATION, CpuChoice
from closeknit.model.dra import Attribute, Features
from closeknit.model.errors import InputError, NotPlacedError
from closeknit.model.idset import CpuSet
from closeknit.model.kubelet import Owner
from closeknit.model.runtime import NO_QUOTA, NamedClaim, Pinning
from closeknit.model.tokens import token_id
from tests.support import balloons
from tests.support.admission import machine
from tests.support.cpu_claims import claim, result, user
from tests.support.placement import GIB, container, empty_state, warnings_of

SHAREABLE = Features(consumable_capacity=True)
MACHINE = machine(2, cores=4, gib=4)
NUMA = [one.cpus for one in MACHINE.numa_nodes]


def new_node(on=MACHINE, **settings):
    """Each NUMA node has 8 CPUs and 4 GiB, and the first core is reserved."""
    return NodeState(policy=new_policy(empty_state(on, **{"reserved": 2000} | settings).layout))


def prepared(node, uid, *results, is_running=False, **fields):
    return cpu_claims.prepare(node, claim(uid, *results, **fields), results, is_running=is_running)


def unprepared(node, uid):
    return cpu_claims.unprepare(node, node.claims[ClaimKey(uid, "dra.cpu")])


def owned(node, uid):
    return CpuSet.union(one.cpus for one in node.claims[ClaimKey(uid, "dra.cpu")].devices)


def pinning(node, name):
    return pinning_of(node.cpus, node.cpus.placed[name])


def values(node, capacity="cpu"):
    devices = cpu_devices(node, SHAREABLE)
    return {int(one.name[-3:]): one.capacity[f"dra.cpu/{capacity}"].value for one in devices}


def restarted(node, *running, found=None, remembers=True):
    """Only the claims and the journal outlast the agent."""
    real = [one for one in node.cpus.placed.values() if not one.container.is_reservation]
    journal = journal_format.decode(journal_format.encode(real), "") if remembers else {}
    found = found or {one.id: pinning(node, one.id) for one in running}
    empty = NodeState(policy=new_policy(node.cpus.layout), claims=node.claims, synchronized=False)
    return containers.synchronize(empty, running, found, journal)[0]


def without(cpus, whole=MACHINE):
    """Return the machine with these whole cores offline."""
    left = whole.cpus - cpus

    def cut(parts):
        return tuple(replace(one, cpus=one.cpus & left) for one in parts if one.cpus & left)

    parts = ("packages", "dies", "cores", "l2_caches", "l3_caches")
    nodes = tuple(replace(one, cpus=one.cpus & left) for one in whole.numa_nodes)
    changed = {name: cut(getattr(whole, name)) for name in parts}
    return replace(whole, cpus=left, offline_cpus=cpus, numa_nodes=nodes, **changed)


def adapted(node, to):
    return containers.adapt(node, nearest_layout(to, node.cpus.layout.settings, "", None))[0]


def test_devices_have_the_names_and_attributes_of_dra_driver_cpu():
    first, second = cpu_devices(new_node(), SHAREABLE)
    assert (first.name, second.name) == ("cpudevnuma000", "cpudevnuma001")
    assert second.allow_multiple_allocations
    assert second.attributes == {
        "resource.kubernetes.io/numaNode": Attribute(1),
        "dra.net/numaNode": Attribute(1),
        "dra.cpu/numaNodeID": Attribute(1),
        "dra.cpu/socketID": Attribute(1),
        "dra.cpu/numCPUs": Attribute(8),
        "dra.cpu/smtEnabled": Attribute(flag=True),
    }
    memory = second.capacity["dra.cpu/memory"]
    assert (memory.value, memory.request_policy.default) == ("4Gi", "0")


def test_a_claim_leaves_the_values_as_they_are_and_a_guaranteed_pod_lowers_them():
    node = new_node(reserved=NO_RESERVATION)
    held = prepared(node, "c", result(4, 1, "1Gi"))
    assert values(held) == values(node) == {0: "6", 1: "8"}
    assert values(held, "memory") == {0: "4Gi", 1: "4Gi"}
    busy = create_container(held, container("g", "G", 2, near=[NUMA[1]], memory=GIB))
    assert (values(busy)[1], values(busy, "memory")[1]) == ("6", "3Gi")


def test_the_emptiest_node_leads_for_a_scheduler_that_needs_it():
    features = replace(SHAREABLE, needs_emptiest_first=True)
    node = prepared(new_node(), "c", result(4))
    assert [one.name[-1] for one in cpu_devices(node, features)] == ["1", "0"]


def test_the_shared_pool_never_empties():
    node = new_node()
    assert sum(map(int, values(node).values())) == 13
    node = prepared(node, "a", result(8, 1))
    with pytest.raises(
        ClaimConflictError, match="6 CPUs on NUMA node 0, and other pods have left 5"
    ):
        prepared(node, "b", result(6))
    node = create_container(prepared(node, "b", result(5)), container("x"))
    assert len(pinning(node, "x").cpus - node.cpus.layout.reserved) == 1


def test_pitfall_6_a_device_never_becomes_whole_under_its_claims():
    assert cpu_devices(prepared(new_node(), "c", result(2)), Features()) == []


def test_pitfall_7_a_value_never_falls_below_what_claims_hold():
    node = prepared(new_node(), "c", result(6, 1, "3Gi"))
    small = replace(MACHINE.numa_nodes[1], memory_bytes=GIB)
    shrunk = replace(MACHINE, numa_nodes=(MACHINE.numa_nodes[0], small))
    node = adapted(node, without(NUMA[1], shrunk))
    assert (values(node)[1], values(node, "memory")[1]) == ("6", "3Gi")


def test_tokens_and_claims_are_not_promised_the_same_cpus():
    node = allocate_cpus(new_node(), Owner("p", "main"), [token_id(1, n) for n in range(6)])
    assert values(node)[1] in ("1", "2")
    with pytest.raises(ClaimConflictError):
        prepared(node, "c", result(4, 1))
    assert free_cpus(prepared(node, "c", result(2, 1)))[1] == 0


@pytest.mark.parametrize(
    ("asked", "settings", "said"),
    [
        (result("500m"), {}, "asks for 500m of dra.cpu/cpu. Ask for a whole number of CPUs"),
        (result("2500m"), {}, "such as 3"),
        (result(0), {}, "such as 1"),
        (result(3), {"full_cores_only": True}, "only whole cores of 2. Ask for 4 of"),
        (result(2, device="cpudev003"), {}, "cpudev003, which is not one of this node's NUMA"),
        (result(2, numa=7), {}, "cpudevnuma007, which is not"),
        (result(2, consumed_capacity={}), {}, "DRAConsumableCapacity"),
        (result("many"), {}, "is not a quantity"),
        (result(2), {"pin_cpu": False}, "pinCPU is off"),
    ],
)
def test_pitfall_5_half_a_cpu_or_half_a_core_is_refused_in_words(asked, settings, said):
    with pytest.raises(NotPreparedError, match=said) as caught:
        prepared(new_node(**settings), "c", asked)
    assert not isinstance(caught.value, ClaimConflictError)


def test_pitfall_5_an_admin_result_books_nothing():
    node = prepared(new_node(), "c", result(4, admin_access=True))
    assert (node.cpus.taken, values(node)) == (0, values(new_node()))


def test_a_claim_gets_whole_cores_on_its_node_and_sharers_move_off():
    node = prepared(create_container(new_node(), container("x", "B", 5)), "c", result(6, 1))
    cpus = owned(node, "c")
    assert (len(cpus), cpus <= NUMA[1]) == (6, True)
    assert node.cpus.layout.whole_cores(cpus.bits) == cpus.bits
    assert not pinning(node, "x").cpus & cpus
    assert unprepared(node, "c").cpus.taken == 0


def test_annotations_on_a_claim_choose_its_class_and_isolated_cpus():
    classes = ClassSettings(
        classes={name: CpuClass(name=name) for name in ("fast", "plain")},
        shared="plain",
        reserved="plain",
    )
    isolated = CpuSet.of(list(NUMA[1])[-2:])
    node = new_node(replace(MACHINE, isolated_cpus=isolated), classes=classes)
    says = {"cpu-class": "fast", "prefer-isolated-cpus": "true"}
    held = restarted(prepared(node, "c", result(2, 1), says=says))
    assert (owned(held, "c"), held.cpus.class_cpus) == (isolated, {"fast": isolated.bits})
    running = create_container(held, user("a", "c", cpu=2, says={"cpu-class": "plain"}))
    assert describe(running, "pod", "a").cpu_class == "fast"
    assert Why.CLAIM_DECIDES in warnings_of(running.cpus, "a")
    with pytest.raises(NotPreparedError, match="unknown CPU class 'quick'"):
        prepared(node, "c", result(2), says={"cpu-class": "quick"})


@pytest.mark.parametrize("kind", ["G", "B", "BE"])
def test_a_container_of_any_qos_runs_on_its_claim_and_takes_no_more(kind):
    held = prepared(new_node(), "c", result(4, 1, "3Gi"))
    node = create_container(
        held, user("a", "c", kind=kind, limit=4 * (kind == "B"), memory=3 * GIB * (kind != "BE"))
    )
    cpus, got = owned(node, "c"), pinning(node, "a")
    assert (got.cpus, got.quota) == (cpus, None if kind == "BE" else NO_QUOTA)
    assert str(got.mems) == ("0-1" if kind == "BE" else "1")  # it needs a limit to be confined
    assert (Why.CLAIM_WITHOUT_LIMIT in warnings_of(node.cpus, "a")) == (kind == "BE")
    assert (values(node), values(node, "memory")) == (values(held), values(held, "memory"))
    assert exported(node.cpus, node.cpus.placed["a"])["EXCLUSIVE_CPUS"] == cpus
    plan = describe(node, "pod", "a")
    assert (plan.exclusive_cpus, plan.why[0]) == (cpus, "It runs on the CPUs of the claim c.")


def test_memory_beyond_the_claim_is_booked_and_spills_rather_than_kill():
    node = prepared(new_node(), "c", result(4, 1, "2Gi"))
    node = create_container(node, user("a", "c", cpu=2, memory=3 * GIB))
    assert (str(pinning(node, "a").mems), values(node, "memory")[1]) == ("1", "3Gi")
    assert pinning(node, "a").quota is None  # its limit leaves room for the other
    node = create_container(node, user("b", "c", cpu=2, memory=2 * GIB))
    assert str(pinning(node, "b").mems) == "0-1"


def test_a_claims_memory_is_booked_before_any_container():
    node = prepared(new_node(), "c", result(2, 1, "3Gi"))
    with pytest.raises(ClaimConflictError, match=r"needs 2 GiB on NUMA node 1, .* left 1 GiB"):
        prepared(node, "d", result(2, 1, "2Gi"))
    node = create_container(node, container("g", "G", 2, near=[NUMA[1]], memory=2 * GIB))
    assert str(pinning(node, "g").mems) == "0-1"


def test_the_claim_keeps_its_cpus_through_init_containers_restarts_and_other_pods():
    node = prepared(new_node(), "c", result(4, 1), pods=("pod", "second"))
    cpus = owned(node, "c")
    for name, pod in (("init", "pod"), ("main", "pod"), ("main", "pod"), ("other", "second")):
        node = create_container(node, user(name, "c", pod=pod))
        assert pinning(node, name).cpus == cpus
        node = containers.keep(node, name)
    node = containers.release_pods(node, ["pod", "second"])
    assert CpuSet(node.cpus.taken) == cpus


def test_a_container_has_the_claims_and_requests_that_it_names():
    node = prepared(new_node(), "c", result(2, request="x"), *[result(2, 1, request="y/alt")] * 2)
    node = prepared(node, "d", result(1))
    node = create_container(node, user("both", "c", "d"))
    node = create_container(node, user("one", "c", NamedClaim("c", "y")))
    assert pinning(node, "both").cpus == owned(node, "c") | owned(node, "d")
    assert pinning(node, "one").cpus == owned(node, "c") & NUMA[1]
    assert [len(pinning(node, name).cpus) for name in ("both", "one")] == [7, 4]


def test_a_claim_replaces_the_reservation_that_came_with_its_pods_gpu():
    waiting = replace(container("main", "G", 6, near=[NUMA[1]], pod="pod"), pod_id="")
    node = replace(create_container(new_node(), waiting), reservations={"main": waiting})
    node = prepared(node, "c", result(2, 1))
    assert (node.reservations, CpuSet(node.cpus.taken)) == ({}, owned(node, "c"))


def test_a_resized_container_stays_on_its_claim():
    node = create_container(prepared(new_node(), "c", result(4, 1)), user("a", "c"))
    placed = node.cpus.placed["a"].container
    node = containers.resize(node, replace(placed, resources=user("a", cpu=6).resources))
    assert pinning(node, "a").cpus == owned(node, "c") == CpuSet(node.cpus.taken)
    assert warnings_of(node.cpus, "a") == [Why.CLAIM_IS_SMALLER]


def test_a_claim_far_from_a_device_is_said_to_be_and_fails_a_strict_hint():
    node = prepared(new_node(), "c", result(4, 1))
    far = create_container(node, user("a", "c", near=[NUMA[0]]))
    assert Why.FAR_CPUS in warnings_of(far.cpus, "a")
    strict = user("a", "c", near=[NUMA[0]])
    strict = replace(strict, preferences=replace(strict.preferences, strict_hints=True))
    with pytest.raises(NotPlacedError, match="its claim's CPUs"):
        create_container(node, strict)


def test_pitfall_8_a_pod_that_sets_the_variable_itself_gets_nothing():
    node = prepared(new_node(), "c", result(4, 1))
    named = NamedClaim("c", cpus=owned(node, "c"))
    thief = user("thief", named, "unknown", kind="B", cpu=1, pod="other")
    node = create_container(node, thief)
    for state in (node, restarted(node, thief)):
        assert not pinning(state, "thief").cpus & owned(node, "c")
        assert warnings_of(state.cpus, "thief") == [Why.CLAIM_IGNORED]


@pytest.mark.parametrize(("kind", "had"), [("G", None), ("G", MACHINE.cpus), ("B", NUMA[1])])
def test_pitfall_8_a_claim_outlasts_a_synchronize_that_shows_no_container(kind, had):
    node = prepared(new_node(), "c", result(4, 1, "1Gi"))
    cpus, other = owned(node, "c"), container("g", kind, 4)
    node = restarted(node, other, found={"g": Pinning(had)})
    assert (owned(node, "c"), pinning(node, "g").cpus & cpus) == (cpus, CpuSet())
    assert pinning(create_container(node, user("a", "c")), "a").cpus == cpus


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("has_balloons", [False, True])
def test_only_a_claim_in_use_takes_the_cpus_that_another_container_runs_on(has_balloons, is_used):
    """An unused claim may have been released while the state could not be saved."""
    node = NodeState(policy=balloons.Node(balloons.OWN).policy) if has_balloons else new_node()
    node = prepared(node, "c", result(2, 1))
    cpus, other = owned(node, "c"), container("g", "G", 2, namespace="own")
    running = [other, *[user("a", "c")] * is_used]
    node = restarted(node, *running, found={one.id: Pinning(cpus) for one in running})
    claimed, own = owned(node, "c"), pinning(node, "g").cpus
    assert (claimed if is_used else own) == cpus
    assert (len(claimed), len(own), len(claimed & own)) == (2, 2, 0)


@pytest.mark.parametrize("remembers", [True, False])
def test_a_restart_moves_no_container_of_a_claim(remembers):
    running = [user("a", "c", memory=GIB), user("b", "c", kind="BE"), container("x")]
    node = prepared(new_node(), "c", result(4, 1, "1Gi"))
    for one in running:
        node = create_container(node, one)
    after = restarted(node, *running, remembers=remembers)
    assert [pinning(after, one.id) for one in running] == [pinning(node, one.id) for one in running]


def test_pitfall_8_a_container_that_started_unpinned_is_brought_to_its_claim():
    node = prepared(new_node(), "c", result(4, 1))
    after = restarted(node, user("a", "c"), found={"a": Pinning()})
    assert pinning(after, "a").cpus == owned(node, "c") == CpuSet(after.cpus.taken)


def test_a_container_that_outlasts_its_claim_leaves_the_cpus_to_the_next():
    node = create_container(
        prepared(new_node(), "c", result(8, 1)), user("a", "c", kind="B", cpu=1)
    )
    node = prepared(unprepared(node, "c"), "d", result(8, 1))
    assert not pinning(node, "a").cpus & NUMA[1]


def test_a_claim_whose_cpus_go_offline_gets_others_and_its_containers_follow():
    node = create_container(prepared(new_node(), "c", result(4, 1)), user("a", "c"))
    lost = CpuSet(node.cpus.layout.with_siblings(1 << owned(node, "c").first))
    after = adapted(node, without(lost))
    cpus = owned(after, "c")
    assert (len(cpus), owned(node, "c") - lost <= cpus <= NUMA[1] - lost) == (4, True)
    assert pinning(after, "a").cpus == cpus


def test_a_claim_without_room_shares_until_its_cpus_are_back():
    node = create_container(prepared(new_node(), "c", result(8, 1)), user("a", "c"))
    away = restarted(adapted(node, without(NUMA[1])), user("a", "c"))
    assert not owned(away, "c")
    assert Why.CLAIM_WITHOUT_CPUS in warnings_of(away.cpus, "a")
    assert pinning(adapted(away, MACHINE), "a").cpus == NUMA[1]


def test_new_settings_may_move_a_claim_only_within_its_node():
    node = create_container(prepared(new_node(), "c", result(4, 1)), user("a", "c"))

    def reserving(cpus):
        return containers.reconfigure(node, new_node(reserved=CpuChoice(cpus)).cpus.layout, "f")[0]

    moved = reserving(owned(node, "c"))
    assert pinning(moved, "a").cpus == owned(moved, "c") == NUMA[1] - owned(node, "c")
    with pytest.raises(InputError, match="NUMA node of the claim default/c"):
        reserving(NUMA[1])


@pytest.mark.parametrize("kind", ["G", "B"])
def test_a_running_claim_of_dra_driver_cpu_keeps_its_cpus(kind):
    cpus = CpuSet.of(list(NUMA[1])[1:5])
    running = [user("a", NamedClaim("c", cpus=cpus), kind=kind), container("x")]
    node = restarted(new_node(), *running, found={"a": Pinning(cpus)})
    node = prepared(node, "c", result(4, 1), is_running=True)
    assert owned(node, "c") == pinning(node, "a").cpus == CpuSet(node.cpus.taken) == cpus
    assert not pinning(node, "x").cpus & cpus
    assert release(node, ["a"]).cpus.taken == cpus.bits


def test_a_take_over_costs_nobody_else_a_cpu():
    node = create_container(new_node(), container("g", "G", 4, near=[NUMA[1]]))
    theirs = pinning(node, "g").cpus
    node = create_container(node, user("a", NamedClaim("c", cpus=theirs), kind="B", cpu=1))
    node = prepared(node, "c", result(4, 1), is_running=True)
    assert (pinning(node, "g").cpus, owned(node, "c")) == (theirs, NUMA[1] - theirs)
