"""Tar archives to trees and back. Nothing is ever unpacked to disk."""

import bz2
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Self, cast

from closeknit.host.files.linked import MAX_FILE_BYTES
from closeknit.host.files.tree import Tree
from closeknit.model import wording
from closeknit.model.errors import InputError

MAX_UNPACKED_BYTES = 256 << 20
MAX_ENTRIES = 250_000
MAX_DEPTH = 64
MAX_PATH_LENGTH = 1024

_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}
_PACKERS: dict[str, Callable[[bytes], bytes]] = {
    ".tar": bytes,
    ".tar.gz": gzip.compress,
    ".tgz": gzip.compress,
    ".tar.xz": lzma.compress,
}
_CURE = "Take a new one with `closeknit snapshot`"


class _RefusedError(Exception):
    pass


class _Metered:
    """Counts what comes out of the decompressor, headers included."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._total = 0

    def read(self, size: int) -> bytes:
        chunk = self._stream.read(size)
        self._total += len(chunk)
        _check_total(self._total)
        return chunk


class _Member(tarfile.TarInfo):
    """tarfile takes a cut or damaged header for the archive's end, which would give half a node."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from error


def unpack(path: Path) -> Tree:
    try:
        with path.open("rb") as file:
            magic = file.peek(8)
            openers = (opener for start, opener in _OPENERS.items() if magic.startswith(start))
            stream = _Metered(next(openers, lambda plain: plain)(file))
            source = cast("IO[bytes]", stream)
            with tarfile.open(fileobj=source, mode="r|", tarinfo=_Member) as archive:
                tree = _read_members(archive)
            while stream.read(1 << 16):  # the checksum comes last
                pass
            return tree
    except _RefusedError as error:
        raise InputError(str(path), str(error), _CURE) from None
    except PermissionError as error:
        raise InputError(str(path), "cannot be read", "Check its permissions") from error
    except (
        tarfile.TarError,
        lzma.LZMAError,
        zlib.error,
        EOFError,
        OSError,
        ValueError,
        RecursionError,
        MemoryError,
    ) as error:
        problem = f"is not a whole .tar, .tar.gz or .tar.xz archive ({error})"
        raise InputError(str(path), problem, _CURE) from error


def _read_members(archive: tarfile.TarFile) -> Tree:
    tree, total = Tree(), 0
    for number, member in enumerate(archive):
        if max(number, len(tree.folders)) >= MAX_ENTRIES:
            raise _RefusedError(f"holds more than {MAX_ENTRIES:,} entries")
        if not (path := _inner_path(member.name)):
            continue
        if member.isdir():
            tree.add_folder(path)
        elif member.issym():
            _check_length(member.linkname)
            tree.add_link(path, member.linkname)
        elif member.islnk():
            tree.add_file(path, tree.contents.get(_inner_path(member.linkname), b""))
        elif member.size > MAX_FILE_BYTES:
            raise _RefusedError(f"{path} is larger than {wording.size(MAX_FILE_BYTES)}")
        else:
            _check_total(total := total + member.size)  # sparse files grow after decompression
            content = archive.extractfile(member)
            tree.add_file(path, content.read() if content else b"")
    return tree


def _inner_path(name: str) -> str:
    _check_length(name)
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise _RefusedError(f"the entry {name!r} leads out of the archive")
    if len(parts) > MAX_DEPTH:
        raise _RefusedError(f"holds a path more than {MAX_DEPTH} folders deep")
    return "".join(f"/{part}" for part in parts)


def _check_length(path: str) -> None:
    if len(path) > MAX_PATH_LENGTH:
        raise _RefusedError(f"holds a path longer than {MAX_PATH_LENGTH} characters")


def _check_total(total: int) -> None:
    if total > MAX_UNPACKED_BYTES:
        raise _RefusedError(f"unpacks to more than {wording.size(MAX_UNPACKED_BYTES)}")


def packer_for(name: str) -> Callable[[Tree], bytes]:
    """Return the function that packs a tree in the format that the file's name asks for."""
    for suffix, compress in _PACKERS.items():
        if name.endswith(suffix):
            return lambda tree: compress(_as_tar(tree))
    raise InputError(name, "has no archive suffix", "End the name in .tar, .tar.gz or .tar.xz")


def _as_tar(tree: Tree) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path in sorted({*tree.folders, *tree.contents, *tree.links} - {""}):
            member, content = tarfile.TarInfo(path[1:]), b""
            if path in tree.links:
                member.type, member.linkname = tarfile.SYMTYPE, tree.links[path]
            elif path in tree.contents:
                content = tree.contents[path]
            else:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
