"""Answers the kubelet for a known container: chooses its cards, books them, sets its mask."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from closeknit.cluster.errors import ClusterError
from closeknit.gpu.fractions.booking import book, environment
from closeknit.gpu.fractions.choosing import choose, follow_orders
from closeknit.gpu.fractions.masks import HIERARCHY
from closeknit.gpu.stock import Request, Stock
from closeknit.model.devices import Choice
from closeknit.model.gpu_claim import Claim
from closeknit.services.cluster_link import ClusterLink
from closeknit.services.gpu.bookkeeper import Bookkeeper
from closeknit.services.gpu.finder import Finder, NotFoundError

log = logging.getLogger(__name__)

_SAME_ADMISSION_SECONDS = 1.0  # Allocate follows GetPreferredAllocation at once
_LOOKUP_SECONDS = 2.0


class Broker:
    def __init__(
        self,
        stock: Callable[[], Stock],
        link: ClusterLink,
        *,
        kubelet_folder: Path,
        state_folder: Path,
        pod_resources_socket: Path,
    ) -> None:
        self._stock, self._link = stock, link
        self.books = Bookkeeper(stock, lambda: link.pods, kubelet_folder, state_folder)
        self.books.on_claim = self._report
        self._finder = Finder(link, self.books, pod_resources_socket)
        self._last: tuple[str, int, float, Request | None] | None = None
        link.watch_pods()

    async def request_for_choice(self, resource: str, size: int) -> Request | None:
        request = await self._find(resource, size)
        self._last = resource, size, asyncio.get_running_loop().time(), request
        return request

    async def request_for_grant(self, resource: str, size: int) -> Request | None:
        """The kubelet skips the first call when it has no choice to make."""
        last, self._last = self._last, None
        now = asyncio.get_running_loop().time()
        if last and last[:2] == (resource, size) and now - last[2] < _SAME_ADMISSION_SECONDS:
            return last[3]
        return await self._find(resource, size)

    async def _find(self, resource: str, size: int) -> Request | None:
        try:
            request = await self._finder.find(resource, size)
        except NotFoundError as error:
            message = "Cannot tell which pod asks for %d of %s: %s. The policy alone chooses."
            log.warning(message, size, resource, error)
            return None
        still_offered = resource in self._stock().resources
        return request if still_offered else None

    def ordered(self, request: Request, choice: Choice) -> list[str] | None:
        return follow_orders(self._stock(), list(self.books.claims.values()), request, choice)

    def chooser(self, request: Request) -> Callable[[Choice], list[str]]:
        return partial(choose, self._stock(), list(self.books.claims.values()), request)

    def refused(self, request: Request) -> None:
        self._finder.refused(request.pod.uid)

    async def grant(self, request: Request, ids: Sequence[str]) -> dict[str, str]:
        """Book it and return its variables, or raise NotGrantedError."""
        stock = self._stock()
        claim = book(stock, list(self.books.claims.values()), request, ids)
        if not environment(stock, request, claim, None):
            self.books.add(claim)
            return {}
        hierarchy, doubts = await self._hierarchy(request)
        self.books.add(replace(claim, unmet=(*claim.unmet, *doubts)))
        return environment(stock, request, claim, hierarchy)

    async def _hierarchy(self, request: Request) -> tuple[str | None, list[str]]:
        doubts: list[str] = []
        for source in request.container.tile_hierarchy:
            if isinstance(source, str):
                return source, doubts
            try:
                if source.kind != "ConfigMap":
                    raise PermissionError("closeknit reads no Secrets")
                async with asyncio.timeout(_LOOKUP_SECONDS):
                    value = await self._link.cluster.config_map_value(
                        request.pod.namespace, source.name, source.key
                    )
            except (ClusterError, OSError) as error:
                doubts.append(
                    f"Its mask is wrong if the {source.kind} {source.name} sets {HIERARCHY} to "
                    f"COMPOSITE ({str(error) or 'no answer in time'}). Set it in the pod."
                )
            else:
                if value is not None:
                    return value, doubts
        return None, doubts

    def _report(self, claim: Claim) -> None:
        if claim.unmet:
            namespace, _, name = claim.pod.partition("/")
            message = f"{claim.key.container}: {' '.join(claim.unmet)}"
            self._link.warn(namespace, name, claim.key.pod_uid, "WishNotMet", message)
