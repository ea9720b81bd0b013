"""Decides how long a container that has exited keeps its CPUs for its next instance.

NRI does not say whether a container crashed or finished. So it keeps its allocation until its pod's
sandbox stops, it is removed, or it turns out to be an init container. The pod list, where there is
one, only tells sooner.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

from closeknit.agent.store import Store
from closeknit.allocator import containers as allocator
from closeknit.allocator.state import NodeState
from closeknit.cpupolicy.container import Container, CpuAllocation
from closeknit.cpupolicy.demand import is_tied
from closeknit.model.errors import NotPlacedError
from closeknit.model.pod import Pod, Role

ListPods: TypeAlias = Callable[[], Mapping[str, Pod] | None]  # by UID; None if there is no list

UNCONFIRMED_SECONDS = 330.0  # the kubelet's longest back-off is five minutes


class Exits:
    def __init__(self, store: Store, pods: ListPods) -> None:
        self._store, self._pods = store, pods
        self._names: dict[str, dict[str, None]] = {}  # by sandbox, in the order of first creation
        # Synchronize lists stopped sandboxes too, so these containers' pods may have finished.
        self._unconfirmed: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None

    def _will_restart(self, container: Container, *, is_old: bool = False) -> bool | None:
        """Whether the container may run again, or None if the pod list does not tell.

        The list may lag behind a new pod, and has a static pod under another UID. Any other pod
        that it lacks has been deleted.
        """
        if (pods := self._pods()) is None:
            return None
        if (pod := pods.get(container.pod_uid)) is None:
            return False if is_old and not container.is_static else None
        if pod.is_terminating or pod.has_finished:
            return False
        return any(c.name == container.name and c.role is not Role.INIT for c in pod.containers)

    def stop(self, container_id: str) -> None:
        node = self._store.node
        placed = node.cpus.placed.get(container_id)
        if placed and self._will_restart(placed.container) is not False:
            self._store.commit(allocator.keep(node, container_id))
        else:
            self._release([container_id])

    def forget_sandbox(self, pod_id: str) -> None:
        self._names.pop(pod_id, None)

    def create(self, container: Container) -> NodeState:
        """Return the state with a new container, or raise NotPlacedError."""
        self._note(container)
        node = self._store.node
        try:
            return allocator.create_container(node, container)
        except NotPlacedError:
            if not (doubtful := self._doubtful()):
                raise
        return allocator.create_container(allocator.release(node, doubtful), container)

    def _note(self, container: Container) -> None:
        """If the pod's last new container has exited before the next comes, it was for init."""
        names = self._names.setdefault(container.pod_id, {})
        if container.name in names:
            return
        last = self._store.node.cpus.find(container.pod_uid, next(reversed(names), ""))
        names[container.name] = None
        if last and last.container.has_exited and not self._will_restart(last.container):
            self._release([last.container.id])

    def restore(
        self,
        running: Sequence[Container],
        remembered: Mapping[str, CpuAllocation],
        sandboxes: Collection[str],
    ) -> dict[str, CpuAllocation]:
        """For Synchronize: return the allocations of the containers that may come back."""
        alive = {(one.pod_uid, one.name) for one in running}
        known = {(one.container.pod_uid, one.container.name) for one in remembered.values()}
        moved_on = {pod_uid for pod_uid, _ in alive - known}  # to a container after its init
        kept = {}
        for placed in remembered.values():
            one = placed.container
            if one.pod_id in sandboxes and (one.pod_uid, one.name) not in alive and is_tied(placed):
                will_restart = self._will_restart(one, is_old=True)
                if will_restart or (will_restart is None and one.pod_uid not in moved_on):
                    kept[one.exited().id] = CpuAllocation(one.exited(), placed.placement)
        self._names = {id_: names for id_, names in self._names.items() if id_ in sandboxes}
        for one in (*running, *(placed.container for placed in kept.values())):
            self._names.setdefault(one.pod_id, {}).setdefault(one.name)
        self.close()
        self._unconfirmed = set(kept)
        if kept:
            self._timer = asyncio.get_running_loop().call_later(UNCONFIRMED_SECONDS, self._expire)
        return kept

    def _exited(self, ids: Iterable[str]) -> list[Container]:
        placed = self._store.node.cpus.placed
        return [placed[i].container for i in ids if i in placed and placed[i].container.has_exited]

    def _doubtful(self) -> list[str]:
        return [one.id for one in self._exited(self._unconfirmed) if not self._will_restart(one)]

    def _expire(self) -> None:
        self._release(self._doubtful())
        self._unconfirmed.clear()

    def finished(self) -> list[str]:
        """Return the IDs of the kept allocations that the pod list shows to be needless."""
        exited = self._exited(self._store.node.cpus.placed)
        old = self._unconfirmed
        return [one.id for one in exited if self._will_restart(one, is_old=one.id in old) is False]

    def _release(self, ids: list[str]) -> None:
        self._store.commit(allocator.release(self._store.node, ids))

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
