"""Metrics and readiness of the daemons as processes, against the fakes."""

import json
import os

import pytest
from grpclib.exceptions import GRPCError

from closeknit.daemon import rpc
from closeknit.demo.kubelet import Kubelet
from closeknit.demo.node import daemon
from closeknit.demo.runtime import RefusedError
from closeknit.kubelet.pod_resources import LIST
from closeknit.kubelet.proto import pod_resources_pb2 as pb
from closeknit.model.runtime import DeviceNode
from tests.support.api_server import NODE, ApiServer, pod_manifest
from tests.support.gpus import layout, plug
from tests.support.http import Endpoint
from tests.support.policy_node import PolicyNode
from tests.support.shared import REPOSITORY

I915 = "gpu.intel.com/i915"
CARD0 = "card0", "0000:13:00.0"
POLICY = {"reservedResources": {"cpu": "cpuset:0,32"}}


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.delenv("NODE_NAME", raising=False)
    node = PolicyNode(tmp_path)
    node.kubelet = Kubelet(tmp_path / "var/lib/kubelet/device-plugins")
    yield node
    assert "Traceback" not in node.log


def agent(node, config, *flags):
    node.config.write_text(json.dumps(config))
    places = (f"--root={node.root}", f"--nri-socket={node.root}/nri.sock")
    return daemon("agent", f"--config={node.config}", *places, *flags, log=node.root / "log")


def card(node, number):
    link = node.root / f"sys/dev/char/226:{number}"
    if not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        target = (node.root / f"sys/class/drm/card{number}").resolve()
        link.symlink_to(os.path.relpath(target, link.parent))
    return (DeviceNode(f"/dev/dri/card{number}", False, 226, number),)


async def test_the_cpu_policy_counts_and_follows_its_configuration(node):
    web, later = Endpoint(), Endpoint()
    node.configure(instrumentation={"httpEndpoint": web.address})
    async with node.runtime, node.plugin():
        await web.until("/readyz", 200)
        await node.run("secret-near", "G", 20, devices=card(node, 0))
        await node.run("secret-far", "G", 20, devices=card(node, 1))
        await node.run("secret-shared", "B", 1.5)
        with pytest.raises(RefusedError):
            await node.run("secret-big", "G", 70)
        wanted = {
            ("placements_total",): 3,
            ("refusals_total", "runtime"): 1,
            ("containers", "exclusive"): 2,
            ("containers", "shared"): 1,
            ("containers_with_unmet_wishes",): 1,
            ("gpu_containers", "local"): 1,
            ("gpu_containers", "remote"): 1,
            ("pool_cpus", "0", "root", "exclusive"): 40,
            ("pool_cpus", "0", "root", "shared"): 22,
            ("pool_cpus", "0", "root", "reserved"): 2,
            ("pool_requested_cpus", "0", "root"): 1.5,
            ("cpu_class_write_failures_total",): 0,
            ("reconnects_total", "runtime"): 0,
            ("reply_duration_seconds_count", "CreateContainer", "runtime"): 4,
        }
        found = await web.metrics()
        assert {key: found[key] for key in wanted} == wanted
        assert "secret" not in str(found)

        node.configure(instrumentation={"httpEndpoint": later.address})
        assert (await later.metrics())["placements_total",] == 3
        await web.until("/healthz", None)


async def test_the_agent_is_ready_when_each_part_has_its_peer(node):
    web = Endpoint()
    config = {"gpu": {"sharedDevNum": 3}, "cpuPolicy": POLICY}
    async with agent(node, config, f"--http={web.address}", "--log-format=json"):
        reasons = await web.until("/readyz", 503)
        assert "runtime" in reasons
        assert f"{I915} waits for the kubelet" in reasons
        assert (await web.get("/healthz"))[0] == 200
        for _ in range(2):
            async with node.runtime, node.kubelet:
                await web.until("/readyz", 200)
                await node.kubelet.plugins[I915].allocate(["card0-0"])
                with pytest.raises(GRPCError):
                    await node.kubelet.plugins[I915].allocate(["card9-0"])
                found = await web.metrics()
            await web.until("/readyz", 503)
    assert found["reconnects_total", "runtime"] == found["reconnects_total", "kubelet"] == 1
    assert found["refusals_total", "kubelet"] == 2
    assert found["reply_duration_seconds_count", "Allocate", "kubelet"] == 4
    assert (found["gpu_shares", *CARD0], found["gpu_healthy", *CARD0]) == (3, 1)
    assert found["gpu_shares_used", *CARD0] == 1
    assert all(json.loads(line)["message"] for line in node.log.splitlines())


async def test_bookings_are_reported_and_every_metric_is_documented(node):
    web = Endpoint()
    config = {"gpu": {"sharedDevNum": 3, "resourceManager": True}, "cpuPolicy": POLICY}

    async def list_pods(_):
        return pb.ListResponse(pods=[pb.PodResources(name="p", namespace="default")])

    lister = rpc.Listener(node.root / "pods.sock", LIST.answered_by(list_pods))
    await lister.listen()
    with ApiServer(node.root) as api:
        api.put_pod(pod_manifest("p", {I915: "1", "gpu.intel.com/millicores": "250"}))
        flags = (f"--http={web.address}", f"--node-name={NODE}", f"--kubeconfig={api.kubeconfig}")
        flags += (f"--pod-resources-socket={node.root}/pods.sock",)
        async with node.runtime, node.kubelet, agent(node, config, *flags):
            await web.until("/readyz", 200)
            await node.kubelet.plugins[I915].allocate(["card0-0"])
            found, page = await web.metrics(), await web.until("/metrics", 200)
    lister.stop()
    assert found["gpu_shares_used", *CARD0] == 1
    assert found["gpu_booked_ratio", "card0", "millicores", CARD0[1]] == 0.25
    assert found["containers", "shared"] == 0  # a hold is no container yet
    docs = (REPOSITORY / "docs/monitoring.md").read_text()
    names = [line.split()[2] for line in page.splitlines() if line.startswith("# TYPE closeknit")]
    assert [name for name in names if f"`{name}`" not in docs] == []


async def test_a_policy_that_does_not_suit_the_node_is_not_ready(node):
    web = Endpoint()
    policy = {
        "reservedResources": {"cpu": "cpuset:999"},
        "instrumentation": {"httpEndpoint": web.address},
    }
    async with agent(node, {"cpuPolicy": policy}):
        assert "reservedResources.cpu" in await web.until("/readyz", 503)


async def test_a_node_with_no_gpu_is_ready(tmp_path, monkeypatch):
    monkeypatch.delenv("NODE_NAME", raising=False)
    web = Endpoint()
    (tmp_path / "sys/devices/system/cpu/cpu0").mkdir(parents=True)
    (tmp_path / "sys/devices/system/cpu/online").write_text("0\n")
    async with daemon("agent", f"--root={tmp_path}", f"--http={web.address}", log=tmp_path / "log"):
        await web.until("/readyz", 200)
        plug(tmp_path, layout(0))
        assert "waits for the kubelet" in await web.until("/readyz", 503)


async def test_a_bad_address_is_refused_at_the_start(node):
    async with agent(node, {}, "--http=8891") as process:
        assert await process.wait() == 2
    assert "--http: '8891' is not an address" in node.log


async def test_prometheus_is_not_imported_before_the_first_scrape(node, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    web = Endpoint()
    async with agent(node, {"cpuPolicy": POLICY}, f"--http={web.address}"):
        await web.until("/healthz", 200)
        await web.until("/readyz", 503)
        assert "prometheus_client" not in node.log
        await web.until("/metrics", 200)
        assert "prometheus_client" in node.log
