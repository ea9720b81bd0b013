"""Gives a container one hint for each of its devices, however many sources show the device.

The hints follow the machine when its CPUs change.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from closeknit.cpupolicy.container import Container, DeviceHint, HintKind, Preferences
from closeknit.model.devices import DeviceType
from closeknit.model.idset import CpuSet
from closeknit.model.machine import Machine
from closeknit.model.plugin_devices import PluginDevice

MAX_HINTS = 64
# The resource's or the DRA driver's name follows. Annotations match the whole.
KUBELET_SOURCE = "podresourceapi:"


def with_devices(
    machine: Machine,
    container: Container,
    allocated: Sequence[PluginDevice],
    seen: Sequence[DeviceHint] = (),
) -> Container:
    """Add the hints and the GPUs of the devices that the kubelet has allocated, and of those seen.

    `seen` has one entry for each device or disk that the runtime shows. It includes those with no
    known CPUs, and the devices that the pod's annotations rule out.
    """
    preferences, gpus, hints = container.preferences, dict.fromkeys(container.gpus), []
    unlocated = []
    for views in _views(machine, container, allocated, seen):
        first = views[0]
        if first.type is DeviceType.GPU:
            gpus[first.device] = None
        if hint := next(_usable(machine, preferences, views), None):
            hints.append(replace(hint, device=first.device, type=first.type))
        elif first.type in (DeviceType.NIC, DeviceType.NVME):
            unlocated.append((first.device, first.type))
    return replace(
        container,
        gpus=tuple(gpus)[:MAX_HINTS],
        hints=_bounded([*container.hints, *hints]),
        unlocated=tuple(unlocated[:MAX_HINTS]),
    )


def _views(
    machine: Machine,
    container: Container,
    allocated: Sequence[PluginDevice],
    seen: Sequence[DeviceHint],
) -> Iterator[tuple[DeviceHint, ...]]:
    """Yield what is known of each device: the kubelet's view first, and then the runtime's."""
    by_name = {device.name: device for device in reversed(allocated)}
    shown = {hint.device: hint for hint in seen if hint.device in by_name}
    others = [hint for hint in seen if hint.device not in by_name]
    for name in dict.fromkeys(device.name for device in allocated):
        device = by_name[name]
        cpus = CpuSet.union(map(machine.cpus_near, device.numa))
        source = KUBELET_SOURCE + device.resource
        own = DeviceHint(HintKind.POD_RESOURCE, source, cpus, name, device.type)
        twin = shown.get(name)
        if twin is None and not device.is_resolved:
            candidates = (hint for hint in others if hint.device not in container.gpus)
            if twin := next((hint for hint in candidates if _may_be_same(own, hint)), None):
                others.remove(twin)
                # A GPU keeps the kubelet's name, by which the free GPUs are counted.
                if twin.device and own.type is not DeviceType.GPU:
                    own = replace(own, device=twin.device)
        yield (own, twin) if twin else (own,)
    yield from ((hint,) for hint in others)


def _may_be_same(own: DeviceHint, seen: DeviceHint) -> bool:
    """An ID that the machine cannot resolve is taken for a device of its type in the same place."""
    is_apart = own.cpus and seen.cpus and not own.cpus & seen.cpus
    return seen.kind is HintKind.DEVICE and seen.type is own.type and not is_apart


def _usable(
    machine: Machine, preferences: Preferences, views: Sequence[DeviceHint]
) -> Iterator[DeviceHint]:
    for at, hint in enumerate(views):
        # A device whose node is denied must not come back through the kubelet.
        sources = (later.source for later in views[at:])
        is_allowed = hint.kind is HintKind.MOUNT or preferences.allows_hint(*sources)
        is_specific = hint.cpus and hint.cpus != machine.cpus
        if is_specific and is_allowed and hint.kind in preferences.hint_kinds:
            yield hint


def _bounded(hints: list[DeviceHint]) -> tuple[DeviceHint, ...]:
    """If there are too many hints, keep one for each set of CPUs, and then those of GPUs."""
    if len(hints) > MAX_HINTS:
        firsts = set({hint.cpus: hint for hint in reversed(hints)}.values())
        hints.sort(key=lambda hint: (hint not in firsts, hint.type is not DeviceType.GPU))
    return tuple(hints[:MAX_HINTS])


def with_current_hints(container: Container, old: Machine, new: Machine) -> Container:
    if not container.hints or old.cpus == new.cpus:
        return container
    hints = (replace(hint, cpus=_near_now(hint.cpus, old, new)) for hint in container.hints)
    return replace(container, hints=tuple(hints))


def _near_now(near: CpuSet, old: Machine, new: Machine) -> CpuSet:
    """A hint that covered a NUMA node still does. If all its CPUs are offline, it awaits them."""
    covered = (n.cpus for n in new.numa_nodes if n.cpus & near and n.cpus & old.cpus <= near)
    return (near & new.cpus | CpuSet.union(covered)) or near
