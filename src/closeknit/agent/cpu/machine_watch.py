"""Keeps the CPU policy on the machine as it is now, while CPUs, memory and devices come and go.

A uevent only makes the next poll come sooner. None comes for huge pages, and none reaches a
container that has a user namespace.
"""

import asyncio
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from closeknit.agent.problems import Problem, Severity, Subject
from closeknit.agent.store import Store
from closeknit.allocator.containers import adapt
from closeknit.cpupolicy.container import Container
from closeknit.cpupolicy.discovery import hardware_for, located
from closeknit.cpupolicy.kinds import nearest_layout
from closeknit.cpupolicy.policy import CpuPolicy, CpuState
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.settings import PolicySettings
from closeknit.daemon import uevents
from closeknit.daemon.waiting import wait
from closeknit.host.discovery.devices import DeviceWatch
from closeknit.host.discovery.machine import discover_machine, refreshed
from closeknit.host.discovery.sysfs import CPU_DIR
from closeknit.host.root import Root
from closeknit.model import wording
from closeknit.model.errors import InputError
from closeknit.model.machine import Machine
from closeknit.model.reason import Code, Reason

log = logging.getLogger(__name__)

POLL_SECONDS = 3.0
_SETTLE_SECONDS = 0.2  # the kernel switches SMT one CPU at a time
_SUBSYSTEMS = ("cpu", "memory", "node")
_PART = "CPU policy"


class MachineWhy(Code):
    MACHINE_UNREADABLE = "goes by the machine as it last was: {error}"
    SETTINGS_NOT_MET = "departs from its settings. {departure}"
    NO_ROOM = "{warning}"
    NO_ROOM_FOR_CLAIM = "has no room for the claim {claim}. {warning}"


class MachineWatch:
    def __init__(self, store: Store, root: Root, settings: PolicySettings) -> None:
        self._store, self._root = store, root
        self.settings = settings  # as configured; the layout's may fall short of them
        self._online_file = root.locate(f"{CPU_DIR}/online")
        self._online: bytes | None = None  # the file's content before the last reading
        self._is_settled = True
        self._devices = DeviceWatch()
        self._tried: CpuPolicy | None = None
        self._error: str | None = None
        self._wake = asyncio.Event()

    @property
    def _machine(self) -> Machine:
        return self._store.node.cpus.layout.machine

    def check_cpus(self) -> None:
        """Catch up before a decision. This reads one file, unless the online CPUs have changed."""
        if self._read_online() != self._online:
            self.check()

    def check(self) -> None:
        """Catch up with any change of the CPUs, the memory, the huge pages or the devices.

        Call it when a device is not found: its driver may have loaded since the last poll.
        """
        self._online, old = self._read_online(), self._machine
        try:
            # The kernel lists a CPU as online before it shows its caches, so read a change twice.
            if self._is_settled:
                new = refreshed(self._root, old)
            else:
                new = discover_machine(self._root, old.gpus, old.devices)
            new = self._with_devices(new)
            self._is_settled, self._error = new.cpus == old.cpus, None
            if new != old:
                self._adapt(old, new)
        except InputError as error:
            self._error = str(error)

    def _with_devices(self, machine: Machine) -> Machine:
        devices = self._devices.current(self._root.files(), machine.devices)
        return machine if devices == machine.devices else replace(machine, devices=devices)

    def _read_online(self) -> bytes | None:
        with suppress(OSError):
            if self._online_file:
                descriptor = os.open(self._online_file, os.O_RDONLY)  # `open` takes twice as long
                try:
                    return os.read(descriptor, 1 << 16)
                finally:
                    os.close(descriptor)
        return None

    def _adapt(self, old: Machine, new: Machine) -> None:
        node = self._store.node
        known = node.cpus.layout.hardware if new.cores == old.cores else None
        hardware = hardware_for(self._root, new, self.settings, known)
        settings = located(self._root, new, self.settings)
        layout = nearest_layout(new, settings, node.cpus.layout.where, hardware)
        node, outcome = adapt(node, layout)
        self._store.commit(node)
        log.info(
            "The machine has changed: %s.", wording.listing(_changes(old, new)) or "its caches"
        )
        for placed in map(outcome.policy.state.placed.__getitem__, outcome.moved):
            cpus = outcome.policy.state.own_cpus(placed) or "none"
            log.warning("%s now has other exclusive CPUs: %s.", placed.container.title, cpus)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._listen())
            self.check_cpus()  # or Synchronize would pay for the first reading
            while True:
                if await wait(self._wake, POLL_SECONDS):
                    await asyncio.sleep(_SETTLE_SECONDS)
                self._wake.clear()
                self.check()
                self._retry_unplaced()

    def _retry_unplaced(self) -> None:
        """Give containers that had no room their CPUs, once other containers have left."""
        node = self._store.node
        if node.policy is not self._tried and (waiting := list(_unplaced(node.cpus))):
            after, outcome = adapt(node, node.cpus.layout)
            if len(outcome.unplaced) < len(waiting):
                self._store.commit(after)
        self._tried = self._store.node.policy

    async def _listen(self) -> None:
        try:
            await uevents.listen(self._on_uevent, self._wake.set)
        except OSError as error:
            log.debug("No uevents (%s), so the machine is only polled.", error.strerror)

    def _on_uevent(self, fields: Mapping[str, str]) -> None:
        if fields.get("SUBSYSTEM") in _SUBSYSTEMS:
            self._wake.set()

    def problems(self) -> Iterator[Problem]:
        cpus = self._store.node.cpus
        if self._error:
            yield Problem(_PART, MachineWhy.MACHINE_UNREADABLE(error=self._error))
        for departure in cpus.layout.departures:
            fix = "Bring the CPUs back, or change the settings."
            reason = MachineWhy.SETTINGS_NOT_MET(departure=departure)
            yield Problem(_PART, reason, fix, Severity.WARNING)
        for one, warning in _unplaced(cpus):
            subject = Subject.of(one)
            fix = "Move a pod to another node, or give this node more CPUs or memory."
            if one.is_claim:  # it is no pod, so it can get no Event
                reason = MachineWhy.NO_ROOM_FOR_CLAIM(claim=subject.pod, warning=warning)
                yield Problem(_PART, reason, fix, Severity.WARNING)
            else:
                reason = MachineWhy.NO_ROOM(warning=warning)
                yield Problem(_PART, reason, fix, Severity.WARNING, subject)


def _unplaced(cpus: CpuState) -> Iterator[tuple[Container, Reason]]:
    for placed in cpus.placed.values():
        for warning in placed.placement.warnings:
            if warning.code in (Why.UNPLACED, Why.BALLOON_OVERFULL):
                yield placed.container, warning


def _changes(old: Machine, new: Machine) -> Iterator[str]:
    if gone := old.cpus - new.cpus:
        yield f"the CPUs {gone} are offline"
    if added := new.cpus - old.cpus:
        yield f"the CPUs {added} are online"
    before = {node.id: (node.memory_bytes, node.huge_pages) for node in old.numa_nodes}
    for node in new.numa_nodes:
        if before.pop(node.id, None) != (node.memory_bytes, node.huge_pages):
            total = wording.size(node.memory_bytes or 0)
            pages = wording.size(sum(size * count for size, count in node.huge_pages.items()))
            yield f"node {node.id} has {total} ({pages} in huge pages)"
    for node_id in before:
        yield f"node {node_id} is gone"
    if new.devices != old.devices:
        yield f"its {len(new.devices)} PCI devices were read again"
