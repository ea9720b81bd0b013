"""The DRA driver gpu.intel.com. The allocator decides, and this module adds CDI and health."""

from collections.abc import Iterator, Mapping, Sequence
from posixpath import basename

from msgspec.structs import replace

from closeknit.agent.config import DraSettings
from closeknit.agent.gpu.gpu_part import GpuPart
from closeknit.agent.problems import Problem, Severity, Subject
from closeknit.allocator import gpu_claims
from closeknit.allocator.claim_masks import container_mask, gpus_used, request_view, users_of
from closeknit.allocator.claims import ClaimedDevice, ClaimedGpu, PreparedClaim
from closeknit.allocator.gpu_claims import GpuClaimWhy
from closeknit.allocator.gpu_slice import gpu_devices, withheld_cards
from closeknit.allocator.state import NodeState
from closeknit.gpu.inventory import device_of, node_variables
from closeknit.gpu.slice_devices import device_name
from closeknit.model.cdi import CdiDevice, cdi_device
from closeknit.model.dra import GPU_DRIVER, Device, Features, ResourceClaim, Result
from closeknit.model.gpu import Gpu
from closeknit.model.reason import Reason

# The first two are Intel's, so the names that the kubelet has from Intel's driver still resolve.
GPU_KIND, MEI_KIND, CLAIM_KIND = "intel.com/gpu", "intel.com/gpu-mei", f"{GPU_DRIVER}/claim"

_PART = "GPU claims"


class GpuDriver:
    name = GPU_DRIVER

    def __init__(self, part: GpuPart, settings: DraSettings) -> None:
        self._part, self._evicts = part, settings.evict_from_unhealthy_gpus

    def obstacle(self, node: NodeState) -> Reason | None:
        reconciler, labels = self._part.reconciler, self._part.labels
        if labels and labels.is_awaited:
            return GpuClaimWhy.LABELS_NOT_READ()
        return None if reconciler and reconciler.has_counted else GpuClaimWhy.GPUS_NOT_COUNTED()

    def problems(self, node: NodeState, features: Features) -> Iterator[Problem]:
        if cards := tuple(gpu.card or gpu.key for gpu in withheld_cards(node, features)):
            fix = "Wait until those claims have ended, or recreate their pods."
            yield Problem(
                _PART, GpuClaimWhy.GPU_CLAIMS_OUTDATED(cards=cards), fix, Severity.WARNING
            )
        present = {gpu.key for gpu in node.inventory.found if gpu.nodes}
        for claim in node.claims.values():
            for pod, spec in users_of(claim, self._part.pods):
                subject = Subject(pod.title, pod.uid, spec.name)
                used = gpus_used(claim, pod, spec)
                if gone := tuple(one.share.gpu for one in used if one.share.gpu not in present):
                    fix = "Bring the GPU back and bind its driver, or recreate the pod."
                    reason = GpuClaimWhy.GPU_CLAIM_LOST(addresses=gone)
                    yield Problem(_PART, reason, fix, Severity.WARNING, subject)
                views = (request_view(node, claim, one.request, self._part.pods) for one in used)
                wanted = container_mask(node, pod, spec)
                if node.policy is None and any(view.mask(node) != wanted for view in views):
                    fix = "Switch the CPU policy on, or give each container a request of its own."
                    reason = GpuClaimWhy.GPU_CLAIM_MASK_PARTIAL()
                    yield Problem(_PART, reason, fix, Severity.WARNING, subject)

    def devices(self, node: NodeState, features: Features) -> Sequence[Device]:
        return gpu_devices(node, features, evicts=self._evicts)

    def health(self, node: NodeState) -> Mapping[str, str]:
        """List the claimed devices too, since those are what pods show, and may have gone."""
        causes = {gpu.key: "" for gpu in node.inventory.found if gpu.nodes}
        causes |= self._part.health.unhealthy
        keys = {device_name(gpu): gpu.key for gpu in node.inventory.gpus if gpu.address}
        keys |= {one.name: one.share.gpu for claim in node.claims.values() for one in claim.gpus}
        return {name: causes.get(key, "the GPU has gone") for name, key in keys.items()}

    def prepare(
        self, node: NodeState, claim: ResourceClaim, results: Sequence[Result], *, is_running: bool
    ) -> NodeState:
        pods = filter(None, map(self._part.pods.get, claim.pod_uids))
        return gpu_claims.prepare(node, claim, results, list(pods), is_running=is_running)

    def unprepare(self, node: NodeState, claim: PreparedClaim) -> NodeState:
        return gpu_claims.unprepare(node, claim.key)

    def cdi_names(
        self, node: NodeState, claim: PreparedClaim, device: ClaimedDevice
    ) -> Sequence[str]:
        assert isinstance(device, ClaimedGpu)
        gpu = next((one for one in node.inventory.found if one.key == device.share.gpu), None)
        mei = _mei_devices(node, gpu) if gpu and device.is_admin else ()
        return [
            f"{GPU_KIND}={device_name(gpu) if gpu else device.name}",
            *(one.full_name for one in mei),
            f"{CLAIM_KIND}={claim.key.uid}-{device.request}",
        ]

    def claim_cdi(self, node: NodeState, claim: PreparedClaim) -> Sequence[CdiDevice]:
        devices, prefix = [], node.inventory.settings.path_prefix
        for request in dict.fromkeys(one.request for one in claim.gpus):
            view = request_view(node, claim, request, self._part.pods)
            gpus = view.gpus(node)
            nodes = node_variables([prefix + path for gpu in gpus for path in gpu.nodes])
            device = CdiDevice(
                kind=CLAIM_KIND,
                name=f"{claim.key.uid}-{request}",
                env=nodes | view.mask(node),
                directories=self._part.by_path_links(gpus),
            )
            devices.append(device)
        return devices

    def node_cdi(self, node: NodeState) -> Sequence[CdiDevice]:
        """A claimed GPU keeps its CDI device when it is no longer offered."""
        inventory, devices = node.inventory, []
        offered = {one.name: one for r in inventory.resources.values() for one in r.devices}
        claimed = [one for claim in node.claims.values() for one in claim.gpus]
        for gpu in inventory.found:
            own = [one for one in claimed if one.share.gpu == gpu.key]
            if gpu.address and gpu.nodes and (own or gpu.card in offered):
                device = offered.get(gpu.card or "") or device_of(gpu, 0, inventory.settings, None)
                devices.append(replace(cdi_device(device), kind=GPU_KIND, name=device_name(gpu)))
            if any(one.is_admin for one in own):
                devices += _mei_devices(node, gpu)
        return devices


def _mei_devices(node: NodeState, gpu: Gpu) -> list[CdiDevice]:
    prefix = node.inventory.settings.path_prefix
    return [
        CdiDevice(kind=MEI_KIND, name=basename(path), nodes=(prefix + path,))
        for path in gpu.mei_nodes
    ]
