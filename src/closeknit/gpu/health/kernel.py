"""Reads a GPU's health from the kernel: sysfs attributes, an ioctl and uevents."""

import asyncio
import errno
import logging
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from closeknit.daemon import uevents
from closeknit.gpu.health.findings import DriverState, Part, Probe, Temperature, Uevent
from closeknit.host.discovery import sysfs
from closeknit.host.discovery.gpus import Place
from closeknit.host.root import Root
from closeknit.model.files import Files

log = logging.getLogger(__name__)

_INPUT = re.compile(r"(temp[0-9]+)_input")
_HEADER_BYTES = 16  # more than the IDs, which are all ones on any VF

_DRM_VERSION = 0xC0406400
_I915_THROTTLE = 0x6458  # waits for the caller's own work, of which there is none
_REQUEST_BYTES = 64  # all zero, so that the driver has nowhere to copy to
_DRM_MAJOR = 226
# A request that does nothing on a healthy GPU, and the error that it gives on a wedged GPU.
_WEDGE_TESTS = {"i915": (_I915_THROTTLE, errno.EIO), "xe": (_DRM_VERSION, errno.ECANCELED)}

_SUBSYSTEMS = ("drm", "pci")
_RETRY_SECONDS = 60.0


def read_driver_state(root: Root, files: Files, place: Place) -> DriverState:
    """Read only the files that do not reach the GPU, so this is quick and does not wake it."""
    card, power = f"{sysfs.DRM_DIR}/{place.card}", f"{place.directory}/power"
    may_sleep = files.text(f"{power}/control") == "auto"
    delay = sysfs.number(files, f"{power}/autosuspend_delay_ms") if may_sleep else None
    return DriverState(
        present=files.resolve(f"{place.directory}/vendor") is not None,
        # Only root may read it, but its presence is enough.
        survivability=files.resolve(f"{place.directory}/survivability_mode") is not None,
        memory_health=files.text(f"{card}/device_memory_health") or None,
        asleep=files.text(f"{power}/runtime_status") in ("suspended", "suspending"),
        sleeps_after=None if delay is None else delay / 1000,
        binding=_inode(root, card),
    )


def probe(root: Root, place: Place) -> Probe:
    on_bus = _is_on_bus(root, place)
    return Probe(on_bus, () if on_bus is False else tuple(_temperatures(root.files(), place)))


def _inode(root: Root, path: str) -> int | None:
    with suppress(OSError):
        if located := root.locate_as_text(path):
            return os.stat(located).st_ino
    return None


def _is_on_bus(root: Root, place: Place) -> bool | None:
    """Read the start of config space. Files would read all 4 KiB, at a bus cycle for each word."""
    if (path := root.locate_as_text(f"{place.directory}/config")) is None:
        return None
    try:
        with open(path, "rb", buffering=0) as config:
            header = config.read(_HEADER_BYTES)
    except OSError:
        return None
    return header != b"\xff" * _HEADER_BYTES


def _temperatures(files: Files, place: Place) -> Iterator[Temperature]:
    for monitor in files.names(f"{place.directory}/hwmon"):
        directory = f"{place.directory}/hwmon/{monitor}"
        for match in filter(None, map(_INPUT.fullmatch, files.names(directory))):
            if (millidegrees := sysfs.number(files, f"{directory}/{match[0]}")) is not None:
                # i915 has one sensor, the package's, and gives it no label.
                label = files.text(f"{directory}/{match[1]}_label") or "pkg"
                yield Temperature(label, _part(label), millidegrees / 1000)


def _part(label: str) -> Part:
    if label.startswith("vram"):
        return Part.MEMORY
    return Part.GPU if label == "pkg" else Part.OTHER


def can_ask(node: str, driver: str | None) -> bool:
    """Return whether `node` is a real DRM node that we may open, of a driver that can tell."""
    with suppress(OSError):
        facts = os.stat(node)
        is_drm = stat.S_ISCHR(facts.st_mode) and os.major(facts.st_rdev) == _DRM_MAJOR
        return driver in _WEDGE_TESTS and is_drm and os.access(node, os.R_OK)
    return False


def is_wedged(node: str, driver: str | None) -> bool | None:
    """Ask the driver, which wakes the GPU. Return None if it cannot be asked."""
    import fcntl  # a laptop that opens a snapshot may lack it

    if not (driver and can_ask(node, driver)):
        return None
    request, refusal = _WEDGE_TESTS[driver]
    try:
        descriptor = os.open(node, os.O_RDONLY)
    except OSError:
        return None
    try:
        fcntl.ioctl(descriptor, request, bytes(_REQUEST_BYTES))
    except OSError as error:
        return True if error.errno == refusal else None
    finally:
        os.close(descriptor)
    return False


async def follow(on_event: Callable[[Uevent], None], on_loss: Callable[[], None]) -> None:
    """Pass on each drm and pci event, for ever. `on_loss` says that events were dropped."""

    def pass_on(fields: Mapping[str, str]) -> None:
        if event := _parse(fields):
            on_event(event)

    while True:
        try:
            await uevents.listen(pass_on, on_loss)
        except OSError as error:
            log.warning(
                "No uevents (%s), so a wedged GPU will go unnoticed. The other health checks "
                "work. Allow the plugin a NETLINK_KOBJECT_UEVENT socket.",
                error.strerror,
                extra={"topic": "uevents"},
            )
        await asyncio.sleep(_RETRY_SECONDS)


def _parse(fields: Mapping[str, str]) -> Uevent | None:
    if (subsystem := fields.get("SUBSYSTEM", "")) not in _SUBSYSTEMS:
        return None
    action, path = fields.get("ACTION", ""), fields.get("DEVPATH", "")
    return Uevent(subsystem, action, path, fields.get("WEDGED"))
