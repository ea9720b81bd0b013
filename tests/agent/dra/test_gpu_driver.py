"""The GPU driver on a running GPU part: its CDI devices, and what the plugin lists beside it."""

import pytest

from closeknit.agent.config import DraSettings
from closeknit.agent.dra.gpu_driver import GpuDriver
from closeknit.gpu.settings import ByPath, GpuSettings
from closeknit.kube.node_labels import NodeLabels
from closeknit.kubelet import pod_resources
from closeknit.kubelet.active_pods import Holding, ListedPod
from closeknit.model import dra
from closeknit.model.runtime import Adjustment, Pinning
from closeknit.nri.replies import adjustment
from tests.agent.gpu.test_gpu_changes import I915, A, Node, link_with
from tests.support.checkpoints import write_checkpoint
from tests.support.gpu_claims import PLAIN, SHAREABLE, claim, part, pod_of, user, whole
from tests.support.gpus import layout
from tests.support.waiting import eventually

FIRST, SECOND = "0000-01-00-0-0x0bd5", "0000-02-00-0-0x0bd5"
MASK = "ZE_AFFINITY_MASK"


def max_1550(card, bus):
    return layout(card, bus, device=0x0BD5, gts=2, mei=card)


class ClaimNode(Node):
    def start(self, shares=1, with_plugin=True):
        self.link = link_with(NodeLabels(None, "node"))
        self.link.labels.labels = {}
        running = self.plugin(shares, records=True, link=self.link, reads_pods=False)
        self.part.serve_claims(True, with_plugin=with_plugin)
        self.driver = GpuDriver(self.part, DraSettings(gpu=True))
        return running

    async def until_ready(self):
        await eventually(lambda: not self.driver.obstacle(self.store.node))

    def prepare(self, allocated):
        results = allocated.results_of(dra.GPU_DRIVER, "node")
        self.store.commit(
            self.driver.prepare(self.store.node, allocated, results, is_running=False)
        )
        return list(self.store.node.claims.values())[-1]

    def given(self, prepared):
        """Resolve the claim's CDI names, as the runtime would."""
        node, driver = self.store.node, self.driver
        specs = (*driver.node_cdi(node), *driver.claim_cdi(node, prepared))
        names = (name for one in prepared.devices for name in driver.cdi_names(node, prepared, one))
        return {name: {one.full_name: one for one in specs}[name] for name in names}

    def published(self):
        return [one.name for one in self.driver.devices(self.store.node, PLAIN)]

    def problems(self):
        return [one.kind for one in self.driver.problems(self.store.node, SHAREABLE)]


@pytest.fixture
def node(tmp_path):
    node = ClaimNode(tmp_path.resolve())
    node.replug(max_1550(0, 1), max_1550(1, 2))
    return node


async def test_cdi_names_are_intels_and_follow_the_address_through_a_renumbering(node):
    async with node.kubelet, node.start():
        await node.until_ready()
        prepared = node.prepare(claim("a", whole(0)))
        gpu, own = node.given(prepared).values()
        assert (gpu.full_name, own.name) == (f"intel.com/gpu={FIRST}", "claim-a-gpu")
        assert gpu.nodes == ("/dev/dri/card0", "/dev/dri/renderD128")
        assert gpu.mounts == tuple(f"/dev/dri/by-path/pci-{A}-{x}" for x in ("card", "render"))

        node.replug(max_1550(1, 2))
        await eventually(lambda: node.published() == [SECOND])
        node.link.pods["uid-a"] = pod_of("a", user("a"))
        assert node.driver.health(node.store.node) == {FIRST: "the GPU has gone", SECOND: ""}
        assert node.problems() == ["gpu_claim_lost"]

        node.replug(max_1550(1, 2), max_1550(5, 1))
        await eventually(lambda: len(node.published()) == 2)
        gpu, own = node.given(prepared).values()
        assert gpu.nodes == ("/dev/dri/card5", "/dev/dri/renderD133")
        assert own.env["CLOSEKNIT_RENDER_NODES"] == "/dev/dri/renderD133"
        assert not node.problems()


async def test_a_claimed_gpu_that_is_denied_later_keeps_its_cdi_device(node):
    async with node.kubelet, node.start():
        await node.until_ready()
        prepared = node.prepare(claim("a", whole(0)))
        denying = GpuSettings(denied_ids=frozenset([0x0BD5]), by_path=ByPath.LINKS)
        node.part.reconfigure(denying, reads_pods=False)
        await eventually(lambda: not node.published())
        gpu, own = node.given(prepared).values()
        assert (len(gpu.nodes), gpu.mounts, list(own.directories)) == (2, (), ["/dev/dri/by-path"])
        assert len(node.driver.node_cdi(node.store.node)) == 1


async def test_only_an_admin_claim_gets_the_mei_device(node):
    async with node.kubelet, node.start():
        await node.until_ready()
        monitor = node.given(node.prepare(claim("m", whole(1, admin_access=True))))
        assert monitor["intel.com/gpu-mei=mei1"].nodes == ("/dev/mei1",)
        assert not [
            name for name in node.given(node.prepare(claim("a", whole(1)))) if "mei" in name
        ]


async def test_the_kubelet_loses_the_ids_of_a_claim_until_it_ends(node):
    async with node.kubelet, node.start(shares=2):
        await node.until_ready()
        prepared = node.prepare(claim("a", whole(0), whole(0, 1), whole(1)))
        await node.kubelet.until(lambda: node.kubelet.capacity() == {I915: 1})
        node.store.commit(node.driver.unprepare(node.store.node, prepared))
        await node.kubelet.until(lambda: node.kubelet.capacity() == {I915: 4})


async def test_a_pod_that_only_the_kubelet_knows_keeps_its_card_from_claims(node, monkeypatch):
    async def list_pods(_):
        return listed

    holding = Holding("c", I915, "card0-0")
    listed = [ListedPod("default/static", frozenset("c"), frozenset([holding]))]
    monkeypatch.setattr(pod_resources, "list_pods", list_pods)
    held = {("static", "c"): {I915: {"card0-0"}}, ("ended", "c"): {I915: {"card1-0"}}}
    async with node.kubelet:
        write_checkpoint(node.sockets, {}, held)
        async with node.start(with_plugin=False):
            assert node.driver.obstacle(node.store.node)
            await node.until_ready()
            assert node.published() == [SECOND]
            await node.kubelet.until(lambda: node.kubelet.capacity() == {I915: 1})
            listed.clear()
            node.link.listeners[0]()
            await eventually(lambda: node.published() == [FIRST, SECOND])
            await node.kubelet.until(lambda: not node.kubelet.capacity().get(I915))


async def test_nri_gets_the_mask_that_cdi_cannot_give_and_its_absence_is_a_problem(node):
    async with node.kubelet, node.start(shares=2):
        await node.until_ready()
        node.link.pods["uid-a"] = pod_of("a", user("a"), user("a/x", name="x"))
        prepared = node.prepare(claim("a", part(0, "x", tiles=1), part(1, "y", tiles=1)))
        assert node.given(prepared)["gpu.intel.com/claim=claim-a-x"].env[MASK] == "0"
        assert node.problems() == ["gpu_claim_mask_partial"]
        message = adjustment(Adjustment(Pinning(), env=node.part.claimed_mask("uid-a", "main")))
        assert (message.env[0].key, message.env[0].value) == (MASK.encode(), b"0,2")
