"""What a runtime's events say of how busy it is. No I/O."""

from closeknit.nri.api import Event

_ENDS = (Event.PostStartContainer, Event.StopContainer, Event.RemoveContainer)


class Activity:
    def __init__(self) -> None:
        self.last_at = 0.0
        self.overlaps = False  # it has begun on one container before it had started another
        self._starting: bytes | None = None

    def note(self, event: int, container_id: bytes, now: float) -> None:
        self.last_at = now
        if self._starting not in (None, container_id):
            self.overlaps = True
        if event == Event.CreateContainer:
            self._starting = container_id
        elif event in _ENDS:
            self._starting = None
