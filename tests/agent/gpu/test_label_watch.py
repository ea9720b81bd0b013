"""A running daemon follows the labels that disable cards, whatever the API server does."""

import json

import pytest
from grpclib.exceptions import GRPCError

from closeknit.demo.api_server import NODE_NAME
from closeknit.demo.demo import manifest
from closeknit.demo.node import daemon
from closeknit.gpu import card_labels
from closeknit.kube.node_labels import NodeLabels
from closeknit.model import node_paths
from tests.agent.gpu import test_gpu_changes as changes
from tests.agent.gpu.test_gpu_part import CheckpointingNode, until_users
from tests.agent.test_agent import I915, configure, run, said
from tests.support import dra
from tests.support.cli import closeknit
from tests.support.dra import result
from tests.support.sharing import tas
from tests.support.waiting import eventually


class Node(CheckpointingNode):
    is_down = False  # the API server

    def __init__(self, root):
        super().__init__(root, "server")
        respond = self.api._respond
        self.api._respond = lambda *call: (503, {}) if self.is_down else respond(*call)

    def label(self, *texts, remove=False):
        labels = dict.fromkeys(tas(*texts)) if remove else tas(*texts)
        self.api.patch_node({"metadata": {"labels": labels}})

    def healthy(self):
        return set(self.kubelet.plugins[I915].healthy_ids) if self.kubelet.capacity() else set()

    async def offers(self, count):
        await self.kubelet.until(lambda: self.kubelet.capacity() == {I915: count})

    async def problems(self):
        return sorted(one.kind for one in (await self.status()).problems)

    def ever_offered(self, id_):
        lists = self.kubelet.plugins[I915].lists
        return any(one.id == id_ and one.health == "Healthy" for each in lists for one in each)


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    configure(node, {"sharedDevNum": 2, "preferredAllocationPolicy": "packed"}, {})
    yield node
    assert "Traceback" not in node.log.read_text()


async def test_a_pod_keeps_its_share_and_nobody_gets_it_afterwards(node):
    async with node, node.agent():
        await node.offers(8)
        await run(node, "a", cpu=1, i915=1)
        await until_users(node, "a")
        node.label("disable-card0=true", "deschedule-pods-card0=true")
        await node.offers(7)
        assert {id_ for id_ in node.healthy() if "card0" in id_} == {"card0-0"}
        assert await node.problems() == ["gpu_disabled", "gpu_label_ignored"]
        assert (await node.status()).gpus[0].unhealthy == "disabled by a label"
        with pytest.raises(GRPCError, match="gas-disable-card0 disables it"):
            await node.kubelet.plugins[I915].allocate(["card0-0"])
        await node.delete("a")
        await node.offers(6)
        node.label("disable-card0=true", remove=True)
        await node.offers(8)


async def test_a_start_without_the_api_server_offers_no_disabled_card(node):
    async with node:
        node.label("disable-card0=true")
        node.is_down = True
        async with node.agent():
            await said(node, "so no GPU is offered")
            assert not node.kubelet.plugins
            node.is_down = False
            await node.offers(6)
            assert not node.ever_offered("card0-0")
        node.label("disable-card1=true")
        node.is_down = True
        async with node.agent():
            await node.offers(6)
            await said(node, "the last known ones hold")
            assert not node.ever_offered("card0-0")
            node.is_down = False  # the watch is still in its back-off
            with pytest.raises(GRPCError, match="gas-disable-card1 disables it"):
                await node.kubelet.plugins[I915].allocate(["card1-0"])
    (node.root / "pod.json").write_text(json.dumps(manifest("p", {"i915": 1}) | {"kind": "Pod"}))
    plan = closeknit("plan", node.root / "pod.json", "--config", node.config, "--root", node.root)
    assert "card2" in plan.stdout
    assert "card1 goes to no new pod" in plan.stderr
    assert closeknit("doctor", "--root", node.root).stdout.count("warning: gpu-disabled") == 2


async def test_without_the_right_to_see_the_node_gpus_are_offered_and_status_says_so(node):
    node.api.forbidden.add("nodes")
    async with node, node.agent():
        await node.offers(8)
        assert await node.problems() == ["gpu_labels_outdated"]


async def test_the_plugin_by_itself_follows_labels_once_it_is_given_its_node(node):
    flags = f"-root={node.root}", f"-kubeconfig={node.api.kubeconfig}", f"-node-name={NODE_NAME}"
    async with node, daemon("gpu-plugin", *flags, log=node.log):
        await node.offers(4)
        node.label("disable-card0=true")
        await node.offers(3)
        await said(node, "card0 goes to no new pod")
        assert set(node.api.requests) == {("GET", "nodes")}


async def test_a_disabled_card_is_tainted_and_a_claim_that_had_it_is_refused(tmp_path):
    async with dra.dra_node(tmp_path) as node, dra.running(node):
        first, *_ = await dra.published(node)
        node.api.patch_node({"metadata": {"labels": tas("disable-card0=true")}})
        await node.until(lambda: "DisabledByLabel" in str(node.api.devices("gpu.intel.com")[first]))
        refusal = (await node.run(dra.claim_pod(node, "a", result(first)))).refusal
        assert "gas-disable-card0 disables" in refusal


async def test_a_label_goes_on_naming_its_gpu_when_the_kernel_renumbers_the_cards(tmp_path):
    node = changes.Node(tmp_path.resolve())
    async with node.kubelet, node.plugin():
        await node.offers({"card0": changes.A, "card1": changes.B})
    saved = node.root / node_paths.GPU_STATE_DIR[1:] / card_labels.NAME
    saved.write_bytes(card_labels.encode(tas("disable-card0=true")))
    node.replug(*changes.SWAPPED)
    link = changes.link_with(NodeLabels(None, NODE_NAME))
    async with node.kubelet, node.plugin(records=True, link=link, reads_pods=False):
        await node.offers({"card0": changes.A, "card1": changes.B})
        await eventually(lambda: node.kubelet.plugins[I915].healthy_ids == ["card1-0"])
