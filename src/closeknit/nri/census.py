"""Collects the pieces of a Synchronize. Each is converted at once, so that its bytes can go."""

from msgspec.structs import replace

from closeknit.model.runtime import RuntimeContainer, RuntimePod
from closeknit.nri import decode
from closeknit.nri.api import State
from closeknit.nri.proto import nri_pb2 as pb

_ALIVE = (State.CREATED, State.RUNNING, State.PAUSED)


class Census:
    def __init__(self) -> None:
        self._pods: dict[str, RuntimePod] = {}
        self._containers: list[RuntimeContainer] = []

    def add(self, payload: bytes) -> bool:
        """Return whether more is to come."""
        piece = pb.SynchronizeRequest.FromString(payload)
        pods = map(decode.pod, map(pb.Pod.FromString, piece.pods))
        self._pods.update((pod.id, pod) for pod in pods)
        for message in map(pb.Container.FromString, piece.containers):
            if message.state in _ALIVE:
                # Its pod may come later, or never; either way it holds its CPUs.
                pod = self._pods.get(decode.text(message.pod_id)) or decode.implied_pod(message)
                self._containers.append(decode.container(message, pod))
        return piece.more

    def take(self) -> list[RuntimeContainer]:
        pods, self._pods = self._pods, {}
        found, self._containers = self._containers, []
        for position, container in enumerate(found):
            if (pod := pods.get(container.pod.id, container.pod)) is not container.pod:
                found[position] = replace(container, pod=pod)
        return found
