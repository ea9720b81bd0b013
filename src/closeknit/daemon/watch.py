"""Says when entries come or go in some directories, by inotify or else by polling."""

import asyncio
import errno
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from closeknit.daemon.waiting import wait

try:
    from asyncinotify import Inotify, Mask, Watch
except (ImportError, OSError):  # not Linux; the demo still runs
    _HAVE_INOTIFY = False
else:
    _HAVE_INOTIFY = True

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5

_READ_BYTES = 4096


class DirectoryWatch:
    """A context manager. The directories need not exist, and may be removed and made again."""

    def __init__(
        self,
        directories: Iterable[Path],
        *,
        writes: bool = False,
        wake: asyncio.Event | None = None,
    ) -> None:
        """With `writes`, a file written in place is a change too. So is setting `wake`."""
        self._writes = writes
        self._directories = [directory.absolute() for directory in directories]
        self._inotify: Inotify | None = None
        self._watches: set[Watch] = set()
        self._woken = wake or asyncio.Event()
        self._seen: object = None

    def __enter__(self) -> Self:
        try:
            if not _HAVE_INOTIFY:
                raise OSError("this system has none")
            self._inotify = Inotify()
            os.set_blocking(self._inotify.fd, False)  # the library's NONBLOCK is the wrong flag
            asyncio.get_running_loop().add_reader(self._inotify.fd, self._drain, self._inotify.fd)
        except OSError as error:
            self._poll_instead(error)
        self._arm()
        return self

    def __exit__(self, *_: object) -> None:
        if self._inotify:
            asyncio.get_running_loop().remove_reader(self._inotify.fd)
            self._inotify.close()
            self._inotify, self._watches = None, set()

    async def changed(self, within: float | None = None, settle: float = 0) -> None:
        """Return after a change since the last return, or at the latest after `within` seconds.

        `settle` lets a burst of changes finish. Read the directories only after this returns.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(within):
                while not self._woken.is_set():
                    await wait(self._woken, None if self._inotify else POLL_SECONDS)
                    if not self._inotify and self._list() != self._seen:
                        break
                await asyncio.sleep(settle)
        self._woken.clear()
        self._arm()

    def nudge(self) -> None:
        """Count something else as a change."""
        self._woken.set()

    def _list(self) -> object:
        found = {}
        for directory in self._directories:
            with suppress(OSError):
                found[directory] = directory.stat().st_mtime_ns, set(os.listdir(directory))
        return found

    def _drain(self, descriptor: int) -> None:
        """Discard the events. On Python 3.11, decoding them would intern each file's name."""
        with suppress(BlockingIOError):
            while os.read(descriptor, _READ_BYTES):
                self._woken.set()

    def _arm(self) -> None:
        if self._inotify:
            try:
                watches = {
                    _watch_nearest(self._inotify, directory, self._writes)
                    for directory in self._directories
                }
            except OSError as error:
                self._poll_instead(error)
            else:
                if self._watches <= watches:
                    self._watches = watches
                else:  # the library forgets an ended watch only if it decodes the events
                    self.__exit__()
                    self.__enter__()
        if not self._inotify:
            self._seen = self._list()

    def _poll_instead(self, error: OSError) -> None:
        self.__exit__()
        log.warning(
            "No inotify (%s): polling every %s s. If the node has run out, raise the sysctls "
            "fs.inotify.max_user_instances and max_user_watches.",
            os.strerror(error.errno) if error.errno else error,
            POLL_SECONDS,
            extra={"topic": "inotify"},
        )


def _watch_nearest(inotify: "Inotify", directory: Path, writes: bool = False) -> "Watch":
    """Watch the directory, or else the nearest ancestor in which it will appear."""
    mask = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.DELETE_SELF | Mask.MOVE_SELF | Mask.ONLYDIR
    try:
        return inotify.add_watch(directory, mask | Mask.CLOSE_WRITE if writes else mask)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise
    watch = _watch_nearest(inotify, directory.parent)
    # The directory may have appeared before its parent was watched.
    return _watch_nearest(inotify, directory, writes) if directory.is_dir() else watch
