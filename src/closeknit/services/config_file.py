"""A configuration file that may change while a daemon runs."""

import logging
from collections.abc import Callable
from pathlib import Path

from closeknit.host.events.watch import FolderWatch
from closeknit.host.user_files import read_user_file
from closeknit.model.errors import InputError

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 5.0  # for a change that sends no event, as through a single-file mount
_SETTLE_SECONDS = 0.05


class ConfigFile:
    def __init__(self, name: str) -> None:
        """Raises InputError if it cannot be read."""
        self.name = name
        self.content = read_user_file(name)

    async def follow(self, apply: Callable[[bytes], None]) -> None:
        """Call `apply` with each new content. It refuses one by raising InputError."""
        path = Path(self.name)
        if path.exists() and not path.is_file():
            return  # a pipe has no more to say
        once = {"topic": self.name}
        with FolderWatch({path.parent, path.resolve().parent}, writes=True) as watch:
            while True:
                try:
                    if (content := read_user_file(self.name)) != self.content:
                        self.content = content
                        apply(content)
                        log.info("Applied the new %s", self.name, extra=once | {"repeat": True})
                except InputError as error:
                    log.warning("%s The configuration stays as it was.", error, extra=once)
                await watch.changed(within=_RECHECK_SECONDS, settle=_SETTLE_SECONDS)
