"""A driver's life: registration, its slices, its health stream, and its end."""

import asyncio

import pytest

from closeknit.agent.dra import part
from closeknit.daemon import rpc
from closeknit.dra import endpoint, handlers
from closeknit.dra.proto import dra_pb2 as pb
from closeknit.kube import slices
from closeknit.model import node_paths
from closeknit.model.dra import CPU_DRIVER, GPU_DRIVER
from tests.support.cri import FakeCri
from tests.support.dra import BOTH, claim_pod, configure, dra_node, published, result, running
from tests.support.waiting import eventually

SHARED = {"gpu": {"sharedDevNum": 2}, "dra": {"gpu": True}}


def problems(agent):
    return [one.kind for one in agent.parts().problems() if one.part.startswith("Driver")]


def writes(node):
    return [one for one in node.api.requests if one[0] != "GET" and one[1] == "resourceslices"]


async def test_nothing_is_published_until_the_kubelet_accepts_the_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "RENEW_SECONDS", 0.05)
    async with dra_node(tmp_path) as node:
        node.dra.refusal = "too old"
        async with running(node) as agent:
            await eventually(lambda: problems(agent) == ["dra_registration_refused"])
            await eventually(lambda: ("TRY", "resourceslices") in node.api.requests)
            assert not node.api.slices
            node.dra.refusal = ""
            assert len(await published(node)) == 4
            await eventually(lambda: not problems(agent))


async def test_slices_come_back_after_a_kubelet_restart_a_deletion_and_an_edit(tmp_path):
    async with dra_node(tmp_path) as node, running(node):
        cards = await published(node)
        (name,) = node.api.slices
        await node.dra.__aexit__()
        await node.dra.__aenter__()
        assert not node.api.slices
        assert await published(node) == cards
        node.api.delete_slice(name)
        assert await published(node) == cards
        edited = node.api.slices[name]
        node.api.put_slice(edited | {"spec": edited["spec"] | {"devices": []}})
        assert await published(node) == cards


async def test_a_restart_keeps_the_slices_and_neither_it_nor_a_signal_writes(tmp_path):
    async with dra_node(tmp_path) as node:
        async with running(node, BOTH):
            await published(node), await published(node, CPU_DRIVER)
        before = dict(node.api.slices)
        node.api.requests.clear()
        async with running(node, BOTH) as agent:
            parts = agent.drivers.parts.values()
            await eventually(lambda: all(one.publisher.published for one in parts))
            agent.store.signal()
            await node.status()
        assert (len(before), node.api.slices) == (2, before)
        assert {method for method, _ in writes(node)} == {"TRY"}


@pytest.mark.parametrize(
    ("minor", "gated", "forced", "count"),
    [
        ("36", set(), False, 4),
        ("36", {"allowMultipleAllocations"}, False, 8),
        ("34+", set(), False, 8),  # its scheduler miscounts shareable devices
        ("34", set(), True, 4),
    ],
)
async def test_a_dry_run_and_the_version_choose_the_shape(tmp_path, minor, gated, forced, count):
    async with dra_node(tmp_path) as node:
        node.api.minor_version, node.api.gated = minor, gated
        async with running(node, SHARED | {"dra": {"gpu": True, "shareableOn134": forced}}):
            assert len(await published(node)) == count


@pytest.mark.parametrize("fault", ["old", "forbidden"])
async def test_a_cluster_that_takes_no_slices_is_a_problem_and_the_plugin_serves(tmp_path, fault):
    async with dra_node(tmp_path) as node:
        node.api.minor_version = "33" if fault == "old" else "36"
        node.api.forbidden = {"resourceslices"} if fault == "forbidden" else set()
        async with running(node) as agent:
            words = "Upgrade to 1.34" if fault == "old" else "403"
            await eventually(lambda: words in " ".join(map(str, agent.parts().problems())))
            await node.kubelet.until(node.kubelet.capacity)


async def test_a_peers_slice_is_replaced_but_a_living_peer_is_not_fought(tmp_path, monkeypatch):
    spec = {"driver": GPU_DRIVER, "nodeName": "sample", "devices": [{"name": "theirs"}]}
    spec["pool"] = {"name": "sample", "generation": 7, "resourceSliceCount": 1}
    theirs = {"metadata": {"name": f"sample-{GPU_DRIVER}-x7k2p"}, "spec": spec}
    monkeypatch.setattr(slices, "RIVAL_SECONDS", 600.0)
    async with dra_node(tmp_path) as node:
        node.api.put_slice(theirs)
        async with running(node) as agent:
            await node.until(lambda: "theirs" not in node.api.devices(GPU_DRIVER))
            assert [one["spec"]["pool"]["generation"] for one in node.api.slices.values()] == [8]
            node.api.put_slice(theirs)
            await eventually(lambda: problems(agent) == ["dra_rival"])
            assert "theirs" in node.api.devices(GPU_DRIVER)


async def test_a_runtime_that_ignores_cdi_gets_no_claims(tmp_path, monkeypatch):
    monkeypatch.setattr(part, "_RUNTIME_SECONDS", 0.02)
    async with dra_node(tmp_path) as node:
        socket = node.root / node_paths.CRI_SOCKETS[-1].lstrip("/")
        async with FakeCri(node.runtime).serving(socket) as cri, running(node) as agent:
            card = (await published(node))[0]
            cri.settings = '{"enableCDI": false}'
            await node.until(lambda: not node.api.slices)
            assert problems(agent) == ["runtime_ignores_cdi"]
            assert "enable_cdi" in (await node.run(claim_pod(node, "a", result(card)))).refusal
            cri.settings = '{"enableCDI": true}'
            assert card in await published(node)


@pytest.mark.parametrize("method", handlers.WATCH_HEALTH, ids=["v1alpha1", "v1"])
async def test_both_health_streams_tell_of_a_claimed_gpu_that_has_gone(tmp_path, method):
    async with dra_node(tmp_path) as node, running(node):
        card = (await published(node))[0]
        await node.run(claim_pod(node, "a", result(card)))
        async with method.streaming(node.dra.drivers[GPU_DRIVER]).open() as stream:
            await stream.send_message(pb.Empty(), end=True)
            assert {one.health for one in (await stream.recv_message()).devices} == {pb.HEALTHY}
            for name in ("card0", "renderD128"):
                (node.root / "dev/dri" / name).unlink()
            async for update in stream:
                if sick := [one for one in update.devices if one.health == pb.UNHEALTHY]:
                    break
            assert [one.device.device_name for one in sick] == [card]
            await stream.cancel()


async def test_a_driver_that_is_switched_off_serves_until_its_last_claim_ends(tmp_path):
    async with dra_node(tmp_path) as node, running(node) as agent:
        await node.run(claim_pod(node, "a", result((await published(node))[0])))
        configure(agent, {"gpu": {}})
        await node.until(lambda: not node.api.slices)
        assert node.kubelet.capacity() == {"gpu.intel.com/i915": 3}
        await node.delete("a")
        await node.until(lambda: not node.dra.drivers)
        await eventually(lambda: not agent.drivers.parts)
        assert not [
            *node.root.rglob("gpu.intel.com-claims.json"),
            *node.dra.cdi.glob("closeknit-*"),
        ]


async def test_after_an_uninstall_the_pods_of_claims_can_still_end(tmp_path):
    async with dra_node(tmp_path) as node:
        async with running(node) as agent:
            await node.run(claim_pod(node, "a", result((await published(node))[0])))
            places = [agent._options.gpu_driver]
            await agent.drivers.withdraw()
        node.api.forbidden = {"resourceclaims", "resourceslices"}
        assert await part.drain(places, 0.01) == ["default/a"]
        await node.until(lambda: not node.dra.drivers)
        staying = asyncio.create_task(part.drain(places))
        await node.until(lambda: node.dra.drivers)
        await node.delete("a")
        assert (await staying, places[0].claims_file.exists()) == ([], False)


async def test_a_running_peer_keeps_its_socket_until_it_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "RENEW_SECONDS", 0.05)
    async with dra_node(tmp_path) as node:
        peer = rpc.Listener(node.dra.registry / f"{GPU_DRIVER}-reg.sock", {})
        await peer.listen()
        async with running(node) as agent:
            await eventually(lambda: problems(agent) == ["dra_not_served"])
            assert not (node.api.slices)
            assert not (list(node.dra.cdi.glob("intel.com-gpu*")))
            peer.stop()
            assert len(await published(node)) == 4
