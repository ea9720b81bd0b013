"""Admits pods as a kubelet does: the admission model decides, and real plugins are asked."""

import asyncio
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from closeknit.admission.admit import Admitter
from closeknit.admission.release import without_pods
from closeknit.admission.search.budget import Budget
from closeknit.admission.setup import Setup
from closeknit.admission.summary import summarize
from closeknit.admission.verdict import PodPrediction, Verdict
from closeknit.kubelet.device_plugin import api
from closeknit.model.devices import Choice, Grant
from closeknit.model.idset import NodeSet
from closeknit.model.kubelet import KnownDevice, KubeletNode, Owner
from closeknit.model.pod import Pod
from closeknit.standins.kubelet import Kubelet, Plugin


class Allocation(Struct, frozen=True):
    ids: list[str]
    grant: Grant


class Outcome(Struct, frozen=True):
    decision: PodPrediction
    devices: Mapping[str, Mapping[str, Allocation]]  # by container, then by resource


class PodAdmission:
    def __init__(self, kubelet: Kubelet, node: KubeletNode) -> None:
        self._kubelet = kubelet
        self.node = node

    async def admit(self, pod: Pod) -> Outcome:
        plugins, loop = self._kubelet.plugins, asyncio.get_running_loop()

        def ask_plugin(resource: str, choice: Choice) -> list[str]:
            if not plugins[resource].request.options.get_preferred_allocation_available:
                return []
            ids = (list(choice.available), list(choice.must_include))
            call = plugins[resource].prefer(*ids, choice.size)
            return asyncio.run_coroutine_threadsafe(call, loop).result()

        pod, before = replace(pod, uid=pod.uid or pod.name), self.node.assignments
        setup = Setup(replace(self.node, devices={r: _devices(p) for r, p in plugins.items()}))
        # The model is synchronous, and has to wait for the plugin's answers.
        admission = await asyncio.to_thread(
            Admitter(setup, pod, Budget(), ask_plugin).admit, [before]
        )
        decision = summarize(setup, pod, admission, before, Budget())
        if decision.verdict is Verdict.SOMETIMES:  # a kubelet takes one course; take a good one
            decision = replace(decision, verdict=Verdict.ADMITTED, reason=None, message=None)
        after = admission.after[0] if admission.after else before
        self.node = replace(setup.node, assignments=after)
        devices: dict[str, dict[str, Allocation]] = {}
        for container in pod.containers:
            for resource, held in after.devices.get(Owner(pod.uid, container.name), {}).items():
                allocation = Allocation(
                    sorted(held), await plugins[resource].allocate(sorted(held))
                )
                devices.setdefault(container.name, {})[resource] = allocation
        return Outcome(decision, devices)

    def forget(self, pod_uid: str) -> None:
        self.node = replace(self.node, assignments=without_pods(self.node.assignments, [pod_uid]))


def _devices(plugin: Plugin) -> tuple[KnownDevice, ...]:
    return tuple(
        KnownDevice(
            device.id,
            NodeSet.of(n.id for n in device.topology.nodes)
            if device.HasField("topology")
            else None,
            healthy=plugin.connected and device.health == api.HEALTHY,
        )
        for device in (plugin.lists[-1] if plugin.lists else ())
    )
