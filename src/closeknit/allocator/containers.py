"""The allocator's answers to the runtime's events, and the reservations that come before them.

A reservation holds CPUs for a container that has its GPUs, until the runtime creates it. It never
makes another container fail, nor keeps a container of its own pod from its devices. A reservation
that has given way returns when there is room beside its GPUs again.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from closeknit.allocator import holders, locality, promises
from closeknit.allocator.state import NodeState
from closeknit.cpupolicy.container import Container, CpuAllocation
from closeknit.cpupolicy.devices import with_current_hints
from closeknit.cpupolicy.kinds import reconfigured
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.locality import is_local
from closeknit.cpupolicy.policy import CpuPolicy, CpuState, Resync, after_exit
from closeknit.gpu.inventory import DeviceRequest
from closeknit.model.errors import NotPlacedError
from closeknit.model.kubelet import KnownDevice
from closeknit.model.plugin_devices import PluginDevices
from closeknit.model.runtime import Pinning


def reserve(node: NodeState, request: DeviceRequest, ids: Sequence[str]) -> NodeState:
    """Reserve CPUs for a container that has been allocated these GPUs, if there is room."""
    container = locality.future_container(node, request.pod, request.container)
    if _is_created(node.cpus, container):
        return node
    container = locality.with_gpus(node.cpus.layout, container, node.inventory.gpus_of(ids))
    reservations = {**node.reservations, container.id: container}
    return replace(node, policy=_hold(node.cpu_policy, container), reservations=reservations)


def create_container(node: NodeState, container: Container) -> NodeState:
    """Answer CreateContainer, or raise NotPlacedError."""
    if container.named_claims:
        node = follow_claims(node)
        container = holders.with_claims(node, container)
    # The runtime does not say which GPUs are a privileged container's, but its reservation does.
    has_cards = not node.inventory.by_card.keys().isdisjoint(container.gpus)
    for held in () if has_cards else node.reservations.values():
        if (held.pod_uid, held.name) == (container.pod_uid, container.name):
            gpus = tuple(dict.fromkeys((*held.gpus, *container.gpus)))
            others = (hint for hint in container.hints if hint.device not in held.gpus)
            container = replace(container, gpus=gpus, hints=(*others, *held.hints))
    sites = locality.sites_to_avoid(node, container)
    node = _place_despite_reservations(
        promises.settle(node, container), container, lambda p: p.allocate(container, sites)
    )
    return promises.settle(node)


def resize(node: NodeState, container: Container) -> NodeState:
    """Answer UpdateContainer, or raise NotPlacedError."""
    sites = locality.sites_to_avoid(node, container)
    return _place_despite_reservations(
        node, container, lambda policy: policy.resize(container, sites)
    )


def with_plugin_devices(node: NodeState, known: Mapping[str, Iterable[KnownDevice]]) -> NodeState:
    """Take in the devices that the kubelet lists, by resource."""
    own = node.inventory.resources if node.joint else ()
    others = {name: devices for name, devices in known.items() if name not in own}
    devices = PluginDevices.of(node.cpus.layout.machine, others)
    return node if devices == node.plugin_devices else replace(node, plugin_devices=devices)


def follow_devices(node: NodeState, container: Container, *, may_move: bool) -> NodeState:
    """Give a placed container the devices that have become known since, and bring it near them.

    It keeps its exclusive CPUs, unless it `may_move` and can be local elsewhere.
    """
    policy = node.cpu_policy.resize(container)  # with the same resources, this moves nothing
    # A new placement would start a cold start again, and could take reserved huge pages away.
    is_fixed = container.preferences.cold_start_seconds or container.resources.huge_pages
    if is_fixed or _is_local(policy, container):
        return _with_policy(node, policy)
    with suppress(NotPlacedError):
        if may_move and _is_local(
            anew := policy.release([container.id]).allocate(container), container
        ):
            return _with_policy(node, anew)
    with suppress(NotPlacedError):
        nearer = policy.allocate(container)
        before, after = (one.state.placed[container.id].placement for one in (policy, nearer))
        if after.exclusive == before.exclusive:  # only its shared CPUs and its memory move
            policy = nearer
    return _with_policy(node, policy)


def release(node: NodeState, ids: Collection[str]) -> NodeState:
    """Release the CPUs of containers or reservations. Unknown IDs change nothing."""
    if not node.reservations.keys().isdisjoint(ids):
        left = {id_: one for id_, one in node.reservations.items() if id_ not in ids}
        node = replace(node, reservations=left)
    if node.policy is None or (policy := node.policy.release(ids)) is node.policy:
        return node
    return _with_policy(node, _renew(policy, node.reservations.values()))


def keep(node: NodeState, container_id: str) -> NodeState:
    """Answer StopContainer for a container that the kubelet may start again."""
    if (policy := after_exit(node.cpu_policy, container_id)) is node.policy:
        return node
    return _with_policy(node, _renew(policy, node.reservations.values()))


def release_pods(node: NodeState, pod_uids: Collection[str]) -> NodeState:
    """Release the GPUs, CPUs and reservations of these pods."""
    placed = (one.container for one in node.cpus.placed.values()) if node.policy else ()
    ids = {
        one.id: None for one in (*placed, *node.reservations.values()) if one.pod_uid in pod_uids
    }
    devices = {key: one for key, one in node.devices.items() if key.pod_uid not in pod_uids}
    tokens = {owner: one for owner, one in node.tokens.items() if owner.pod not in pod_uids}
    return promises.settle(release(replace(node, devices=devices, tokens=tokens), ids))


def synchronize(
    node: NodeState,
    running: Sequence[Container],
    found: Mapping[str, Pinning],
    remembered: Mapping[str, CpuAllocation],
    unstarted: Collection[str] = (),
) -> tuple[NodeState, Resync]:
    """Answer Synchronize: start over from the containers that run. See `CpuPolicy.resync`.

    An `unstarted` container may be left over from a deleted pod, with a cpuset that is out of date.
    If that cpuset would take a CPU from another container, it is ignored.
    """
    outcome, postponed = _resync(node, running, found, remembered), {}
    if unstarted:
        unrecorded = {
            one.id: one for one in running if one.id in unstarted and one.id not in remembered
        }
        others = [one for one in running if one.id not in unrecorded]
        of_started = {id_: pinning for id_, pinning in found.items() if id_ not in unstarted}
        without = _resync(node, others, of_started, remembered)
        if _has_lost_cpus(without.policy.state, outcome.policy.state):
            outcome, postponed = without, unrecorded
    policy = _renew(outcome.policy, node.reservations.values())
    node = _rebuilt(replace(node, synchronized=True), policy)
    for container in postponed.values():
        node, _ = add_running(node, container)
    return node, outcome


def _has_lost_cpus(before: CpuState, after: CpuState) -> bool:
    """Whether a container or a balloon has lost a CPU of its own."""
    kept = {id_: one.placement.exclusive.bits for id_, one in after.placed.items()}
    return any(one.placement.exclusive.bits & ~kept.get(i, 0) for i, one in before.placed.items())


def add_running(node: NodeState, container: Container) -> tuple[NodeState, Resync | None]:
    """Place a container that already runs. If it does not fit, resync all containers."""
    with suppress(NotPlacedError):
        return create_container(node, container), None
    placed = node.cpus.placed
    outcome = _resync(node, [*(one.container for one in placed.values()), container], {}, placed)
    return _rebuilt(node, outcome.policy), outcome


def follow_claims(node: NodeState) -> NodeState:
    """Catch up with claims that have come, gone or got other pods, under placed containers."""
    if node.policy is None or not node.synchronized or holders.are_current(node):
        return node
    placed = node.cpus.placed
    outcome = _resync(node, [one.container for one in placed.values()], {}, placed)
    return _rebuilt(node, _renew(outcome.policy, node.reservations.values()))


def hold(node: NodeState, holder: Container) -> NodeState:
    """Give a claim's holder its CPUs, or raise NotPlacedError."""
    return _place_despite_reservations(node, holder, lambda policy: policy.allocate(holder))


def reconfigure(node: NodeState, layout: CpuLayout, where: str) -> tuple[NodeState, Resync]:
    """Raise InputError if the new layout would take something from a running container."""
    outcome = reconfigured(node.cpu_policy, layout, where)
    holders.check_reconfigured(node.cpus, outcome, where)
    return _rebuilt(node, outcome.policy), outcome


def adapt(node: NodeState, layout: CpuLayout) -> tuple[NodeState, Resync]:
    """Follow a change of the machine's CPUs or memory, which cannot be refused."""
    old, waiting = node.cpus.layout.machine, node.reservations
    reservations = {i: with_current_hints(one, old, layout.machine) for i, one in waiting.items()}
    outcome = node.cpu_policy.release(waiting).adapt(layout)
    policy = _renew(outcome.policy, reservations.values())
    return _rebuilt(replace(node, reservations=reservations), policy), outcome


def end_cold_start(node: NodeState, container_id: str) -> NodeState:
    return replace(node, policy=node.cpu_policy.end_cold_start(container_id))


def _resync(
    node: NodeState,
    running: Sequence[Container],
    found: Mapping[str, Pinning],
    remembered: Mapping[str, CpuAllocation],
) -> Resync:
    """The claims alone say which holders there are, and which containers use them."""
    held = holders.records(node)
    others = (holders.with_claims(node, one) for one in running if not one.is_claim)
    everyone = [*(one.container for one in held.values()), *others]
    return node.cpu_policy.resync(everyone, found, {**remembered, **held})


def _rebuilt(node: NodeState, policy: CpuPolicy) -> NodeState:
    return holders.with_current_cpus(_with_policy(node, policy))


def _with_policy(node: NodeState, policy: CpuPolicy) -> NodeState:
    """Drop the reservations whose containers now exist."""
    left = {i: one for i, one in node.reservations.items() if not _is_created(policy.state, one)}
    return replace(node, policy=policy, reservations=left)


def _is_created(cpus: CpuState, reservation: Container) -> bool:
    placed = cpus.find(reservation.pod_uid, reservation.name)
    return placed is not None and placed.container.id != reservation.id


def _hold(policy: CpuPolicy, reservation: Container) -> CpuPolicy:
    with suppress(NotPlacedError):
        return policy.allocate(reservation)
    return policy


def _renew(policy: CpuPolicy, reservations: Iterable[Container]) -> CpuPolicy:
    """Bring back each reservation that has given way, if it fits beside its GPUs."""
    for one in reservations:
        if policy.state.find(one.pod_uid, one.name) is None:
            after = _hold(policy, one)
            if after is not policy and _is_local(after, one):
                policy = after
    return policy


def _is_local(policy: CpuPolicy, container: Container) -> bool:
    return is_local(policy.state, policy.state.placed[container.id])


def _place_despite_reservations(
    node: NodeState, container: Container, place: Callable[[CpuPolicy], CpuPolicy]
) -> NodeState:
    """Place a real container. Its own pod's reservations give way first, then the newest."""
    policy, waiting = node.cpu_policy, list(node.reservations.values())
    standing = [one for one in reversed(waiting) if one.id in policy.state.placed]
    others = [one.id for one in standing if one.pod_uid != container.pod_uid]
    own = [o.id for o in standing if o.pod_uid == container.pod_uid and o.name != container.name]
    if node.tokens:  # the CPUs for them are lent only within their own pod
        promised = {one.id for one in standing if (one.pod_uid, one.name) in node.tokens}
        others = [id_ for id_ in others if id_ not in promised]
        own += promises.promised_to_others_in_pod(policy.state, container)
    try:
        after = place(policy)
    except NotPlacedError as error:
        for count in range(0 if own else 1, len(others) + 1):
            with suppress(NotPlacedError):
                after = place(policy.release(own + others[:count]))
                return _with_policy(node, _renew(after, waiting))
        raise error from None
    # An init container has the same GPUs as the containers after it, and is gone before they come.
    if own and not _is_local(after, container):
        with suppress(NotPlacedError):
            if _is_local(lent := place(policy.release(own)), container):
                after = _renew(lent, waiting)
    return _with_policy(node, after)
