"""Formats resource amounts and NUMA nodes for use in sentences."""

from collections.abc import Iterable, Mapping, Sequence

from closeknit.model import wording
from closeknit.model.idset import NodeSet
from closeknit.model.pod import CPU, HUGE_PAGES, MEMORY, MILLI, is_memory

_MOST_NODES_NAMED = 4


def free_figure(resource: str, amount: int) -> str:
    return wording.size_free(amount) if is_memory(resource) else str(amount)


def only(count: int) -> str:
    return f"only {count}" if count else "none"


def figures(resource: str, needed: int, free: Sequence[int]) -> list[str]:
    """Return what is needed and then each free amount, so that they compare as the real ones do."""
    if not is_memory(resource):
        return [str(amount) for amount in (needed, *free)]
    need = wording.size_needed(needed)
    # Rounding hides at most a tenth of the unit, so only an amount just above could seem too small.
    is_close = [needed <= one and _seems_less(wording.size_free(one), need) for one in free]
    shown = (wording.size_free(one) for one in free)
    return [need, *(need if close else text for close, text in zip(is_close, shown, strict=True))]


def _seems_less(one: str, other: str) -> bool:
    (number, unit), (other_number, other_unit) = one.split(), other.split()
    return unit == other_unit and float(number) < float(other_number)


def millicores(amount: int) -> str:
    return f"{amount / MILLI:.3f}".rstrip("0").rstrip(".") + " CPU" + "s" * (amount != MILLI)


def amount_of(resource: str, amount: int) -> str:
    if resource == CPU:
        return wording.count(amount, "CPU")
    if resource == MEMORY:
        return f"{wording.size_needed(amount)} of memory"
    if is_memory(resource):
        return f"{wording.size_needed(amount)} of {resource.removeprefix(HUGE_PAGES)} huge pages"
    return f"{wording.count(amount, 'GPU' if 'gpu' in resource.lower() else 'device')} ({resource})"


def amounts_of(amounts: Mapping[str, int]) -> str:
    return wording.listing(amount_of(resource, amount) for resource, amount in amounts.items())


def nodes(ids: NodeSet) -> str:
    if len(ids) > _MOST_NODES_NAMED:
        return f"nodes {ids}"
    return f"node {ids}" if len(ids) == 1 else f"nodes {wording.listing(ids)}"


def by_node(resource: str, amounts: Mapping[int, int]) -> str:
    """Return a phrase such as `2 on node 0 and 1 on node 1`."""
    some = {node: amount for node, amount in sorted(amounts.items()) if amount}
    if len(some) > _MOST_NODES_NAMED:
        return f"at most {free_figure(resource, max(some.values()))} on any one node"
    return wording.listing(f"{free_figure(resource, n)} on node {node}" for node, n in some.items())


def some_of(items: Iterable[str], most: int = 4) -> str:
    items = list(items)
    return wording.listing(items if len(items) <= most else [*items[: most - 1], "others"])
