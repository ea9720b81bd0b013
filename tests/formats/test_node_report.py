import base64
import random
import uuid
import zlib
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from closeknit.formats.reports import node_report
from closeknit.formats.reports.node_report import (
    decode_setup,
    decode_usage,
    encode_setup,
    encode_usage,
)
from closeknit.gpu.settings import GpuPool, GpuSettings, PoolMatch
from closeknit.host.power.discovery import read_power
from closeknit.host.root import open_root
from closeknit.model.cpu_class import ClassSettings, CpuClass, Symbol
from closeknit.model.errors import InputError
from closeknit.model.gpu_claim import Claim, ClaimKey, Share
from closeknit.model.idset import IdSet
from closeknit.model.kubelet import Assignments, MemoryBlock, NodeMemory, Owner
from closeknit.model.pod import Qos, Role
from closeknit.model.policy import CpuChoice, PolicySettings
from closeknit.model.wishes import AffinityRule, Expression, HintKind, Operator, Wishes
from closeknit.model.workload import DeviceHint, Placed, Placement, Resources, Sharing, Workload
from closeknit.placement.demand import anchor_of
from closeknit.queries.kubelet_node import read_kubelet_node
from closeknit.scheduling.report import NodeSetup, NodeUsage

FIXTURE = Path(__file__).with_name("fixtures") / "node-report-format-1.txt"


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
        Placed(
            Workload(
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
    shares = (Share("0000:03:00.0", 100, 5, (0,)),)
    claims = [
        Claim(
            key=ClaimKey(*o, "a/b"), pod="d/p", role=Role.APP, position=0, ids=("x",), shares=shares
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
    return NodeUsage(assignments=held, pod_names=names, placed=tuple(placed), claims=tuple(claims))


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
    other = replace(usage, pod_names=names, placed=usage.placed[::-1], claims=usage.claims[::-1])
    assert encode_usage(other) == encode_usage(usage)


def test_what_a_pod_says_stays_behind_but_it_is_as_hard_to_move():
    usage, secret = usage_of(1), ("secret",)
    rule = AffinityRule(None, Expression(secret, Operator.IN, secret), 1)
    workload = replace(
        usage.placed[0].workload,
        labels={"secret": ""},
        pod_labels={"secret": ""},
        wishes=Wishes(affinity=(rule,), ignored=secret),
        hints=(DeviceHint(HintKind.MOUNT, "/secret", IdSet(1)),),
    )
    placed = Placed(workload, replace(usage.placed[0].placement, why=secret, unmet=secret))
    claim = replace(usage.claims[0], why=secret, unmet=secret)
    text = encode_usage(replace(usage, placed=(placed,), claims=(claim,)))
    assert b"secret" not in zlib.decompress(base64.b64decode(text[2:]))
    assert anchor_of(decode_usage(text, "").placed[0].workload) is anchor_of(workload)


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
        pytest.param("2:AAAA", "Upgrade closeknit", id="newer"),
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
    change(fields := msgspec.msgpack.decode(zlib.decompress(base64.b64decode(text[2:]))))
    return packed(msgspec.msgpack.encode(fields))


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
