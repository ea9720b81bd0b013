"""A root on disk: the live node, a host mount, or an unpacked snapshot."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path

from closeknit.host.files.linked import MAX_FILE_BYTES, LinkedFiles
from closeknit.model import wording
from closeknit.model.errors import InputError

_PARTS = ("/sys", "/proc", "/dev")
_HIDDEN = 1  # the mode of a path that lstat may not see; opening the file reports why


class Directory(LinkedFiles):
    def __init__(self, root: Path, moved: Mapping[str, Path] | None = None) -> None:
        """`moved` names parts of the node that lie elsewhere, such as /sys at /host-sys."""
        super().__init__()
        self._root = os.path.abspath(root).rstrip("/")
        linked = {part: Path(self._root + part) for part in _PARTS if self._is_linked_in(part)}
        parts = {**linked, **(moved or {})}
        self._moved = {inner: os.path.realpath(outer) for inner, outer in parts.items()}
        self._modes: dict[str, int] = {}

    def _is_linked_in(self, part: str) -> bool:
        """No real node has a link here, so a link means that the user assembled the root."""
        link = self._root + part
        # Under any other name, an unpacked archive could bring in a home directory or all of `/`.
        return os.path.islink(link) and os.path.realpath(link).endswith(part)

    def locate(self, path: str) -> Path:
        """Return where a path of the node is, or would be, for this process."""
        return Path(self.locate_as_text(path))

    def locate_as_text(self, path: str) -> str:
        real = self._follow(path)
        # Links that loop here may not for the kernel: give a path that can never be opened.
        return f"{os.devnull}/loop" if real is None else self._outer(real)

    def _outer(self, real: str) -> str:
        for inner, outer in self._moved.items():
            if real == inner or real.startswith(f"{inner}/"):
                return outer + real.removeprefix(inner)
        return self._root + real or "/"

    def _mode_at(self, real: str) -> int:
        """Return a path's mode, or 0 if missing. It is cached: system calls dominate a scan."""
        if (mode := self._modes.get(real)) is None:
            try:
                mode = os.lstat(self._outer(real) if real else f"{self._root}/").st_mode
            except (FileNotFoundError, NotADirectoryError, ValueError):
                mode = 0
            except OSError:
                mode = _HIDDEN
            self._modes[real] = mode
        return mode

    def _link_at(self, real: str) -> str | None:
        if not stat.S_ISLNK(self._mode_at(real)):
            return None
        try:
            target = os.readlink(self._outer(real))
        except (OSError, ValueError):
            return None
        # A hand-made tree may spell its absolute links as seen from outside.
        for inner, outer in (*self._moved.items(), ("", self._root)):
            if target.startswith(f"{outer}/"):
                return inner + target.removeprefix(outer)
        return target

    def _read_at(self, real: str) -> bytes | None:
        if not (mode := self._mode_at(real)):
            return None
        path = self._outer(real)
        # Opening a device can wake it, and opening a pipe can block.
        if mode != _HIDDEN and not stat.S_ISREG(mode):
            raise InputError(path, "is not a regular file", "Check the path")
        try:
            return _read_bounded(path)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        except OSError as error:
            problem = f"cannot be read ({error.strerror})"
            raise InputError(path, problem, "Check its permissions, or run as root") from error

    def _names_at(self, real: str) -> list[str]:
        try:
            return os.listdir(self._outer(real))
        except (OSError, ValueError):
            return []

    def _exists_at(self, real: str) -> bool:
        return self._mode_at(real) not in (0, _HIDDEN)


def _read_bounded(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        chunks, total = [], 0
        while chunk := os.read(descriptor, 1 << 16):
            chunks.append(chunk)
            if (total := total + len(chunk)) > MAX_FILE_BYTES:
                problem = f"is larger than {wording.size(MAX_FILE_BYTES)}"
                raise InputError(path, problem, "Check that it is the right file")
        return b"".join(chunks)
    finally:
        os.close(descriptor)
