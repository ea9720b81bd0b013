"""With closeknit's drivers off, a container is pinned beside the devices of other drivers."""

import pytest

from closeknit.model import dra
from closeknit.model.claimed_devices import located
from closeknit.model.idset import NodeSet
from tests.support.dra import claim_pod, dra_node, result, running
from tests.support.waiting import eventually

NET = "dra.net"
POLICY = {"gpu": {"enabled": False}, "cpuPolicy": {"reservedResources": {"cpu": "cpuset:0"}}}


def publish(node, numa_by_name):
    devices = [
        {"name": name, "attributes": {dra.NET_NUMA_NODE: {"int": numa}}}
        for name, numa in numa_by_name.items()
    ]
    pool = {"name": "sample", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": NET, "nodeName": "sample", "pool": pool, "devices": devices}
    node.api.put_slice({"metadata": {"name": "net"}, "spec": spec})


def mems(node, name):
    return set(node.runtime.containers[f"{name}.main"].mems)


async def test_containers_follow_nics_that_have_no_device_node(tmp_path):
    async with dra_node(tmp_path) as node, running(node, POLICY) as agent:
        await node.runtime.until_synchronized()
        publish(node, {"eth0": 1, "eth1": 1, "eth2": 0})
        for at in range(3):
            await node.run(claim_pod(node, f"p{at}", result(f"eth{at}", NET), cpu=4))
        await eventually(lambda: [mems(node, f"p{at}") for at in range(3)] == [{1}, {1}, {0}])
        assert not agent.drivers.parts


async def test_a_node_without_claims_never_asks_for_slices(tmp_path):
    async with dra_node(tmp_path) as node, running(node, POLICY):
        await node.runtime.until_synchronized()
        await node.run({"metadata": {"name": "a"}, "spec": {"containers": [{"name": "main"}]}})
        await node.status()
        assert not {"resourceslices", "resourceclaims"} & {one for _, one in node.api.requests}


@pytest.mark.parametrize(
    ("attributes", "numa"),
    [
        ({dra.NUMA_NODE: 1}, 1),
        ({"gpu.amd.com/numaNode": 1}, 1),
        ({dra.NUMA_NODE: -1}, None),
        ({"pcieBusID": "0000:93:00.0", "numaNode": 0}, 1),  # the kernel's word counts most
        ({dra.PCIE_ROOT: "pci0000:90"}, 1),
        ({}, None),
    ],
)
async def test_where_a_slice_says_that_a_device_is(tmp_path, attributes, numa):
    async with dra_node(tmp_path) as node:
        typed = {
            name: dra.Attribute(number=one) if isinstance(one, int) else dra.Attribute(string=one)
            for name, one in attributes.items()
        }
        found = located(node.machine, {}, dra.Device("it", typed)).numa
        assert found == (None if numa is None else NodeSet.of([numa]))
