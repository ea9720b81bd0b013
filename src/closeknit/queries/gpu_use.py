"""Which GPUs a node would offer under some settings, and how much of them is in use already."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from closeknit.formats.stored import gpu_claims
from closeknit.gpu.labels import LabelSettings, bookable_memory
from closeknit.gpu.resources import build_resources
from closeknit.gpu.settings import NAMESPACE, GpuSettings
from closeknit.gpu.stock import Stock
from closeknit.gpu.verdicts import judge
from closeknit.host.root import Root
from closeknit.model import node_paths, wording
from closeknit.model.errors import InputError
from closeknit.model.gpu_claim import Claim, ClaimKey
from closeknit.model.machine import Machine
from closeknit.model.node_paths import KubeletPaths
from closeknit.model.workload import Placed
from closeknit.placement.decide import card_users
from closeknit.queries.kubelet_node import read_kubelet
from closeknit.services.kubelet_facts import KubeletFacts


class GpuUse(Struct, frozen=True):
    stock: Stock
    claims: tuple[Claim, ...] = ()
    # Shares by card that have no claim: claims are kept only with `resourceManager`.
    unclaimed: Mapping[str, int] = field(default_factory=dict)


def stock_of(machine: Machine, settings: GpuSettings | None, sizing: LabelSettings) -> Stock:
    if settings is None:
        return Stock(GpuSettings())
    verdicts = judge(machine.gpus, settings)
    offered = [verdict.gpu for verdict in verdicts if verdict.offered]
    return Stock(
        settings, build_resources(verdicts, settings, None), bookable_memory(offered, sizing)
    )


def read_gpu_use(root: Root, stock: Stock, residents: Iterable[Placed], notes: list[str]) -> GpuUse:
    """The kubelet has the last word. Without its files, closeknit's own state is believed."""
    if not stock.resources:
        return GpuUse(stock)
    claims, kubelet = _read_claims(root), _read_kubelet(root, notes)
    if kubelet:
        stock = _with_health(stock, _healthy_ids(kubelet), notes)
    if kubelet and kubelet.state.registered is not None:
        return _as_the_kubelet_has_it(stock, claims, kubelet)
    claimed = {(claim.key.pod_uid, claim.key.container) for claim in claims}
    others = (p for p in residents if (p.workload.pod_uid, p.workload.name) not in claimed)
    return GpuUse(stock, claims, card_users(others, set(stock.by_card)))


def _read_claims(root: Root) -> tuple[Claim, ...]:
    content = root.look().read(path := f"{node_paths.GPU_STATE_DIR}/{gpu_claims.NAME}")
    return tuple(gpu_claims.decode(content, f"{root.name.rstrip('/')}{path}")) if content else ()


def _read_kubelet(root: Root, notes: list[str]) -> KubeletFacts | None:
    try:
        return read_kubelet(root, KubeletPaths())[0]
    except InputError as error:
        notes.append(
            f"{error.where}: {error.problem}. "
            "So every GPU is taken to be healthy, and may be less free than it seems."
        )
        return None


def _healthy_ids(kubelet: KubeletFacts) -> dict[str, Collection[str]]:
    known = (kubelet.devices or {}).items()
    return {
        **(kubelet.state.registered or {}),
        **{name: [one.id for one in devices if one.healthy] for name, devices in known},
    }


def _with_health(stock: Stock, healthy: Mapping[str, Collection[str]], notes: list[str]) -> Stock:
    """A resource that the kubelet has never heard of is one that these settings would bring."""
    well = {gpu.card for name in healthy for gpu in map(stock.gpu_of, healthy[name]) if gpu}
    sick = [
        device.name
        for name, resource in stock.resources.items()
        for device in resource.devices
        if name in healthy and device.name not in well
    ]
    if not sick:
        return stock
    notes.append(
        f"Left out, since the kubelet has no healthy share there: {wording.listing(sick)}."
    )
    offered = (
        replace(one, devices=tuple(replace(d, healthy=d.name not in sick) for d in one.devices))
        for one in stock.offered
    )
    return replace(stock, offered=tuple(offered))


def _as_the_kubelet_has_it(stock: Stock, claims: Iterable[Claim], kubelet: KubeletFacts) -> GpuUse:
    held = {
        ClaimKey(*owner, resource): ids
        for owner, resources in kubelet.state.assignments.devices.items()
        for resource, ids in resources.items()
        if resource in stock.resources or resource.startswith(f"{NAMESPACE}/")
    }
    claims = tuple(claim for claim in claims if held.get(claim.key) == frozenset(claim.ids))
    others = set[str]().union(*held.values()).difference(*(claim.ids for claim in claims))
    cards = (gpu.card for gpu in map(stock.gpu_of, others) if gpu and gpu.card)
    return GpuUse(stock, claims, Counter(cards))
