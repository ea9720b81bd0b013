"""The GPU plugin under a real kubelet and containerd."""

import base64
import signal
import sys
from collections import Counter

import pytest

from bench.deviceplugin.wire import pb
from tests.cluster.harness.node import MAJOR, gpu

I915, XE = "gpu.intel.com/i915", "gpu.intel.com/xe"
MONITORING = "gpu.intel.com/monitoring"


def device_nodes(pod):
    """Map each fake device node that the container has to its minor number."""
    listing = pod.exec("find", "/dev", "-exec", "stat", "-c", "%n %t %T", "{}", "+")
    rows = (line.split() for line in listing.splitlines())
    return {path: int(minor, 16) for path, major, minor in rows if int(major, 16) == MAJOR}


def nodes_of(*gpus, by_path=True):
    nodes = {}
    for one in gpus:
        render = one.render or 128 + one.card
        nodes |= {f"/dev/dri/card{one.card}": one.card, f"/dev/dri/renderD{render}": render}
        if by_path:
            link = f"/dev/dri/by-path/pci-{one.address}"
            nodes |= {f"{link}-card": one.card, f"{link}-render": render}
    return nodes


def variables(pod):
    pairs = (line.split("=", 1) for line in pod.exec("env").splitlines())
    return {name: value for name, value in pairs if name.startswith("CLOSEKNIT_")}


def variables_for(card, render):
    plain = {
        "CLOSEKNIT_CARD_NODES": f"/dev/dri/card{card}",
        "CLOSEKNIT_RENDER_NODES": f"/dev/dri/renderD{render}",
    }
    return plain | {f"{name}_I915": value for name, value in plain.items()}


def cards(pod):
    return sorted(minor for path, minor in device_nodes(pod).items() if "/dri/card" in path)


def may_open(pod, path):
    """No driver is behind a fake node, so an open that the device cgroup allows gives ENXIO."""
    return "No such device or address" in pod.exec("sh", "-c", f"(: <>{path}) 2>&1 || :")


def grant(lab, pod):
    """Return the device IDs by NUMA node, and the CDI names, from the kubelet's checkpoint."""
    (entry,) = lab.device_grants(pod)
    reply = pb.Grant.FromString(base64.b64decode(entry["AllocResp"]))
    ids = {int(numa): sorted(found) for numa, found in entry["DeviceIDs"].items()}
    return ids, [device.name for device in reply.cdi_devices]


def container_state(pod):
    (status,) = pod.status()["containerStatuses"]
    return status["containerID"], status["restartCount"], status["state"]


def test_a_pod_sees_exactly_its_nodes_by_plain_devices(lab, node, start_plugin):
    gpus = [gpu(0, render=129), gpu(1, render=128)]
    node.plug(*gpus)
    start_plugin("-cdi-dir=")
    lab.wait_allocatable({I915: 2})

    bystander, pod = lab.create_pod({}), lab.run_pod({I915: 1})

    (card,) = cards(pod)
    assert device_nodes(pod) == nodes_of(gpus[card])
    assert variables(pod) == variables_for(card, gpus[card].render)
    assert may_open(pod, f"/dev/dri/renderD{gpus[card].render}")
    assert grant(lab, pod) == ({0: [f"card{card}-0"]}, [])
    assert lab.exec("ls", "/var/run/cdi") == ""
    assert device_nodes(bystander.wait_running()) == {}


def test_a_pod_sees_exactly_its_nodes_by_cdi(lab, node, start_plugin):
    node.plug(gpu(0), gpu(1))
    start_plugin()
    lab.wait_allocatable({I915: 2})

    pod = lab.run_pod({I915: 1})

    (card,) = cards(pod)
    assert device_nodes(pod) == nodes_of(gpu(card))
    assert variables(pod) == variables_for(card, 128 + card)
    assert grant(lab, pod) == ({0: [f"card{card}-0"]}, [f"intel.cdi.k8s.io/gpu=card{card}"])


def test_the_cdi_spec_alone_injects_the_nodes(lab, node, start_plugin):
    """Our own reply names the nodes too, so another plugin hands out the bare CDI name."""
    node.plug(gpu(0), gpu(1))
    start_plugin()
    stub = (sys.executable, "-m", "tests.cluster.harness.stub_plugin")
    lab.spawn("stub", *stub, "lab.invalid/cdi", "intel.cdi.k8s.io/gpu=card1")
    lab.wait_allocatable({I915: 2, "lab.invalid/cdi": 1})

    pod = lab.run_pod({"lab.invalid/cdi": 1})

    assert device_nodes(pod) == nodes_of(gpu(1))
    assert may_open(pod, "/dev/dri/renderD129")


def test_i915_and_xe_are_served_side_by_side(lab, node, start_plugin):
    old, new = gpu(0, numa_node=-1), gpu(1, driver="xe", device=0xE20B)
    node.plug(old, new)
    start_plugin()
    lab.wait_allocatable({I915: 1, XE: 1})

    on_i915, on_xe = lab.create_pod({I915: 1}), lab.create_pod({XE: 1})

    assert device_nodes(on_i915.wait_running()) == nodes_of(old)
    assert device_nodes(on_xe.wait_running()) == nodes_of(new)

    on_i915.delete()
    on_xe.delete()
    on_both = lab.run_pod({I915: 1, XE: 1})
    assert device_nodes(on_both) == nodes_of(old, new)
    assert variables(on_both)["CLOSEKNIT_RENDER_NODES_I915"] == "/dev/dri/renderD128"
    assert variables(on_both)["CLOSEKNIT_RENDER_NODES_XE"] == "/dev/dri/renderD129"


def test_pods_share_gpus_evenly_until_no_share_is_left(lab, node, start_plugin):
    node.plug(gpu(0), gpu(1))
    start_plugin("-shared-dev-num=2", "-allocation-policy=balanced")
    lab.wait_allocatable({I915: 4})

    wide = lab.run_pod({I915: 2})
    narrow = [lab.create_pod({I915: 1}) for _ in range(2)]

    assert device_nodes(wide) == nodes_of(gpu(0), gpu(1))
    renders = variables(wide)["CLOSEKNIT_RENDER_NODES"].split(",")
    assert sorted(renders) == ["/dev/dri/renderD128", "/dev/dri/renderD129"]
    assert Counter(card for pod in narrow for card in cards(pod.wait_running())) == {0: 1, 1: 1}

    late = lab.create_pod({I915: 1})
    assert f"Insufficient {I915}" in late.wait_unschedulable()
    freed = cards(narrow[0])
    narrow[0].delete()
    assert cards(late.wait_running()) == freed


def test_single_numa_node_admits_only_what_fits_one_node(lab, node, start_plugin):
    node.plug(gpu(0), gpu(1, numa_node=1), gpu(2, numa_node=1))
    lab.restart_kubelet(sysfs=node.root, policy="single-numa-node")
    start_plugin()
    lab.wait_allocatable({I915: 3})

    refused = lab.create_pod({I915: 3}).wait_verdict()
    assert (refused["phase"], refused["reason"]) == ("Failed", "TopologyAffinityError")

    pod = lab.run_pod({I915: 2})
    assert device_nodes(pod) == nodes_of(gpu(1), gpu(2))
    assert grant(lab, pod)[0] == {1: ["card1-0", "card2-0"]}


def test_the_monitoring_pod_sees_every_gpu_and_takes_none(lab, node, start_plugin):
    physical = gpu(0, vfs=1, mei=0)
    virtual = gpu(1, path=physical.path.removesuffix("0") + "1", parent=physical.address)
    on_xe = gpu(2, driver="xe", device=0xE20B)
    node.plug(physical, virtual, on_xe)
    start_plugin("-enable-monitoring")
    lab.wait_allocatable({I915: 1, XE: 1, MONITORING: 1})

    monitor, worker = lab.create_pod({MONITORING: 1}), lab.create_pod({I915: 1})

    seen = device_nodes(monitor.wait_running())
    assert seen == nodes_of(physical, virtual, on_xe, by_path=False) | {"/dev/mei0": 256}
    assert device_nodes(worker.wait_running()) == nodes_of(virtual)


def test_the_plugin_outlives_a_kubelet_restart(lab, node, start_plugin):
    node.plug(gpu(0))
    plugin = start_plugin()
    lab.wait_allocatable({I915: 1})
    pod = lab.run_pod({I915: 1})
    before = container_state(pod)

    lab.restart_kubelet()
    node.plug(gpu(1))  # only a plugin that has registered again can report it
    lab.wait_allocatable({I915: 2})

    assert device_nodes(lab.run_pod({I915: 1})) == nodes_of(gpu(1))
    assert device_nodes(pod) == nodes_of(gpu(0))
    assert container_state(pod) == before
    assert plugin.running


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_running_pod_keeps_its_gpu_through_a_plugin_restart(lab, node, start_plugin, how):
    node.plug(gpu(0), gpu(1))
    plugin = start_plugin()
    lab.wait_allocatable({I915: 2})
    pod = lab.run_pod({I915: 1})
    (card,), before = cards(pod), container_state(pod)

    assert (plugin.stop(how) == 0) == (how is signal.SIGTERM)
    lab.wait_allocatable({})
    start_plugin()
    lab.wait_allocatable({I915: 2})

    assert device_nodes(lab.run_pod({I915: 1})) == nodes_of(gpu(1 - card))
    assert device_nodes(pod) == nodes_of(gpu(card))
    assert container_state(pod) == before


def test_hot_plug_changes_in_a_row_all_reach_the_node(lab, node, start_plugin):
    node.plug(gpu(0))
    plugin = start_plugin()
    lab.wait_allocatable({I915: 1})

    for change, card, offered in (
        (node.plug, 1, {I915: 2}),
        (node.unplug, 0, {I915: 1}),
        (node.unplug, 1, {}),
        (node.plug, 2, {I915: 1}),
    ):
        change(gpu(card))
        lab.wait_allocatable(offered, timeout=8)  # sooner than the 15 s safety rescan

    assert device_nodes(lab.run_pod({I915: 1})) == nodes_of(gpu(2))
    assert plugin.running
