"""IRQ affinity under both policies: the annotation, the daemon, and what it reports."""

import asyncio
import errno
import json
import os
import threading
from contextlib import asynccontextmanager

import pytest

from closeknit import plan
from closeknit.agent.cpu import irq_tuner
from closeknit.agent.store import Store
from closeknit.allocator.state import NodeState
from closeknit.cpuclass.sysfs_parts import Attributes
from closeknit.cpupolicy.interrupts import steering_of
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.topology_aware.policy import TopologyAware
from closeknit.demo.demo import manifest
from closeknit.demo.node import Node
from closeknit.demo.runtime import RefusedError
from closeknit.host.root import Root
from closeknit.model.errors import InputError, NotPlacedError
from closeknit.model.idset import CpuSet
from tests.support import balloons
from tests.support.cli import closeknit, closeknit_json
from tests.support.interrupts import Interrupts
from tests.support.placement import admitted, container, empty_state, reconfigure, warnings_of
from tests.support.policy_node import PolicyNode
from tests.support.waiting import eventually

KEY = "irq-affinity.resource-policy.nri.io"
ALL = CpuSet.parse("0-63")
ETH = "{claim: ['*eth0*'], mask: ['*']}"


@pytest.fixture
def node(tmp_path):
    node = PolicyNode(tmp_path)
    node.irqs = Interrupts(tmp_path)
    return node


async def test_claims_and_masks_follow_a_container_and_survive_a_kill(node):
    irqs, before = node.irqs, node.irqs.all()
    async with node.runtime:
        async with node.plugin():
            own = await node.run("a", "G", 2, says={"irq-affinity": ETH})
            await eventually(lambda: irqs[40] == ALL - own)
            assert (irqs[30], irqs[31], str(irqs[4])) == (own, own, "0")
            other = await node.run("b", "G", 2, says={"irq-affinity": "claim: [31]"})
            await eventually(lambda: irqs[31] == own | other)
            with pytest.raises(RefusedError, match="names it, and it has no exclusive CPUs"):
                await node.run("c", "B", 1, says={"irq-affinity/container.c": ETH})
        await node.runtime.stop("a")
        async with node.plugin():
            await eventually(lambda: irqs.all() == before | {31: str(other)})
    result = closeknit("restore", f"--root={node.root}", f"--state-dir={node.state}")
    assert (result.exit_code, irqs.all()) == (0, before)
    assert "Traceback" not in node.log


async def test_status_lists_the_moved_interrupts_even_after_a_restart(tmp_path):
    def status():
        return closeknit_json("status", "--root", tmp_path)["interrupts"]

    async def until_listed(count):
        async with asyncio.timeout(20):
            while len((await node.status()).interrupts) != count:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    node, pod = Node(tmp_path, "server"), manifest("a", {"cpu": 2})
    irqs, pod["metadata"]["annotations"] = Interrupts(tmp_path), {KEY: ETH}
    node.config.write_text("cpuPolicy: {pinCPU: true}")
    async with node:
        async with node.agent():
            await node.until_served()
            assert status() == []
            await node.run(pod)
            await until_listed(3)
        async with node.agent():
            await node.until_served()
            await until_listed(3)
            listed, text = status(), closeknit("status", "--root", tmp_path).stdout
            own, rest = irqs[30], irqs[40]
            await node.delete("a")
            await until_listed(0)
    # The mask names the serial port's interrupt too, but that was never on those CPUs.
    assert [one["number"] for one in listed] == [30, 31, 40]
    assert listed[2] == {
        "number": 40,
        "description": "IR-PCI-MSIX-0000:5e:00.0 1-edge nvme0q1",
        "cpus": list(ALL - own),
        "original_cpus": list(ALL),
        "asked_by": ["default/a/main"],
    }
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "IRQ affinity: has moved 3 interrupts" in lines
    assert f"30-31 ice-eth0-TxRx-0 and 1 more {own} 0-63 default/a/main" in lines
    assert f"40 nvme0q1 {rest} 0-63 default/a/main" in lines


async def test_a_node_that_does_not_ask_loads_nothing(node, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    node.configure(controllableInterrupts=["*"])
    async with node.runtime, node.plugin():
        await node.run("plain", "G", 2), await node.run("next", "G", 2)
        assert "closeknit.irq" not in node.log
        own = await node.run("a", "G", 2, says={"irq-affinity": ETH})
        await eventually(lambda: node.irqs[30] == own)
        assert "closeknit.irq" in node.log


async def test_balloons_follow_their_cpus_and_the_configuration(node):
    def configure(*types):
        spec = {"reservedResources": {"cpu": "cpuset:0"}, "balloonTypes": types}
        node.config.write_text(json.dumps({"kind": "BalloonsPolicy", "spec": spec}))

    irqs, before = node.irqs, node.irqs.all()
    net = {"name": "net", "namespaces": ["default"]}
    steering = net | {"irqClaim": ["*TxRx-0", 31], "irqMode": "isolate"}
    configure(steering)
    async with node.runtime, node.plugin():
        await node.run("a", "B", 2)
        await eventually(lambda: irqs[31] == node.cpus("a"))
        grown = await node.run("b", "B", 2)
        await eventually(lambda: (irqs[30], irqs[40], len(grown)) == (grown, ALL - grown, 4))
        configure(steering, {"name": "reserved", "minCPUs": 1, "irqMode": "sink"})
        await eventually(lambda: str(irqs[40]) == "0")
        assert irqs[30] == node.cpus("a")
        configure(net)
        await eventually(lambda: irqs.all() == before)
    assert "Traceback" not in node.log


def planned(node, value, scope="/pod", cpu="2", **policy):
    limits = {"cpu": cpu, "memory": "1Gi"}
    spec = {"containers": [{"name": "c", "resources": {"limits": limits}}]}
    metadata = {"name": "p", "annotations": {KEY + scope: value}}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    config = {"cpuPolicy": {"pinCPU": True} | policy}
    return plan(json.dumps(pod), json.dumps(config), node.root)[0]


@pytest.mark.parametrize(
    ("value", "options", "words"),
    [
        ("mode: last", {}, "mode: cannot be 'last'"),
        ("claims: [1]", {}, "Write claim"),
        ("claim: 30", {}, "claim: "),
        ("claim: ['']", {}, "claim[0]: is empty"),
        (f"mask: {list(range(65))}", {}, "more than 64 interrupts"),
        (ETH, {"scope": "/container.c", "cpu": "500m"}, "it has no exclusive CPUs"),
        (ETH, {"controllableInterrupts": ["*eth*"]}, "'*' matches IRQ 4 (ttyS0), outside"),
        ("claim: ['*1-edge*']", {"controllableInterrupts": ["*eth*"]}, "IRQ 40 (nvme0q1)"),
    ],
)
def test_plan_refuses_what_cannot_hold(node, value, options, words):
    assert words in planned(node, value, **options).error


@pytest.mark.parametrize(
    ("value", "options", "words"),
    [
        (ETH, {"controllableInterrupts": ["*eth*", "*"]}, ""),
        ("claim: [40, '*eth0*', '*eth9*']", {"controllableInterrupts": ["*eth*"]}, ""),
        ("", {"scope": "/container.c", "cpu": "500m"}, ""),
        (ETH, {"cpu": "500m"}, "ignored: it has no exclusive CPUs"),
        (ETH, {"pinCPU": False}, "ignored: closeknit does not pin CPUs"),
        (ETH, {"allowedNamespaces": {"interrupts": []}}, "not in allowedNamespaces.interrupts"),
        (ETH, {"kind": "BalloonsPolicy"}, "policy ignores its annotation irq-affinity"),
    ],
)
def test_plan_places_the_rest_and_says_what_is_ignored(node, value, options, words):
    (one,) = planned(node, value, **options).containers
    assert [words in str(warning) for warning in one.unmet] == [True] * bool(words)


def test_a_balloon_type_cannot_claim_what_is_not_controllable(node):
    policy = {"kind": "BalloonsPolicy", "controllableInterrupts": ["*eth*"]}
    with pytest.raises(InputError, match=r"irqClaim of the type a: .* IRQ 40 \(nvme0q1\)"):
        planned(node, "", **policy, balloonTypes=[{"name": "a", "irqClaim": ["*nvme*"]}])


def asking(value, **settings):
    one = container("a", "G", 2, says={"irq-affinity": value})
    return admitted(empty_state(balloons.MACHINE, **settings), one)


def test_without_the_nodes_interrupts_only_a_star_is_refused():
    assert asking("claim: ['*nvme*']", controllable_interrupts=("*eth*",)).placed
    with pytest.raises(NotPlacedError, match="'\\*' matches interrupts, outside"):
        asking("mask: ['*']", controllable_interrupts=("*eth*",))


def test_a_limit_that_is_added_ends_a_running_containers_claim():
    state, (limited, _) = asking(ETH), balloons.read(allowedNamespaces={"interrupts": []})
    layout = empty_state(balloons.MACHINE, allowed_namespaces=limited.allowed_namespaces).layout
    after = reconfigure(state, layout).policy.state
    assert (len(steering_of(state).rules), steering_of(after).rules) == (1, ())
    assert warnings_of(after, "a") == [Why.IRQS_IGNORED]


def test_an_annotation_is_no_way_into_a_balloon_that_claims():
    node = balloons.Node({"name": "net", "irqClaim": ["30"]}, allowedNamespaces={"interrupts": []})
    node.run("a", "B", 1, says={"balloon.balloons": "net"})
    assert steering_of(node.state).rules == ()


@asynccontextmanager
async def tuning(root, monkeypatch, value, errors=None):
    def write(attributes, directory, name, text):
        if code := (errors or {}).get(int(directory.rpartition("/")[2])):
            raise OSError(code, os.strerror(code))
        real(attributes, directory, name, text)

    real, store = Attributes.write, Store()
    monkeypatch.setattr(Attributes, "write", write)
    monkeypatch.setattr(irq_tuner, "POLL_SECONDS", 0.01)
    store.node = NodeState(policy=TopologyAware(asking(value)), synchronized=True)
    tuner = irq_tuner.IrqTuner(store, Root(str(root)), root / "state", threading.Lock())
    task = asyncio.create_task(tuner.run())
    yield tuner
    assert not task.done()
    task.cancel()


def told(tuner):
    return [(one.kind, one.severity.value, one.text) for one in tuner.problems()]


async def test_each_obstacle_is_told_to_the_pod(tmp_path, monkeypatch):
    Interrupts(tmp_path)
    errors = {4: errno.EROFS, 30: errno.EIO, 31: errno.ENOSPC, 40: errno.EIO}
    value = "{claim: [4, '*eth0*', eth1], mask: ['*']}"
    async with tuning(tmp_path, monkeypatch, value, errors) as tuner:
        problems = await eventually(lambda: told(tuner))
    assert [(kind, severity) for kind, severity, _ in problems] == [
        ("irq_not_writable", "warning"),
        ("irq_claim_refused", "warning"),
        ("irq_not_moved", "warning"),
        ("irq_unmovable", "notice"),
        ("irq_not_found", "notice"),
    ]
    assert problems[0][2].startswith("default/a/a: /proc/irq is not writable (Read-only file")
    assert "refuses to move IRQ 40 (nvme0q1)." in problems[3][2]


async def test_a_program_that_keeps_moving_an_interrupt_is_reported(tmp_path, monkeypatch):
    irqs = Interrupts(tmp_path)
    async with tuning(tmp_path, monkeypatch, "claim: [30]") as tuner:
        await eventually(lambda: tuner.outcome.targets)
        own = irqs[30]
        for count in (1, 2, 3):
            assert told(tuner) == []
            irqs[30] = "0"
            await eventually(lambda count=count: tuner.repairs == count)
        assert (irqs[30], told(tuner)[0][0]) == (own, "irq_overwritten")


async def test_a_missing_list_of_interrupts_is_reported_until_it_is_there(tmp_path, monkeypatch):
    async with tuning(tmp_path, monkeypatch, "claim: [30]") as tuner:
        assert (await eventually(lambda: told(tuner)))[0][0] == "irqs_unknown"
        irqs = Interrupts(tmp_path)
        await eventually(lambda: len(irqs[30]) == 2 and not told(tuner))
