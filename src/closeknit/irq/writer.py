"""Applies IRQ affinity: records the originals, writes what differs, and reads it back.

Unlike a CPU's frequency, an interrupt has other rightful writers: its driver, an administrator,
irqbalance. So a value that closeknit did not write becomes the interrupt's new original. That
also covers a number which has passed to another device.

The writer blocks on fsync. Only one thread may use it at a time.
"""

import errno
import stat
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from msgspec import Struct

from closeknit.cpuclass.hardware import Discrepancy
from closeknit.cpuclass.originals import UNSAVED, Originals
from closeknit.cpuclass.originals_format import IRQ_NAME
from closeknit.cpuclass.sysfs_parts import Attributes
from closeknit.host.root import Root
from closeknit.irq.affinity import Steering, Target, targets_of, unmatched
from closeknit.irq.discovery import read_interrupts
from closeknit.irq.table import Table, is_number
from closeknit.model.idset import EMPTY, CpuSet
from closeknit.model.machine import Machine

AFFINITY = "smp_affinity_list"

# The keys of an interrupt's record. `written` has two values during a write, for a crash.
_ORIGINAL, _WRITTEN = "original", "written"


class Obstacle(Enum):
    UNMOVABLE = auto()  # the kernel manages the interrupt, so it is not tried again
    READ_ONLY = auto()
    OTHER = auto()


class Move(Struct, kw_only=True):
    """One interrupt's way from its original CPUs to those where it belongs."""

    number: int
    target: Target
    original: CpuSet
    actual: CpuSet
    wanted: CpuSet
    is_repair: bool = False  # another program has undone closeknit's value
    obstacle: Obstacle | None = None
    error: str = ""


class Outcome(Struct, frozen=True):
    table: Table = Table({})
    moves: tuple[Move, ...] = ()  # of this pass, with those that failed
    targets: Mapping[int, Target] = {}  # of the interrupts that a rule names
    unmatched: tuple[tuple[str, tuple[str, ...]], ...] = ()  # owners, with their entries
    moved: tuple[Move, ...] = ()  # of every interrupt that is off its original CPUs now


class IrqWriter:
    def __init__(self, root: Root, state_dir: Path) -> None:
        self._root, self._attributes = root, Attributes(root)
        self._originals = Originals(root, state_dir, IRQ_NAME)
        self._table = Table({})
        self._steering: Steering | None = None
        self._targets: Mapping[int, Target] = {}
        self._unmatched: tuple[tuple[str, tuple[str, ...]], ...] = ()
        self._unmovable: dict[int, str] = {}  # with their titles, since numbers are reused

    @property
    def has_originals(self) -> bool:
        return bool(self._originals.values)

    def apply(self, steering: Steering) -> Outcome:
        """Raise OSError, with nothing changed, if the rules' interrupts cannot be listed."""
        self._follow(steering, read_interrupts(self._root) if steering.rules else Table({}))
        recorded = (int(key) for key in self._originals.values if is_number(key))
        numbers = sorted({*self._targets, *recorded})
        known = [move for number in numbers if (move := self._prepare(number, steering.machine))]
        moves = tuple(move for move in known if move.obstacle or move.wanted != move.actual)
        self._originals.save()
        for move in moves:
            if move.obstacle is None:
                self._write(move)
        self._originals.save()
        moved = tuple(move for move in known if move.actual != move.original)
        return Outcome(self._table, moves, self._targets, self._unmatched, moved)

    def restore(self, machine: Machine) -> list[Discrepancy]:
        """Restore every original. An original that cannot be restored stays recorded."""
        failed = {str(one.number): one for one in self.apply(Steering(machine)).moves if one.error}
        for key in self._originals.values.keys() - failed.keys():  # its CPUs are offline
            self._forget(key)
        self._originals.save()
        return [
            Discrepancy(EMPTY, f"IRQ {key}", str(one.wanted), str(one.actual), one.error)
            for key, one in failed.items()
        ]

    def _follow(self, steering: Steering, table: Table) -> None:
        """Match the rules anew only if they or the interrupts have changed."""
        if (steering, table.descriptions) != (self._steering, self._table.descriptions):
            self._steering, self._table = steering, table
            self._targets = targets_of(steering, table)
            self._unmatched = tuple(unmatched(steering, table))

    def _prepare(self, number: int, machine: Machine) -> Move | None:
        """Return the interrupt's move, and record its original if that is still to be made."""
        key, target = str(number), self._targets.get(number) or Target()
        try:
            actual = self._read(number)
        except FileNotFoundError:  # it has gone with its device
            self._forget(key)
            return None
        except OSError as error:
            unread = Move(number=number, target=target, original=EMPTY, actual=EMPTY, wanted=EMPTY)
            return self._fail(unread, error)
        original, written = self._record_of(key)
        # The kernel itself moves an interrupt whose CPUs have all gone offline.
        is_foreign = actual not in written and all(one & machine.cpus for one in written)
        original = actual if is_foreign or not original else original
        wanted = target.cpus(original, machine)
        if wanted == actual == original:
            self._forget(key)
        move = Move(number=number, target=target, original=original, actual=actual, wanted=wanted)
        if wanted == actual:
            return move
        if wanted != original and self._unmovable.get(number) == self._table.title(number):
            move.obstacle = Obstacle.UNMOVABLE
            return move
        move.is_repair = is_foreign and bool(written)
        self._originals.record(key, _ORIGINAL, str(original))
        self._originals.record(key, _WRITTEN, f"{wanted} {actual}")
        return move

    def _write(self, move: Move) -> None:
        key = str(move.number)
        is_saved = all(self._originals.is_saved(key, name) for name in (_ORIGINAL, _WRITTEN))
        if not is_saved and move.wanted != move.original:
            move.obstacle, move.error = Obstacle.OTHER, UNSAVED
            return
        try:
            self._attributes.write(_directory(move.number), AFFINITY, str(move.wanted))
            move.actual = self._read(move.number)
        except OSError as error:
            self._fail(move, error)
        else:
            self._originals.record(key, _WRITTEN, str(move.actual))
            if move.actual != move.wanted:
                move.obstacle, move.error = Obstacle.UNMOVABLE, "the kernel chose other CPUs"
        if move.obstacle is Obstacle.UNMOVABLE:
            self._unmovable[move.number] = self._table.title(move.number)
        # The record of a write that is tried again stays, or each attempt would cost an fsync.
        if move.actual == move.original and move.obstacle in (None, Obstacle.UNMOVABLE):
            self._forget(key)

    def _fail(self, move: Move, error: OSError) -> Move:
        """For a managed interrupt Linux answers EIO, and from 6.12 EPERM with a read-only mode."""
        move.obstacle, move.error = Obstacle.OTHER, error.strerror or str(error)
        if error.errno in (errno.EIO, errno.EPERM) or self._has_read_only_mode(move.number):
            move.obstacle = Obstacle.UNMOVABLE
        elif error.errno in (errno.EROFS, errno.EACCES):
            move.obstacle = Obstacle.READ_ONLY
        return move

    def _has_read_only_mode(self, number: int) -> bool:
        with suppress(OSError):
            if path := self._root.locate(f"{_directory(number)}/{AFFINITY}"):
                return not path.stat().st_mode & stat.S_IWUSR
        return False

    def _read(self, number: int) -> CpuSet:
        try:
            return CpuSet.parse(self._attributes.read(_directory(number), AFFINITY))
        except ValueError as error:
            raise OSError(errno.EINVAL, "its file holds no list of CPUs") from error

    def _record_of(self, key: str) -> tuple[CpuSet, list[CpuSet]]:
        """Return the original, and the values that closeknit may have left in its place."""
        original, written = (self._originals.get(key, name) or "" for name in (_ORIGINAL, _WRITTEN))
        try:
            return CpuSet.parse(original), [*map(CpuSet.parse, written.split())]
        except ValueError:
            return EMPTY, []

    def _forget(self, key: str) -> None:
        self._originals.values.pop(key, None)


def _directory(number: int) -> str:
    return f"/proc/irq/{number}"
