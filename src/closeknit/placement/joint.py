"""Chooses a container's GPUs and its CPUs together."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from closeknit.gpu.fractions.portions import heirs
from closeknit.gpu.pools import pool_of
from closeknit.gpu.stock import Request, Stock
from closeknit.model.devices import Choice
from closeknit.model.gpu import Gpu
from closeknit.model.idset import CpuSet
from closeknit.model.pod import CPU, Container
from closeknit.model.wishes import HintKind
from closeknit.model.workload import DeviceHint, NotPlacedError, Workload
from closeknit.placement import decide
from closeknit.placement.cpu_classes import is_about_class
from closeknit.placement.demand import GpuSite
from closeknit.placement.ledger import Ledger
from closeknit.placement.locality import is_local
from closeknit.placement.policy import Policy

Chooser = Callable[[Choice], list[str]]


def cpus_near(policy: Policy, gpu: Gpu) -> CpuSet:
    """Empty where every CPU is as near as any other."""
    cpus = CpuSet(policy.memory.cpus_near(gpu.numa_node))
    return cpus if cpus != policy.machine.cpus else CpuSet()


def sites_of(policy: Policy, stock: Stock) -> tuple[GpuSite, ...]:
    sick = {d.name for resource in stock.offered for d in resource.devices if not d.healthy}
    return tuple(
        GpuSite(card, cpus.bits, pool_of(gpu, stock.settings).shares)
        for card, gpu in stock.by_card.items()
        if card not in sick and (cpus := cpus_near(policy, gpu))
    )


def with_gpus(policy: Policy, workload: Workload, gpus: Iterable[Gpu]) -> Workload:
    """The workload as the runtime will show it, once it has these too."""
    new = {gpu.card: gpu for gpu in gpus if gpu.card and gpu.card not in workload.gpus}
    hints = (
        DeviceHint(HintKind.DEVICE, gpu.nodes[0], cpus)
        for gpu in new.values()
        if HintKind.DEVICE in workload.wishes.hint_kinds and (cpus := cpus_near(policy, gpu))
    )
    return replace(workload, gpus=(*workload.gpus, *new), hints=(*workload.hints, *hints))


def final_user(request: Request) -> Container:
    """Of those who will have these GPUs in turn, the one that needs the most CPU."""
    users = (request.container, *heirs(request.pod, request.container, request.resource))
    return max(reversed(users), key=lambda container: container.requests.get(CPU, 0))


def choose_gpus(
    ledger: Ledger, stock: Stock, workload: Workload | None, choice: Choice, choose: Chooser
) -> list[str]:
    """Locality narrows the choice, and `choose` decides among what is equally local.

    Without a workload, the GPUs with the most free CPUs near them are the most local.
    """
    anywhere = choose(choice)
    distinct = len(_gpus(stock, anywhere))
    for groups in _tiers(ledger.policy, stock, choice):
        picks = [(group, choose(_within(choice, group))) for group in groups]
        # Locality is no reason to give one GPU twice where the policy would not.
        picks = [
            (g, ids)
            for g, ids in picks
            if len(ids) == choice.size and len(_gpus(stock, ids)) >= distinct
        ]
        if len(picks) == 1:
            return picks[0][1]
        if picks:
            scores = [
                (*_score(ledger, workload, _gpus(stock, ids)), _whole_cards(stock, group))
                for group, ids in picks
            ]
            best = [pick for pick, score in zip(picks, scores, strict=True) if score == min(scores)]
            # Of equally good groups, the one in which the policy would start.
            equals = _within(choice, set().union(*(group for group, _ in best)))
            first = choose(Choice(equals.available, (), 1))
            return next((ids for group, ids in best if group.intersection(first)), best[0][1])
    return anywhere


def _gpus(stock: Stock, ids: Sequence[str]) -> list[Gpu]:
    return list({gpu.key: gpu for id_ in ids if (gpu := stock.gpu_of(id_))}.values())


def _whole_cards(stock: Stock, group: set[str]) -> int:
    """Unshared cards are all one to `balanced` and `packed`, so the smallest group goes first.

    That leaves cards side by side for a container that needs several.
    """
    gpus = _gpus(stock, list(group))
    return sum(pool_of(gpu, stock.settings).shares == 1 for gpu in gpus)


def _within(choice: Choice, group: set[str]) -> Choice:
    return replace(choice, available=[id_ for id_ in choice.available if id_ in group])


def _tiers(policy: Policy, stock: Stock, choice: Choice) -> Iterator[list[set[str]]]:
    """The available IDs by NUMA node, then by socket."""
    by_node: dict[int | None, set[str]] = defaultdict(set)
    for device_id in choice.available:
        if gpu := stock.gpu_of(device_id):
            by_node[gpu.numa_node].add(device_id)
    by_socket: dict[int | None, set[str]] = defaultdict(set)
    for node, ids in by_node.items():
        near = policy.memory.cpus_near(node)
        by_socket[next((p.id for p in policy.machine.packages if p.cpus.bits & near), None)] |= ids
    for groups in (by_node, by_socket):
        yield [ids for ids in groups.values() if ids.issuperset(choice.must_include)]


def _score(ledger: Ledger, workload: Workload | None, gpus: list[Gpu]) -> tuple[int, ...]:
    """Lower is better. It is the real decision, tried and thrown away."""
    policy = ledger.policy
    near = CpuSet.union(cpus_near(policy, gpu) or policy.machine.cpus for gpu in gpus).bits
    if workload is None:
        return (-(near & ledger.free).bit_count(),)
    try:
        after = decide.admit(ledger, with_gpus(policy, workload, gpus))
    except NotPlacedError:
        return (2,)
    placed = after.placed[workload.id]
    if not is_local(after, placed):
        return 1, -(near & ledger.free).bit_count()
    uprooted = sum(
        is_local(ledger, before) and not is_local(after, after.placed[id_])
        for id_, before in ledger.placed.items()
        if before.workload.hints and after.placed.get(id_, before) is not before
    )
    return (
        0,
        any(map(is_about_class, placed.placement.unmet)),
        uprooted,
        len(placed.placement.unmet),
    )
