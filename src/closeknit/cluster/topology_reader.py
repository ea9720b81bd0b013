"""Fetches the nodes' published reports once, for a command."""

from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus

from msgspec import Raw, Struct, field

from closeknit.cluster.client import Cluster
from closeknit.cluster.errors import Access, ClusterError
from closeknit.formats.reports.resource_topology import API, RESOURCE
from closeknit.model.errors import InputError

_PAGE = "250"


class _Metadata(Struct):
    name: str = ""
    annotations: dict[str, str] = field(default_factory=dict)
    next_page: str = field(name="continue", default="")


class _Object(Struct):
    metadata: _Metadata
    items: "list[_Object] | None" = None


async def annotations_of(cluster: Cluster, node: str) -> Mapping[str, str]:
    """Empty if the node has no object. Raises InputError if there is no such node."""
    try:
        found = await cluster.call(Access("get", RESOURCE, node, api=API), _Object)
        return found.metadata.annotations
    except ClusterError as error:
        _allow(error, HTTPStatus.NOT_FOUND)
    try:
        await cluster.call(Access("get", "nodes", node), Raw)
    except ClusterError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            cure = "See `kubectl get nodes`"
            raise InputError("--node", f"the cluster has no node {node!r}", cure) from error
        _allow(error, HTTPStatus.FORBIDDEN)
    return {}


async def annotations_of_all(cluster: Cluster) -> dict[str, Mapping[str, str]]:
    """By node. Without the right to list nodes, those with no object are left out."""
    found: dict[str, Mapping[str, str]] = {}
    try:
        async for one in _list(cluster, Access("list", RESOURCE, api=API)):
            found[one.name] = one.annotations
    except ClusterError as error:
        _allow(error, HTTPStatus.NOT_FOUND)
    try:
        nodes = _list(cluster, Access("list", "nodes"))
        return {one.name: found.get(one.name, {}) async for one in nodes}
    except ClusterError as error:
        _allow(error, HTTPStatus.FORBIDDEN)
    return found


async def _list(cluster: Cluster, access: Access) -> AsyncIterator[_Metadata]:
    query = {"limit": _PAGE}
    while True:
        page = await cluster.call(access, _Object, query=query)
        for item in page.items or ():
            yield item.metadata
        if not page.metadata.next_page:
            return
        query["continue"] = page.metadata.next_page


def _allow(error: ClusterError, status: int) -> None:
    if error.status != status:
        raise error
