"""Turns whole snapshots of devices into endpoints that start, change and stop."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

from closeknit.kubelet.device_plugin.endpoint import Endpoint
from closeknit.kubelet.device_plugin.handlers import Handlers, Hooks
from closeknit.model.devices import Resource


class DevicePlugins:
    """One endpoint for each resource that has a device. They run in, and end with, `tasks`."""

    def __init__(
        self, tasks: asyncio.TaskGroup, folder: Path, namespace: str, hooks: Hooks
    ) -> None:
        self._tasks = tasks
        self._folder = folder
        self._namespace = namespace
        self._hooks = hooks
        self._running: dict[str, tuple[Endpoint, asyncio.Task[None]]] = {}

    async def publish(self, resources: Iterable[Resource]) -> None:
        wanted = {resource.name: resource for resource in resources if resource.devices}
        for name, resource in wanted.items():
            if name in self._running:
                self._running[name][0].handlers.update(resource)
            else:
                endpoint = Endpoint(self._folder, self._namespace, Handlers(resource, self._hooks))
                self._running[name] = endpoint, self._tasks.create_task(endpoint.run())
        for name in self._running.keys() - wanted.keys():
            endpoint, task = self._running.pop(name)
            await endpoint.withdraw()
            task.cancel()
            await asyncio.wait([task])

    def look_again(self) -> None:
        """Call when something in the kubelet's folder has changed."""
        for endpoint, _ in self._running.values():
            endpoint.look_again()
