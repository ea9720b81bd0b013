"""Replaces files atomically, so that neither a reader nor a crash ever sees half a file."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from closeknit.host.files.directory import Directory
from closeknit.model.errors import InputError
from closeknit.parse import versioned

log = logging.getLogger(__name__)

T = TypeVar("T")
FileIdentity = tuple[int, int, int]


def replace_file(
    path: Path | str, content: bytes, mode: int = 0o644, *, durable: bool = False
) -> None:
    """Replace a file atomically. With `durable`, it also survives a power cut after the call.

    Give a path as text if it names a pod, a container or a claim. pathlib interns every name, and
    Python's table of interned strings never shrinks.
    """
    parent, name = os.path.split(path)
    # A dot file with a suffix of its own, which neither NFD nor a CDI reader picks up.
    draft = os.path.join(parent, f".{name}.tmp")
    try:
        with suppress(FileNotFoundError):
            os.unlink(draft)
        with open(draft, "xb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
    if durable:
        directory = os.open(parent or os.curdir, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def update_file(path: Path | str, content: bytes) -> bool:
    """Write only if the content differs, so that watchers are not woken; say whether it did."""
    with suppress(OSError), open(path, "rb") as file:
        if file.read() == content:
            return False
    replace_file(path, content)
    return True


def file_identity(path: Path) -> FileIdentity | None:
    """Tell a file or a socket from its replacement, which may reuse the inode number."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


class StateFile:
    def __init__(self, path: Path, consequence: str, *, newest: int, durable: bool = False) -> None:
        """A file in a format above `newest` is never touched. With `durable`, saves wait for fsync.

        `consequence` ends the warning that is logged when the file cannot be written.
        """
        self.path = path
        self._consequence, self._newest, self._durable = consequence, newest, durable
        self._last_warning: str | None = None

    def load(self, decode: Callable[[bytes, str], T]) -> T | None:
        try:
            content = self._read()
            return None if content is None else decode(content, str(self.path))
        except InputError as error:
            self._warn_once(str(error))
            return None

    def save(self, content: bytes | None) -> bool:
        """Write the file, or remove it if `content` is None. Say whether that worked."""
        try:
            # Read each time: it may have been removed, or replaced by a newer closeknit.
            if (present := self._read()) != content:
                versioned.check(present or b"", self._newest, str(self.path))
                self._write(content)
        except versioned.NewerFormatError as error:
            self._warn_once(str(error))
            return False
        except (InputError, OSError) as error:
            why = error.strerror if isinstance(error, OSError) else f"it {error.problem}"
            self._warn_once(f"Cannot write {self.path} ({why}); {self._consequence}.")
            return False
        if self._last_warning:
            log.info("%s is being written again.", self.path)
            self._last_warning = None
        return True

    def _read(self) -> bytes | None:
        return Directory(self.path.parent).read(f"/{self.path.name}")

    def _write(self, content: bytes | None) -> None:
        if content is None:
            self.path.unlink(missing_ok=True)
        elif self._durable:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            replace_file(self.path, content, 0o600, durable=True)
        else:
            self.path.parent.mkdir(exist_ok=True)  # never its parent, which may be the kubelet's
            replace_file(self.path, content)

    def _warn_once(self, warning: str) -> None:
        if warning != self._last_warning:
            log.warning("%s", warning)
            self._last_warning = warning
