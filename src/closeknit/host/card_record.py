"""Remembers card numbers across restarts and reboots. Losing the file loses only a warning."""

import logging
from pathlib import Path

from closeknit.formats import card_record
from closeknit.formats.versioned import NewerFormatError
from closeknit.host.atomic import replace_file
from closeknit.host.files.folder import Folder
from closeknit.model.errors import InputError

log = logging.getLogger(__name__)

_NAME = "gpu-cards.json"


class CardRecord:
    def __init__(self, folder: Path) -> None:
        self._path = folder / _NAME
        self._ours = True
        self.cards: dict[str, str] = {}
        try:
            if (content := Folder(folder).read(f"/{_NAME}")) is not None:
                self.cards = card_record.decode(content, str(self._path))
        except InputError as error:
            self._ours = not isinstance(error, NewerFormatError)
            log.warning("%s", error)
        self._saved = self.cards

    def update(self, cards: dict[str, str]) -> None:
        self.cards = cards
        if cards == self._saved or not self._ours:
            return
        try:
            self._path.parent.mkdir(exist_ok=True)  # never its parent: that is the kubelet's
            replace_file(self._path, card_record.encode(cards))
            self._saved = cards
        except OSError as error:
            message = "Cannot write %s (%s); cards renumbered by a reboot will go unnoticed."
            log.warning(message, self._path, error.strerror, extra={"topic": _NAME})
