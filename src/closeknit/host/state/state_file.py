"""A small state file whose loss does little harm: trouble with it is said once, and got over."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from closeknit.formats.stored.versioned import NewerFormatError
from closeknit.host.atomic import replace_file
from closeknit.host.files.folder import Folder
from closeknit.model.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")


class StateFile:
    def __init__(self, path: Path, without_it: str) -> None:
        self._path = path
        self._without_it = without_it
        self._ours = True
        self._saved: bytes | None = None

    def load(self, decode: Callable[[bytes, str], T]) -> T | None:
        try:
            content = Folder(self._path.parent).read(f"/{self._path.name}")
            value = None if content is None else decode(content, str(self._path))
        except InputError as error:
            self._ours = not isinstance(error, NewerFormatError)
            log.warning("%s", error)
            return None
        self._saved = content
        return value

    def save(self, content: bytes) -> None:
        if content == self._saved or not self._ours:
            return
        try:
            self._path.parent.mkdir(exist_ok=True)  # never its parent, which may be the kubelet's
            replace_file(self._path, content)
            self._saved = content
        except OSError as error:
            once = {"topic": self._path}
            log.warning(
                "Cannot write %s (%s); %s.",
                self._path,
                error.strerror,
                self._without_it,
                extra=once,
            )
