"""Keeps each GPU's health current, from the kernel's signals and from the sidecars."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from functools import partial
from math import inf
from pathlib import Path

from msgspec.structs import replace

from closeknit.daemon.supervision import Service, Slot
from closeknit.gpu.health import findings as health
from closeknit.gpu.health import kernel
from closeknit.gpu.health.findings import (
    DriverState,
    Findings,
    Probe,
    SidecarReport,
    Source,
    Uevent,
)
from closeknit.gpu.settings import HealthSettings
from closeknit.gpu.verdicts import title
from closeknit.host.discovery.gpus import Place, find_places
from closeknit.host.discovery.sysfs import DRI_DIR, PCI_DIR
from closeknit.host.root import Root
from closeknit.model.gpu import Gpu

log = logging.getLogger(__name__)

POLL_SECONDS = 5.0
_IDLE_POLL_SECONDS = 15.0  # with no temperatures to follow
_ASK_SECONDS = 30.0  # kernels before 6.15 send no event when a GPU wedges
_PROBE_SECONDS = 0.25  # a healthy GPU answers in a millisecond or two
_STUCK_SECONDS = 30.0


class _Watched:
    """One GPU, and what is known of it."""

    def __init__(self, gpu: Gpu, place: Place) -> None:
        self.gpu = gpu
        self.place = place
        self.findings: Findings = {}
        self.state: DriverState | None = None
        self.memory_bytes: int | None = None
        self.probe: futures.Future[Probe] | None = None  # at most one probe runs at a time
        self.probed_at = -inf
        self.asked_at = -inf  # whether it is wedged


class HealthMonitor:
    """Without settings, it reads no temperatures and asks no sidecar.

    `on_change` asks for a scan: health or memory has changed, or a device has come or gone.
    """

    def __init__(
        self, root: Root, settings: HealthSettings | None, on_change: Callable[[], None]
    ) -> None:
        self.unhealthy: Mapping[str, str] = {}  # the cause, by Gpu.key
        self.memory_bytes: Mapping[str, int] = {}  # as the sidecars report it, by Gpu.key
        self._root = root
        self._settings = settings
        self._on_change = on_change
        self._watched: dict[str, _Watched] = {}
        self._streamed: tuple[Sequence[SidecarReport], float] = (), -inf
        self._are_settings_new = False
        self._sidecars = Slot()
        self._sidecars.replace(self._sidecar_services())

    def reconfigure(self, settings: HealthSettings | None) -> None:
        """Judge the GPUs afresh at the next `watch`. A wedged GPU stays so: no event repeats."""
        if settings != self._settings:
            self._settings, self._are_settings_new, self._streamed = settings, True, ((), -inf)
            self._sidecars.replace(self._sidecar_services())

    def watch(self, gpus: Sequence[Gpu]) -> None:
        """Follow these GPUs from now on. New GPUs are checked before this returns."""
        previous, self._watched = self._watched, {}
        places: dict[str | None, Place] = {}
        fresh = []
        recheck, self._are_settings_new = self._are_settings_new, False
        for gpu in gpus:
            one = previous.get(gpu.key)
            if one and recheck:
                one.findings, one.memory_bytes = health.despite_settings(one.findings), None
            if one is None or recheck or _binding(one.gpu) != _binding(gpu):
                places = places or {p.address or p.card: p for p in find_places(self._root.files())}
                if (place := places.get(gpu.key)) is None:
                    # The GPU has gone since the scan, so it will be found to have no files.
                    place = Place(f"{PCI_DIR}/{gpu.key}", gpu.address, (), gpu.card)
                fresh.append(one := one or _Watched(gpu, place))
                one.place, one.probed_at, one.asked_at = place, -inf, -inf
            one.gpu, self._watched[gpu.key] = gpu, one
        if fresh:
            # This blocks the loop briefly, because the first list must not offer a hot GPU.
            futures.wait(self._read_drivers(fresh), _PROBE_SECONDS)
            self._collect_probes()
            self._apply(Source.XPUMD, *self._streamed)
        self._conclude()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(kernel.follow(self._on_uevent, self._on_change))
            tasks.create_task(self._sidecars.run())
            while True:
                await asyncio.sleep(POLL_SECONDS if self._settings else _IDLE_POLL_SECONDS)
                await self._poll()

    def _sidecar_services(self) -> dict[str, Service]:
        """Import them only here, since most nodes have neither sidecar."""
        services: dict[str, Service] = {}
        if self._settings and (socket := self._settings.level_zero_socket):
            from closeknit.gpu.health.level_zero import follow_health

            follow = partial(follow_health, Path(socket), self._addresses, self._on_level_zero)
            services["The client of Level Zero"] = follow
        if self._settings and (socket := self._settings.xpumd_socket):
            from closeknit.gpu.health import xpumd

            services["The client of xpumd"] = partial(xpumd.follow, Path(socket), self._on_xpumd)
        return services

    async def _poll(self) -> None:
        self._collect_probes()  # the probes that were slow last time
        if probes := [
            asyncio.wrap_future(one) for one in self._read_drivers(self._watched.values())
        ]:
            try:
                await asyncio.wait(probes, timeout=_PROBE_SECONDS)
            finally:
                for probe in probes:
                    probe.cancel()  # only our wait ends; its thread goes on
        self._collect_probes()
        self._announce()

    def _read_drivers(self, watched: Iterable[_Watched]) -> list[futures.Future[Probe]]:
        """Read what the drivers know, and return the probes that this has started."""
        files, now, started = self._root.files(), time.monotonic(), []
        for one in watched:
            state = kernel.read_driver_state(self._root, files, one.place)
            one.findings = health.after_driver_state(one.findings, state, one.state)
            one.state = state
            if one.gpu.sriov and one.gpu.sriov.parent in self._watched:
                continue  # the PF answers for its VFs
            if not one.probe and health.probe_is_due(one.findings, state, now - one.probed_at):
                started += self._probe(one, now)
        return started

    def _probe(self, one: _Watched, now: float) -> list[futures.Future[Probe]]:
        """Start a probe, unless it would have nothing to read."""
        node, gpu = None, one.gpu
        if gpu.render and (now - one.asked_at > _ASK_SECONDS or health.refuses_work(one.findings)):
            node = self._root.locate_as_text(f"{DRI_DIR}/{gpu.render}")
        if not (self._settings or (node and kernel.can_ask(node, gpu.driver))):
            return []
        one.probe = _start_probe(self._root, gpu, one.place, node, bool(self._settings))
        one.probed_at, one.asked_at = now, now if node else one.asked_at
        return [one.probe]

    def _collect_probes(self) -> None:
        now = time.monotonic()
        for key, one in self._watched.items():
            if one.probe and one.probe.done():
                probe, one.probe = one.probe, None
                one.findings = health.after_probe(one.findings, probe.result(), self._settings, now)
            elif one.probe and now - one.probed_at > _STUCK_SECONDS:
                message = "%s does not answer a read of its sensors. See the kernel's log."
                log.warning(message, title(one.gpu), extra={"topic": ("probe", key)})

    def _on_uevent(self, event: Uevent) -> None:
        for one in self._watched.values():
            if health.concerns(event, one.gpu):
                # Read first, or a rebind before this event would later pass for its fix.
                self._read_drivers([one])
                one.findings = health.after_uevent(one.findings, event)
        self._conclude()
        self._on_change()

    def _addresses(self) -> list[str]:
        gpus = (one.gpu for one in self._watched.values())
        return [gpu.address for gpu in gpus if gpu.address and gpu.card]

    def _on_level_zero(self, report: SidecarReport) -> None:
        self._apply(Source.LEVEL_ZERO, [report], time.monotonic())
        self._announce()

    def _on_xpumd(self, reports: Sequence[SidecarReport]) -> None:
        self._streamed = reports, time.monotonic()  # kept for a GPU that we have yet to see
        self._apply(Source.XPUMD, *self._streamed)
        self._announce()

    def _apply(self, source: Source, reports: Iterable[SidecarReport], at: float) -> None:
        for report in reports:
            if self._settings and (one := self._watched.get(report.address)):
                one.findings = health.after_report(one.findings, source, report, self._settings, at)
                one.memory_bytes = report.memory_bytes or one.memory_bytes

    def _announce(self) -> None:
        before = self.unhealthy, self.memory_bytes
        self._conclude()
        if (self.unhealthy, self.memory_bytes) != before:
            self._on_change()

    def _conclude(self) -> None:
        now, watched = time.monotonic(), self._watched
        lapsed = set()
        for key, one in watched.items():
            if (current := health.without_stale(one.findings, now)) != one.findings:
                one.findings = current
                lapsed.add(key)
        findings = {key: one.findings for key, one in watched.items()}
        before = self.unhealthy
        self.unhealthy = health.causes((one.gpu for one in watched.values()), findings)
        self.memory_bytes = {k: one.memory_bytes for k, one in watched.items() if one.memory_bytes}
        for key, one in watched.items():
            _log_change(one.gpu, before.get(key), self.unhealthy.get(key), key in lapsed)


def _binding(gpu: Gpu) -> object:
    return gpu.card, gpu.nodes, gpu.driver


def _start_probe(
    root: Root, gpu: Gpu, place: Place, node: str | None, with_sensors: bool
) -> futures.Future[Probe]:
    """Probe in a daemon thread: a read can hang, and a pool's thread would block our exit.

    With a render `node`, also ask the driver whether the GPU is wedged.
    """
    future: futures.Future[Probe] = futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            probe = kernel.probe(root, place) if with_sensors else Probe(None, ())
            if node:
                probe = replace(probe, wedged=kernel.is_wedged(node, gpu.driver))
            future.set_result(probe)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="gpu-probe", daemon=True).start()
    return future


def _log_change(gpu: Gpu, before: str | None, cause: str | None, lapsed: bool) -> None:
    if cause and cause != before:
        log.warning("%s is unhealthy: %s.", title(gpu), cause)
    elif before and not cause:
        how = "Nothing has confirmed this for too long" if lapsed else "This is over"
        log.info("%s is healthy again. %s: %s.", title(gpu), how, before)
