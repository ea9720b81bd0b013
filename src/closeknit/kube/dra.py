"""Reads the objects of Dynamic Resource Allocation. A cluster without their API has none."""

import re
from http import HTTPStatus
from typing import TypeVar

from msgspec import Struct, field

from closeknit.kube.client import CALL_SECONDS, Cluster, decode
from closeknit.kube.errors import Access, ignoring
from closeknit.kube.objects import Object
from closeknit.model.dra import (
    API,
    RULE_VERSIONS,
    ClaimSpec,
    DeviceClass,
    DeviceTaintRule,
    Node,
    ResourceClaim,
    ResourceSlice,
    Taint,
)

T = TypeVar("T")

SLICES = Access("list", "resourceslices", api=API)
CLASSES = Access("list", "deviceclasses", api=API)

_GATE = re.compile(rb'kubernetes_feature_enabled\{name="(\w+)".*\} ([01])')


class _TemplateSpec(Struct):
    spec: ClaimSpec


class _Template(Struct):
    spec: _TemplateSpec


class Version(Struct, frozen=True, rename="camel"):
    major: str
    minor: str  # some vendors add a plus
    emulation_minor: str = ""
    git_version: str = ""

    @property
    def release(self) -> tuple[int, ...]:
        parts = self.major, self.emulation_minor or self.minor
        return tuple(int("".join(filter(str.isdecimal, part)) or 0) for part in parts)


class _NodeStatus(Struct):
    allocatable: dict[str, str] = {}


class _NodeSpec(Struct):
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False


class _Node(Object):
    spec: _NodeSpec = field(default_factory=_NodeSpec)
    status: _NodeStatus = field(default_factory=_NodeStatus)


async def get_version(cluster: Cluster) -> Version:
    return await cluster.call(Access("get", "version", api=""), Version)


async def get_gates(cluster: Cluster) -> dict[str, bool]:
    """Return the API server's feature gates, which only its metrics show."""
    gates = {}

    def read(line: bytes) -> None:
        if match := _GATE.fullmatch(line):
            gates[match[1].decode()] = match[2] == b"1"

    await cluster.stream(Access("get", "metrics", api=""), {}, CALL_SECONDS, read)
    return gates


async def get_claim(cluster: Cluster, namespace: str, name: str) -> ResourceClaim | None:
    access = Access("get", "resourceclaims", name, namespace, API)
    with ignoring(HTTPStatus.NOT_FOUND):
        return await cluster.call(access, ResourceClaim)
    return None


async def get_template(cluster: Cluster, namespace: str, name: str) -> ClaimSpec | None:
    """Return the spec of the claims that are made from a ResourceClaimTemplate."""
    access = Access("get", "resourceclaimtemplates", name, namespace, API)
    with ignoring(HTTPStatus.NOT_FOUND):
        return (await cluster.call(access, _Template)).spec.spec
    return None


async def list_slices(cluster: Cluster) -> list[ResourceSlice]:
    """Old generations are among them."""
    return await _list(cluster, SLICES, ResourceSlice)


def slice_selectors(node: str = "", driver: str = "") -> dict[str, str]:
    fields = {"spec.nodeName": node, "spec.driver": driver}
    selector = ",".join(f"{name}={value}" for name, value in fields.items() if value)
    return {"fieldSelector": selector} if selector else {}


async def list_classes(cluster: Cluster) -> list[DeviceClass]:
    return await _list(cluster, CLASSES, DeviceClass)


async def list_claims(cluster: Cluster) -> list[ResourceClaim]:
    return await _list(cluster, Access("list", "resourceclaims", api=API), ResourceClaim)


async def list_taint_rules(cluster: Cluster) -> list[DeviceTaintRule]:
    """Each release serves them in another version, and only if they are switched on."""
    for version in RULE_VERSIONS:
        listing = Access("list", "devicetaintrules", api=f"resource.k8s.io/{version}")
        if rules := await _list(cluster, listing, DeviceTaintRule):
            return rules
    return []


async def list_nodes(cluster: Cluster, name: str | None) -> list[Node]:
    """List all nodes, or get one."""
    if name:
        found = [await cluster.call(Access("get", "nodes", name), _Node)]
    else:
        found = await _list(cluster, Access("list", "nodes"), _Node)
    return list(map(_node, found))


def _node(one: _Node) -> Node:
    who, spec = one.metadata, one.spec
    return Node(who.name, who.labels, one.status.allocatable, spec.taints, spec.unschedulable)


async def _list(cluster: Cluster, listing: Access, into: type[T]) -> list[T]:
    with ignoring(HTTPStatus.NOT_FOUND):
        return [decode(listing, one, into) async for one in cluster.list_all(listing, {})]
    return []
