"""Both daemons as processes, with their CPU policy in the fake API server."""

import json
import subprocess
import sys

import pytest

from closeknit.cpupolicy.config import decode_policy
from closeknit.cpupolicy.kinds import layout_for, new_policy
from closeknit.demo.demo import manifest
from closeknit.demo.node import Node
from closeknit.host.discovery.machine import discover_machine
from closeknit.model.errors import InputError
from closeknit.model.idset import CpuSet
from closeknit.samples.roots import open_root
from tests.support.api_server import NODE, ApiServer
from tests.support.cli import closeknit
from tests.support.policy_node import PolicyNode
from tests.support.waiting import eventually

DOMAIN = "cpuclass.resource-policy.nri.io/"
CLASSES = {
    "sharedPoolCPUClass": "calm",
    "cpuClasses": [
        {"name": "calm", "maxFreq": "base", "pctPriority": "low", "publishExtendedResource": True},
        {
            "name": "fast",
            "maxFreq": "turbo",
            "pctPriority": "high",
            "publishExtendedResource": True,
        },
        {"name": "unlisted"},
    ],
}


def only(cpus):
    return {
        "availableResources": {"cpu": f"cpuset:0,32,{cpus}"},
        "reservedResources": {"cpu": "cpuset:0,32"},
    }


@pytest.fixture
def api(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("api")) as api:
        yield api


def offered(api):
    capacity = api.node["status"].get("capacity", {})
    return {key.removeprefix(DOMAIN): n for key, n in capacity.items() if DOMAIN in key}


async def reported(api, status, generation):
    def entry():
        return api.policy_status("default").get(NODE, {})

    await eventually(lambda: entry().get("generation") == generation)
    assert entry()["status"] == status
    return entry()["errors"]


async def test_nri_policy_follows_the_cluster_and_starts_without_it(tmp_path, api, monkeypatch):
    monkeypatch.setenv("NODE_NAME", NODE)
    node, flags = PolicyNode(tmp_path), ("-config-file=", f"-kubeconfig={api.kubeconfig}")
    api.patch_node({"status": {"capacity": {f"{DOMAIN}left-behind": "4"}}})
    api.put_policy("default", only("1-31") | CLASSES)
    async with node.runtime:
        async with node.plugin(*flags):
            await eventually(lambda: offered(api) == {"calm": "33", "fast": "16"})
            api.put_policy("default", only("4-7"))
            await reported(api, "Success", 2)
            await eventually(lambda: not offered(api))
            api.put_policy("default", {"reservedResources": {"cpu": "cpuset:999"}})
            assert "999" in await reported(api, "Failure", 3)
            assert await node.run("a") == CpuSet.parse("4-7")
        api.stop()
        async with node.plugin(*flags) as process:
            assert await node.run("b") == CpuSet.parse("4-7")
            api.put_policy("default", only("8-11"))
            api.start()
            await node.runtime.until(lambda: node.cpus("a") == CpuSet.parse("8-11"))
            await reported(api, "Success", 4)
            process.terminate()
            assert (await process.wait(), api.policy_status("default")) == (0, {})
    assert "Traceback" not in node.log


async def test_the_cluster_outranks_the_agents_file(tmp_path, api):
    def configure(cpus):
        (tmp_path / "new").write_text(json.dumps({"cpuPolicy": only(cpus)}))
        (tmp_path / "new").rename(node.config)

    async def runs_on(cpus):
        wanted = CpuSet.parse(cpus)
        await node.runtime.until(lambda: node.runtime.containers["a.main"].cpus == wanted)

    node = Node(tmp_path, "server")
    configure("4-7")
    cluster = f"--kubeconfig={api.kubeconfig}", f"--node-name={NODE}"
    async with node:
        async with node.agent(*cluster, "--config-namespace=kube-system"):
            await node.until_served()
            await node.run(manifest("a", {"cpu": "100m"}))
            await runs_on("4-7")
            api.put_policy("default", only("8-11") | CLASSES)
            await runs_on("8-11")
            await eventually(lambda: offered(api) == {"calm": "6", "fast": "6"})
            shown = (await node.status()).parts[-1].state
            assert shown == "is TopologyAwarePolicy kube-system/default"
            configure("12-15")
            await eventually(lambda: "Applied the new" in node.log.read_text())
            await runs_on("8-11")
        api.stop()
        async with node.agent(*cluster, "--config-namespace=kube-system"):
            await node.until_served()
            await node.run(manifest("b", {"cpu": "100m"}))
            assert node.runtime.containers["b.main"].cpus == CpuSet.parse("8-11")
            api.delete_policy("default")
            api.start()
            await runs_on("12-15")
            await eventually(lambda: not offered(api))
    assert "Traceback" not in node.log.read_text()


def test_the_namespace_needs_a_cluster(tmp_path, monkeypatch):
    monkeypatch.delenv("NODE_NAME", raising=False)
    result = closeknit("agent", f"--root={PolicyNode(tmp_path).root}", "--config-namespace=x")
    assert (result.exit_code, "needs the cluster" in result.stderr) == (2, True)


def test_the_policy_does_not_load_the_features_that_are_off():
    code = "import sys, closeknit.cli.nri_policy, closeknit.agent.cpu.cpu_part; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    off = ("cpuclass.classes", "cpuclass.writer", "irq", "cpupolicy.balloons", "gpu.preference")
    assert "closeknit.agent.cpu.tuner" in loaded
    assert not {"httpx2", *(f"closeknit.{name}" for name in off)} & {*loaded}


def test_a_published_class_needs_a_name_that_kubernetes_takes():
    odd = {"name": "very fast", "sstClosID": 1, "publishExtendedResource": True}
    spec = only("1") | {"sharedPoolCPUClass": "very fast", "cpuClasses": [odd]}
    with pytest.raises(InputError, match="name of an extended resource"):
        decode_policy(json.dumps({"spec": spec}).encode(), "a policy")


def test_without_the_hardware_no_class_is_offered():
    settings, _ = decode_policy(json.dumps({"spec": only("1") | CLASSES}).encode(), "a policy")
    machine = discover_machine(open_root("sample:server"))
    assert new_policy(layout_for(machine, settings)).state.class_resources() == {}


async def test_a_class_that_is_not_applied_fails_the_policy_and_its_pod_hears_of_it(tmp_path, api):
    node = Node(tmp_path, "server")
    node.config.write_text("gpu: {enabled: false}")
    classes = {"sharedPoolCPUClass": "calm", "defaultExclusiveCPUClass": "awake"}
    classes["cpuClasses"] = [{"name": "calm"}, {"name": "awake", "disabledCstates": ["C6"]}]
    api.put_policy("default", only("4-7") | classes)
    switches = list(tmp_path.glob("sys/devices/system/cpu/cpu[4-7]/cpuidle/state*/disable"))
    cluster = f"--kubeconfig={api.kubeconfig}", f"--node-name={NODE}"

    def status():
        return api.policy_status("default").get(NODE, {}).get("status")

    async with node, node.agent("--config-namespace=kube-system", *cluster):
        await node.runtime.until_synchronized()
        await eventually(lambda: status() == "Success")
        for switch in switches:  # a mode would not stop root
            switch.unlink()
            switch.mkdir()
        await node.run(manifest("a", {"cpu": 2}))
        await eventually(lambda: status() == "Failure")
        (event,) = await eventually(lambda: api.events)
        assert (event["reason"], event["involvedObject"]["name"]) == ("CpuClassNotApplied", "a")
        await node.delete("a")
        for switch in switches:
            switch.rmdir()
            switch.write_text("0\n")
        await eventually(lambda: status() == "Success")


async def test_status_shows_what_a_configuration_asks_for_in_vain(tmp_path, api):
    async def notices():
        found = (await node.status()).problems
        return [(one.kind, one.part, one.cause) for one in found if one.kind in kinds]

    kinds = "configuration_notice", "topology_not_published"
    rdt = {"enable": True, "partitions": {"all": {"classes": {"gold": {}}}}}
    node = Node(tmp_path, "server")
    node.config.write_text("cpuPolicy: {log: {debug: [policy]}}")
    cluster = f"--kubeconfig={api.kubeconfig}", f"--node-name={NODE}"
    async with node, node.agent(*cluster, "--config-namespace=kube-system"):
        await node.until_served()
        ((_, part, cause),) = await notices()
        assert (part, "log.debug has no effect" in cause) == ("Configuration", True)
        asks = {"control": {"rdt": rdt}, "agent": {"nodeResourceTopology": True}}
        api.put_policy("default", only("4-7") | asks)
        await reported(api, "Success", 1)
        shown = " ".join(cause for _, _, cause in await notices())
        assert "define the classes in the runtime" in shown
        assert "ignores agent.nodeResourceTopology" in shown
        api.put_policy("default", only("4-7"))
        await reported(api, "Success", 2)
        assert [part for _, part, _ in await notices()] == ["Configuration"]
