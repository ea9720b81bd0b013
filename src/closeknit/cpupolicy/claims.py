"""What a container gets of its claims, under any policy.

A claim's holder is placed like a Guaranteed container, and owns the CPUs and the memory. The
claim's containers only run there, so they may come and go, and be several at a time.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from closeknit.cpupolicy.container import Container, CpuAllocation, Placement, Sharing
from closeknit.cpupolicy.policy import CpuState
from closeknit.cpupolicy.reasons import Why
from closeknit.model.idset import CpuSet
from closeknit.model.pod import MILLI
from closeknit.model.reason import Reason


def with_claimed_memory(state: CpuState, container: Container) -> Container:
    """Count memory once: a container books only what exceeds the rest of its claims' memory."""
    own = set(container.claims)
    left = sum(state.placed[id_].container.resources.memory for id_ in own)
    others = (placed.container for placed in state.placed.values())
    left -= sum(one.claimed_memory for one in others if not own.isdisjoint(one.claims))
    needed = container.resources.memory_limit or container.resources.memory
    return replace(container, claimed_memory=max(min(needed, left), 0))


def placement_on_claims(state: CpuState, container: Container) -> Placement:
    """Return the placement without its memory nodes."""
    holders = [state.placed[id_] for id_ in container.claims]
    cpus = CpuSet.union(one.placement.exclusive for one in holders)
    classes = {one.placement.cpu_class for one in holders}
    names = tuple(dict.fromkeys(one.container.pod_name for one in holders))
    return Placement(
        pool=state.layout.root.smallest_around(cpus.bits).name,
        sharing=Sharing.NONE,
        claimed=cpus,
        cpu_class=classes.pop() if len(classes) == 1 else None,
        why=(Why.CLAIMED(claims=names),),
        warnings=tuple(_warnings(container, holders, cpus)),
    )


def _warnings(
    container: Container, holders: Sequence[CpuAllocation], cpus: CpuSet
) -> Iterator[Reason]:
    resources, preferences = container.resources, container.preferences
    for holder in holders:  # a claim gets no Events, so its containers do
        yield from holder.placement.warnings
    if resources.cpu > len(cpus) * MILLI and not container.is_guest:
        yield Why.CLAIM_IS_SMALLER(millicores=resources.cpu, count=len(cpus))
    if not resources.memory_limit and any(one.container.resources.memory for one in holders):
        yield Why.CLAIM_WITHOUT_LIMIT()
    of_claims = [one.container.preferences for one in holders]
    for what, preference, given in (
        ("a CPU class", preferences.cpu_class, [one.placement.cpu_class for one in holders]),
        ("a CPU priority", preferences.priority, [one.priority for one in of_claims]),
        (
            "isolated CPUs",
            preferences.isolated_cpus or preferences.isolation_required,
            [one.isolated_cpus for one in of_claims],
        ),
    ):
        if preference and preference not in given:
            yield Why.CLAIM_DECIDES(what=what)


def used_claims(containers: Iterable[Container]) -> set[str]:
    """Return the IDs of the holders on whose CPUs these containers run."""
    return {id_ for one in containers for id_ in one.claims}
