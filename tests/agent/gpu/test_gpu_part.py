"""The agent without a CPU policy or fractions still records who has which GPU."""

import asyncio
from pathlib import Path
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from closeknit.agent.gpu import pod_lookup
from closeknit.agent.gpu.gpu_part import GpuPart
from closeknit.agent.store import Store
from closeknit.api.gpu_use import inventory_of
from closeknit.cpupolicy.topology_aware.policy import TopologyAware
from closeknit.demo.demo import manifest
from closeknit.demo.node import Node
from closeknit.gpu.fractions import checkpoint_format
from closeknit.gpu.fractions.annotations import make_request
from closeknit.gpu.paths import plugin_paths
from closeknit.gpu.settings import GpuSettings, LabelSettings
from closeknit.host.discovery.machine import discover_machine
from closeknit.kubelet import state
from closeknit.model import node_paths
from closeknit.model.devices import AllocateResponse, PreferredRequest
from closeknit.samples.roots import open_root
from tests.agent.test_agent import I915, configure, run, said
from tests.support import sharing
from tests.support.http import Endpoint
from tests.support.placement import empty_state
from tests.support.waiting import eventually


class CheckpointingNode(Node):
    """Like the real kubelet, it saves its checkpoint only after an admission."""

    async def run(self, manifest, create=True):
        admitted = await super().run(manifest, create)
        held = state.StateFiles(
            cpu_policy=None,
            memory_policy=None,
            assignments=self._admission.assignments,
            registered={},
        )
        (self.root / "checkpoint").write_bytes(state.encode(held, {})[state.DEVICE_FILE])
        directory = self._inside(node_paths.DEVICE_PLUGIN_DIR)
        (self.root / "checkpoint").rename(directory / state.DEVICE_FILE)
        return admitted


@pytest.fixture
def node(tmp_path):
    node = CheckpointingNode(tmp_path, "server")
    configure(node, {"sharedDevNum": 2}, {})
    node.state_file = Path(f"{tmp_path}{node_paths.GPU_STATE_DIR}/{checkpoint_format.NAME}")
    yield node
    assert "Traceback" not in node.log.read_text()


def saved(node):
    allocations = checkpoint_format.decode(node.state_file.read_bytes(), "f")
    return {one.pod.removeprefix("default/"): one for one in allocations}


async def until_users(node, *pods):
    async with asyncio.timeout(10):
        while True:
            users = sorted(user for gpu in (await node.status()).gpus for user in gpu.users)
            if users == [f"default/{name}/main" for name in pods]:
                return
            await asyncio.sleep(0.05)


async def shares_used(web):
    return sum(n for (name, *_), n in (await web.metrics()).items() if name == "gpu_shares_used")


@pytest.mark.parametrize("flags", [(), ("--node-name=",)], ids=["cluster", "no-cluster"])
async def test_users_come_and_go_and_nobody_asks_the_api_server_for_pods(node, flags):
    web = Endpoint()
    async with node, node.agent(f"--http={web.address}", *flags):
        await node.kubelet.until(node.kubelet.capacity)
        await run(node, "a", cpu=1, i915=1)
        await run(node, "b", cpu=1, i915=2)
        assert await shares_used(web) == 3
        await eventually(lambda: node.state_file.exists() and len(saved(node)) == 2)
        assert {pod.name for pod in (await node.status()).pods} == {"default/a", "default/b"}
        assert await shares_used(web) == 3
        assert sum(gpu.shares_used for gpu in (await node.status()).gpus) == 3
        await node.delete("b")
        await until_users(node, "a")
        assert (await shares_used(web), list(saved(node))) == (1, ["a"])
        assert "pods/" not in node.api._watchers.values()


@pytest.mark.parametrize("keeps_file", [True, False])
async def test_a_restart_finds_the_users_that_are_left(node, keeps_file):
    async with node:
        async with node.agent():
            await node.kubelet.until(node.kubelet.capacity)
            for name in "ab":
                await run(node, name, cpu=1, i915=1)
            await until_users(node, "a", "b")
        await node.delete("a")
        if not keeps_file:
            node.state_file.unlink()
        async with node.agent():
            await node.kubelet.until(node.kubelet.capacity)
            await until_users(node, "b")


async def test_without_pod_resources_gpus_are_served_and_their_users_are_unknown(node):
    web = Endpoint()
    flags = f"--pod-resources-socket={node.root}/none.sock", f"--http={web.address}"
    async with node, node.agent(*flags):
        await node.kubelet.until(node.kubelet.capacity)
        await run(node, "a", cpu=1, i915=1)
        await said(node, "users are unknown")
        await run(node, "b", cpu=1, i915=1)
        parts = {part.name: part.state for part in (await node.status()).parts}
        assert "none.sock" in parts["GPU users"]
        assert {gpu.shares_used for gpu in (await node.status()).gpus} == {None}
        assert not any(name == "gpu_shares_used" for name, *_ in await web.metrics())
        await web.until("/readyz", 200)


async def test_running_containers_are_booked_when_fractions_are_switched_on(node):
    half = {"cpu": 1, "i915": 1, "millicores": 600}
    async with node, node.agent():
        await node.kubelet.until(node.kubelet.capacity)
        await run(node, "a", **half)
        await until_users(node, "a")
        assert saved(node)["a"].shares[0].millicores == 0
        configure(node, {"sharedDevNum": 3, "resourceManager": True}, {})
        await node.kubelet.until(lambda: node.kubelet.capacity() == {I915: 12})
        await eventually(lambda: saved(node)["a"].shares[0].millicores == 600, 10)
        await run(node, "b", **half)
        assert saved(node)["b"].shares[0].gpu != saved(node)["a"].shares[0].gpu


async def test_with_fractions_a_pod_that_cannot_be_identified_is_refused(node):
    configure(node, {"sharedDevNum": 2, "resourceManager": True}, {})
    async with node, node.agent(f"--pod-resources-socket={node.root}/none.sock"):
        await node.kubelet.until(node.kubelet.capacity)
        admitted = await node.run(manifest("a", {"cpu": 1, "i915": 1, "tiles": 1}))
        assert "cannot tell which pod asks for 1 of gpu.intel.com/i915" in admitted.refusal
        assert "none.sock" in admitted.refusal
        assert "gpu_pod_refused" in {one.kind for one in (await node.status()).problems}


async def test_with_fractions_a_slow_kubelet_is_asked_again(monkeypatch):
    async def list_pods(_):
        await asyncio.sleep(delays.pop())
        return ["listed"]

    delays, store = [0, 60], Mock()
    store.node.inventory.settings.fractions = True
    monkeypatch.setattr(pod_lookup, "list_pods", list_pods)
    monkeypatch.setattr(pod_lookup, "_TIMEOUT_SECONDS", 0.05)
    assert await pod_lookup.PodLookup(Mock(), store, Mock(), Path())._list() == ["listed"]


async def test_a_fault_in_the_cpu_policy_costs_no_pod_its_gpus(tmp_path, caplog):
    class Broken(TopologyAware):
        def allocate(self, *_):
            raise ZeroDivisionError

    class Lookup:
        async def for_preference(self, *_):
            return request

        for_allocation = for_preference

    root, store, spec = open_root("sample:server"), Store(), sharing.container()
    machine, request = discover_machine(root), make_request(sharing.pod("a", spec), spec, I915)
    inventory = inventory_of(machine, GpuSettings(), LabelSettings())
    store.commit(replace(store.node, inventory=inventory, policy=Broken(empty_state(machine))))
    unset = dict.fromkeys(["state", "pod_resources", "feature_file", "cdi"])
    paths = plugin_paths(root, kubelet=str(tmp_path), **unset)
    part = GpuPart(store, root, inventory.settings, paths, records=True)
    part.lookup, resource = Lookup(), inventory.resources[I915]
    offer = PreferredRequest(list(resource.positions), [], 1)
    ids = await part.GetPreferredAllocation(resource, offer)
    await part.Allocate(resource, ids, AllocateResponse.of([]))
    assert (store.node.devices[request.key].ids, store.node.reservations) == (("card0-0",), {})
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError] * 2
