"""Keeps the CPU policy's placements on disk, without ever making a reply wait for the disk.

A change is one write() to the end of the file, which outlives a kill of this process. A thread does
the rest: fsync, and rewriting the file when it has grown, or has missed a change.
"""

import asyncio
import errno
import logging
import os
import stat
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from closeknit.cpupolicy import journal_format
from closeknit.cpupolicy.container import CpuAllocation
from closeknit.daemon.waiting import wait
from closeknit.model import wording
from closeknit.parse.versioned import NewerFormatError

log = logging.getLogger(__name__)

SYNC_SECONDS = 1.0  # the least time between two syncs, so that a burst shares one
RETRY_SECONDS = 5.0
SPARE_LINES = 1000  # outdated lines that are allowed, besides one for each record
MAX_BYTES = 64 << 20

_DRAFT = f".{journal_format.NAME}.tmp"
_SAFE_OPEN = os.O_NOFOLLOW | os.O_NONBLOCK  # neither a link nor a wait for a pipe
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | _SAFE_OPEN


class _UntrustedError(OSError):
    """The file is not ours, so it is neither read nor written, only replaced."""


class _File:
    def __init__(self, descriptor: int, lead: bytes = b"") -> None:
        self.descriptor = descriptor
        self._lead = lead  # what the file lacks before the next record

    def write(self, lines: bytes) -> None:
        content, self._lead = self._lead + lines, self._lead or b"\n"
        if os.write(self.descriptor, content) < len(content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._lead = b""

    def close(self) -> None:
        with suppress(OSError):
            os.close(self.descriptor)


class Journal:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / journal_format.NAME
        self._loaded = False
        self._newer = False
        self._failing = False
        self._work = asyncio.Event()
        self._hurry = asyncio.Event()
        self._flushing = threading.Lock()
        self._lock = threading.Lock()  # for all below; never held over an fsync or a rename
        self._records: dict[str, CpuAllocation] = {}
        self._files: list[_File] = []  # two files during a rewrite
        self._backlog: list[bytes] | None = None  # what came since a rewrite took its copy
        self._lines = 0
        self._stale = False  # the file does not add up to the records

    @property
    def is_failing(self) -> bool:
        return self._failing

    def load(self) -> dict[str, CpuAllocation]:
        """Read the file, and open it for changes. Never raises."""
        self.close()
        self._loaded, self._newer, self._records = True, False, {}
        try:
            with self._opened_dir() as directory:
                content = self._read(directory, MAX_BYTES)
                self._take_over(journal_format.replay(content, str(self._path)))
                self._open(directory, content)
        except NewerFormatError as error:
            self._leave_alone(error)
        except OSError as error:
            message = "Cannot read %s (%s); running containers keep the CPUs that they have."
            log.warning(message, self._path, error.strerror)
            self._stale = True
        self._work.set()
        return dict(self._records)

    def append(self, changed: Collection[CpuAllocation], removed: Collection[str]) -> None:
        """Record removals, then changes. Never raises."""
        if not ((lines := journal_format.encode_changes(changed, removed)) and self._writable()):
            return
        with self._lock:
            for container in removed:
                self._records.pop(container, None)
            self._records.update((placed.container.id, placed) for placed in changed)
            self._lines += len(changed) + len(removed)
            if self._backlog is not None:
                self._backlog.append(lines)
            for file in self._files:
                try:
                    file.write(lines)
                except OSError as error:
                    self._fail(error)
        self._work.set()

    def replace_all(self, records: Iterable[CpuAllocation]) -> None:
        """Have `run` rewrite the file with only these records.

        Changed placements are appended at once, since a kill may come before that rewrite.
        """
        if not self._writable():
            return
        by_id, had = {placed.container.id: placed for placed in records}, self._records
        moved = [
            placed
            for id_, placed in by_id.items()
            if id_ not in had or had[id_].placement != placed.placement
        ]
        self.append(moved, [id_ for id_ in had if id_ not in by_id])
        with self._lock:
            self._records, self._stale = by_id, True
        self._work.set()
        self._hurry.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            self._hurry.clear()
            if not (done := await asyncio.to_thread(self.flush)):
                self._work.set()
            await wait(self._hurry, SYNC_SECONDS if done else RETRY_SECONDS)

    def flush(self) -> bool:
        """Wait until the disk has everything, and say whether it does. Thread-safe."""
        with self._flushing:
            if self._newer or not self._loaded:
                return True
            try:
                if self._needs_rewrite():
                    self._rewrite()
                else:
                    os.fsync(self._files[0].descriptor)
            except NewerFormatError as error:
                self._leave_alone(error)
            except OSError as error:
                with self._lock:
                    self._fail(error)
                return False
            with self._lock:
                if self._failing and not self._stale and not self._newer:
                    self._failing = False
                    log.info("%s is being written again.", self._path)
            return True

    def close(self) -> None:
        with self._flushing, self._lock:
            for file in self._files:
                file.close()
            self._files, self._loaded = [], False

    def _writable(self) -> bool:
        if not self._loaded:
            self.load()  # the file may be a newer closeknit's
        return not self._newer

    def _take_over(self, found: journal_format.Replay) -> None:
        self._records, self._lines = found.records, found.lines
        self._stale = found.damaged > 0 or found.is_outdated
        if found.damaged:
            message = "Skipped %s of %s; running containers keep the CPUs that they have."
            log.warning(message, wording.count(found.damaged, "damaged line"), self._path)

    def _open(self, directory: int, content: bytes) -> None:
        lead = b"" if content.endswith(b"\n") else b"\n" if content else journal_format.HEADER
        try:
            self._files = [
                _File(os.open(journal_format.NAME, _APPEND, 0o600, dir_fd=directory), lead)
            ]
        except OSError as error:
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        self._stale = True
        if not self._failing:
            self._failing = True
            message = "Cannot write %s (%s); containers are still placed, and saved when it can be."
            log.warning(message, self._path, error.strerror)

    def _leave_alone(self, error: NewerFormatError) -> None:
        self._newer = True
        log.warning("%s Until then it is left alone, and placements are not saved.", error)

    def _needs_rewrite(self) -> bool:
        if self._stale or not self._files or self._lines > 2 * len(self._records) + SPARE_LINES:
            return True
        try:  # somebody may have removed it, or the whole directory
            return not os.path.samestat(os.fstat(self._files[0].descriptor), self._path.lstat())
        except FileNotFoundError:
            return True

    def _rewrite(self) -> None:
        with self._opened_dir() as directory:
            with suppress(_UntrustedError):
                journal_format.check_format(self._read(directory, 4096), str(self._path))
            with suppress(FileNotFoundError):
                os.unlink(_DRAFT, dir_fd=directory)
            draft = _File(os.open(_DRAFT, _APPEND | os.O_EXCL, 0o600, dir_fd=directory))
            kept = list(self._files)
            opened = [*kept, draft]
            try:
                self._fill(draft)
                os.rename(_DRAFT, journal_format.NAME, src_dir_fd=directory, dst_dir_fd=directory)
                kept = [draft]
            finally:
                with self._lock:
                    self._files, self._backlog = kept, None
                for file in opened:
                    if file not in kept:
                        file.close()
                with suppress(OSError):
                    os.unlink(_DRAFT, dir_fd=directory)  # a full disk needs the room
            os.fsync(draft.descriptor)
            os.fsync(directory)

    def _fill(self, draft: _File) -> None:
        backlog: list[bytes] = []
        with self._lock:
            records = list(self._records.values())
            self._backlog, self._lines, self._stale = backlog, len(records), False
        draft.write(journal_format.encode(records))
        os.fsync(draft.descriptor)
        with self._lock:
            if backlog:
                draft.write(b"".join(backlog))
            # From here changes go to both, so a kill on either side of the rename loses none.
            self._files, self._backlog = [*self._files, draft], None

    @contextmanager
    def _opened_dir(self) -> Iterator[int]:
        if self._directory.is_symlink():
            raise OSError(errno.ELOOP, "its directory is a link")
        self._directory.mkdir(0o700, parents=True, exist_ok=True)
        directory = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY | _SAFE_OPEN)
        try:
            yield directory
        finally:
            os.close(directory)

    def _read(self, directory: int, most: int) -> bytes:
        try:
            facts = os.lstat(journal_format.NAME, dir_fd=directory)
        except FileNotFoundError:
            return b""
        if not stat.S_ISREG(facts.st_mode):
            raise _UntrustedError(errno.EINVAL, "it is a link or some other special file")
        with open(
            os.open(journal_format.NAME, os.O_RDONLY | _SAFE_OPEN, dir_fd=directory), "rb"
        ) as file:
            content = file.read(min(most, facts.st_size))
        journal_format.check_format(content, str(self._path))  # a newer one is spared in any case
        if facts.st_uid != os.geteuid() or facts.st_mode & 0o022 or facts.st_nlink > 1:
            raise _UntrustedError(errno.EPERM, "others can write to it, or it has a second name")
        if facts.st_size > MAX_BYTES:
            raise _UntrustedError(errno.EFBIG, f"it is larger than {wording.size(MAX_BYTES)}")
        return content
