import pytest
from msgspec.structs import replace

from closeknit import read_machine
from closeknit.model.errors import InputError
from closeknit.model.idset import CpuSet
from closeknit.model.machine import Cache, Die
from closeknit.model.pod import Qos
from closeknit.model.policy import CpuChoice, Level, SchedulingClass
from closeknit.model.wishes import HintKind
from closeknit.model.workload import DeviceHint, NotPlacedError, Resources
from closeknit.placement import cgroups, decide
from closeknit.placement.adopt import Running, adopt, reconfigure
from closeknit.placement.pinning import exported
from closeknit.placement.pools import build_pools
from tests.support.admission import machine
from tests.support.placement import GIB, admitted, cpus_of, empty_ledger, placement_of, workload
from tests.support.shared import SHARED, needs_shared

# Node n has the cores 2n and 2n+1, and CPU c has the sibling c+8.
SMALL = machine(4, cores=2, per_socket=2, gib=4, huge_gib=1)
NODE = [str(node.cpus) for node in SMALL.numa_nodes]


def small(**settings):
    return empty_ledger(SMALL, **settings)


def test_the_tree_has_only_levels_that_divide():
    assert [pool.name for pool in build_pools(SMALL)] == [
        *("NUMA node #0", "NUMA node #1", "socket #0"),
        *("NUMA node #2", "NUMA node #3", "socket #1", "root"),
    ]
    assert [pool.name for pool in build_pools(read_machine("sample:laptop"))] == ["socket #0"]


def test_dies_and_caches_inside_a_numa_node():
    plain = machine(2, cores=8, threads=1, per_socket=2)
    groups = [CpuSet.of(range(start, start + 4)) for start in range(0, 16, 4)]
    pairs = [CpuSet.of([cpu, cpu + 1]) for cpu in range(0, 16, 2)]
    chiplets = replace(
        plain,
        dies=tuple(Die(n, 0, cpus) for n, cpus in enumerate(groups)),
        l3_caches=tuple(Cache(n, 0, cpus) for n, cpus in enumerate(pairs)),
    )
    lineage = [pool.name for pool in build_pools(chiplets)[0].lineage]
    assert lineage == ["die #0/0/L3 cache #0", "die #0/0", "NUMA node #0", "socket #0"]
    ledger = admitted(empty_ledger(chiplets, unlimited_burstable=Level.NUMA), workload("a", "B", 1))
    assert cpus_of(ledger, "a") == "8-15"


@needs_shared
@pytest.mark.parametrize(
    "name",
    ["xeon-offline-cpu0-node0", "xeon-memoryless-initiators", "power9-gpu-numa", "xeon-4s-sparse"],
)
def test_odd_machines_fill_up_to_the_last_cpu(name):
    odd = read_machine(SHARED / f"machines/{name}.tar.xz")
    ledger = admitted(
        empty_ledger(odd), *(workload(f"c{n}", "G", 1) for n in range(len(odd.cpus) - 1))
    )
    assert ledger.taken == ledger.policy.sharable.bits
    usable = {node.id for node in odd.numa_nodes if node.memory_kind not in ("none", "gpu")}
    assert all(set() < set(one.placement.mems) <= usable for one in ledger.placed.values())


def test_a_decision_says_what_ruled_out_the_others():
    ledger = admitted(small(), workload("a", "G", 3), workload("b", "G", 4))
    assert placement_of(ledger, "b").why == (
        "It is Guaranteed, and gets 4 CPUs of its own.",
        "Its pool is NUMA node #2.",
        "Not NUMA node #0 and NUMA node #1: too few free CPUs.",
        "Not NUMA node #3: as good, but later in the machine.",
        "Not socket #1, socket #0 and root: more NUMA nodes.",
    )


def test_a_refusal_gives_the_figures():
    ledger = admitted(small(), workload("a", "G", 10), workload("b", "B", 2.5))
    with pytest.raises(
        NotPlacedError, match=r"3 exclusive CPUs, and the node has 5 free CPUs, .* need 3"
    ):
        decide.admit(ledger, workload("c", "G", 3))


def test_odd_counts_get_cores_of_their_own_while_there_are_any():
    ledger = admitted(small(), *(workload(name, "G", 1, near=[NODE[1]]) for name in "abc"))
    assert [cpus_of(ledger, name) for name in "abc"] == ["2", "3", "10"]
    assert "share a core" in placement_of(ledger, "c").unmet[0]


def test_full_cores_only_holds_the_sibling_idle():
    ledger = admitted(small(full_cores_only=True), workload("a", "G", 3), workload("x", "B", 11))
    assert (cpus_of(ledger, "a"), str(placement_of(ledger, "a").idle)) == ("2-3,10", "11")
    assert cpus_of(ledger, "x") == "1,4-9,12-15"


def test_a_gpu_container_displaces_those_who_share_its_node():
    ledger = admitted(small(), *(workload(f"x{n}", "B", 1, 1) for n in range(4)))
    (resident,) = (
        id_ for id_, one in ledger.placed.items() if one.placement.pool == "NUMA node #2"
    )
    ledger = decide.admit(ledger, workload("gpu", "G", 4, near=[NODE[2]]))
    assert (cpus_of(ledger, "gpu"), placement_of(ledger, "gpu").unmet) == (NODE[2], ())
    moved = placement_of(ledger, resident)
    assert (moved.pool, str(moved.mems)) == ("socket #1", "2-3")
    assert "to make room for default/gpu/gpu" in moved.why[-1]


def test_a_container_that_shares_returns_to_its_device():
    first, second = workload("a", "G", 4, near=[NODE[2]]), workload("b", "B", 1, 1, near=[NODE[2]])
    ledger = admitted(small(), first, second)
    assert "are not near /dev/gpu0" in placement_of(ledger, "b").unmet[0]
    ledger = decide.release(ledger, ["a"])
    assert (cpus_of(ledger, "b"), placement_of(ledger, "b").unmet) == (NODE[2], ())


def test_a_strict_container_is_never_moved():
    strict = workload("s", "B", 1, 1, near=[NODE[2]], says={"strict.topologyhints": "true"})
    with pytest.raises(NotPlacedError):
        admitted(small(), strict, workload("all", "G", 15))
    ledger = admitted(small(), strict, workload("a", "G", 14))
    assert CpuSet.parse(cpus_of(ledger, "s")) <= CpuSet.parse(NODE[2])


def test_a_disk_does_not_pull_a_container_from_its_gpu():
    disk = DeviceHint(HintKind.MOUNT, "/data", CpuSet.parse(NODE[1]))
    both = workload("a", "G", 2, near=[NODE[3]])
    ledger = admitted(
        small(), replace(both, hints=(disk, *both.hints)), workload("b", "G", 2, hints=(disk,))
    )
    assert (cpus_of(ledger, "a"), cpus_of(ledger, "b")) == ("6,14", "2,10")


def test_picking_by_hints_takes_a_share_near_each_device():
    says = {"pick-resources-by-hints": "true"}
    ledger = admitted(small(), workload("a", "G", 4, near=[NODE[1], NODE[3]], says=says))
    assert (cpus_of(ledger, "a"), str(placement_of(ledger, "a").mems)) == ("2,6,10,14", "1,3")


def test_priority_follows_base_frequency_where_cores_are_of_one_kind():
    cores = tuple(
        replace(core, base_khz=2_700_000 if core.id % 2 else 2_100_000) for core in SMALL.cores
    )
    ledger = admitted(
        empty_ledger(replace(SMALL, cores=cores)),
        workload("a", "G", 2, says={"prefer-cpu-priority": "high"}),
        workload("b", "G", 2, says={"prefer-cpu-priority": "low"}),
    )
    assert (cpus_of(ledger, "a"), cpus_of(ledger, "b")) == ("3,11", "4,12")


def test_huge_pages_are_counted():
    def with_pages(name, gib):
        return workload(name, "G", 1, near=[NODE[2]], huge_pages={GIB: gib * GIB})

    ledger = admitted(small(), with_pages("a", 1), with_pages("b", 1))
    assert [str(placement_of(ledger, name).mems) for name in "ab"] == ["2", "2-3"]
    with pytest.raises(NotPlacedError, match="3 GiB of 1 GiB huge pages, and 2 GiB is left"):
        decide.admit(ledger, with_pages("c", 3))


def test_lower_qos_gives_up_its_memory_node():
    low = workload("low", "B", 0.1, 1, near=[NODE[2]], memory=2 * GIB)
    ledger = admitted(small(), low, workload("high", "G", 1, near=[NODE[2]], memory=2 * GIB))
    assert [str(placement_of(ledger, name).mems) for name in ("low", "high")] == ["2-3", "2"]


def test_a_gpu_container_can_reach_its_memory_limit():
    ledger = admitted(small(), workload("a", "B", 1, 1, near=[NODE[2]], memory_limit=5 * GIB))
    assert (cpus_of(ledger, "a"), str(placement_of(ledger, "a").mems)) == (NODE[2], "2-3")


def test_a_resize_keeps_the_cpus_that_it_can():
    ledger = admitted(small(), workload("a", "G", 2))
    grown = decide.resize(ledger, workload("a", "G", 6))
    shrunk = decide.resize(grown, workload("a", "G", 2))
    own = [placement_of(one, "a").exclusive for one in (ledger, grown, shrunk)]
    assert own[0] <= own[1]
    assert own[2] <= own[1]
    assert ledger.policy.whole_cores(own[2].bits) == own[2].bits


def test_affinity_expressions():
    rule = "b: [{scope: {key: namespace, operator: Matches, values: ['d*']}, match: %s, weight: 5}]"
    ledger = admitted(
        small(), workload("x", "G", 1), workload("a", "G", 1, pod_labels={"app": "db"})
    )
    for match in (
        "{key: pod/labels/app, operator: Exists}",
        "{key: name, operator: NotIn, values: [x]}",
        "{key: ':pod/name:qosclass', operator: Equals, values: ['a:Guaranteed']}",
    ):
        after = decide.admit(ledger, workload("b", "G", 1, says={"affinity": rule % match}))
        assert placement_of(after, "b").pool == placement_of(after, "a").pool


def test_a_new_configuration_moves_only_who_must_go():
    ledger = admitted(small(), workload("a", "G", 2), workload("b", "G", 4), workload("x"))
    assert [cpus_of(ledger, name) for name in "ab"] == ["2,10", NODE[2]]
    fewer = small(available=CpuChoice(CpuSet.parse("4"), excluded=True), prefer_shared=False).policy
    adoption = reconfigure(ledger, fewer)
    assert (adoption.moved, cpus_of(adoption.ledger, "a")) == (["b"], "2,10")
    assert CpuSet.parse("5,12-13") <= placement_of(adoption.ledger, "b").exclusive


def test_adoption_settles_a_double_booking_in_favour_of_the_record():
    ledger = admitted(small(), workload("a", "G", 2))
    cpus = placement_of(ledger, "a").exclusive
    running = [Running(workload("b", "G", 2), cpus), Running(workload("a", "G", 2), cpus)]
    adoption = adopt(ledger.policy, running, ledger.placed)
    assert (adoption.moved, placement_of(adoption.ledger, "a").exclusive) == (["b"], cpus)
    assert not placement_of(adoption.ledger, "b").exclusive & cpus


def test_a_running_container_that_does_not_fit_keeps_off_exclusive_cpus():
    running = [
        Running(workload("a", "G", 12), CpuSet.parse("2-7,10-15")),
        Running(workload("b", "G", 8)),
    ]
    adoption = adopt(small().policy, running, {})
    assert (list(adoption.homeless), cpus_of(adoption.ledger, "b")) == (["b"], "1,8-9")
    later = adopt(small().policy, running[1:], adoption.ledger.placed)
    assert len(placement_of(later.ledger, "b").exclusive) == 8


def test_resources_sh():
    ledger = admitted(small(), workload("a", "G", 1.5))
    values = {name: str(ids) for name, ids in exported(ledger, ledger.placed["a"]).items()}
    assert values == {
        "ALL_MEMS": "1",
        "DRAM_MEMS": "1",
        "EXCLUSIVE_CPUS": "2",
        "SHARED_CPUS": "3,10-11",
    }


def test_scheduling_class_precedence():
    classes = {name: SchedulingClass(name=name) for name in ("own", "team", "qos")}
    ledger = small(
        scheduling_classes=classes,
        namespace_scheduling={"team": "team"},
        qos_scheduling={Qos.BEST_EFFORT: "qos"},
    )
    asked = [
        workload("a", namespace="team", says={"scheduling-class": "own"}),
        workload("b", namespace="team", says={"scheduling-class": "typo"}),
        workload("c"),
    ]
    assert [decide.scheduling_class(ledger.policy, one).name for one in asked] == list(classes)
    assert "no scheduling class 'typo'" in placement_of(admitted(ledger, *asked), "b").unmet[0]


@pytest.mark.parametrize("qos", [Qos.GUARANTEED, Qos.BURSTABLE])
def test_requests_survive_the_way_through_cgroups(qos):
    for cpu in (*range(3, 3000), 256_000, *([300_000] * (qos is Qos.GUARANTEED))):
        cgroup = cgroups.cgroup_for(Resources(cpu=cpu, cpu_limit=cpu), qos, GIB)
        assert cgroups.resources_of(cgroup, qos, GIB).cpu == cpu


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"reserved": 17_000}, "asks for 17 CPUs, and 14 are available"),
        ({"reserved": CpuChoice(CpuSet.parse("99"))}, "99 are not online"),
        ({"reserved": CpuChoice(CpuSet.parse("0,15"))}, "isolated CPU only if"),
        ({"available": CpuChoice(CpuSet.parse("99"))}, "availableResources.cpu: leaves no online"),
    ],
)
def test_settings_that_do_not_suit_the_machine(settings, words):
    with pytest.raises(InputError, match=words):
        empty_ledger(replace(SMALL, isolated_cpus=CpuSet.parse("7,15")), **settings)
