"""The pods that are bound to one node. While the API server is away, the last view stays."""

import logging
from collections.abc import Callable, Mapping, Sequence

from msgspec import Raw

from closeknit.cluster.client import Cluster
from closeknit.cluster.errors import Access
from closeknit.cluster.pod_objects import Identity, decode_pod, identify
from closeknit.cluster.watch import Watch
from closeknit.model.errors import InputError
from closeknit.model.pod import Pod

log = logging.getLogger(__name__)


class PodWatch:
    """`on_change` is called after the first list, and whenever `pods` differs from before."""

    def __init__(self, cluster: Cluster, node_name: str, on_change: Callable[[], None]) -> None:
        self.synced = False  # a full list has been read
        self._pods: dict[str, Pod] = {}
        self._skipped: set[str] = set()  # not log topics, which would never be forgotten
        self._on_change = on_change
        selectors = {"fieldSelector": f"spec.nodeName={node_name}"}
        self._watch = Watch(cluster, Access("list", "pods"), selectors, self._replace, self._apply)

    @property
    def pods(self) -> Mapping[str, Pod]:
        """By UID. It changes in place, so do not iterate over it across an await."""
        return self._pods

    async def run(self) -> None:
        await self._watch.run()

    def _replace(self, objects: Sequence[Raw]) -> None:
        changed, present = not self.synced, set()
        for content in objects:
            who = identify(content)
            present.add(who.uid)
            changed |= self._keep(who, content)
        for uid in (self._pods.keys() | self._skipped) - present:
            changed |= self._forget(uid)
        self.synced = True
        if changed:
            self._on_change()

    def _apply(self, content: Raw, gone: bool) -> None:
        who = identify(content)
        if self._forget(who.uid) if gone else self._keep(who, content):
            self._on_change()

    def _keep(self, who: Identity, content: Raw) -> bool:
        try:
            pod = decode_pod(content, f"pod {who.namespace}/{who.name}")
        except InputError as error:
            if who.uid not in self._skipped:
                log.warning("Skipping %s", error)
            self._skipped.add(who.uid)
            return self._pods.pop(who.uid, None) is not None
        if self._pods.get(who.uid) == pod:
            return False
        self._pods[who.uid] = pod
        return True

    def _forget(self, uid: str) -> bool:
        self._skipped.discard(uid)
        return self._pods.pop(uid, None) is not None
