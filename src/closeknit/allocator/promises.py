"""Keeps the CPUs that the tokens of closeknit/cpus stand for, until their container is created.

The kubelet admits a burst of pods long before the runtime creates the first container. So the
policy holds a promise in each container's place, with as many CPUs on each NUMA node as it has
tokens there. Unlike a reservation, a promise never gives way to another pod, and has no time limit.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from math import gcd

from msgspec.structs import replace

from closeknit.allocator.state import NodeState
from closeknit.cpupolicy.container import (
    PROMISED,
    Container,
    CpuAllocation,
    DeviceHint,
    HintKind,
    Preferences,
    Resources,
)
from closeknit.cpupolicy.demand import hinted_cpus
from closeknit.cpupolicy.policy import CpuPolicy, CpuState
from closeknit.model.devices import CPUS_RESOURCE, DeviceType
from closeknit.model.errors import NotPlacedError
from closeknit.model.kubelet import Owner
from closeknit.model.pod import MILLI, Qos
from closeknit.model.reason import Code, Reason
from closeknit.model.tokens import HeldTokens, by_numa_node, in_order

_PLAIN_CPUS = Preferences(
    shared_cpus=False, isolated_cpus=False, reserved_cpus=False, cpu_class="", pick_by_hints=True
)


class TokenWhy(Code):
    CPUS_REQUEST_DIFFERS = (
        "It asks for {asked} of closeknit/cpus and has {count:exclusive CPU}, so its devices were "
        "chosen for the wrong number."
    )
    CPUS_REQUEST_UNUSED = "It asks for {asked} of closeknit/cpus and has no exclusive CPU. {cause}"
    CPUS_REQUEST_MISSING = "It does not ask for closeknit/cpus, and has CPUs far from {gpus}."
    CPUS_NOT_OFFERED = "closeknit/cpus is not offered, since no agent's CPU policy pins CPUs here"
    TOO_FEW_TOKENS = "It asks for {asked} of closeknit/cpus, and the node has {free} free"


def hold_tokens(node: NodeState, held: Mapping[Owner, HeldTokens]) -> NodeState:
    """Record all the tokens that live pods hold, oldest first, and promise their CPUs."""
    old = node.tokens
    tokens = {
        owner: replace(one, was_created=True) if owner in old and old[owner].was_created else one
        for owner, one in held.items()
    }
    if tokens == old:
        return settle(node)
    node = _settled(replace(node, tokens=tokens), None)
    # While its owner was unknown, a container's own promise may have kept it from its GPUs.
    for one in node.reservations.values():
        owner = Owner(one.pod_uid, one.name)
        if owner in tokens and owner not in old and node.aligns:
            with suppress(NotPlacedError):
                node = replace(node, policy=node.cpu_policy.release([one.id]).allocate(one))
    return node


def settle(node: NodeState, creating: Container | None = None) -> NodeState:
    """Make the promises match the tokens, or return this same state if they do.

    A container that the runtime is `creating` takes back the tokens that later containers reuse.
    """
    if not node.tokens:
        return node
    return _settled(node, Owner(creating.pod_uid, creating.name) if creating else None)


def _settled(node: NodeState, first: Owner | None) -> NodeState:
    if node.policy is None:
        return node
    created = {
        owner: replace(one, was_created=True)
        for owner, one in node.tokens.items()
        if not one.was_created and (at := _served(node.cpus, owner)) and at.container.pod_id
    }
    if created:
        node = replace(node, tokens={**node.tokens, **created})
    # The CPUs of a container that has ended are free for any pod. Only its tokens are not yet.
    promises = (
        _promise(node, owner, ids)
        for owner, ids in (_unserved(node, first).items() if node.aligns else ())
        if owner == first or not node.tokens[owner].was_created
    )
    wanted, placed = {one.id: one for one in promises}, node.cpus.placed
    policy = node.cpu_policy.release(
        id_
        for id_, one in placed.items()
        if one.container.is_promise and not (id_ in wanted and _fulfils(one, wanted[id_]))
    )
    for promise in wanted.values():
        if promise.id not in policy.state.placed:
            policy = _with_promise(policy, promise)
    return node if policy is node.policy else replace(node, policy=policy)


def _served(cpus: CpuState, owner: Owner) -> CpuAllocation | None:
    """Return the container itself, or the reservation that came with its GPUs."""
    placed = cpus.find(*owner)
    return None if placed is None or placed.container.is_promise else placed


def _unserved(node: NodeState, first: Owner | None = None) -> dict[Owner, frozenset[str]]:
    """Return the tokens of the containers that have no CPUs. A reused token counts once."""
    counted: set[str] = set()
    waiting: list[tuple[bool, bool, int, Owner]] = []
    for owner, one in reversed(list(node.tokens.items())):
        if (placed := _served(node.cpus, owner)) is None:
            if owner == first or not (one.is_init and _is_over(node, owner)):
                waiting.append((owner != first, one.is_init, len(waiting), owner))
        elif one.is_init:  # the containers after it need the rest of its tokens
            counted.update(in_order(one.ids)[: len(node.cpus.own_cpus(placed))])
        else:
            counted |= one.ids
    found = {}
    for *_, owner in sorted(waiting):
        if ids := node.tokens[owner].ids - counted:
            found[owner] = ids
            counted |= ids
    return found


def _is_over(node: NodeState, init: Owner) -> bool:
    """Whether an init container has run. The kubelet keeps its tokens for the life of its pod."""
    containers = (placed.container for placed in node.cpus.of_pod(init.pod))
    holders = (node.tokens.get(Owner(init.pod, one.name)) for one in containers if one.pod_id)
    return node.tokens[init].was_created or any(not (one and one.is_init) for one in holders)


def _promise(node: NodeState, owner: Owner, ids: Collection[str]) -> Container:
    counts = by_numa_node(ids)
    share = gcd(*counts.values())  # each hint gets as many CPUs as any other
    namespace, _, pod_name = (node.tokens[owner].pod or "?/?").partition("/")
    return Container(
        id=f"{owner.pod}/{owner.container}{PROMISED}",
        name=owner.container,
        pod_id="",
        pod_name=pod_name,
        pod_uid=owner.pod,
        namespace=namespace,
        qos=Qos.GUARANTEED,
        resources=Resources(cpu=len(ids) * MILLI),
        preferences=_PLAIN_CPUS,
        hints=tuple(
            DeviceHint(HintKind.POD_RESOURCE, CPUS_RESOURCE, numa.cpus)
            for numa in node.cpus.layout.machine.numa_nodes
            if numa.cpus and numa.id in counts
            for _ in range(counts[numa.id] // share)
        ),
    )


def _fulfils(placed: CpuAllocation, promise: Container) -> bool:
    cpus = placed.placement.exclusive
    return (
        len(cpus) * MILLI == promise.resources.cpu
        and not cpus.bits & ~hinted_cpus(promise)
        and placed.container.pod_name == promise.pod_name
    )


def _with_promise(policy: CpuPolicy, promise: Container) -> CpuPolicy:
    """CPUs on another NUMA node are not worth holding, so the promise then waits for room."""
    with suppress(NotPlacedError):
        after = policy.allocate(promise)
        if _fulfils(after.state.placed[promise.id], promise):
            return after
    return policy


def promised_to_others_in_pod(cpus: CpuState, container: Container) -> list[str]:
    """Return the IDs of the promises that an init container may borrow."""
    of_pod = (placed.container for placed in cpus.of_pod(container.pod_uid))
    return [one.id for one in of_pod if one.is_promise and one.name != container.name]


def without_unowned(node: NodeState) -> NodeState:
    """Drop the tokens without a known owner, which are those of the container being admitted."""
    owned = {owner: one for owner, one in node.tokens.items() if owner.pod}
    return node if len(owned) == len(node.tokens) else hold_tokens(node, owned)


def unbacked_tokens(node: NodeState) -> list[str]:
    """Return the held tokens for which neither a container nor a promise has CPUs."""
    unserved = _unserved(node).items()
    return [id_ for owner, ids in unserved if node.cpus.find(*owner) is None for id_ in ids]


def is_waiting(node: NodeState) -> bool:
    """Whether some tokens belong to a container that has not started yet, or has ended."""
    return node.policy is not None and bool(_unserved(node))


def mismatches(node: NodeState) -> Iterator[tuple[Container, Reason]]:
    """Yield each container whose tokens are not as many as its exclusive CPUs.

    An init container may ask for the CPUs of the containers that reuse its devices.
    """
    for owner, held in node.tokens.items() if node.aligns else ():
        placed = node.cpus.find(*owner)
        if placed is None or placed.container.is_reservation or held.is_init:
            continue
        asked, count, why = len(held.ids), len(node.cpus.own_cpus(placed)), placed.placement.why
        if not count:
            yield (
                placed.container,
                TokenWhy.CPUS_REQUEST_UNUSED(asked=asked, cause=why[0] if why else ""),
            )
        elif count != asked:
            yield placed.container, TokenWhy.CPUS_REQUEST_DIFFERS(asked=asked, count=count)


def missing_requests(node: NodeState) -> Iterator[tuple[Container, Reason]]:
    """Yield each container that has no tokens, and exclusive CPUs far from another plugin's GPUs.

    Tokens help only if its CPUs and its GPUs need as many NUMA nodes, so both must fit on one.
    """
    for placed in node.cpus.placed.values() if node.aligns else ():
        one, cpus = placed.container, node.cpus.own_cpus(placed)
        if not (cpus and one.gpus) or one.is_reservation:
            continue
        gpus = {
            hint.device: hint.cpus
            for hint in one.hints
            if hint.type is DeviceType.GPU and hint.device not in node.inventory.by_card
        }
        if len(places := set(gpus.values())) == 1 and (one.pod_uid, one.name) not in node.tokens:
            (near,) = places
            if cpus - near and len(cpus) <= len(near):
                yield one, TokenWhy.CPUS_REQUEST_MISSING(gpus=tuple(gpus))
