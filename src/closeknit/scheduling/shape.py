"""Pods that fare alike on every node, such as a Deployment's replicas."""

from msgspec.structs import replace

from closeknit.model.pod import Pod
from closeknit.scheduling.kind import Kind
from closeknit.scheduling.screen import Screen

_MOST_KINDS = 1024


def shape_key(pod: Pod) -> bytes:
    """Only annotations can make labels matter, by naming an affinity."""
    labels = pod.labels if pod.annotations else {}
    return ascii(replace(pod, name="", uid="", phase="", labels=labels)).encode()


class Shape:
    def __init__(self, number: int, pod: Pod) -> None:
        self.number = number
        self.pod = replace(pod, uid="#new")  # no node holds anything of it
        self._screens: dict[Kind, Screen] = {}

    def on(self, kind: Kind) -> Screen:
        if (screen := self._screens.get(kind)) is None:
            if len(self._screens) >= _MOST_KINDS:
                del self._screens[next(iter(self._screens))]
            screen = self._screens[kind] = Screen(kind, self.pod)
        return screen
