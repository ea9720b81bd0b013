"""The device manager: its hints for device plugins' resources, and the devices that it picks."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from closeknit.admission import phrases
from closeknit.admission.search.covering import least_width
from closeknit.admission.search.regions import Budget, Cover, Region, UndecidedError
from closeknit.admission.setup import PodState, Setup, allocation_error
from closeknit.admission.topology_manager import HintList, non_empty
from closeknit.admission.verdict import Need, TopologyHint
from closeknit.model.devices import PreferredRequest
from closeknit.model.idset import NodeSet
from closeknit.model.kubelet import Assignments, KnownDevice, Owner, TopologyPolicy
from closeknit.model.pod import ContainerSpec, Pod, Role

Ids = frozenset[str]
AskPlugin = Callable[[PreferredRequest], Collection[str]]
NO_IDS: Ids = frozenset()
_ANY_NODE = -1


class DevicePick(Struct, frozen=True):
    """The kubelet takes all the devices in `forced`, and `count` random devices from `pool`."""

    forced: Ids
    pool: Ids = frozenset()
    count: int = 0


class DeviceManager:
    def __init__(self, setup: Setup, pod: Pod, budget: Budget) -> None:
        self._setup = setup
        self._pod = pod
        self._budget = budget

    def requested_devices(self, state: PodState, container: ContainerSpec | None) -> dict[str, int]:
        """Count devices by their limits, in every QoS class. A limit of 0 is a request too."""
        containers = [container] if container else self._pod.containers
        names = sorted({name for one in containers for name in one.limits})
        if unlocated := self._setup.node.unlocated_resources.intersection(names):
            raise UndecidedError(
                f"The devices of {min(unlocated)} are unknown. Run this on the node, or on a "
                "snapshot that was taken while the kubelet ran."
            )
        held = state.assignments.devices.values()
        return {
            name: container.limits[name] if container else device_total(self._pod, name)
            for name in names
            if name in self._setup.devices or any(name in resources for resources in held)
        }

    def _held(self, state: PodState, container: ContainerSpec | None, resource: str) -> Ids:
        held = NO_IDS
        for one in [container] if container else self._pod.containers:
            if record := state.assignments.devices.get(Owner(self._pod.uid, one.name)):
                held |= record.get(resource, NO_IDS)
        return held

    def _healthy(self, resource: str) -> Ids:
        return self._setup.healthy_devices.get(resource, NO_IDS)

    def _available(self, state: PodState, resource: str) -> Ids:
        in_use = [held.get(resource, ()) for held in state.assignments.devices.values()]
        return self._healthy(resource).difference(*in_use)

    def _masks(self, resource: str, ids: Iterable[str]) -> list[int]:
        masks = self._setup.device_masks.get(resource, {})
        return [masks[id_] for id_ in ids if id_ in masks]

    def usable(self, state: PodState, resource: str) -> Ids:
        return self._available(state, resource) | state.reusable_devices.get(resource, NO_IDS)

    def needs(self, state: PodState, container: ContainerSpec | None) -> Iterator[Need]:
        for resource, count in self.requested_devices(state, container).items():
            ids = self._held(state, container, resource) or self.usable(state, resource)
            yield _need(resource, Cover.counting(count, self._masks(resource, ids)), ids)

    def get_topology_hints(
        self, state: PodState, container: ContainerSpec | None
    ) -> Mapping[str, HintList | None]:
        """Return hints for the container, or else the whole pod. None means no preference."""
        return {
            resource: self._generate_hints(state, container, resource, count)
            for resource, count in self.requested_devices(state, container).items()
        }

    def _generate_hints(
        self, state: PodState, container: ContainerSpec | None, resource: str, count: int
    ) -> HintList | None:
        if not any(device.numa for device in self._setup.node.devices.get(resource, ())):
            return None
        held = self._held(state, container, resource)
        usable = held or self.usable(state, resource)
        reusable = NO_IDS if held else state.reusable_devices.get(resource, NO_IDS)

        every_mask, universe = self._setup.device_masks[resource].values(), self._setup.all_nodes
        if self._setup.settings.hints_on_device_nodes:
            universe = NodeSet.union(map(NodeSet, set(every_mask))).bits or universe
        # Busy and unhealthy devices count towards the ideal width.
        ideal = least_width(Region(universe, (Cover.counting(count, every_mask),)), self._budget)
        supply = Cover.counting(count, self._masks(resource, usable))
        region = relaxed = Region(universe, (supply,))
        if ties := set(self._masks(resource, reusable)):
            region &= Region(
                universe,
                covers=tuple(Cover.counting(1, [mask]) for mask in ties if mask.bit_count() != 1),
                required=sum(mask for mask in ties if mask.bit_count() == 1),
            )
        regions, obstacle = non_empty(region), None
        if held and len(held) != count:
            regions = ()
            obstacle = _changed_request(container, resource, held, count)
        elif not regions:
            obstacle = self._shortage(resource, count, usable)
        return HintList(
            needs=(_need(resource, supply, usable),),
            regions=regions,
            ideal_width=ideal or universe.bit_count(),
            relaxed=relaxed if ties else None,
            obstacle=obstacle,
        )

    def _shortage(self, resource: str, count: int, usable: Ids) -> str:
        request = f"The request is for {phrases.amount_of(resource, count)}"
        placed = sum(map(bool, self._masks(resource, usable)))
        if len(usable) < count:
            unhealthy = len(self._setup.devices[resource]) - len(self._healthy(resource))
            aside = f" ({unhealthy} more unhealthy)" if unhealthy else ""
            return f"{request}, and the whole node has {phrases.only(len(usable))} free{aside}."
        if placed < count:
            return (
                f"{request}. {len(usable)} are free, but only {placed} of them name a NUMA node. "
                "Once any device of a resource names a node, hints ignore those that do not."
            )
        return (
            f"A device of {resource} that is reused from an init container has an empty topology, "
            "so no hint can include it."
        )

    def pick(
        self,
        state: PodState,
        container: ContainerSpec,
        resource: str,
        hint: TopologyHint,
        ask_plugin: AskPlugin | None = None,
    ) -> DevicePick:
        count, held = container.limits[resource], self._held(state, container, resource)
        self._check(container, resource, held)
        if held or not count:
            return DevicePick(held)
        free, reusable = (
            self._available(state, resource),
            state.reusable_devices.get(resource, NO_IDS),
        )
        if len(free) < (missing := count - len(reusable)):
            raise allocation_error(
                f"requested number of devices unavailable for {resource}. "
                f"Requested: {missing}, Available: {len(free)}",
                self._shortage(resource, count, free | reusable),
            )
        devices = self._setup.devices[resource]
        return devices_to_allocate(devices, free, reusable, count, hint.numa, ask_plugin)

    def _check(self, container: ContainerSpec, resource: str, held: Ids) -> None:
        count, healthy = container.limits[resource], self._healthy(resource)
        unhealthy = f"cannot allocate unhealthy devices {resource}"
        if held and len(held) != count:
            raise allocation_error(
                f'pod "{self._pod.uid}" container "{container.name}" changed request for resource '
                f'"{resource}" from {len(held)} to {count}',
                _changed_request(container, resource, held, count),
            )
        if resource not in self._setup.devices:
            why = f"Pods hold {resource}, but its device plugin is not registered."
            raise allocation_error(f"cannot allocate unregistered device {resource}", why)
        if not healthy:
            why = f"No device of {resource} is healthy, which fails even a limit of 0."
            raise allocation_error(f"no healthy devices present; {unhealthy}", why)
        if lost := held - healthy:
            why = f"The container holds unhealthy {resource}: {phrases.some_of(sorted(lost))}."
            cause = f"previously allocated devices are no longer healthy; {unhealthy}"
            raise allocation_error(cause, why)

    def allocate(
        self, state: PodState, container: ContainerSpec, picked: Mapping[str, Ids]
    ) -> PodState:
        if not (picked := {resource: ids for resource, ids in picked.items() if ids}):
            return state
        reusable = dict(state.reusable_devices)
        for resource, ids in picked.items():
            before = reusable.get(resource, NO_IDS)
            reusable[resource] = before | ids if container.role is Role.INIT else before - ids
        devices = {**state.assignments.devices, Owner(self._pod.uid, container.name): picked}
        assignments = replace(state.assignments, devices=devices)
        return replace(state, assignments=assignments, reusable_devices=reusable)


def device_total(pod: Pod, resource: str) -> int:
    """Return the most devices that the pod holds at once."""
    return pod.total(lambda container: container.limits.get(resource, 0))


def _need(resource: str, supply: Cover, ids: Ids) -> Need:
    return Need(resource, supply.need, supply.by_node(), len(ids) - supply.weight_of(_ANY_NODE))


def _changed_request(container: ContainerSpec | None, resource: str, held: Ids, count: int) -> str:
    holder = "container" if container else "pod"
    return f"The {holder} already holds {phrases.amount_of(resource, len(held))}, not {count}."


def devices_to_allocate(
    devices: Mapping[str, KnownDevice],
    free: Ids,
    reusable: Ids,
    size: int,
    nodes: NodeSet | None,
    ask_plugin: AskPlugin | None = None,
) -> DevicePick:
    """Take reusable devices, then aligned ones, then any. There must be `size` in all.

    The plugin's preferred allocation is only advice.
    """
    if len(reusable) >= size:
        return _take(size, reusable)
    placed = {id_: numa.bits for id_ in free if (numa := devices[id_].numa)} if nodes else {}
    aligned = frozenset([id_ for id_, mask in placed.items() if nodes and mask & nodes.bits])

    def preferred(taken: Ids, offer: Ids) -> Ids:
        if ask_plugin is None:
            return NO_IDS
        choice = PreferredRequest(sorted(offer | taken), sorted(taken), size)
        return offer.intersection(ask_plugin(choice))

    if len(reusable) + len(aligned) > size:
        return _take(size, reusable, preferred(reusable, aligned), aligned)
    taken = reusable | aligned
    if len(taken) == size:
        return DevicePick(taken)
    return _take(size, taken, preferred(taken, free), frozenset(placed), free)


def _take(size: int, *tiers: Ids) -> DevicePick:
    taken: Ids = frozenset()
    for tier in tiers:
        if len(taken) == size:
            break
        if len(taken | tier) > size:
            return DevicePick(taken, tier - taken, size - len(taken))
        taken |= tier
    return DevicePick(taken)


class DeviceGroups:
    """Groups the devices that the kubelet cannot tell apart.

    Within a group only the number picked matters. So the model follows one pick for each way of
    dividing a count among the groups.
    """

    def __init__(
        self, setup: Setup, at_start: Assignments, place: Callable[[NodeSet | None], Hashable]
    ) -> None:
        self._setup = setup
        self._at_start = at_start
        self._place = place
        self._groups: dict[str, dict[str, Ids]] = {}

    @staticmethod
    def for_node(setup: Setup, at_start: Assignments) -> "DeviceGroups":
        ignores_numa = setup.settings.policy is TopologyPolicy.NONE
        return DeviceGroups(
            setup, at_start, lambda numa: None if ignores_numa or numa is None else numa.bits
        )

    def under(self, hint: NodeSet | None) -> "DeviceGroups":
        """Return coarser groups, valid if `hint` is the only hint that devices will face."""
        return DeviceGroups(
            self._setup, self._at_start, lambda numa: bool(numa & hint) if numa and hint else None
        )

    def _group_of(self, resource: str) -> Mapping[str, Ids]:
        if resource not in self._groups:
            owners: dict[str, tuple[Owner, ...]] = {}
            for owner, held in self._at_start.devices.items():
                for id_ in held.get(resource, ()):
                    owners[id_] = (*owners.get(id_, ()), owner)
            groups = defaultdict(list)
            for id_, device in self._setup.devices[resource].items():
                groups[self._place(device.numa), device.healthy, owners.get(id_)].append(id_)
            frozen = map(frozenset, groups.values())
            self._groups[resource] = {id_: group for group in frozen for id_ in group}
        return self._groups[resource]

    def certain_and_possible(self, resource: str, pick: DevicePick) -> tuple[Ids, Ids]:
        """Return the devices that the container is sure to get, and all that it may get."""
        group_of, certain = self._group_of(resource), NO_IDS
        touched = {group_of[id_] for id_ in pick.forced | pick.pool}
        for group in touched:
            unavoidable = max(pick.count - len(pick.pool - group), 0)
            if len(pick.forced & group) + unavoidable == len(group):
                certain |= group
        return certain, NO_IDS.union(*touched)

    def distinct_picks(self, resource: str, pick: DevicePick) -> Iterator[Ids]:
        group_of, pools = self._group_of(resource), defaultdict(list)
        for id_ in sorted(pick.pool):
            pools[group_of[id_]].append(id_)
        groups = list(pools.values())
        pending = [(0, pick.count, len(pick.pool), pick.forced)]
        while pending:
            at, count, available, taken = pending.pop()
            if count == 0:
                yield taken
                continue
            group = groups[at]
            later = available - len(group)
            for part in range(max(count - later, 0), min(count, len(group)) + 1):
                pending.append((at + 1, count - part, later, taken.union(group[:part])))
