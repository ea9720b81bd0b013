"""The resident memory of the whole `closeknit agent`, with every feature at work."""

import asyncio
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from bench.agent_node import ENVIRONMENT, FLAGS, SHAPE, BusyNode
from bench.nri_policy import USUAL
from bench.process import memory
from bench.report import BenchError, Figure, Table, Target
from closeknit.model.errors import CloseknitError
from closeknit.model.kubelet import KubeletSettings
from closeknit.samples.catalog import SAMPLES, Sample
from tests.support.http import Endpoint

_SETTLE_SECONDS = 60.0


def run(quick: bool) -> Iterator[Table]:
    print("Measuring the agent ...", file=sys.stderr)
    plain = SHAPE.sample
    sample = Sample(plain.cpus, plain.gpus, kubelet=KubeletSettings())
    with (
        TemporaryDirectory() as directory,
        patch.dict(SAMPLES, {SHAPE.name: sample}),
        patch.dict(os.environ, ENVIRONMENT),
    ):
        node = BusyNode(Path(directory))
        try:
            empty, loaded, restarted = asyncio.run(_measure(node, 0 if quick else USUAL))
        except (BenchError, CloseknitError, TimeoutError) as error:
            log = "".join(node.log.read_text().splitlines(keepends=True)[-20:])
            raise BenchError(f"{error!r}. The agent's log ends:\n{log}") from error
    figures = [
        Figure("resident memory, empty", empty, "MiB"),
        Figure("resident memory, loaded", loaded, "MiB", Target(62)),
        Figure("resident memory, restarted under load", restarted, "MiB", Target(62)),
    ]
    how = "one quick trial" if quick else "one run"
    yield Table(f"agent, {SHAPE.name}, {USUAL} containers ({how})", "", figures)


async def _measure(node: BusyNode, replaced: int) -> tuple[float, float, float]:
    endpoint = Endpoint()

    async def resident(pid: int) -> float:
        """Once every feature has caught up, and it has answered a status and a scrape."""
        await node.until_served()
        deadline = time.monotonic() + _SETTLE_SECONDS
        while idle := await node.idle_features():
            if time.monotonic() > deadline:
                raise BenchError(f"not at work: {', '.join(idle)}")
            await asyncio.sleep(2)
        await endpoint.until("/readyz", 200)
        await endpoint.until("/metrics", 200)
        return memory(pid)["rss_mib"]

    async with node.serving():
        async with node.agent(*FLAGS, f"--http={endpoint.address}") as agent:
            empty = await resident(agent.pid)
            for index in range(USUAL + replaced):
                if index >= USUAL:
                    await node.delete(f"pod-{index - USUAL}")
                await node.start_pod(index)
            loaded = await resident(agent.pid)
        async with node.agent(*FLAGS, f"--http={endpoint.address}") as agent:
            return empty, loaded, await resident(agent.pid)
