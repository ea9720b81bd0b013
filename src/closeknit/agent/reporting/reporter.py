"""Reads the node whenever it may have changed, and hands the publisher the whole report."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from closeknit.agent.cluster_link import ClusterLink
from closeknit.agent.parts import Parts
from closeknit.agent.problems import PartWhy, Problem, Severity
from closeknit.agent.reporting.holdings import HoldingsWatch
from closeknit.agent.reporting.kubelet_status import KubeletStatus
from closeknit.agent.store import Store
from closeknit.allocator.gpu_shares import withheld_from
from closeknit.allocator.state import NodeState
from closeknit.daemon.supervision import Service
from closeknit.daemon.watch import DirectoryWatch
from closeknit.gpu.inventory import NO_GPUS
from closeknit.host.discovery.machine import discover_machine
from closeknit.host.root import Root
from closeknit.kubelet.version import given_minor
from closeknit.kubelet.view import KubeletView, StaleMountError
from closeknit.model.devices import CPUS_RESOURCE, GPU_DRIVER
from closeknit.model.errors import InputError
from closeknit.model.kubelet import of_release
from closeknit.model.machine import Machine
from closeknit.model.node_paths import KubeletPaths
from closeknit.model.pod import Pod
from closeknit.report.node import (
    NodeReport,
    NodeSetup,
    NodeUsage,
    with_claimed_shares,
    with_round_memory,
    with_tokens,
    with_unhealthy,
    with_unhealthy_gpus,
)
from closeknit.report.node_report import (
    HARDWARE,
    OVERVIEW,
    encode_hardware,
    encode_overview,
    encode_setup,
)
from closeknit.report.overview_wire import Health, Overview, Room
from closeknit.report.publisher import TopologyPublisher
from closeknit.report.resource_topology import WITHDRAWN, Topology, topology_of, with_extras
from closeknit.report.room import room_of

log = logging.getLogger(__name__)

RECHECK_SECONDS = 30.0
GRACE_SECONDS = 1.0  # for a call that met the rate limit, or a part that is starting
STALE_SECONDS = 30.0  # of failed writes, which outlasts a restart of the API server

_SETTLE_SECONDS = 0.05  # one admission writes several files
# Each reading makes two calls to PodResources, which allows 100 a second among all its clients.
_BETWEEN_REPORTS_SECONDS = 0.1
# The kubelet releases a pod a little after the API server, and writes nothing when it does.
_AFTER_CHANGE_SECONDS = (0.2, 0.5, 1.0, 3.0)

_TOPIC = {"topic": "report"}


class _Encoded(NamedTuple):
    setup: NodeSetup
    text: str
    machine: Machine  # with its PCI devices
    hardware: Mapping[str, str]  # that annotation, unless it is too large


class Reporter:
    def __init__(
        self,
        root: Root,
        paths: KubeletPaths,
        store: Store,
        parts: Callable[[], Parts],
        health: Callable[[], Health],
        link: ClusterLink,
        state_dir: Path,
    ) -> None:
        self._root, self._parts, self._health, self._link = root, parts, health, link
        self._view = KubeletView(root, paths)
        self._release = given_minor(paths.kubelet_version)
        self._status = KubeletStatus(link.cluster, link.node_name)
        self._holdings = HoldingsWatch(state_dir)
        self._publisher = TopologyPublisher(link.cluster, link.node_name)
        self._watch: DirectoryWatch | None = None

        self._setup: _Encoded | None = None
        self._failing_since: float | None = None
        self._problem: str | None = None
        self._read_at = time.monotonic()
        store.subscribe(lambda _: self._nudge())
        link.listeners.append(self._nudge)
        link.watch_pods()

    def services(self) -> dict[str, Service]:
        return {
            "The reporter": self._run,
            "The report's publisher": self._publisher.run,
        }

    def problems(self) -> Iterator[Problem]:
        if self._problem:
            reason = PartWhy.NOT_REPORTED(error=self._problem)
            yield Problem("Node report", reason, severity=Severity.WARNING, is_logged=True)
        since, failure = self._publisher.behind_since, self._publisher.failure
        if since and failure and time.monotonic() - since >= STALE_SECONDS:
            reason = PartWhy.REPORT_STALE(error=str(failure))
            yield Problem("Node report", reason, severity=Severity.WARNING, is_logged=True)

    @property
    def age(self) -> float:
        """The seconds since the node was last read in full and the API server had the result."""
        return time.monotonic() - min(self._read_at, self._publisher.behind_since or self._read_at)

    def _nudge(self) -> None:
        if self._watch:
            self._watch.nudge()

    async def _run(self) -> None:
        while True:
            directories = self._view.directories
            with DirectoryWatch(directories) as self._watch:
                await self._follow(self._watch, lambda: self._view.directories == directories)  # noqa: B023

    async def _follow(self, watch: DirectoryWatch, is_current: Callable[[], bool]) -> None:
        clock, pauses = asyncio.get_running_loop().time, iter(_AFTER_CHANGE_SECONDS)
        while is_current():
            await self._report()
            await asyncio.sleep(_BETWEEN_REPORTS_SECONDS)
            if not is_current():
                return
            pause = next(pauses, RECHECK_SECONDS)
            if self._failing_since is not None:
                pause = min(pause, 5 * GRACE_SECONDS if self._problem else GRACE_SECONDS / 4)
            deadline = clock() + pause
            await watch.changed(pause, _SETTLE_SECONDS)
            if clock() < deadline:
                pauses = iter(_AFTER_CHANGE_SECONDS)

    async def _report(self) -> None:
        parts, pods = self._parts(), dict(self._link.pods or {})
        if parts.waits_for_turn:  # the report is the other daemon's
            return
        try:
            if awaited := _awaited(parts):
                raise InputError("The agent", f"waits for {awaited}", "See `closeknit status`")
            await self._status.refresh()
            drivers = frozenset(one.name for one in parts.drivers)
            is_retired = bool(parts.gpu and parts.gpu.is_retired)
            topology, room = await asyncio.to_thread(
                self._describe, parts.node, drivers, is_retired, pods
            )
        except StaleMountError as error:  # only a new container gets the new file
            log.warning("%s %s, so the agent ends, to be restarted.", error.where, error.problem)
            signal.raise_signal(signal.SIGTERM)
            await asyncio.Future()
        except InputError as error:
            self._failed(str(error))
        except Exception:
            self._publisher.publish(WITHDRAWN)
            raise
        else:
            if self._problem:
                log.info("The node is reported again.", extra=_TOPIC)
            self._failing_since = self._problem = None
            self._read_at = time.monotonic()
            self._publish(topology, room)

    def _publish(self, topology: Topology, room: Room | None = None) -> None:
        """The health is published even without the rest, since it says why that is missing."""
        texts = {}
        with suppress(InputError):  # the scheduler's part must not fail for the size of this one
            texts[OVERVIEW] = encode_overview(Overview(self._health(), room))
        hardware = self._setup.hardware if self._setup and room else {}
        self._publisher.publish(with_extras(topology, {**texts, **hardware}))

    def _failed(self, problem: str) -> None:
        now = asyncio.get_running_loop().time()
        if self._failing_since is None:
            self._failing_since = now
        if now - self._failing_since >= GRACE_SECONDS:
            if problem != self._problem:
                log.warning("%s Until then the node is not reported.", problem, extra=_TOPIC)
            self._problem = problem
            self._publish(WITHDRAWN)

    def _describe(
        self, own: NodeState, drivers: frozenset[str], is_retired: bool, pods: Mapping[str, Pod]
    ) -> tuple[Topology, Room]:
        """This runs on a thread, which is safe because the state is frozen."""
        node, layout = self._view.read(pods), own.cpus.layout if own.policy else None
        inventory, usable = own.inventory, own.inventory.usable_shares
        ours = {*inventory.resources, CPUS_RESOURCE}
        setup = NodeSetup(
            machine=layout.machine if layout else node.machine,
            kubelet=of_release(node.settings, self._release or self._status.release),
            devices=self._status.complete(self._view.instance, node.devices, ours),
            unlocated_resources=node.unlocated_resources,
            plugin_devices=own.plugin_devices.devices,
            cpu_policy=layout.settings if layout else None,
            power=layout.hardware if layout else None,
            gpu=None if inventory is NO_GPUS else inventory.settings,
            gpus=tuple(gpu for card, gpu in inventory.by_card.items() if card in usable),
            gpu_labels=inventory.labels,
            dra_drivers=drivers,
        )
        if GPU_DRIVER in drivers and not is_retired:  # a retired plugin never offers them again
            setup = with_claimed_shares(setup, inventory)
        setup = with_round_memory(with_unhealthy_gpus(setup, inventory))
        held = node.assignments
        if (listed := self._view.listed) is not None:
            held = self._holdings.complete(node, listed, pods)
        names = {uid: pods[uid].title for uid in pods.keys() & held.pods}
        usage = NodeUsage(
            assignments=held,
            pod_names={**names, **node.pod_names},
            placed=tuple(own.cpus.placed.values()) if own.policy else (),
            allocations=tuple(own.owned_devices),
            tokens=own.tokens,
            claims=tuple(own.claims.values()),
        )
        published = with_tokens(setup, ())
        if self._setup is None or self._setup.setup != published:
            machine, hardware = layout.machine if layout else discover_machine(self._root), {}
            with suppress(InputError):
                hardware[HARDWARE] = encode_hardware(machine)
            self._setup = _Encoded(published, encode_setup(published), machine, hardware)
        if own.claims:
            setup = with_unhealthy(setup, withheld_from(held, own))  # for the zones
        report = NodeReport(setup, usage)
        room = room_of(report, own, self._setup.machine)
        return topology_of(report, layout, self._setup.text), room


def _awaited(parts: Parts) -> str | None:
    """Say what the agent needs before its state is worth reporting."""
    if parts.cpu and not parts.cpu.plugin.synchronized:
        return "the container runtime"
    if parts.gpu and not parts.node.has_scanned(parts.gpu.settings):
        return "the first scan of the GPUs"
    return "the list of the node's pods" if parts.waits_for_pods else None
