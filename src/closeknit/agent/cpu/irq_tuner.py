"""Keeps the interrupts where containers and balloons want them, and says where that fails."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from threading import Lock

from closeknit.agent.monitoring.status_format import InterruptStatus
from closeknit.agent.problems import Problem, Severity, Subject
from closeknit.agent.store import Store
from closeknit.cpupolicy.interrupts import steering_of
from closeknit.daemon.waiting import wait
from closeknit.host.root import Root
from closeknit.irq.affinity import Steering
from closeknit.irq.writer import IrqWriter, Move, Obstacle, Outcome
from closeknit.model import wording
from closeknit.model.idset import CpuSet, IdSet
from closeknit.model.reason import Code, Reason

log = logging.getLogger(__name__)

POLL_SECONDS = 10.0  # for new interrupts, and for other writers

_SETTLE_SECONDS = 0.01  # so that the reply is on its way first
_FIGHT_REPAIRS, _FIGHT_SECONDS = 3, 600.0
_PART = "IRQ affinity"


class IrqWhy(Code):
    IRQ_NOT_WRITABLE = "/proc/irq is not writable ({error}), so IRQ {irqs} cannot be moved."
    IRQ_NOT_MOVED = "IRQ {irqs} cannot be moved: {error}."
    IRQ_CLAIM_REFUSED = "The kernel refuses to move the claimed IRQ {irqs}."
    IRQ_UNMOVABLE = "The kernel refuses to move IRQ {irqs}."
    IRQ_OVERWRITTEN = "Another program keeps moving IRQ {irqs}."
    IRQ_NOT_FOUND = "No controllable interrupt matches {entries} yet."
    IRQS_UNKNOWN = "/proc/interrupts cannot be read ({error})."


class IrqTuner:
    title = _PART

    def __init__(self, store: Store, root: Root, state_dir: Path, hardware: Lock) -> None:
        """`hardware` keeps this writer and a restore apart."""
        self._store, self._root, self._state_dir, self._hardware = store, root, state_dir, hardware
        self._wake = asyncio.Event()
        self._error: str | None = None
        self._repaired: dict[int, list[float]] = {}  # the latest times, by interrupt
        self.outcome = Outcome()
        self.repairs = 0

    def notice(self) -> None:
        self._wake.set()

    async def run(self) -> None:
        writer, applied, due = await asyncio.to_thread(self._open), None, None
        self._wake.set()
        while True:
            if await wait(self._wake, due and max(due - time.monotonic(), 0)):
                await asyncio.sleep(_SETTLE_SECONDS)
            self._wake.clear()
            if not self._store.node.synchronized:  # running containers would lose their claims
                applied = due = None
                continue
            steering = steering_of(self._store.node.cpus)
            if steering == applied and not (due and due <= time.monotonic()):
                continue
            before = self.state(), list(self.problems())
            try:
                self._keep(await asyncio.to_thread(self._apply, writer, steering))
            except OSError as error:
                self._error = error.strerror
            applied = steering
            due = (
                time.monotonic() + POLL_SECONDS if steering.rules or writer.has_originals else None
            )
            if (self.state(), list(self.problems())) != before:
                self._store.signal()

    def _open(self) -> IrqWriter:
        with self._hardware:
            return IrqWriter(self._root, self._state_dir)

    def _apply(self, writer: IrqWriter, steering: Steering) -> Outcome:
        with self._hardware:
            return writer.apply(steering)

    def _keep(self, outcome: Outcome) -> None:
        self.outcome, self._error, now = outcome, None, time.monotonic()
        moved: dict[tuple[CpuSet, bool], list[int]] = defaultdict(list)
        for move in outcome.moves:
            if move.obstacle is None and move.is_repair:
                self.repairs += 1
                earlier = self._repaired.get(move.number, [])
                self._repaired[move.number] = [*earlier, now][-_FIGHT_REPAIRS:]
            if move.obstacle is None and not self._is_fought_over(move.number):
                moved[move.wanted, move.is_repair].append(move.number)
        self._repaired = {
            number: times
            for number, times in self._repaired.items()
            if number in outcome.targets and now - times[-1] < _FIGHT_SECONDS
        }
        for (cpus, is_repair), numbers in moved.items():
            again = " again, after another program's change" if is_repair else ""
            log.info("Moved IRQ %s to the CPUs %s%s.", IdSet.of(numbers), cpus, again)

    def _is_fought_over(self, number: int) -> bool:
        return len(self._repaired.get(number, ())) == _FIGHT_REPAIRS

    def state(self) -> str | None:
        count = len(self.outcome.moved)
        return f"has moved {wording.count(count, 'interrupt')}" if count else None

    def moved(self) -> Iterator[InterruptStatus]:
        names_of = cache(self._names_of)  # a mask has the same owners for hundreds of interrupts
        for move in self.outcome.moved:
            yield InterruptStatus(
                number=move.number,
                description=self.outcome.table.descriptions.get(move.number, ""),
                cpus=move.actual,
                original_cpus=move.original,
                asked_by=names_of(move.target.owners),
            )

    def _names_of(self, owners: Iterable[str]) -> tuple[str, ...]:
        cpus = self._store.node.cpus
        if cpus.layout.settings.balloons:
            return tuple(f"balloon type {name}" for name in owners)
        return tuple(cpus.placed[id_].container.title for id_ in owners if id_ in cpus.placed)

    def problems(self) -> Iterator[Problem]:
        if self._error:
            yield Problem(_PART, IrqWhy.IRQS_UNKNOWN(error=self._error), "", Severity.WARNING)
        alike: dict[tuple[Subject | None, IrqWhy, str], list[int]] = defaultdict(list)
        for move in self.outcome.moves:
            for subject in self._subjects(move.number) if move.obstacle else ():
                alike[subject, *_cause(move)].append(move.number)
        for number in filter(self._is_fought_over, sorted(self._repaired)):
            for subject in self._subjects(number):
                alike[subject, IrqWhy.IRQ_OVERWRITTEN, ""].append(number)
        for (subject, code, error), numbers in alike.items():
            titles = tuple(map(self.outcome.table.title, numbers))
            yield _problem(code(irqs=titles, error=error), subject)
        for owner, entries in self.outcome.unmatched:
            quoted = tuple(f"'{wording.printable(entry)}'" for entry in entries)
            for subject in self._subjects_of([owner]):
                yield _problem(IrqWhy.IRQ_NOT_FOUND(entries=quoted), subject)

    def _subjects(self, number: int) -> Iterable[Subject | None]:
        target = self.outcome.targets.get(number)
        return self._subjects_of(target.owners) if target else [None]

    def _subjects_of(self, owners: Iterable[str]) -> Iterable[Subject | None]:
        """A balloon's trouble is the node's, and a container's is its pod's."""
        cpus = self._store.node.cpus
        if cpus.layout.settings.balloons:
            return [None]
        running = (cpus.placed[id_].container for id_ in owners if id_ in cpus.placed)
        return [Subject(f"{c.namespace}/{c.pod_name}", c.pod_uid, c.name) for c in running]


def _cause(move: Move) -> tuple[IrqWhy, str]:
    if move.obstacle is Obstacle.UNMOVABLE:
        return IrqWhy.IRQ_CLAIM_REFUSED if move.target.claimed else IrqWhy.IRQ_UNMOVABLE, ""
    is_read_only = move.obstacle is Obstacle.READ_ONLY
    return IrqWhy.IRQ_NOT_WRITABLE if is_read_only else IrqWhy.IRQ_NOT_MOVED, move.error


_FIXES: dict[Code, str] = {
    IrqWhy.IRQ_NOT_WRITABLE: "Set the chart's cpuPolicy.interrupts, or mount it read-write.",
    IrqWhy.IRQ_CLAIM_REFUSED: "Its driver chooses its CPUs, so leave it out of the claim.",
    IrqWhy.IRQ_UNMOVABLE: "For managed interrupts, use the kernel's isolcpus=managed_irq.",
    IrqWhy.IRQ_OVERWRITTEN: "Stop irqbalance, or list those interrupts with its --banirq.",
    IrqWhy.IRQ_NOT_FOUND: "Compare with /proc/interrupts: a glob must match a whole description.",
}


def _problem(reason: Reason, subject: Subject | None) -> Problem:
    """Nearly every node has unmovable interrupts, and a device may get its interrupts later."""
    is_usual = reason.code in (IrqWhy.IRQ_UNMOVABLE, IrqWhy.IRQ_NOT_FOUND)
    severity = Severity.NOTICE if is_usual else Severity.WARNING
    return Problem(_PART, reason, _FIXES.get(reason.code, ""), severity, subject)
