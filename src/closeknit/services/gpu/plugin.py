"""Wires the GPU plugin's parts together."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from closeknit.gpu import allocation, resources
from closeknit.gpu.fractions.booking import check_distinct
from closeknit.gpu.labels import LabelSettings
from closeknit.gpu.pools import full_name, pool_named
from closeknit.gpu.settings import CDI_KIND, NAMESPACE, ByPath, GpuSettings
from closeknit.gpu.stock import Request, Stock
from closeknit.host.discovery import sysfs
from closeknit.host.handouts.cdi import CdiFolder
from closeknit.host.root import Root
from closeknit.model.devices import Choice, Grant, NotGrantedError, Resource
from closeknit.model.traffic import Traffic
from closeknit.services.daemon import Service
from closeknit.services.device_plugin import DeviceKind, serve_devices
from closeknit.services.gpu.paths import PluginPaths
from closeknit.services.gpu.scanner import Scanner, gpu_folders

if TYPE_CHECKING:
    from closeknit.services.cluster_link import ClusterLink
    from closeknit.services.gpu.broker import Broker


class Neighbour(Protocol):
    """Someone who knows where the CPUs are."""

    def choose(
        self,
        stock: Stock,
        request: Request | None,
        choice: Choice,
        choose: Callable[[Choice], list[str]],
    ) -> list[str]: ...

    def granted(self, stock: Stock, request: Request, ids: Sequence[str]) -> None: ...


class GpuPlugin:
    def __init__(
        self,
        root: Root,
        settings: GpuSettings,
        paths: PluginPaths,
        *,
        sizing: LabelSettings | None = None,
        link: "ClusterLink | None" = None,
        neighbour: Neighbour | None = None,
    ) -> None:
        """With `link`, it finds out which container each call is for."""
        self._root, self._paths, self._link, self._neighbour = root, paths, link, neighbour
        self._rescan = asyncio.Event()
        self.traffic = Traffic()
        self.health = None
        # The plain plugin does not pay for what it does not use.
        if settings.health:
            from closeknit.services.gpu.health import HealthMonitor

            self.health = HealthMonitor(root, settings.health, self._rescan.set)
        self.scanner = Scanner(root, settings, paths.state, self.health, sizing)
        self.broker: Broker | None = None
        if link:
            from closeknit.services.gpu import broker

            self.broker = broker.Broker(
                lambda: self.scanner.stock,
                link,
                kubelet_folder=paths.kubelet,
                state_folder=paths.state,
                pod_resources_socket=paths.pod_resources,
            )
            self.scanner.listeners.append(self.broker.books.look_again)

    def services(self) -> dict[str, Service]:
        kind = DeviceKind(
            namespace=NAMESPACE,
            scan=self.scanner.scan,
            rescan_on=gpu_folders(self._root),
            rescan=self._rescan,
            cdi=CdiFolder(self._paths.cdi, CDI_KIND, self._paths.create_cdi),
            prefer=self._prefer,
            after_allocate=self._grant,
            traffic=self.traffic,
        )
        services: dict[str, Service] = {
            "The GPU plugin": partial(serve_devices, kind, self._paths.kubelet)
        }
        if self.health:
            services["The GPUs' health check"] = self.health.run
        if self.broker:
            services["The GPUs' bookkeeper"] = self._keep_books
        return services

    async def _keep_books(self) -> None:
        assert self.broker
        assert self._link
        self._link.listeners.append(self.broker.books.look_again)
        try:
            await self.broker.books.run()
        finally:
            self._link.listeners.remove(self.broker.books.look_again)

    async def _prefer(self, resource: Resource, choice: Choice) -> Sequence[str]:
        name, broker = full_name(resource.name), self.broker
        pool = pool_named(name, self.scanner.stock.settings)
        choose: Callable[[Choice], list[str]] = partial(
            allocation.prefer, pool.policy, resource, distinct=pool.distinct
        )
        if name not in self.scanner.stock.resources:
            return choose(choice)
        request = await broker.request_for_choice(name, choice.size) if broker else None
        if broker and request:
            if ordered := broker.ordered(request, choice):
                return ordered
            choose = broker.chooser(request)
        if self._neighbour:
            return self._neighbour.choose(self.scanner.stock, request, choice, choose)
        return choose(choice)

    async def _grant(self, resource: Resource, ids: Sequence[str], grant: Grant) -> Grant:
        name, broker, stock = full_name(resource.name), self.broker, self.scanner.stock
        grant = resources.name_nodes_in_environment(resource, grant)
        if name not in stock.resources:
            return grant
        request = await broker.request_for_grant(name, len(ids)) if broker else None
        try:
            if pool_named(name, stock.settings).distinct:
                check_distinct(stock, ids, name)
            if broker and request:
                grant = replace(grant, env=grant.env | await broker.grant(request, ids))
        except NotGrantedError:
            if broker and request:
                broker.refused(request)
            raise
        if self._neighbour and request:
            self._neighbour.granted(stock, request, ids)
        if stock.settings.by_path is ByPath.LINKS:
            from closeknit.host.handouts.link_folders import link_folder

            gpus = filter(None, map(stock.gpu_of, ids))
            if folder := link_folder(self._paths.state, gpus):
                grant = replace(
                    grant, folders={sysfs.BY_PATH_DIR: str(self._paths.state_on_host / folder)}
                )
        return grant
