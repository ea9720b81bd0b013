"""Lifts the CPU quota of each pod whose containers all run without one.

The kubelet gives a pod's cgroup the sum of its containers' limits, which would throttle them just
as their own quotas did. No runtime call reaches that cgroup, so this writes to it.
"""

import asyncio
import logging
import os
from collections.abc import Iterator, Mapping

from closeknit.agent.problems import PartWhy, Problem, Severity
from closeknit.agent.store import Store
from closeknit.cpupolicy.pinning import is_unthrottled, own_quota
from closeknit.daemon.waiting import wait
from closeknit.host.cgroups import CgroupTree, directory_of
from closeknit.host.root import Root
from closeknit.model.pod import Qos
from closeknit.model.runtime import RuntimeContainer

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.2
_RECHECK_SECONDS = 10.0  # in a resize, the kubelet may write the pod's quota last
_FIX = "Mount the node's cgroups writable, as the chart's cpuPolicy.liftPodQuota does."


class PodQuotas:
    def __init__(self, store: Store, root: Root) -> None:
        self._store, self._root = store, root
        self._cgroups_paths: dict[str, str] = {}  # of any one container, by pod UID
        self._originals: dict[str, str] = {}  # the kubelet's values, by the file that was lifted
        self._error: str | None = None
        self._wake = asyncio.Event()

    def watch(self, container: RuntimeContainer) -> None:
        if (container.pod.qos is Qos.GUARANTEED or container.named_claims) and container.pod.uid:
            self._cgroups_paths[container.pod.uid] = container.cgroups_path
            self._wake.set()

    def notice(self) -> None:
        if self._cgroups_paths:
            self._wake.set()

    def problems(self) -> Iterator[Problem]:
        if self._error:
            reason = PartWhy.POD_QUOTA_KEPT(error=self._error)
            yield Problem("CPU policy", reason, _FIX, Severity.NOTICE)

    async def run(self) -> None:
        while True:
            await wait(self._wake, _RECHECK_SECONDS if self._cgroups_paths else None)
            await asyncio.sleep(_GATHER_SECONDS)
            self._wake.clear()
            if (pods := self._unthrottled()) or self._originals:
                self._error = await asyncio.to_thread(self._write, pods)
            else:
                self._error = None

    async def restore(self) -> None:
        """Give every pod its quota back. Call this once `run` has ended."""
        pods, cpus = self._unthrottled(), self._store.node.cpus
        if not (tree := CgroupTree.open(self._root)):
            return
        for uid, path in pods.items():  # an earlier process may have lifted these
            if directory := _pod_directory(uid, path):
                total = sum(own_quota(one.container) or 0 for one in cpus.of_pod(uid))
                self._originals.setdefault(_quota_file(tree, directory), str(total))
        if error := await asyncio.to_thread(self._write, {}):
            log.warning("Cannot restore the CPU quota of every pod (%s).", error)

    def _unthrottled(self) -> dict[str, str]:
        """Return the cgroup paths of the pods to lift, and forget the pods that have ended."""
        verdicts: dict[str, bool] = {}
        cpus = self._store.node.cpus
        for placed in cpus.placed.values():
            if (uid := placed.container.pod_uid) in self._cgroups_paths:
                so_far = verdicts.get(uid, cpus.layout.settings.pin_cpu)
                verdicts[uid] = so_far and is_unthrottled(placed)
        self._cgroups_paths = {uid: self._cgroups_paths[uid] for uid in verdicts}
        return {uid: path for uid, path in self._cgroups_paths.items() if verdicts[uid]}

    def _write(self, pods: Mapping[str, str]) -> str | None:
        """Lift these pods' quotas, and restore all others. Return what went wrong."""
        if (tree := CgroupTree.open(self._root)) is None:
            return None
        unlimited = "max" if tree.top.is_v2 else "-1"
        directories = filter(None, map(_pod_directory, pods, pods.values()))
        wanted, problem = {_quota_file(tree, one) for one in directories}, None
        for file in wanted | self._originals.keys():
            try:
                with open(file) as stream:
                    value = stream.read().strip()
                is_lifted = value.partition(" ")[0] == unlimited
                if file not in wanted:
                    original = self._originals.pop(file)
                    if is_lifted:  # or else the kubelet has written a newer value
                        _set_quota(file, original)
                elif not is_lifted:
                    _set_quota(file, unlimited)
                    self._originals[file] = value
            except FileNotFoundError:
                self._originals.pop(file, None)
            except OSError as error:
                problem = error.strerror
        return problem


def _quota_file(tree: CgroupTree, directory: str) -> str:
    name = "cpu.max" if tree.top.is_v2 else "cpu.cfs_quota_us"
    return f"{tree.top.cpu}{directory}/{name}"


def _set_quota(file: str, value: str) -> None:
    with open(file, "w") as stream:
        stream.write(value)


def _pod_directory(pod_uid: str, cgroups_path: str) -> str | None:
    """Return the container's parent, if that is the pod's own. systemd writes dashes as _."""
    parent = os.path.dirname(directory_of(cgroups_path) or "")
    return parent if f"pod{pod_uid}" in os.path.basename(parent).replace("_", "-") else None
