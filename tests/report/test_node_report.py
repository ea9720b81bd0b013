import base64
import random
import uuid
import zlib
from enum import Enum
from pathlib import Path
from types import UnionType
from typing import get_args

import msgspec
import pytest
from msgspec.structs import fields, replace

from closeknit.allocator.claims import ClaimedCpus, ClaimedGpu, ClaimKey, PreparedClaim
from closeknit.cpuclass.config import ClassSettings, CpuClass, PctPriority, Symbol
from closeknit.cpuclass.discovery import read_power
from closeknit.cpuclass.hardware import (
    FrequencyPolicy,
    Limits,
    PowerHardware,
    TurboDomain,
    TurboHardware,
    UncoreDomain,
)
from closeknit.cpupolicy.container import (
    AffinityRule,
    Container,
    CpuAllocation,
    DeviceHint,
    HintKind,
    Placement,
    Preferences,
    Resources,
    Sharing,
)
from closeknit.cpupolicy.demand import anchor_of
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.settings import (
    AllowedNamespaces,
    BalloonSettings,
    BalloonType,
    CpuChoice,
    Expression,
    IrqMode,
    Level,
    Load,
    Operator,
    PolicySettings,
    Priority,
    Unit,
)
from closeknit.gpu.card_labels import CardLabels
from closeknit.gpu.fractions.allocation import AllocationKey, DeviceAllocation, GpuShare
from closeknit.gpu.settings import (
    AllocationPolicy,
    ByPath,
    GpuPool,
    GpuSettings,
    HealthSettings,
    LabelTarget,
    Monitoring,
    PoolMatch,
)
from closeknit.host.discovery.machine import discover_machine
from closeknit.kubelet.node import read_kubelet_node
from closeknit.model.devices import DeviceType
from closeknit.model.errors import InputError
from closeknit.model.gpu import Gpu, GpuKind, Platform, Sriov, SriovRole
from closeknit.model.idset import IdSet
from closeknit.model.kubelet import (
    Assignments,
    CpuOption,
    KnownDevice,
    KubeletSettings,
    MemoryBlock,
    NodeMemory,
    Owner,
    Scope,
    TopologyPolicy,
)
from closeknit.model.machine import (
    Cache,
    Core,
    CoreKind,
    Die,
    Machine,
    MemoryKind,
    NumaNode,
    Package,
)
from closeknit.model.plugin_devices import PluginDevice
from closeknit.model.pod import Qos, Role
from closeknit.model.runtime import Cgroup, SchedulingClass
from closeknit.model.tokens import HeldTokens
from closeknit.report import node_report, usage_wire, wire
from closeknit.report.node import NodeSetup, NodeUsage
from closeknit.report.node_report import decode_setup, decode_usage, encode_setup, encode_usage
from closeknit.report.setup_wire import Setup
from closeknit.report.usage_wire import Usage
from closeknit.samples.roots import open_root
from tests.test_stored import FIXTURES

FIXTURE = Path(__file__).parents[1] / "fixtures" / "node-report-format-1.txt"
FULL_FIXTURE = FIXTURE.with_name("node-report-format-1-full.txt")
BALLOONS_FIXTURE = FIXTURE.with_name("node-report-format-2-balloons.txt")
CLAIMS_FIXTURE = FIXTURE.with_name("node-report-format-2.txt")


def setup_of(sample):
    root = open_root(f"sample:{sample}")
    node = read_kubelet_node(root)[0]
    fast = CpuClass(name="a", min_freq=800, max_freq=Symbol.TURBO, disabled_cstates=frozenset("xy"))
    classes = ClassSettings(classes={"a": fast}, shared="a", reserved="a")
    pool = GpuPool(name="a/b", match=PoolMatch(device_ids=frozenset([1, 9])))
    return NodeSetup(
        machine=node.machine,
        kubelet=node.settings,
        devices=node.devices,
        cpu_policy=PolicySettings(reserved=CpuChoice(IdSet(1)), classes=classes),
        power=read_power(root, node.machine),
        gpu=GpuSettings(shares=4, fractions=True, pools=(pool,)),
        gpus=node.machine.gpus,
    )


def usage_of(count):
    chance = random.Random(1)
    uids = sorted(str(uuid.UUID(int=chance.getrandbits(128))) for _ in range(count))
    owners, one = [Owner(uid, "main") for uid in uids], IdSet(1)
    placed = [
        CpuAllocation(
            Container(
                id=f"{at:04}{chance.getrandbits(240):x}",
                name="main",
                pod_id=f"{chance.getrandbits(256):x}",
                pod_name=uid[:8],
                pod_uid=uid,
                namespace="default",
                qos=Qos.GUARANTEED,
                resources=Resources(cpu=1000, memory=1 << 30, huge_pages={1 << 21: 1 << 22}),
                hints=(DeviceHint(HintKind.DEVICE, "/dev/dri/card0", IdSet(255)),),
            ),
            Placement(pool="root", sharing=Sharing.NONE, exclusive=IdSet(1 << at), mems=one),
        )
        for at, uid in enumerate(uids)
    ]
    shares = (GpuShare("0000:03:00.0", 100, 5, (0,)),)
    allocations = [
        DeviceAllocation(
            key=AllocationKey(*o, "a/b"),
            pod="d/p",
            role=Role.APP,
            position=0,
            ids=("x",),
            shares=shares,
        )
        for o in owners
    ]
    held = Assignments(
        devices={
            owner: {"a/b": frozenset([f"card0-{at}", "z"])} for at, owner in enumerate(owners)
        },
        cpus={owner: IdSet(1 << at) for at, owner in enumerate(owners)},
        memory=dict.fromkeys(owners, (MemoryBlock(one, "memory", 1 << 30),)),
        node_memory={0: NodeMemory({"memory": 1 << 40}, {"memory": 0}, count, one)},
    )
    names = {uid: f"default/{uid[:8]}" for uid in uids}
    return NodeUsage(
        assignments=held, pod_names=names, placed=tuple(placed), allocations=tuple(allocations)
    )


@pytest.mark.parametrize("sample", ["laptop", "mixed", "flex", "server"])
def test_a_setup_comes_back_whole(sample):
    setup = setup_of(sample)
    assert decode_setup(encode_setup(setup), "") == setup


def test_a_full_node_comes_back_whole_and_fits_with_room_to_spare():
    usage = usage_of(250)
    text = encode_usage(usage)
    assert decode_usage(text, "") == usage
    assert len(text) + len(encode_setup(setup_of("server"))) < node_report.MAX_TEXT / 2


def test_order_does_not_change_the_text():
    usage = usage_of(5)
    names = dict(reversed(usage.pod_names.items()))
    other = replace(usage, pod_names=names, allocations=usage.allocations[::-1])
    assert encode_usage(other) == encode_usage(usage)


def test_containers_keep_their_order_because_it_breaks_ties():
    usage = replace(usage_of(5), placed=usage_of(5).placed[::-1])
    assert decode_usage(encode_usage(usage), "") == usage


def test_what_a_pod_says_stays_behind_but_it_is_as_hard_to_move():
    usage, secret = usage_of(1), ("secret",)
    reasons = (Why.NO_SUCH_SCHEDULING(name="secret"),)
    rule = AffinityRule(None, Expression(secret, Operator.IN, secret), 1)
    container = replace(
        usage.placed[0].container,
        labels={"secret": ""},
        pod_labels={"secret": ""},
        preferences=Preferences(affinity=(rule,), ignored=reasons),
        hints=(DeviceHint(HintKind.MOUNT, "/secret", IdSet(1)),),
    )
    placed = CpuAllocation(
        container, replace(usage.placed[0].placement, why=reasons, warnings=reasons)
    )
    allocation = replace(usage.allocations[0], why=reasons, warnings=reasons)
    text = encode_usage(replace(usage, placed=(placed,), allocations=(allocation,)))
    assert b"secret" not in zlib.decompress(base64.b64decode(text[2:]))
    [read] = decode_usage(text, "").placed
    assert anchor_of(read.container) is anchor_of(container)
    assert [*map(str, read.placement.warnings)] == ["NO_SUCH_SCHEDULING."]


def test_format_1_still_opens():
    setup, usage = FIXTURE.read_text().split()
    assert decode_usage(usage, "") == usage_of(2)
    opened = decode_setup(setup, "")
    assert (str(opened.machine.cpus), opened.kubelet.policy) == ("0-63", "single-numa-node")
    assert opened.cpu_policy.classes.classes["a"].max_freq is Symbol.TURBO
    assert (opened.gpu.fractions, len(opened.gpus)) == (True, 4)


def packed(content):
    return "1:" + base64.b64encode(zlib.compress(content)).decode()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        pytest.param("", "is not a node's report", id="empty"),
        pytest.param("3:AAAA", "Upgrade closeknit", id="newer"),
        pytest.param("1:é", "damaged", id="not base64"),
        pytest.param("1:AAAA", "damaged", id="not zlib"),
        pytest.param(packed(b"\x80")[:-4], "damaged", id="cut short"),
        pytest.param(packed(b"\x01"), "damaged", id="not a map"),
        pytest.param(packed(bytes(node_report.MAX_BYTES + 1)), "too large", id="huge"),
        pytest.param(
            packed(msgspec.msgpack.encode({"assignments": {"cpus": {("a", "b"): -1}}})),
            "set of ids",
            id="not a set",
        ),
    ],
)
def test_bad_text_is_an_input_error(text, problem):
    with pytest.raises(InputError, match=problem):
        decode_usage(text, "node a")


def setup_with(change):
    text = encode_setup(setup_of("flex"))
    change(content := msgspec.msgpack.decode(zlib.decompress(base64.b64decode(text[2:]))))
    return packed(msgspec.msgpack.encode(content))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda setup: setup["gpu"].update(shares=10**9), "shares of GPUs"),
        (lambda setup: setup["gpus"][0].update(tiles=10**9), "tiles"),
        (lambda setup: setup["machine"]["numa_nodes"][0].update(id=1 << 33), "NUMA node's id"),
        (lambda setup: setup["machine"].update(cpus=b"\xff" * 8192), "set of ids"),
        (
            lambda setup: setup.update(devices={"a/b": [{"id": "", "numa": None}] * 40_000}),
            "40,000",
        ),
        (lambda setup: setup.update(kubelet={"policy": "x" * 100_000}), "Invalid enum"),
    ],
)
def test_a_small_text_cannot_stand_for_an_absurd_node(change, problem):
    with pytest.raises(InputError, match=problem) as caught:
        decode_setup(setup_with(change), "node a")
    assert len(str(caught.value)) < 400


def test_what_no_reader_would_take_is_not_written():
    with pytest.raises(InputError, match="Offer fewer shares"):
        encode_setup(replace(setup_of("flex"), gpu=GpuSettings(shares=100_000)))


def test_a_field_that_a_later_version_adds_is_skipped():
    assert decode_setup(setup_with(lambda setup: setup.update(later=1)), "") == setup_of("flex")


# fmt: off
def full_setup():
    """What the first line of FULL_FIXTURE holds."""
    ids = IdSet.parse
    gpu = Gpu(
        address="0000:03:00.1", pci_path=("pci0000:00", "0000:03:00.1"), vendor=0x8086,
        device=0x56C0, pci_class=0x0380, driver="i915", card="card1", render="renderD128",
        numa_node=1, kind=GpuKind.DISCRETE, model="Flex 170", tiles=2, memory_bytes=1 << 34,
        sriov=Sriov(role=SriovRole.VF, enabled_vfs=3, parent="0000:03:00.0"),
        platform=Platform(name="DG2", generation="12", graphics_version="12.55", media_version="1"),
        nodes=("card1",), by_path_links=("pci-card",), mei_nodes=("mei0",),
    )
    other = Gpu(address=None, kind=GpuKind.INTEGRATED, sriov=Sriov(role=SriovRole.PF))
    machine = Machine(
        cpu_model="Xeon", cpus=ids("0-15"), offline_cpus=ids("16"), isolated_cpus=ids("14-15"),
        packages=(Package(id=1, cpus=ids("0-15")),), dies=(Die(id=2, package=1, cpus=ids("0-7")),),
        cores=tuple(
            Core(id=3, package=1, die=2, cluster=4, kind=kind, cpus=ids("0,8"), base_khz=2000)
            for kind in (CoreKind.PERFORMANCE, CoreKind.EFFICIENT)
        ),
        l2_caches=(Cache(id=5, size_bytes=1 << 20, cpus=ids("0-1")),),
        l3_caches=(Cache(id=None, size_bytes=None, cpus=ids("0-7")),),
        numa_nodes=tuple(
            NumaNode(
                id=at, cpus=IdSet(at), memory_bytes=1 << 35, memory_kind=MemoryKind(kind),
                movable_only=True, distances={1: 21, 0: 10}, huge_pages={1 << 21: 6},
            )
            for at, kind in enumerate(ENUMS[MemoryKind].split())
        ),
        gpus=(gpu, other),
    )
    kubelet = KubeletSettings(
        policy=TopologyPolicy.RESTRICTED, scope=Scope.POD, prefer_closest=True, max_numa_nodes=16,
        static_cpus=True, cpu_options=frozenset(map(CpuOption, ENUMS[CpuOption].split())),
        reserved_cpus=ids("0"), reserved_millicores=500, static_memory=True,
        reserved_memory={0: {"memory": 1 << 30}}, hints_on_device_nodes=True,
    )
    fast = CpuClass(
        name="fast", min_freq=Symbol.BASE, max_freq=Symbol.TURBO, governor="performance",
        energy_preference="64", disabled_cstates=frozenset(["C6", "C1E"]),
        uncore_min_freq=Symbol.MIN, uncore_max_freq=2400, turbo_priority=7,
        pct_priority=PctPriority.HIGH, clos=2, pct_min_freq=900, pct_max_freq=3900, publish=True,
    )
    slow = CpuClass(name="slow", pct_priority=PctPriority.LOW)
    realtime = SchedulingClass(
        name="rt", policy="fifo", priority=9, flags=("reset-on-fork",), nice=-1, runtime=10,
        deadline=20, period=30, io_class="be", io_priority=4,
    )
    policy = PolicySettings(
        reserved=750, available=CpuChoice(cpus=ids("1"), excluded=True), pin_cpu=False,
        pin_memory=False, prefer_isolated=False, prefer_shared=True, full_cores_only=True,
        colocate_pods=True, colocate_namespaces=True, reserved_namespaces=("infra-*",),
        allowed_namespaces=AllowedNamespaces(
            reserved_cpus=("a",), isolated_cpus=("b",), preserved_cpus=(),
            cpu_classes={"fast": ("c",)}, scheduling_classes={"rt": ("d",)},
        ),
        default_priority=Priority.HIGH, unlimited_burstable=Level.NUMA,
        scheduling_classes={"rt": realtime}, namespace_scheduling={"d": "rt"},
        qos_scheduling={Qos.GUARANTEED: "rt", Qos.BURSTABLE: "x", Qos.BEST_EFFORT: "y"},
        classes=ClassSettings(
            classes={"slow": slow, "fast": fast}, shared="slow", reserved="fast",
            default_exclusive="other",
        ),
        pod_resource_api=True, http_endpoint=":8891",
    )
    frequencies = FrequencyPolicy(
        id=1, cpus=ids("1"), driver="intel_pstate", min_khz=800, max_khz=4000, base_khz=2000,
        governors=("powersave",), energy_preferences=("power",), numeric_preference=True,
    )
    domain = TurboDomain(
        socket=1, id=2, cpus=ids("0-3"), high_priority_cores=4, guaranteed_cores=3,
        turbo_enabled=True,
    )
    power = PowerHardware(
        policies=(frequencies,), idle_states={1: ("C1E", "C6")},
        uncore=(UncoreDomain(name="package_01_die_02", cpus=ids("0-7"), min_khz=7, max_khz=25),),
        turbo=TurboHardware(domains=(domain,), clos_limits=(Limits(min_khz=1, max_khz=2),)),
    )
    match = PoolMatch(
        kind=GpuKind.DISCRETE, models=("flex*",), device_ids=frozenset([9, 1]),
        addresses=frozenset(["0000:03:00.1"]), drivers=frozenset(["xe", "i915"]),
    )
    settings = GpuSettings(
        shares=4, policy=AllocationPolicy.BALANCED, monitoring=Monitoring.SPLIT,
        by_path=ByPath.LINKS,
        allowed_ids=frozenset([1]), denied_ids=frozenset([2]), path_prefix="/host", distinct=True,
        pools=(GpuPool(name="a/b", match=match, shares=2,
                       policy=AllocationPolicy.PACKED, distinct=True),),
        fractions=True, non_root_access=True, labels=LabelTarget.NFD,
        health=HealthSettings(
            temp_limit=90, gpu_temp_limit=91, memory_temp_limit=92, level_zero_socket="/zero",
            xpumd_socket="/xpumd",
        ),
    )
    known = KnownDevice(id="x", numa=ids("1"), healthy=False), KnownDevice(id="y", numa=None)
    return NodeSetup(
        machine=machine, kubelet=kubelet, devices={"a/b": known},
        unlocated_resources=frozenset(["c/d"]), cpu_policy=policy, power=power, gpu=settings,
        gpus=(gpu,),
    )


def full_usage(warning):
    """What the second line of FULL_FIXTURE holds."""
    ids, owner = IdSet.parse, Owner(pod="uid", container="main")
    anything = Expression(keys=(), operator=Operator.ALWAYS_TRUE)
    preferences = Preferences(
        shared_cpus=False, isolated_cpus=True, isolation_required=True, reserved_cpus=False,
        priority=Priority.LOW, hide_hyperthreads=True, unlimited_burstable=Level.L3,
        preserve_cpus=True, preserve_memory=True, cold_start_seconds=1.5, cpu_class="fast",
        memory_kinds=frozenset([MemoryKind.PMEM, MemoryKind.DRAM]), cpu_class_names_container=True,
        hint_kinds=frozenset([HintKind.DEVICE]), strict_hints=True, pick_by_hints=True,
        affinity=(AffinityRule(scope=None, match=anything, weight=0),),
    )
    container = Container(
        id="0", name="main", pod_id="sandbox", pod_name="web", pod_uid="uid", namespace="shop",
        qos=Qos.BURSTABLE, preferences=preferences, gpus=("card1",),
        resources=Resources(cpu=1, cpu_limit=2, memory=3, memory_limit=4, huge_pages={5: 6}),
        cgroup=Cgroup(
            shares=7, quota=8, period=9, memory_limit=10, huge_pages={11: 12}, oom_score_adj=-997
        ),
        hints=(
            DeviceHint(kind=HintKind.DEVICE, source="/dev/dri/card1", cpus=ids("0-7")),
            DeviceHint(kind=HintKind.MOUNT, source="", cpus=ids("8")),
            DeviceHint(kind=HintKind.POD_RESOURCE, source="a/b", cpus=ids("9")),
        ),
    )
    placement = Placement(
        pool="socket #1", sharing=Sharing.POOL, millicores=500, exclusive=ids("2"), idle=ids("10"),
        mems=ids("0-1"), cpu_class="slow", warnings=(warning,),
    )
    placed = [CpuAllocation(container=container, placement=placement)] + [
        CpuAllocation(
            container=replace(container, id=str(at), preferences=preferences, cgroup=Cgroup()),
            placement=Placement(pool="root", sharing=sharing),
        )
        for at, (sharing, preferences) in enumerate([
            (Sharing.NONE, Preferences()),
            (Sharing.RESERVED,
             Preferences(priority=Priority.NORMAL, unlimited_burstable=Level.SYSTEM)),
            (Sharing.PRESERVED, Preferences(priority=Priority.NONE, unlimited_burstable=Level.DIE)),
            (Sharing.POOL, Preferences(priority=Priority.HIGH, unlimited_burstable=Level.PACKAGE)),
        ], 1)
    ]
    allocations = tuple(
        DeviceAllocation(
            key=AllocationKey(pod_uid="uid", container=f"c{at}", resource="a/b"), pod="shop/web",
            role=role, position=at, ids=("x",), confirmed=True,
            shares=(GpuShare(gpu="0000:03:00.1", millicores=100, memory=5, tiles=(0, 1)),),
        )
        for at, role in enumerate([Role.INIT, Role.SIDECAR, Role.APP])
    )
    node = NodeMemory(allocatable={"memory": 9}, free={"memory": 8}, assignments=2, group=ids("1"))
    held = Assignments(
        devices={owner: {"a/b": frozenset("yx")}}, cpus={owner: ids("2-3")},
        memory={owner: (MemoryBlock(nodes=ids("1"), resource="memory", size=1),)},
        node_memory={1: node},
    )
    return NodeUsage(
        assignments=held, pod_names={"uid": "shop/web"}, placed=tuple(placed),
        allocations=allocations,
    )
# fmt: on


ENUMS = {
    IrqMode: "sink isolate",
    CoreKind: "performance efficient",
    MemoryKind: "dram hbm pmem cxl gpu none",
    GpuKind: "integrated discrete",
    SriovRole: "pf vf",
    TopologyPolicy: "none best-effort restricted single-numa-node",
    Scope: "container pod",
    CpuOption: (
        "full-pcpus-only distribute-cpus-across-numa align-by-socket "
        "distribute-cpus-across-cores strict-cpu-reservation prefer-align-cpus-by-uncorecache"
    ),
    Priority: "high normal low none",
    Level: "system package die numa l3cache",
    Qos: "Guaranteed Burstable BestEffort",
    Symbol: "min base turbo",
    PctPriority: "high low",
    AllocationPolicy: "none balanced packed",
    Monitoring: "single split",
    ByPath: "single none all links",
    LabelTarget: "auto nfd node none",
    Role: "init sidecar app",
    Sharing: "none pool reserved preserved balloon",
    Unit: "system package die numa l2cache core thread",
    DeviceType: "gpu nic nvme other",
    HintKind: "devices mounts pod-resources",
    Operator: (
        "Equals NotEqual In NotIn Matches "
        "MatchesNot MatchesAny MatchesNone Exists NotExist AlwaysTrue"
    ),
}
STAYS_ON_THE_NODE = {
    Container: "labels pod_labels created_with unlocated page_needs may_use_pages named_claims",
    Preferences: "balloon_type scheduling_class allowed_hint_paths denied_hint_paths "
    "rdt_class block_io_class irqs irqs_name_container ignored errors",
    Placement: "why warnings",
    DeviceAllocation: "why warnings",
    # An observing policy is off, and the rest place nothing.
    PolicySettings: "mode rdt block_io wants_topology withheld_interrupts",
    GpuSettings: "withheld",  # the report then lists no GPU
    Machine: "devices",
    NumaNode: "gpu",
    ClaimedGpu: "share_id",
    ClaimedCpus: "share_id",
    PreparedClaim: "devices",
}
WIRES = [one for one in wire.Wire.__subclasses__() if "overview" not in one.__module__]


def test_every_field_of_format_1_is_read():
    setup, usage = FULL_FIXTURE.read_text().split()
    assert decode_setup(setup, "") == full_setup()
    assert decode_usage(usage, "") == full_usage(Why.RECORDED(text="NOT_ISOLATED."))


def unpacked(text):
    """Builds of zlib may compress the same bytes differently."""
    version, body = text.split(":")
    return version, zlib.decompress(base64.b64decode(body))


def test_every_field_of_format_1_is_written_as_it_was():
    texts = encode_setup(full_setup()), encode_usage(full_usage(Why.NOT_ISOLATED()))
    assert [*map(unpacked, texts)] == [*map(unpacked, FULL_FIXTURE.read_text().split())]


def named_in(kind):
    yield kind
    for part in get_args(kind):
        yield from named_in(part)


def keys_in(kind, content):
    """Yield each wire struct with each key that the content has for it."""
    if kind in WIRES and isinstance(content, dict):
        for field in fields(kind):
            if field.encode_name in content:
                yield kind, field.encode_name
                yield from keys_in(field.type, content[field.encode_name])
    elif isinstance(kind, UnionType):
        for member in get_args(kind):
            yield from keys_in(member, content)
    elif isinstance(content, dict | list):
        for item in content.values() if isinstance(content, dict) else content:
            for part in get_args(kind):
                yield from keys_in(part, item)


def usage_with_added_keys():
    """These keys joined format 1 after its fixture was written."""
    placed = usage_of(1).placed[0]
    flags = dict.fromkeys(("is_privileged", "is_static", "is_own"), True)
    hints = (DeviceHint(HintKind.POD_RESOURCE, "a/b", IdSet(3), "nvidia0", DeviceType.GPU),)
    container = replace(placed.container, pod_resources=Resources(cpu=4000), hints=hints, **flags)
    container = replace(container, claims=("uid/cpus (claimed)",), claimed_memory=5)
    placement = replace(placed.placement, unconfined=True, claimed=IdSet(6))
    placement = replace(placement, why=(Why.MOVED_FROM_FULL(pool="root", before="socket #0"),))
    held = HeldTokens(frozenset(["numa0-1"]), "a/b", is_init=True, was_created=True)
    return NodeUsage(
        placed=(CpuAllocation(container, placement),),
        tokens={Owner("uid", "main"): held},
    )


def setup_with_added_keys():
    device = PluginDevice(
        resource="a/b",
        name="nvidia0",
        type=DeviceType.GPU,
        numa=IdSet(2),
        ids=("x",),
        is_resolved=True,
    )
    setup = full_setup()
    machine = replace(setup.machine, packages=(Package(0, setup.machine.cpus, is_numbered=False),))
    setup = replace(setup, kubelet=replace(setup.kubelet, release=36))
    return replace(
        setup, machine=machine, plugin_devices=(device,), dra_drivers=frozenset(["dra.cpu"])
    )


def test_the_added_keys_come_back_whole():
    assert decode_setup(encode_setup(setup_with_added_keys()), "f") == setup_with_added_keys()
    usage = usage_with_added_keys()
    assert decode_usage(encode_usage(usage), "f") == usage


def usage_with_claims():
    """What CLAIMS_FIXTURE holds."""
    share = GpuShare(gpu="0000:03:00.1", millicores=100, memory=5, tiles=(1,))
    gpus = (
        ClaimedGpu(request="a", name="0000-03-00-1-0x56c0", share=share, shares=2),
        ClaimedGpu(request="b", name="x", is_admin=True, share=GpuShare("y"), shares=None),
    )
    cpus = ClaimedCpus(
        request="c",
        name="cpudevnuma001",
        is_admin=True,
        numa=1,
        count=2,
        cpus=IdSet(12),
        memory=7,
        cpu_class="fast",
        isolated=False,
        priority="high",
    )
    claims = (
        PreparedClaim(
            key=ClaimKey("uid", driver), namespace="shop", name="web", pod_uids=("p",), devices=own
        )
        for driver, own in (("gpu.intel.com", gpus), ("dra.cpu", (cpus,)))
    )
    return NodeUsage(claims=tuple(claims))


def test_every_field_of_format_2_is_read_and_written_as_it_was():
    text = CLAIMS_FIXTURE.read_text().strip()
    assert decode_usage(text, "") == usage_with_claims()
    assert unpacked(encode_usage(usage_with_claims())) == unpacked(text)


def report_with_balloons():
    rule = Expression(("pod/name", "name"), Operator.IN, ("a/b",), "/")
    one = BalloonType(
        name="t",
        namespaces=("a*",),
        expressions=(rule,),
        group_by=("x", rule),
        components=("u",),
        devices=("/sys/class/drm/card0",),
        core_kind=CoreKind.EFFICIENT,
        priority=Priority.HIGH,
        loads=(Load("avx", Unit.CORE, True),),
        borrows_in=Unit.NUMA,
        pins_memory=False,
        memory_kinds=frozenset([MemoryKind.HBM]),
        cpu_class="c",
        scheduling_class="s",
    )
    one = replace(one, **{f.name: f.type(1) for f in fields(one) if f.default in (0, False)})
    balloons = BalloonSettings(
        types=(one,), preserve=(rule,), confines_reserved=False, located={"/sys/a": IdSet(3)}
    )
    classes = ClassSettings(classes={}, shared="c", reserved="c", turbo_spans_sockets=True)
    policy = PolicySettings(reserved=750, balloons=balloons, classes=classes)
    member = usage_of(1).placed[0]
    holder = CpuAllocation(
        replace(member.container, id="t[0] (balloon)"),
        Placement(pool="t[0]", sharing=Sharing.NONE, exclusive=IdSet(3)),
    )
    member = replace(member, placement=Placement(pool="t[0]", sharing=Sharing.BALLOON, group="ab"))
    return replace(setup_with_added_keys(), cpu_policy=policy), NodeUsage(placed=(holder, member))


def test_balloons_are_read_and_written_as_they_were_and_need_format_2():
    setup, usage = report_with_balloons()
    setup_text, usage_text = BALLOONS_FIXTURE.read_text().split()
    assert decode_setup(setup_text, "").cpu_policy == setup.cpu_policy
    assert [one.placement for one in decode_usage(usage_text, "").placed] == [
        one.placement for one in usage.placed
    ]
    assert unpacked(encode_setup(setup)) == unpacked(setup_text)
    assert encode_setup(setup)[:2] == encode_usage(usage)[:2] == "2:"


def setup_with_interrupts():
    sink = BalloonType(name="t", irq_claim=("24", "*eth0*"), irq_mode=IrqMode.SINK)
    policy = PolicySettings(
        reserved=750,
        controllable_interrupts=("*eth*",),
        allowed_namespaces=AllowedNamespaces(interrupts=("net",)),
        balloons=BalloonSettings(types=(sink,)),
    )
    return replace(setup_with_added_keys(), cpu_policy=policy)


def test_the_limits_on_interrupts_are_carried():
    setup = setup_with_interrupts()
    assert decode_setup(encode_setup(setup), "").cpu_policy == setup.cpu_policy


def setup_with_labels():
    labels = CardLabels(
        {"card0": "a/b"}, {"card1": {0: "a/c"}}, frozenset(["card1"]), {"card1": frozenset([1])}
    )
    return replace(setup_with_added_keys(), gpu_labels=labels)


def test_the_labels_of_cards_are_carried_in_format_1():
    text = encode_setup(setup_with_labels())
    assert (text[:2], decode_setup(text, "")) == ("1:", setup_with_labels())


def test_a_reader_of_format_1_refuses_only_the_nodes_that_have_claims(monkeypatch):
    setup = encode_setup(setup_with_added_keys())
    plain, claimed = encode_usage(usage_of(1)), encode_usage(usage_with_claims())
    monkeypatch.setattr(node_report, "FORMAT", 1)
    assert (decode_setup(setup, ""), decode_usage(plain, "")) == (
        setup_with_added_keys(),
        usage_of(1),
    )
    with pytest.raises(InputError, match=r"has format 2.*Upgrade closeknit"):
        decode_usage(claimed, "")


def test_the_full_fixture_sets_every_field():
    setup, usage = (
        msgspec.msgpack.decode(unpacked(t)[1]) for t in FULL_FIXTURE.read_text().split()
    )
    added = msgspec.msgpack.decode(unpacked(encode_usage(usage_with_added_keys()))[1])
    more = msgspec.msgpack.decode(unpacked(encode_setup(setup_with_added_keys()))[1])
    balloons, members = (
        msgspec.msgpack.decode(unpacked(t)[1]) for t in BALLOONS_FIXTURE.read_text().split()
    )
    found = {
        *keys_in(Setup, setup),
        *keys_in(Setup, more),
        *keys_in(Setup, msgspec.msgpack.decode(unpacked(encode_setup(setup_with_interrupts()))[1])),
        *keys_in(Setup, msgspec.msgpack.decode(unpacked(encode_setup(setup_with_labels()))[1])),
        *keys_in(Setup, balloons),
        *keys_in(Usage, members),
        *keys_in(Usage, usage),
        *keys_in(Usage, added),
        *keys_in(Usage, msgspec.msgpack.decode(unpacked(CLAIMS_FIXTURE.read_text().strip())[1])),
    }
    assert found == {(kind, field.encode_name) for kind in WIRES for field in fields(kind)}


@pytest.mark.parametrize("kind", WIRES)
def test_a_model_field_is_carried_or_is_known_to_stay_on_the_node(kind):
    model = {Setup: NodeSetup, Usage: NodeUsage}.get(kind) or globals()[kind.__name__.lstrip("_")]
    in_model, on_wire = set(model.__struct_fields__), set(kind.__struct_fields__)
    is_pod_text = kind is usage_wire._Expression  # a balloon type's expression is carried whole
    staying = "values separator" if is_pod_text else STAYS_ON_THE_NODE.get(model, "")
    assert in_model - on_wire == set(staying.split())
    derived = {Placement: {"unmet", "moved_from"}, PreparedClaim: {"gpus", "cpus"}}
    assert on_wire - in_model == derived.get(model, set())


def test_the_wire_borrows_only_enums_with_known_values_and_no_struct():
    kinds = {part for kind in WIRES for field in fields(kind) for part in named_in(field.type)}
    classes = {kind for kind in kinds if isinstance(kind, type)}
    assert {kind for kind in classes if issubclass(kind, msgspec.Struct)} <= set(WIRES)
    values = {kind: set(kind) for kind in classes if issubclass(kind, Enum)}
    assert values == {kind: set(text.split()) for kind, text in ENUMS.items()}


def test_format_1_of_the_overview_and_the_hardware():
    overview, hardware = (FIXTURES / "node-overview-format-1.txt").read_text().split()
    found = node_report.decode_overview(overview, "f")
    (problem,), (gpu,), (claim,) = found.health.problems, found.health.gpus, found.health.claims
    assert (problem.kind, gpu.unhealthy, claim.devices[0].holds) == ("kind", "hot", "all of card0")
    assert found.health.verified_otherwise == {"ml/a/main": None}
    assert [one.stranded_gpus for one in found.room.numa_nodes] == [1, 0]
    assert found.room.remote_pods == ("ml/b",)
    whole = discover_machine(open_root("sample:gpu-server"))
    machine = node_report.decode_hardware(hardware, "f", replace(whole, devices=()))
    assert machine.devices == tuple(replace(one, aliases=()) for one in whole.devices)
