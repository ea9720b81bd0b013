"""Finds the runtime's CRI socket and calls it. gRPC is imported by the first call."""

import os
from collections.abc import Sequence
from pathlib import Path

from closeknit.cri.api import ContainerResources, ListedContainer, UnreachableError
from closeknit.host.root import Root
from closeknit.model import node_paths
from closeknit.model.runtime import Pinning


def cri_sockets(root: Root, given: str | None) -> tuple[Path, ...]:
    """Return the given socket, which may be written as the kubelet's is, or else the usual ones."""
    if given:
        return (Path(given.removeprefix("unix://")).absolute(),)
    return tuple(filter(None, map(root.locate, node_paths.CRI_SOCKETS)))


class CriClient:
    """Every call raises CriError if it fails."""

    def __init__(self, sockets: Sequence[Path]) -> None:
        self._sockets = sockets
        self._was_found = False

    @property
    def has_socket(self) -> bool:
        """Whether a socket was ever there. A runtime that restarts removes it for a moment."""
        self._was_found = self._was_found or any(map(os.path.exists, self._sockets))
        return self._was_found

    async def running_containers(self) -> list[ListedContainer]:
        sockets = self._present()
        from closeknit.cri import calls

        return await calls.ListContainers(sockets, calls.RUNNING)

    async def running_ids(self) -> set[str]:
        sockets = self._present()
        from closeknit.cri import calls

        return await calls.list_ids(sockets, calls.RUNNING)

    async def starting_containers(self) -> list[ListedContainer]:
        """Return the containers that are created, and do not run yet."""
        sockets = self._present()
        from closeknit.cri import calls

        return await calls.ListContainers(sockets, calls.CREATED)

    async def lost_containers(self) -> list[ListedContainer]:
        """Return the containers of which the runtime cannot tell whether they run."""
        sockets = self._present()
        from closeknit.cri import calls

        return await calls.ListContainers(sockets, calls.UNKNOWN)

    async def stopped_sandboxes(self) -> set[str]:
        sockets = self._present()
        from closeknit.cri import calls

        return await calls.ListPodSandbox(sockets, calls.SANDBOX_NOTREADY)

    async def resources(self, container_id: str) -> ContainerResources:
        sockets = self._present()
        from closeknit.cri import calls

        return await calls.ContainerStatus(sockets, container_id)

    async def ignores_cdi(self) -> bool:
        sockets = self._present()
        from closeknit.cri import calls

        return await calls.ignores_cdi(sockets)

    async def request_update(self, container_id: str) -> None:
        """Send an update that sets nothing. The runtime asks its NRI plugins to fill it in."""
        await self.update(container_id, Pinning())

    async def update(self, container_id: str, pinning: Pinning) -> None:
        sockets = self._present()
        from closeknit.cri import calls

        await calls.UpdateContainerResources(sockets, container_id, pinning)

    def _present(self) -> list[Path]:
        if present := [path for path in self._sockets if os.path.exists(path)]:
            return present
        raise UnreachableError("no CRI socket was found")
