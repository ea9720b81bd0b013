"""A fake node with DRA, and the whole agent on the test's own loop.

async with dra_node(tmp_path) as node, running(node) as agent:
    await published(node)
    await node.run(claim_pod(node, "a", result(CARDS[0])))
"""

import asyncio
import json
from collections import defaultdict
from contextlib import asynccontextmanager

from closeknit.agent.agent import Agent
from closeknit.agent.cluster_link import ClusterLink
from closeknit.agent.config import decode_agent_config
from closeknit.cli.agent import _options
from closeknit.demo.api_server import NODE_NAME
from closeknit.demo.demo import manifest
from closeknit.demo.dra import allocated_claim, claiming
from closeknit.demo.node import Node
from closeknit.model.dra import GPU_DRIVER
from closeknit.samples.roots import open_root

GPU_ONLY = {"gpu": {}, "dra": {"gpu": True}}
BOTH = {"cpuPolicy": {"reservedResources": {"cpu": "cpuset:0"}}, "dra": {"gpu": True, "cpu": True}}


def result(device, driver=GPU_DRIVER, request="it", **more):
    """`more` has further fields in the API's spelling, such as consumedCapacity."""
    return {"request": request, "driver": driver, "pool": NODE_NAME, "device": device} | more


@asynccontextmanager
async def dra_node(directory, sample="server"):
    async with Node(directory, sample) as node:
        await node.serve_claims()
        yield node


def configure(agent, config):
    agent.reload(decode_agent_config(json.dumps(config).encode(), "a.yaml")[0], "a.yaml")


@asynccontextmanager
async def running(node, config=GPU_ONLY, *, with_cluster=True):
    """A service that fails is not restarted, and fails the test."""
    root = open_root(str(node.root))
    link = ClusterLink(str(node.api.kubeconfig), NODE_NAME) if with_cluster else None
    agent = Agent(root, _options(root, defaultdict(lambda: None, nri_plugin_index=90)), link)
    await asyncio.to_thread(configure, agent, config)  # the daemon has no loop yet, either
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run()) for run in agent.services().values()]
            yield agent
            for task in tasks:
                task.cancel()
    finally:
        if link:
            await link.cluster.close()
    await node.until(lambda: not node.dra.drivers)


async def published(node, driver=GPU_DRIVER):
    """Wait until the driver serves, and return the names of its devices."""
    await node.until(lambda: driver in node.dra.drivers and node.api.devices(driver))
    return sorted(node.api.devices(driver))


def claim_pod(node, name, *results, cpu="100m"):
    """Allocate a claim, and return a pod of the same name that uses it."""
    node.api.claims[name] = allocated_claim(name, [name], *results)
    return claiming(manifest(name, {"cpu": cpu}), name)
