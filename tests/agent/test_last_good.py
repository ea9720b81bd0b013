"""An agent whose file is bad, at start-up or later."""

import json

import pytest

from closeknit.agent.last_good import LastGood
from closeknit.demo.node import Node
from tests.support.cli import closeknit
from tests.support.waiting import eventually

I915 = "gpu.intel.com/i915"
POLICY = {"reservedResources": {"cpu": "cpuset:0,32"}}
GOOD = {"gpu": {"sharedDevNum": 3}, "cpuPolicy": POLICY}
BAD_GPU, BAD_POLICY = {"gpu": {"sharedDevNun": 2}}, {"cpuPolicy": POLICY | {"pinCpus": True}}


def text(document):
    return json.dumps(document).encode()


async def problems(node):
    # The plugin of closeknit/cpus may register later than that of the GPUs.
    found = [one for one in (await node.status()).problems if one.kind != "cpus_not_registered"]
    return [(one.kind, one.severity) for one in found if one.severity != "notice"]


@pytest.mark.parametrize(
    ("bad", "shares"),
    [
        (b"", 3),
        (b"gpu: [", 3),
        (text(GOOD | BAD_GPU), 3),
        (text({"gpu": {"sharedDevNum": 5}} | BAD_POLICY), 5),
        (text(BAD_POLICY), 3),
        (text({"gpu": GOOD["gpu"] | {"cpuPolicy": POLICY}}), 3),  # indented too far
    ],
)
def test_each_bad_section_is_replaced_by_the_last_good_one(tmp_path, bad, shares):
    last = LastGood("a.yaml", tmp_path / "gpu", tmp_path / "cpu")
    last.save(text({"gpu": {"sharedDevNum": 2}}), with_gpu=True, with_cpu=False)
    last.save(text(GOOD), with_gpu=False, with_cpu=True)
    config = last.recover(bad)
    assert (config.gpu.shares, bool(config.cpu_policy), last.part_is_off) == (shares, True, False)
    assert LastGood("b.yaml", tmp_path / "gpu", tmp_path / "cpu").load() is None


def test_with_nothing_saved_only_the_bad_part_is_off(tmp_path):
    last = LastGood("a.yaml", tmp_path, tmp_path)
    without_gpu, without_cpus = (last.recover(text(GOOD | bad)) for bad in (BAD_GPU, BAD_POLICY))
    assert (without_gpu.gpu, bool(without_gpu.cpu_policy)) == (None, True)
    assert (without_cpus.gpu.shares, without_cpus.cpu_policy) == (3, None)
    assert last.part_is_off
    assert last.recover(text(BAD_GPU)) is None


@pytest.mark.parametrize(
    "bad", [b"", text(GOOD | {"cpuPolicy": {"reservedResources": {"cpu": "cpuset:900"}}})]
)
async def test_the_agent_starts_on_the_last_good_file_and_says_so(tmp_path, bad):
    node = Node(tmp_path, "server")
    node.config.write_bytes(text(GOOD))
    async with node:
        async with node.agent():
            await node.until_served()
        node.config.write_bytes(bad)
        async with node.agent():
            await node.until_served()
            assert node.kubelet.capacity() == {I915: 12}
            assert await problems(node) == [("configuration_refused", "warning")]
            node.config.write_bytes(text(GOOD))
            await eventually(lambda: "Applied the new" in node.log.read_text())
            assert await problems(node) == []


async def test_a_reload_applies_the_good_section_beside_a_refused_one(tmp_path):
    async def reserved_after(document, section):
        said = f"Applied the new {section} section"
        before = node.log.read_text().count(said)
        node.config.write_bytes(text(document))
        await eventually(lambda: node.log.read_text().count(said) > before)
        assert await problems(node) == [("configuration_refused", "warning")]
        return node.log.read_text().rpartition("CPUs: reserved ")[2].split(", ")[0]

    node = Node(tmp_path, "server")
    node.config.write_bytes(text(GOOD))
    elsewhere = {"cpuPolicy": {"reservedResources": {"cpu": "cpuset:1,33"}}}
    unsuitable = {"cpuPolicy": {"reservedResources": {"cpu": "cpuset:900"}}}
    async with node, node.agent():
        await node.until_served()
        assert await reserved_after({"gpu": {"sharedDevNum": 5}} | BAD_POLICY, "gpu") == "0,32"
        await eventually(lambda: node.kubelet.capacity() == {I915: 20})
        assert await reserved_after(BAD_GPU | elsewhere, "cpuPolicy") == "1,33"
        assert node.kubelet.capacity() == {I915: 20}
        assert await reserved_after({"gpu": {"sharedDevNum": 2}} | unsuitable, "gpu") == "1,33"
        await eventually(lambda: node.kubelet.capacity() == {I915: 8})
        node.config.write_bytes(text(GOOD))
        await eventually(lambda: node.kubelet.capacity() == {I915: 12})
        assert await problems(node) == []


@pytest.mark.parametrize(
    ("content", "status", "said"),
    [
        (b"gpu: {}", 0, "is valid"),
        (text(GOOD), 0, "is valid"),
        (b"", 2, "is empty"),
        (b"# nothing\n", 2, "is empty"),
        (text(GOOD | BAD_POLICY), 2, "pinCpus"),
    ],
)
def test_a_file_is_checked_without_a_node(tmp_path, content, status, said):
    (tmp_path / "a.yaml").write_bytes(content)
    result = closeknit("agent", "--check", "--config", tmp_path / "a.yaml")
    assert (result.exit_code, said in result.stdout + result.stderr) == (status, True)
