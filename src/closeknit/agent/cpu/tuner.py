"""Keeps the hardware's settings equal to what the policy wants, well away from any reply."""

import asyncio
import errno
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from closeknit.agent.problems import PartWhy, Problem, Severity, Subject
from closeknit.agent.store import Store
from closeknit.allocator.effects import Effects
from closeknit.cpuclass.hardware import Discrepancy, PowerHardware, WantedPower, describe
from closeknit.cpuclass.originals import has_originals
from closeknit.cpuclass.originals_format import IRQ_NAME
from closeknit.daemon.waiting import Backoff, wait
from closeknit.host.root import Root
from closeknit.model.machine import Machine

if TYPE_CHECKING:
    from closeknit.agent.cpu.irq_tuner import IrqTuner
    from closeknit.cpuclass.writer import PowerWriter

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_VERIFY_SECONDS = 60.0  # other programs, such as tuned, write the same files
_SETTLE_SECONDS = 0.01  # so that the reply is on its way first
_ADD_CAPABILITY = "Give the daemon CAP_SYS_ADMIN, which Linux requires for idle states."
# A thread outlives its cancelled task, and could still be writing when the next one begins.
_HARDWARE = threading.Lock()


class Tuner:
    def __init__(self, store: Store, root: Root, state_dir: Path) -> None:
        self._store, self._root, self._state_dir = store, root, state_dir
        self._wake = asyncio.Event()
        self._seen: object = None
        self.discrepancies: Sequence[Discrepancy] = ()
        self.failed_passes = 0
        self.irqs: IrqTuner | None = None  # it is loaded when something first asks for it
        self._wants_irqs = asyncio.Event()

    def notice(self) -> None:
        """Wake the writer. Before Synchronize it would take running containers' classes away."""
        node = self._store.node
        now = node.cpus.layout.classes, node.cpus.class_cpus
        if node.synchronized and now != self._seen:
            self._seen = now
            self._wake.set()

    def notice_irqs(self, effects: Effects) -> None:
        if self.irqs:
            self.irqs.notice()
        elif _asks_for_irqs(effects):
            self._wants_irqs.set()

    async def steer_irqs(self) -> None:
        if not has_originals(self._state_dir, IRQ_NAME):
            await self._wants_irqs.wait()
            await asyncio.sleep(_SETTLE_SECONDS)
        from closeknit.agent.cpu.irq_tuner import IrqTuner

        self.irqs = IrqTuner(self._store, self._root, self._state_dir, _HARDWARE)
        await self.irqs.run()

    def problems(self) -> Iterator[Problem]:
        yield from self._class_problems()
        if self.irqs:
            yield from self.irqs.problems()

    def _class_problems(self) -> Iterator[Problem]:
        """List what is not applied, for the node and for each container whose own CPUs it hits."""
        cpus = self._store.node.cpus
        unsupported = cpus.layout.classes.unsupported if cpus.layout.classes else {}
        if not (self.discrepancies or any(unsupported.values())):
            return
        fix = _ADD_CAPABILITY if any(map(_lacks_capability, self.discrepancies)) else ""
        for sentence in describe(self.discrepancies):
            yield _not_applied(sentence, fix)
        for sentence in chain(*unsupported.values()):
            yield _not_applied(sentence)
        for placed in cpus.placed.values():
            one, own = placed.container, cpus.own_cpus(placed) | placed.placement.claimed
            hits = [replace(d, cpus=d.cpus & own) for d in self.discrepancies if d.cpus & own]
            sentences = [*describe(hits), *unsupported.get(placed.placement.cpu_class or "", ())]
            if own and sentences and not one.is_reservation:
                subject = Subject.of(one)
                yield _not_applied(" ".join(sentences), subject=subject)

    @property
    def failure(self) -> str | None:
        """Say which of the policy's own settings are not in force, for its status."""
        serious = (one for one in self.problems() if one.severity is not Severity.NOTICE)
        return " ".join(one.advice for one in serious if not one.subject) or None

    async def run(self) -> None:
        writer, pause = None, _VERIFY_SECONDS
        cores = self._store.node.cpus.layout.machine.cores
        backoff, self._seen = Backoff(_FIRST_RETRY_SECONDS, _VERIFY_SECONDS), None
        self.notice()
        while True:
            if await wait(self._wake, pause if writer else None):
                await asyncio.sleep(_SETTLE_SECONDS)
            changed, cpus = self._wake.is_set(), self._store.node.cpus
            self._wake.clear()
            classes = cpus.layout.classes
            if cpus.layout.machine.cores != cores:  # the writer knows only the CPUs that it saw
                writer, cores = None, cpus.layout.machine.cores
            if writer is None and (classes or has_originals(self._state_dir)):
                writer = await asyncio.to_thread(self._open, cpus.layout.hardware)
            if writer is None:
                continue
            wanted = classes.wanted(classes.members(cpus.class_cpus)) if classes else WantedPower()
            verify = not changed and pause >= _VERIFY_SECONDS
            before = self.discrepancies
            self.discrepancies = await asyncio.to_thread(_apply, writer, wanted, verify)
            if list(self.discrepancies) != list(before):
                self._store.signal()
            if not self.discrepancies:
                pause = _VERIFY_SECONDS
                backoff.reset()
            else:
                if changed:
                    backoff.reset()
                pause = backoff.next_delay()
                self.failed_passes += 1
            _report(self.discrepancies, is_on=classes is not None)

    def _open(self, hardware: PowerHardware | None) -> "PowerWriter":
        with _HARDWARE:
            machine = self._store.node.cpus.layout.machine
            return _open_writer(self._root, machine, self._state_dir, hardware)


def _open_writer(
    root: Root,
    machine: Machine,
    state_dir: Path,
    hardware: PowerHardware | None = None,
    notes: list[str] | None = None,
) -> "PowerWriter":
    """A node without classes does not load their code."""
    from closeknit.cpuclass.discovery import read_power
    from closeknit.cpuclass.writer import PowerWriter

    return PowerWriter(root, hardware or read_power(root, machine, notes), state_dir)


def _asks_for_irqs(effects: Effects) -> bool:
    if (balloons := effects.new.cpus.layout.settings.balloons) is None:
        containers = effects.new.cpus.placed.values() if effects.has_new_layout else effects.placed
        return any(one.container.preferences.irqs for one in containers)
    is_new = effects.resynced or effects.has_new_layout
    return is_new and any(one.steers_interrupts for one in balloons.types)


def _not_applied(sentence: str, fix: str = "", subject: Subject | None = None) -> Problem:
    reason = PartWhy.CPU_CLASS_NOT_APPLIED(discrepancy=sentence)
    return Problem("CPU classes", reason, fix, Severity.WARNING, subject, is_logged=True)


def _lacks_capability(discrepancy: Discrepancy) -> bool:
    """An idle state's file answers EPERM, where a wrong mode or mount gives another error."""
    return discrepancy.error == os.strerror(errno.EPERM)


def _apply(writer: "PowerWriter", wanted: WantedPower, verify: bool) -> Sequence[Discrepancy]:
    with _HARDWARE:
        return writer.apply(wanted, verify)


def restore_hardware(
    root: Root, machine: Machine, state_dir: Path, notes: list[str] | None = None
) -> list[Discrepancy]:
    """Restore the CPUs' settings and the interrupts, and return what is still wrong."""
    problems = []
    if has_originals(state_dir):
        problems += _open_writer(root, machine, state_dir, notes=notes).restore()
    if has_originals(state_dir, IRQ_NAME):
        from closeknit.irq.writer import IrqWriter

        problems += IrqWriter(root, state_dir).restore(machine)
    return problems


async def restore_originals(root: Root, machine: Machine, state_dir: Path) -> None:
    """Put every setting back once the whole policy is off, and try until that has worked."""

    def restore() -> Sequence[Discrepancy] | None:
        with _HARDWARE:
            if has_originals(state_dir) or has_originals(state_dir, IRQ_NAME):
                return restore_hardware(root, machine, state_dir)
        return None

    backoff = Backoff(_FIRST_RETRY_SECONDS, _VERIFY_SECONDS)
    while (problems := await asyncio.to_thread(restore)) is not None:
        _report(problems, is_on=False)
        if not problems:
            return
        await backoff.sleep()


def _report(discrepancies: Sequence[Discrepancy], is_on: bool) -> None:
    once = {"topic": "cpu classes"}
    if discrepancies:
        log.warning("%s Still trying.", " ".join(describe(discrepancies)), extra=once)
    else:
        state = "as their classes want" if is_on else "back at their original settings"
        log.info("The CPUs are %s.", state, extra=once)
