"""Keeps what each setting was before we wrote it, so that it can go back even after a crash."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from closeknit.formats.stored import power_originals
from closeknit.formats.stored.power_originals import NAME, Values
from closeknit.formats.stored.versioned import NewerFormatError
from closeknit.host.files.folder import Folder
from closeknit.host.root import Root
from closeknit.model.errors import InputError

log = logging.getLogger(__name__)

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def has_originals(state_folder: Path) -> bool:
    """Say whether there is a record, even one of an earlier boot, which a restore just deletes."""
    return os.path.lexists(state_folder / NAME)


def read_originals(root: Root, state_folder: Path) -> Values:
    """Return those of this boot. Raise InputError if the file cannot be understood."""
    return _of_boot(Folder(state_folder).read(f"/{NAME}"), state_folder, _boot_id(root))


def _of_boot(content: bytes | None, folder: Path, boot_id: str | None) -> Values:
    if content is None:
        return {}
    record = power_originals.decode(content, str(folder / NAME))
    return {} if boot_id and record.boot_id and record.boot_id != boot_id else record.originals


def _boot_id(root: Root) -> str | None:
    # A container may be given the host's /sys and not its /proc, but it shares the kernel.
    return root.look().text(BOOT_ID) or Folder(Path("/")).text(BOOT_ID)


class Originals:
    def __init__(self, root: Root, folder: Path) -> None:
        self._path = folder / NAME
        self._boot_id = _boot_id(root)
        self._ours = root.on_disk  # a sample's values must never be restored to a real node
        self._failing = False
        self.values: Values = self._load(folder) if self._ours else {}
        self._unsaved = not self.values and has_originals(folder)

    def _load(self, folder: Path) -> Values:
        content = None
        try:
            content = Folder(folder).read(f"/{NAME}")
            return _of_boot(content, folder, self._boot_id)
        except InputError as error:
            self._ours = content is not None and not isinstance(error, NewerFormatError)
            fate = "It is replaced" if self._ours else "It is left alone, and nothing is recorded"
            message = "%s: %s. %s; the CPUs' present settings count as their originals."
            log.warning(message, error.where, error.problem, fate)
            return {}

    def get(self, part: str, name: str) -> str | None:
        return self.values[part].get(name) if part in self.values else None

    def record(self, part: str, name: str, value: str) -> None:
        self.values.setdefault(part, {})[name] = value
        self._unsaved = True

    def forget(self, part: str, name: str) -> None:
        if self.get(part, name) is not None:
            del self.values[part][name]
            if not self.values[part]:
                del self.values[part]
            self._unsaved = True

    def save(self) -> None:
        """Wait until the disk has them. Never raises: the next call tries again."""
        removed = bool(self.values) and not has_originals(self._path.parent)
        if not self._ours or not (self._unsaved or removed):
            return
        try:
            if self.values:
                _replace_durably(self._path, power_originals.encode(self._boot_id, self.values))
            elif has_originals(self._path.parent):
                self._path.unlink()
        except OSError as error:
            if not self._failing:
                message = "Cannot write %s (%s); a crash would lose the CPUs' original settings."
                log.warning(message, self._path, error.strerror)
            self._failing = True
            return
        if self._failing:
            log.info("%s is being written again.", self._path)
        self._unsaved = self._failing = False


def _replace_durably(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")
    try:
        draft.unlink(missing_ok=True)
        with open(draft, "xb") as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
