"""Keeps the cluster's last good CPU policy in the state folder. Trouble is logged, never raised."""

import logging
from pathlib import Path

from closeknit.formats.stored import last_policy
from closeknit.formats.stored.versioned import NewerFormatError
from closeknit.host.atomic import update_file
from closeknit.model.errors import InputError

log = logging.getLogger(__name__)


class LastPolicy:
    def __init__(self, state_folder: Path) -> None:
        self._path = state_folder / last_policy.NAME
        self._newer = False

    def load(self) -> last_policy.Record | None:
        try:
            if self._path.is_file():
                return last_policy.decode(self._path.read_bytes(), str(self._path))
        except InputError as error:
            self._newer = isinstance(error, NewerFormatError)
            log.warning("%s", error)
        except OSError as error:
            log.warning("Cannot read %s (%s); going on without it.", self._path, error.strerror)
        return None

    def save(self, namespace: str, name: str, spec: bytes) -> None:
        try:
            if not self._newer:
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                update_file(self._path, last_policy.encode(namespace, name, spec))
        except OSError as error:
            message = "Cannot write %s (%s); the next start will need the API server."
            log.warning(message, self._path, error.strerror)

    def forget(self) -> None:
        try:
            if not self._newer:
                self._path.unlink(missing_ok=True)
        except OSError as error:
            log.warning("Cannot remove %s (%s).", self._path, error.strerror)
