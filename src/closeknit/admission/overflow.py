"""Warns of what the kubelet and the scheduler check besides NUMA admission.

The requests of pods that hold nothing exclusive are not in the kubelet's state files. So these
checks can tell that a pod will not fit, but never that it will.
"""

from collections import Counter
from collections.abc import Iterator

from closeknit.admission.setup import Setup
from closeknit.model.idset import CpuSet
from closeknit.model.pod import CPU, MEMORY, MILLI, Pod, huge_pages_name, is_extended, is_memory


class Totals:
    def __init__(self, setup: Setup) -> None:
        self._node = node = setup.node
        self._left: Counter[str] = Counter()
        held = CpuSet.union(node.assignments.cpus.values())
        reserved = len(node.settings.reserved_cpus) * MILLI or node.settings.reserved_millicores
        self._left[CPU] = len(node.machine.cpus - held) * MILLI - reserved
        for numa in node.machine.numa_nodes:
            pages = {huge_pages_name(size): size * count for size, count in numa.huge_pages.items()}
            self._left.update(pages | {MEMORY: (numa.memory_bytes or 0) - sum(pages.values())})
        self._knows_memory = all(n.memory_bytes is not None for n in node.machine.numa_nodes)

    def add(self, pod: Pod) -> Iterator[str]:
        """Count a pod that NUMA admission lets in."""
        if pod.uid in self._node.assignments.pods:
            return
        for resource in sorted({name for one in pod.containers for name in one.requests}):
            amount = pod.pod_requests.get(resource) or _total(pod, resource)
            if is_extended(resource) and amount and resource not in self._node.devices:
                yield (
                    f"No device plugin here offers {resource}, so the device manager passes over "
                    "it. Unless the node has it otherwise, the scheduler will not send the pod."
                )
            elif resource == CPU or (is_memory(resource) and self._knows_memory):
                self._left[resource] -= amount
                if amount and self._left[resource] < 0:
                    yield (
                        f"The node does not have the {resource} that this pod requests in total. "
                        f"The scheduler will not send it, and the kubelet says OutOf{resource}."
                    )


def _total(pod: Pod, resource: str) -> int:
    return pod.total(lambda container: container.requests.get(resource, 0))
