"""Cards, pods, and a kubelet's part in admitting them, as plain values."""

from closeknit.formats.annotations.gpu_orders import make_request
from closeknit.gpu.fractions.booking import book, environment
from closeknit.gpu.fractions.choosing import choose, follow_orders
from closeknit.gpu.resources import build_resources
from closeknit.gpu.settings import GpuSettings
from closeknit.gpu.stock import Stock
from closeknit.gpu.verdicts import judge
from closeknit.model.devices import Choice
from closeknit.model.gpu import INTEL, Gpu, GpuKind
from closeknit.model.pod import Container, Pod, Role

I915, XE, GIB = "gpu.intel.com/i915", "gpu.intel.com/xe", 1 << 30


def address(number):
    return f"0000:{number + 1:02x}:00.0"


def card(number, tiles=2, gib=16, **fields):
    usual = {"address": address(number), "driver": "i915", "kind": GpuKind.DISCRETE}
    return Gpu(
        vendor=INTEL,
        card=f"card{number}",
        render=f"renderD{128 + number}",
        nodes=(f"/dev/dri/card{number}", f"/dev/dri/renderD{128 + number}"),
        tiles=tiles,
        memory_bytes=gib and gib * GIB,
        **usual | fields,
    )


def container(name="main", gpus=1, millicores=0, gib=0, tiles=0, xe=0, **fields):
    amounts = {"i915": gpus, "xe": xe, "millicores": millicores, "memory.max": gib * GIB}
    limits = {f"gpu.intel.com/{key}": n for key, n in (amounts | {"tiles": tiles}).items() if n}
    return Container(name=name, limits=limits, **fields)


def pod(name, *containers, annotations=None, **fields):
    fields = {"uid": f"uid-{name}", "annotations": annotations or {}} | fields
    return Pod(name=name, containers=containers, **fields)


def gas(cards, tiles=""):
    return {"gas-container-cards": cards, "gas-container-tiles": tiles}


def stock_of(*gpus, **options):
    settings = GpuSettings(**{"shares": 20, "fractions": True} | options)
    return Stock(settings, build_resources(judge(gpus, settings), settings, None), gpus)


class Node:
    def __init__(self, *gpus, **options):
        self.stock, self.claims, self.env = stock_of(*gpus, **options), [], {}

    def admit(self, pod):
        """Return its claims. A pod that is refused leaves none."""
        own, reusable = [], {I915: [], XE: []}
        for one in pod.containers:
            for resource in (name for name in (I915, XE) if name in one.limits):
                request, claims = make_request(pod, one, resource), self.claims + own
                ids = self._choose(claims, request, reusable[resource])
                own.append(book(self.stock, claims, request, ids))
                hierarchy = next(iter(one.tile_hierarchy), None)
                self.env[one.name] = environment(self.stock, request, own[-1], hierarchy)
                others = [id_ for id_ in reusable[resource] if id_ not in ids]
                reusable[resource] = others + ids if one.role is Role.INIT else others
        self.claims += own
        return own

    def run(self, **amounts):
        (claim,) = self.admit(pod(f"p{len(self.claims)}", container(**amounts)))
        return claim

    def mask(self, name="main"):
        return self.env[name].get("ZE_AFFINITY_MASK")

    def _choose(self, claims, request, reusable):
        size = request.container.limits[request.resource]
        if len(reusable) >= size:  # the kubelet does not ask
            return reusable[:size]
        busy = {id_ for claim in claims for id_ in claim.ids}
        free = [id_ for id_ in self.stock.resources[request.resource].positions if id_ not in busy]
        question = self.stock, claims, request, Choice([*reusable, *free], reusable, size)
        preferred = follow_orders(*question) or choose(*question)
        return list(dict.fromkeys([*preferred, *reusable, *free]))[:size]


def cards(claim):
    return [id_.partition("-")[0] for id_ in claim.ids]


def tiles_of(claim):
    return [share.tiles for share in claim.shares]
