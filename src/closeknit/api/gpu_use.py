"""Which GPUs a node would offer under some settings, and how much of them is in use already."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from closeknit.allocator.claims import PreparedClaim
from closeknit.allocator.pods import KubeletDevices
from closeknit.allocator.state import NodeState
from closeknit.cpupolicy.container import CpuAllocation
from closeknit.cpupolicy.demand import card_users
from closeknit.gpu.fractions import checkpoint_format
from closeknit.gpu.fractions.allocation import AllocationKey, DeviceAllocation
from closeknit.gpu.inventory import NO_GPUS, Inventory, build_resources, card_of, with_labels
from closeknit.gpu.labels import with_usable_memory
from closeknit.gpu.recorded import recorded_labels
from closeknit.gpu.settings import NAMESPACE, GpuSettings, LabelSettings
from closeknit.gpu.verdicts import judge
from closeknit.host.root import Root
from closeknit.kubelet.node import KubeletFacts, read_kubelet
from closeknit.model import node_paths, wording
from closeknit.model.devices import Device
from closeknit.model.errors import InputError
from closeknit.model.machine import Machine
from closeknit.model.node_paths import KubeletPaths


def with_recorded_labels(root: Root, inventory: Inventory, notes: list[str]) -> Inventory:
    if not (inventory.gpus and (labels := recorded_labels(root, notes))):
        return inventory
    inventory, ignored = with_labels(inventory, labels)
    notes += map(str, (*inventory.labels.reasons(), *ignored))
    return inventory


def inventory_of(
    machine: Machine, settings: GpuSettings | None, sizing: LabelSettings
) -> Inventory:
    if settings is None:
        return NO_GPUS
    verdicts = judge(machine.gpus, settings)
    offered = [verdict.gpu for verdict in verdicts if verdict.offered]
    return Inventory(
        settings, build_resources(verdicts, settings, None), with_usable_memory(offered, sizing)
    )


def read_gpu_use(
    root: Root,
    inventory: Inventory,
    running: Iterable[CpuAllocation],
    kubelet: KubeletFacts | None,
    claims: Collection[PreparedClaim],
    notes: list[str],
) -> tuple[NodeState, KubeletDevices]:
    """Read which GPUs are in use: from the kubelet's files, or else from closeknit's state."""
    if not inventory.resources:
        return _in_use(inventory, (), {})
    allocations = _read_allocations(root)
    if kubelet:
        claimed = {one.share.gpu for claim in claims for one in claim.booked_gpus}
        inventory = _with_health(inventory, _healthy_ids(kubelet), claimed, notes)
    if kubelet and kubelet.state.registered is not None:
        return _as_the_kubelet_has_it(inventory, allocations, kubelet)
    allocated = {(allocation.key.pod_uid, allocation.key.container) for allocation in allocations}
    claiming = {uid for claim in claims if claim.gpus for uid in claim.pod_uids}
    others = (
        one
        for one in running
        if (one.container.pod_uid, one.container.name) not in allocated
        and one.container.pod_uid not in claiming
    )
    return _in_use(inventory, allocations, card_users(others, set(inventory.by_card)))


def _read_allocations(root: Root) -> list[DeviceAllocation]:
    content = root.files().read(path := f"{node_paths.GPU_STATE_DIR}/{checkpoint_format.NAME}")
    return checkpoint_format.decode(content, f"{root.name.rstrip('/')}{path}") if content else []


def read_kubelet_facts(root: Root, machine: Machine, notes: list[str]) -> KubeletFacts | None:
    try:
        facts = read_kubelet(root, KubeletPaths(), machine)[0]
    except InputError as error:
        notes.append(
            f"{error.where}: {error.problem}. "
            "So every GPU is taken to be healthy, and may be less free than it seems."
        )
        return None
    if facts.doubt:
        notes.append(f"The kubelet's settings are not certain: {facts.doubt}.")
    return facts


def _healthy_ids(kubelet: KubeletFacts) -> dict[str, Collection[str]]:
    known = (kubelet.devices or {}).items()
    return {
        **(kubelet.state.registered or {}),
        **{name: [one.id for one in devices if one.healthy] for name, devices in known},
    }


def _with_health(
    inventory: Inventory,
    healthy: Mapping[str, Collection[str]],
    claimed: Collection[str],
    notes: list[str],
) -> Inventory:
    """Mark the cards that the kubelet knows as unhealthy. A resource that is new has none.

    The shares of `claimed` and disabled GPUs are listed as unhealthy too, so they tell nothing.
    """
    usable = {gpu.card for name in healthy for gpu in map(inventory.gpu_of, healthy[name]) if gpu}
    usable.update(gpu.card for gpu in inventory.gpus if gpu.key in claimed)
    usable.update(inventory.labels.disabled)
    unhealthy = [
        device.name
        for name, resource in inventory.resources.items()
        for device in resource.devices
        if name in healthy and device.name not in usable
    ]
    if not unhealthy:
        return inventory
    notes.append(
        f"Left out, since the kubelet has no healthy share there: {wording.listing(unhealthy)}."
    )
    offered = (
        replace(
            one, devices=tuple(replace(d, healthy=d.name not in unhealthy) for d in one.devices)
        )
        for one in inventory.offered
    )
    return replace(inventory, offered=tuple(offered))


def _as_the_kubelet_has_it(
    inventory: Inventory, allocations: Iterable[DeviceAllocation], kubelet: KubeletFacts
) -> tuple[NodeState, KubeletDevices]:
    held = {
        AllocationKey(*owner, resource): ids
        for owner, resources in kubelet.state.assignments.devices.items()
        for resource, ids in resources.items()
        if resource in inventory.resources or resource.startswith(f"{NAMESPACE}/")
    }
    confirmed = [one for one in allocations if held.get(one.key) == frozenset(one.ids)]
    others = set[str]().union(*held.values()).difference(*(one.ids for one in confirmed))
    return _in_use(inventory, confirmed, Counter(map(card_of, others)))


def _in_use(
    inventory: Inventory, allocations: Sequence[DeviceAllocation], others: Mapping[str, int]
) -> tuple[NodeState, KubeletDevices]:
    """`others` counts the shares of each card that are in use without an allocation of ours.

    Use is counted by card, since the IDs in use may be those of another number of shares.
    """
    ours = {id_ for allocation in allocations for id_ in allocation.ids}
    used = Counter(map(card_of, ours)) + Counter(others)

    def busy_ids(device: Device) -> list[str]:
        unused = (id_ for id_ in reversed(device.ids) if id_ not in ours)
        return [*filter(ours.__contains__, device.ids), *unused][: used[device.name]]

    busy = {
        name: frozenset(id_ for device in resource.devices for id_ in busy_ids(device))
        for name, resource in inventory.resources.items()
    }
    node = NodeState(inventory=inventory, devices={one.key: one for one in allocations})
    return node, KubeletDevices(busy=busy)
