"""Conversion, against bytes with NRI's own field numbers."""

from contextlib import suppress

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from closeknit.cpupolicy.annotations import read_preferences
from closeknit.model.idset import CpuSet
from closeknit.model.pod import Qos
from closeknit.model.runtime import (
    DOMAIN,
    OWN_LABEL,
    STATED_RESOURCES,
    Adjustment,
    BindMount,
    Cgroup,
    DeviceName,
    DeviceNode,
    NamedClaim,
    Pinning,
    RuntimeContainer,
    RuntimePod,
    SchedulingClass,
)
from closeknit.nri import replies, wire
from closeknit.nri.messages import SynchronizeBuffer
from tests.nri.recorder import ids
from tests.nri.wire import f


def listed(container=b"", pod=b"", state=3):
    buffer = SynchronizeBuffer()
    payload = f(1, f(1, "p"), pod) + f(2, f(1, "c"), f(2, "p"), f(4, state), container)
    buffer.add(wire.fields(memoryview(payload)))
    return buffer.take()


def pair(number, key, value):
    return f(number, f(1, key), f(2, value))


def mount(source, kind, *options):
    return f(9, f(1, "/in"), f(2, kind), f(3, source), *(f(4, option) for option in options))


def rule(allow, access, kind="", major=None, minor=None):
    numbers = [f(n, f(1, value)) for n, value in ((3, major), (4, minor)) if value is not None]
    return f(7, f(1, allow), f(2, kind), *numbers, f(5, access))


def test_every_field_of_a_container():
    pod = f(2, "web") + f(3, "u") + f(4, "shop") + pair(5, "l", "1")
    pod += pair(6, f"a.{DOMAIN}", b"\xff") + pair(6, "last-applied-configuration", "TOKEN")
    cpu = f(2, f(1, f(1, 1024)), f(2, f(1, -1)), f(3), f(6, "0-3,8"), f(7, "1"))
    pages = [
        f(3, f(1, size), f(2, limit))
        for size, limit in (("2MB", 4 << 20), ("1GB", 0), ("64KB", 1 << 16), ("huge", 1))
    ]
    linux = f(
        11,
        f(2, f(1, "/dev/sda"), f(2, "b"), f(3, 8), f(4, 1)),
        f(3, f(1, f(1, f(1, 500))), cpu, *pages, rule(1, "rw", "b", 8, 1)),
        f(4, f(1, -997)),
    )
    mounts = (
        mount("/rw", "bind", "rbind", "rw")
        + mount("/untyped", "", "bind")
        + mount("/ro", "bind", "rbind", "ro")
        + mount("proc", "proc")
    )
    container = f(3, "main") + pair(5, "k", "v") + f(8, "TOKEN=x") + mounts + linux + f(14, 99)
    assert listed(container, pod) == [
        RuntimeContainer(
            id="c",
            name="main",
            pod=RuntimePod(
                id="p",
                name="web",
                uid="u",
                namespace="shop",
                qos=Qos.GUARANTEED,
                labels={"l": "1"},
                annotations={f"a.{DOMAIN}": "\ufffd"},
            ),
            started=True,
            created_at=99,
            labels={"k": "v"},
            cgroup=Cgroup(
                shares=1024,
                quota=-1,
                period=0,
                memory_limit=500,
                huge_pages={2 << 20: 4 << 20, 1 << 16: 1 << 16},
                oom_score_adj=-997,
            ),
            cpus=ids("0-3,8"),
            mems=ids("1"),
            devices=(DeviceNode("/dev/sda", True, 8, 1),),
            mounts=(BindMount("/rw", "/in"), BindMount("/untyped", "/in")),
            read_only_paths=("/in",),
        )
    ]


@pytest.mark.parametrize(
    ("parent", "qos"),
    [
        ("/kubepods/pod1-2", Qos.GUARANTEED),
        ("/kubepods/burstable/pod1-2", Qos.BURSTABLE),
        ("/kubepods/besteffort/pod1-2", Qos.BEST_EFFORT),
        ("/kubepods.slice/kubepods-pod1_2.slice", Qos.GUARANTEED),
        ("/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1.slice", Qos.BURSTABLE),
        ("kubelet-kubepods-besteffort-pod1_2.slice", Qos.BEST_EFFORT),
        ("/burstable-vms/kubepods/pod1-2", Qos.GUARANTEED),
    ],
)
def test_qos_comes_from_the_cgroup_parent(parent, qos):
    assert listed(pod=f(8, f(3, parent)))[0].pod.qos is qos


@pytest.mark.parametrize(
    ("rules", "minors"),
    [
        ([], []),
        ([rule(0, "rwm"), rule(1, "rw", "c", 226, 0), rule(1, "r", "c", 226, 1)], [0]),
        ([rule(1, "rwm", "c", 226)], [0, 1]),
        ([rule(1, "rwm", "c", 226, -1), rule(0, "w", "c", 226, 0)], [1]),
        ([rule(1, "rwm", "b", 226, 0)], []),
        ([rule(1, "rwm")], []),
        ([rule(1, "rwm", "a", -1, -1), rule(1, "rw", "c", 226, 1)], [1]),
    ],
)
def test_only_devices_granted_for_writing_count(rules, minors):
    devices = [f(2, f(1, "/dev/x"), f(2, "c"), f(3, 226), f(4, minor)) for minor in (0, 1)]
    (found,) = listed(f(11, *devices, f(3, *rules)))
    assert [device.minor for device in found.devices] == minors


@pytest.mark.parametrize("cpus", ["3-1", "a", "0-99999999", b"\xff", "1,,2"])
def test_a_malformed_cpuset_is_no_pinning(cpus):
    assert not listed(f(11, f(3, f(2, f(6, cpus)))))[0].cpus


def test_only_live_containers_are_listed():
    started = [[one.started for one in listed(state=state)] for state in range(5)]
    assert started == [[], [False], [True], [True], []]


def test_labels_with_a_broken_one_count_as_left_out():
    (found,) = listed(pair(5, "a", "1") + f(5, b"\x0a\x05cut"))
    assert (found.labels.get("a"), found.labels) == (None, {})


@pytest.mark.parametrize(
    ("label", "is_own"),
    [
        (pair(5, *OWN_LABEL), True),
        (f(5, f(2, OWN_LABEL[1]), f(1, OWN_LABEL[0])), True),
        (pair(5, OWN_LABEL[0], "closeknit-demo"), False),
        (pair(5, "app", OWN_LABEL[1]), False),
    ],
)
def test_only_its_own_label_marks_a_pod_as_closeknits(label, is_own):
    assert listed(pod=label)[0].pod.is_own is is_own


@pytest.mark.parametrize(
    ("source", "is_kept"),
    [
        ("/run/containerd/io.containerd.grpc.v1.cri/sandboxes/1f/shm", False),
        ("/var/lib/kubelet/pods/1f/volumes/kubernetes.io~empty-dir/shm", True),
    ],
)
def test_shared_memory_counts_only_as_a_volume_which_may_hold_huge_pages(source, is_kept):
    (found,) = listed(f(9, f(1, "/dev/shm"), f(2, "bind"), f(3, source)))
    assert found.mounts == (BindMount(source, "/dev/shm"),) * is_kept


def test_a_container_without_its_pod_is_still_listed():
    path = f(11, f(5, "kubepods-burstable-pod1.slice:cri-containerd:c"))
    (found,) = listed(f(2, "gone") + pair(5, "io.kubernetes.pod.name", "web") + path)
    assert (found.pod.id, found.pod.name, found.pod.qos) == ("gone", "web", Qos.BURSTABLE)


@pytest.mark.parametrize(("count", "kept"), [(256, 256), (257, 0)])
def test_a_pod_with_too_many_labels_has_none(count, kept):
    (found,) = listed(pod=b"".join(pair(5, f"l{n}", "") for n in range(count)))
    assert len(found.pod.labels) == kept


@pytest.mark.parametrize("stated_at", [0, 5000])
def test_of_too_many_annotations_few_are_kept_and_none_is_followed(stated_at):
    pairs = [pair(6, f"cpu-class.{DOMAIN}/container.c{n}", "x") for n in range(5000)]
    pairs.insert(stated_at, pair(6, STATED_RESOURCES, "{}"))
    kept = listed(pod=b"".join(pairs))[0].pod.annotations
    assert len(kept) < 520
    assert STATED_RESOURCES in kept
    assert read_preferences(kept, "c0").cpu_class is None


FIELDS = st.recursive(
    st.binary(max_size=6) | st.builds(f, st.integers(1, 14), st.integers(-2, 1 << 63)),
    lambda inner: st.builds(f, st.integers(1, 14), inner, inner),
)


@given(FIELDS, FIELDS)
def test_whatever_decodes_is_converted(container, pod):
    with suppress(DecodeError):
        listed(container, pod)


def test_an_adjustment():
    scheduling = SchedulingClass(
        name="x",
        policy="deadline",
        nice=-5,
        priority=9,
        flags=("reset-on-fork", "dl-overrun"),
        runtime=1,
        deadline=2,
        period=3,
        io_class="be",
        io_priority=4,
    )
    wanted = Adjustment(Pinning(ids("2-3"), ids("0"), 2), BindMount("/s", "/d"), scheduling)
    scheduler = f(10, f(1, 7), f(2, -5), f(3, 9), f(4, b"\0\2"), f(5, 1), f(6, 2), f(7, 3))
    cpu = f(2, f(1, f(1, 2)), f(6, "2-3"), f(7, "0"))
    assert replies.adjustment(wanted).SerializeToString() == (
        f(3, f(1, "/d"), f(2, "bind"), f(3, "/s"), f(4, "bind"), f(4, "ro"), f(4, "rprivate"))
        + f(6, f(2, cpu), f(5, f(1, 2), f(2, 4)), scheduler)
    )


def test_a_class_claims_only_what_it_sets():
    wanted = Adjustment(Pinning(), scheduling=SchedulingClass(name="x", io_class="idle"))
    assert replies.adjustment(wanted).SerializeToString() == f(6, f(2, f(2)), f(5, f(1, 3)))


def test_an_update_on_the_wire():
    updates = {"c" * 200: Pinning(mems=ids("1"), quota=-1)}
    update = f(1, "c" * 200) + f(2, f(1, f(2, f(2, f(1, 2**64 - 1)), f(7, "1"))))
    assert replies.updates(updates, 2, 999, ignore_failure=True) == [f(2, update, f(3, 1))]
    assert replies.updates(updates, 1, 999, ignore_failure=False) == [f(1, update)]


@pytest.mark.parametrize(
    ("variable", "names"),
    [
        ("NVIDIA_VISIBLE_DEVICES=GPU-0a-1b, MIG-2c", ["GPU-0a-1b", "MIG-2c"]),
        ("NVIDIA_VISIBLE_DEVICES=3,0:1", ["nvidia.com/gpu=3", "nvidia.com/gpu=0:1"]),
        ("NVIDIA_VISIBLE_DEVICES=nvidia.com/gpu=2", ["nvidia.com/gpu=2"]),
        ("NVIDIA_VISIBLE_DEVICES=all,none,void,nvidia.com/gpu=all,", []),
        ("AMD_VISIBLE_DEVICES=0", []),
        ("PCIDEVICE_RDMA_IB=0000:3b:00.2,3b:00.3", ["0000:3b:00.2", "3b:00.3"]),
        ('PCIDEVICE_RDMA_IB_INFO={"0000:3b:00.2":{}}', []),
        ("PCI_RESOURCE_TOKEN=hunter2", []),
        ("TOKEN=GPU-0a", []),
    ],
)
def test_of_the_environment_only_names_of_devices_are_kept(variable, names):
    (one,) = listed(f(8, variable))
    assert one.device_names == tuple(DeviceName(variable.partition("=")[0], n) for n in names)


def test_a_claims_variable_from_cdi_outranks_the_pods_own():
    variables = ("a-1=0-63", "a-1=2,3", "a-1_main=2", "b=nonsense", "=1", "c d=1")
    (one,) = listed(b"".join(f(8, f"DRA_CPUSET_{text}") for text in variables))
    assert one.named_claims == (
        NamedClaim("a-1", "", CpuSet.parse("2-3")),
        NamedClaim("a-1", "main", CpuSet.parse("2")),
        NamedClaim("b"),
    )
    assert one.device_names == ()


def test_the_last_value_of_a_variable_counts_beside_cdi_names():
    variables = f(8, "NVIDIA_VISIBLE_DEVICES=0") + f(8, "NVIDIA_VISIBLE_DEVICES=void")
    (one,) = listed(variables + f(20, f(1, "amd.com/gpu=card1")) + f(20, f(1, b"\xff")))
    assert one.device_names == (DeviceName("amd.com/gpu", "amd.com/gpu=card1"),)
