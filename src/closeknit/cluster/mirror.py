"""A watch on a collection of the whole cluster, which is too large to list in one answer."""

import asyncio
from collections.abc import Callable, Mapping
from http import HTTPStatus

from msgspec import Raw, Struct, field

from closeknit.cluster.client import Cluster
from closeknit.cluster.errors import Access, ClusterError
from closeknit.cluster.watch import Watch

_PAGE_SIZE = 500


class _Metadata(Struct, rename="camel"):
    resource_version: str = ""
    next_page: str = field(name="continue", default="")


class _Page(Struct):
    metadata: _Metadata
    items: list[Raw] | None = None


class Mirror(Watch):
    """Tells of each object under its key, and of each key that is gone, even after an outage."""

    def __init__(
        self,
        cluster: Cluster,
        listing: Access,
        selectors: Mapping[str, str],
        *,
        key_of: Callable[[Raw], str],
        put: Callable[[str, Raw], None],
        drop: Callable[[str], None],
    ) -> None:
        super().__init__(cluster, listing, selectors, lambda _: None, self._apply)
        self._key_of, self._put, self._drop = key_of, put, drop
        self.keys: set[str] = set()
        self.changes = 0
        self.first_listed = asyncio.Event()
        self.trouble: str | None = f"The API server has not listed the {listing.resource} yet."

    def _apply(self, content: Raw, gone: bool) -> None:
        if gone:
            self._forget(self._key_of(content))
        else:
            self._keep(content)

    def _keep(self, content: Raw) -> str:
        self.keys.add(key := self._key_of(content))
        self.changes += 1
        self._put(key, content)
        return key

    def _forget(self, key: str) -> None:
        self.keys.discard(key)
        self.changes += 1
        self._drop(key)

    async def _list(self) -> None:
        """Of the newest version, since an older one could lack a pod that we have just bound."""
        present: set[str] = set()
        query = self._selectors | {"limit": str(_PAGE_SIZE)}
        while True:
            page = await self._page(query)
            present.update(map(self._keep, page.items or ()))
            if not page.metadata.next_page:
                break
            query["continue"] = page.metadata.next_page
        for key in self.keys - present:
            self._forget(key)
        self._version, self.trouble = page.metadata.resource_version, None
        self.first_listed.set()

    async def _page(self, query: Mapping[str, str]) -> _Page:
        try:
            return await self._cluster.call(self._listing, _Page, query=query)
        except ClusterError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                cure = "Install its CustomResourceDefinition, which the chart has"
                error = ClusterError(error.cause, cure, error.status)
            self.trouble = self.trouble and str(error)
            raise error from None
