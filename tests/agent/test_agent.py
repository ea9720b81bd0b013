"""The agent as a process, on the fake node."""

import asyncio
import json
import stat

import pytest

from closeknit.demo.demo import manifest
from closeknit.demo.node import Node
from closeknit.model.idset import CpuSet
from tests.support.cli import closeknit, closeknit_json
from tests.support.waiting import eventually

I915 = "gpu.intel.com/i915"
POLICY = {"reservedResources": {"cpu": "cpuset:0,32"}}
SOCKETS = CpuSet.parse("0-15,32-47"), CpuSet.parse("16-31,48-63")


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path, "server")
    configure(node)
    yield node
    assert "Traceback" not in node.log.read_text()


def configure(node, gpu=None, policy=POLICY):
    (node.root / "new").write_text(json.dumps({"gpu": gpu or {}, "cpuPolicy": policy}))
    (node.root / "new").rename(node.config)


async def run(node, name, annotations=None, create=True, **asks):
    pod = manifest(name, asks)
    pod["metadata"]["annotations"] = annotations or {}
    assert (await node.run(pod, create)).refusal is None
    return node.runtime.containers.get(f"{name}.main")


async def seen(node):
    return {
        pod.name.removeprefix("default/"): pod.containers[0] for pod in (await node.status()).pods
    }


async def said(node, words):
    await eventually(lambda: words in node.log.read_text())


@pytest.mark.parametrize("taken", [0, 1])
async def test_the_gpu_follows_the_free_cpus(node, taken):
    async with node, node.agent():
        await node.until_served()
        first = await run(node, "first", cpu=28)
        if first.cpus - SOCKETS[taken]:
            first = await run(node, "second", cpu=28)
            await node.delete("first")
        assert not first.cpus - SOCKETS[taken]
        got = await run(node, "gpu", cpu=8, i915=2)
        assert not got.cpus - SOCKETS[1 - taken]
        assert list(got.mems) == [1 - taken]
        assert (await seen(node))["gpu"].gpus == [("card2", "card3"), ("card0", "card1")][taken]


async def test_cpus_are_reserved_while_the_image_is_pulled_and_freed_with_the_pod(node):
    async with node, node.agent():
        await node.until_served()
        await run(node, "slow", create=False, cpu=24, i915=1)
        held = (await seen(node))["slow"]
        assert "reserved until the runtime creates it" in held.why[0]
        assert not (await run(node, "other", cpu=24)).cpus & held.cpus
        await node.delete("slow")
        async with asyncio.timeout(10):
            while "slow" in await seen(node):
                await node.status()
        assert (await run(node, "next", cpu=28)).cpus & held.cpus


async def test_a_pod_hears_of_annotations_that_are_ignored(node):
    notes = {"gas-allocate-xelink": "1", "resource-manager.nri.io/anti-affinity": "main: [other]"}
    async with node, node.agent():
        await node.until_served()
        await run(node, "a", notes, cpu=2, i915=1)
        await eventually(lambda: all(key in str(node.api.events) for key in notes))
        assert {event["reason"] for event in node.api.events} == {"WishNotMet"}


async def test_status_says_who_has_what_and_a_pod_hears_of_an_unmet_preference(node):
    notes = {"prefer-isolated-cpus.resource-policy.nri.io": "true"}
    async with node, node.agent():
        await node.until_served()
        got = await run(node, "a", notes, cpu=2, i915=1)
        (event,) = await eventually(lambda: node.api.events)
        document = closeknit_json("status", "--root", node.root)
        text = closeknit("status", "--root", node.root)
        picture = closeknit("status", "--root", node.root, "-o", "svg").stdout
        mode = (node.root / "run/closeknit/agent.sock").stat().st_mode
    (container,) = document["pods"][0]["containers"]
    assert (container["exclusive_cpus"], container["gpus"]) == (list(got.cpus), ["card0"])
    assert [gpu["users"] for gpu in document["gpus"]] == [["default/a/main"], [], [], []]
    assert (event["reason"], event["involvedObject"]["name"]) == ("WishNotMet", "a")
    assert container["unmet"][0] in event["message"]
    assert text.exit_code == 0
    assert "Unmet: " in text.stdout
    assert "a/main" in picture
    assert stat.S_IMODE(mode) == 0o600
    gone = closeknit("status", "--root", node.root)
    assert gone.exit_code == 2
    assert "Check that `closeknit agent` runs" in gone.stderr


async def test_each_part_is_switched_and_changed_live_and_a_bad_section_changes_nothing(node):
    configure(node, policy={})
    async with node, node.agent():
        await node.kubelet.until(lambda: node.kubelet.capacity() == {I915: 4})
        assert not (await run(node, "early", cpu=4, i915=1)).cpus
        configure(node, {"sharedDevNum": 3})
        await node.kubelet.until(lambda: node.kubelet.capacity() == {I915: 12})
        await node.runtime.until(lambda: node.runtime.containers["early.main"].cpus)
        pinned = node.runtime.containers["early.main"].cpus
        assert len(pinned) == 4
        assert not pinned - SOCKETS[0]
        configure(node, {"sharedDevNum": 5}, {"reservedResources": {"cpu": "cpuset:900"}})
        await said(node, "the CPUs 900 are not online")
        await node.kubelet.until(lambda: node.kubelet.capacity() == {I915: 20})
        assert node.runtime.containers["early.main"].cpus == pinned
        configure(node, {"enabled": False})
        await node.kubelet.until(lambda: not node.kubelet.capacity())
        assert node.runtime.synchronized
        configure(node, policy={})
        await node.runtime.until(lambda: not node.runtime.synchronized)
        await node.kubelet.until(lambda: node.kubelet.capacity() == {I915: 4})
        assert node.runtime.containers["early.main"].cpus == pinned


async def test_gpus_are_served_without_a_runtime(node):
    async with node:
        await node.runtime.__aexit__()
        async with node.agent():
            await node.kubelet.until(node.kubelet.capacity)
            await run(node, "a", cpu=2, i915=1)
            result = closeknit("status", "--root", node.root)
    assert result.exit_code == 1
    assert "CPU policy: waits for the runtime" in result.stdout


async def test_cpus_are_placed_without_a_kubelet_or_an_api_server(node):
    async with node:
        await node.kubelet.__aexit__()
        await node.api.__aexit__()
        node.kubelet.plugins.clear()
        async with node.agent():
            await node.runtime.until_synchronized()
            assert len((await run(node, "a", cpu=2)).cpus) == 2


async def test_a_policy_that_does_not_suit_the_node_stops_only_itself(node):
    configure(node, policy={"reservedResources": {"cpu": "cpuset:900"}})
    async with node, node.agent():
        await node.kubelet.until(node.kubelet.capacity)
        (trouble,) = (part for part in (await node.status()).parts if not part.fine)
        assert "900" in trouble.state
        configure(node)
        await node.runtime.until_synchronized()


async def test_tiles_stay_booked_over_a_kill(node):
    configure(node, {"sharedDevNum": 4, "resourceManager": True}, {})
    tile = {"cpu": 1, "i915": 1, "tiles": 1}
    async with node:
        async with node.agent():
            await node.kubelet.until(node.kubelet.capacity)
            first = await node.run(manifest("a", tile))
        async with node.agent():
            await node.kubelet.until(node.kubelet.capacity)
            second = await node.run(manifest("b", tile))
            cards = {name: one.gpus for name, one in (await seen(node)).items()}
    assert cards == {"a": ("card0",), "b": ("card0",)}
    assert [one.env["ZE_AFFINITY_MASK"] for one in (first, second)] == ["0", "1"]


async def test_with_fractions_a_gpu_of_unknown_memory_is_a_problem(node):
    for size in node.root.glob("sys/devices/**/card1/lmem_total_bytes"):
        size.unlink()
    configure(node, {"sharedDevNum": 4, "resourceManager": True}, {})
    async with node, node.agent():
        await node.kubelet.until(node.kubelet.capacity)
        (problem,) = (p for p in (await node.status()).problems if p.kind == "gpu_memory_unknown")
    assert (problem.severity, "card1" in problem.cause) == ("warning", True)


async def test_a_feature_file_that_cannot_be_written_is_a_problem(node):
    async def kinds():
        return [one.kind for one in (await node.status()).problems if one.part == "Labels"]

    async def until(wanted):
        async with asyncio.timeout(20):
            while await kinds() != wanted:  # noqa: ASYNC110 (the agent is another process)
                await asyncio.sleep(0.05)

    configure(node, {"labels": "nfd"}, {})
    async with node, node.agent():
        await node.kubelet.until(node.kubelet.capacity)
        await until(["labels_not_written"])
        configure(node, {"labels": "none"}, {})
        await until([])
