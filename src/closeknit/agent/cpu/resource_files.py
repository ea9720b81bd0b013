"""The `resources.sh` that tells each container which CPUs and memory nodes it has.

We mount its directory, so the file can be replaced under a running container. The directory
itself cannot: the container would go on seeing the old one.
"""

import asyncio
import errno
import logging
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from closeknit.host.state_file import update_file
from closeknit.model.idset import IdSet
from closeknit.parse.fields import shown

log = logging.getLogger(__name__)

NAME = "resources.sh"
PAUSE_SECONDS = 0.1  # between passes, so that a burst of changes is written once
RETRY_SECONDS = 5.0

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}")


class ResourceFiles:
    def __init__(self, state_dir: Path) -> None:
        self._directory = state_dir.absolute() / "containers"
        # None stands for a live container whose values are not known yet.
        self._wanted: dict[str, dict[str, IdSet] | None] = {}
        self._changed: set[str] = set()
        self._sweep = False
        self._failing: set[str] = set()
        self._work = asyncio.Event()
        # `create` waits for the thread only if both containers hash to the same lock.
        self._locks = [threading.Lock() for _ in range(64)]

    @property
    def is_failing(self) -> bool:
        """Whether the file of a running container is out of date."""
        return "update" in self._failing

    def create(self, id: str) -> str | None:  # noqa: A002
        """Return the empty directory to mount, or None if it cannot be made."""
        try:
            if not _ID.fullmatch(id):
                raise OSError(errno.EINVAL, f"the id {shown(id)} is no name for a directory")
            with self._lock_of(id):
                self._wanted[id] = None
                directory = f"{self._directory}/{id}"
                self._make(directory)
        except OSError as error:
            self._fail("create", error, f"containers start without {NAME}")
            return None
        self._failing.discard("create")
        return directory

    def update(self, id: str, values: Mapping[str, IdSet]) -> None:  # noqa: A002
        if self._wanted.get(id) != values:
            self._wanted[id] = dict(values)
            self._changed.add(id)
            self._work.set()

    def write_now(self, id: str) -> None:  # noqa: A002
        """Write a new container's file, which must be there before the container starts."""
        if not self._catch_up({id}, sweep=False):
            self._changed.discard(id)

    def remove(self, id: str) -> None:  # noqa: A002
        self._wanted.pop(id, None)
        self._changed.add(id)
        self._work.set()

    def keep_only(self, ids: Iterable[str]) -> None:
        """Remove every other directory, those of an earlier run included."""
        self._wanted = {container: self._wanted.get(container) for container in ids}
        self._sweep = True
        self._work.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            if not (self._changed or self._sweep):
                continue
            changed, sweep, self._changed, self._sweep = self._changed, self._sweep, set(), False
            if failed := await asyncio.to_thread(self._catch_up, changed, sweep):
                self._changed |= failed
                self._work.set()
            await asyncio.sleep(RETRY_SECONDS if failed else PAUSE_SECONDS)

    def _catch_up(self, changed: set[str], sweep: bool) -> set[str]:
        """Return the ids to try again."""
        if sweep:
            with suppress(OSError):
                changed |= {
                    name for name in os.listdir(self._directory) if name not in self._wanted
                }
        failed = set()
        for container in filter(_ID.fullmatch, changed):
            try:
                with self._lock_of(container):
                    self._apply(container)
            except OSError as error:
                self._fail("update", error, f"{NAME} is out of date in some containers for now")
                failed.add(container)
        if not failed:
            self._failing.discard("update")
        return failed

    def _apply(self, container: str) -> None:
        directory = f"{self._directory}/{container}"
        if self._directory.is_symlink() or not _is_directory(directory):
            return  # it was started without the mount, or a new directory would not reach it
        if container not in self._wanted:
            shutil.rmtree(directory)
        elif (values := self._wanted.get(container)) is not None:
            update_file(f"{directory}/{NAME}", _content(values))

    def _make(self, directory: str) -> None:
        if os.path.islink(self._directory):
            raise OSError(errno.ELOOP, "a link is in the way")
        try:
            os.mkdir(directory)
        except FileExistsError:
            if not _is_directory(directory):
                raise
        except FileNotFoundError:
            self._directory.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._directory.mkdir(0o755, exist_ok=True)
            os.mkdir(directory)
        os.chmod(directory, 0o755)  # whatever the umask, for containers that do not run as root

    def _lock_of(self, container: str) -> threading.Lock:
        return self._locks[hash(container) % len(self._locks)]

    def _fail(self, action: str, error: OSError, effect: str) -> None:
        if action not in self._failing:
            self._failing.add(action)
            log.warning("Cannot write in %s (%s); %s.", self._directory, error.strerror, effect)


def _is_directory(path: str) -> bool:
    """A link to a directory is none."""
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _content(values: Mapping[str, IdSet]) -> bytes:
    return "".join(f'{key}="{values[key]}"\n' for key in sorted(values) if values[key]).encode()
