"""Reads and writes single sysfs attributes of a root, afresh each time."""

import errno
import os
from contextlib import suppress

from closeknit.formats.text import as_unix_text
from closeknit.host.root import Root

# The folder is found by the root. A last link could lead out of it, and a pipe could block.
_NO_SURPRISES = os.O_NOFOLLOW | os.O_NONBLOCK
_PAGE = 4096


class Attributes:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._folders: dict[str, str | None] = {}
        self._pretended: dict[str, str] = {}  # what was written to a root in memory

    def read(self, folder: str, name: str) -> str:
        if (path := self._locate(folder, name)) is None:
            inner = f"{folder}/{name}"
            if (text := self._pretended.get(inner) or self._root.look().text(inner)) is None:
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
            return text
        descriptor = os.open(path, os.O_RDONLY | _NO_SURPRISES)
        try:
            line = as_unix_text(os.read(descriptor, _PAGE)).partition(b"\n")[0]
        finally:
            os.close(descriptor)
        return line.decode(errors="replace").strip("\0 ")

    def write(self, folder: str, name: str, value: str) -> None:
        if (path := self._locate(folder, name)) is None:
            self._pretended[f"{folder}/{name}"] = value
            return
        descriptor = os.open(path, os.O_WRONLY | _NO_SURPRISES)
        try:
            length = os.write(descriptor, f"{value}\n".encode())
            with suppress(OSError):  # for plain files; afterwards, so that none is ever empty
                os.ftruncate(descriptor, length)
        finally:
            os.close(descriptor)

    def _locate(self, folder: str, name: str) -> str | None:
        if folder not in self._folders:
            located = self._root.locate(folder)
            self._folders[folder] = str(located) if located else None
        return (outer := self._folders[folder]) and f"{outer}/{name}"
