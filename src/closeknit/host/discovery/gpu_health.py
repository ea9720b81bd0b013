"""Reads the signs of a GPU's health from sysfs."""

import re
from collections.abc import Iterator
from contextlib import suppress

from closeknit.host.discovery import sysfs
from closeknit.host.discovery.gpus import Place
from closeknit.host.root import Root
from closeknit.model.files import Files
from closeknit.model.gpu_health import DriverState, Part, Probe, Temperature

_INPUT = re.compile(r"(temp[0-9]+)_input")
_HEADER_BYTES = 16  # more than the IDs, which are all ones on any VF


def read_driver_state(root: Root, files: Files, place: Place) -> DriverState:
    """None of these files reaches the GPU, so they are quick and leave it asleep."""
    card, power = f"{sysfs.DRM_DIR}/{place.card}", f"{place.folder}/power"
    may_sleep = files.text(f"{power}/control") == "auto"
    delay = sysfs.number(files, f"{power}/autosuspend_delay_ms") if may_sleep else None
    return DriverState(
        present=files.resolve(f"{place.folder}/vendor") is not None,
        # Only root may read it, but that it exists says enough.
        survivability=files.resolve(f"{place.folder}/survivability_mode") is not None,
        memory_health=files.text(f"{card}/device_memory_health") or None,
        asleep=files.text(f"{power}/runtime_status") in ("suspended", "suspending"),
        sleeps_after=None if delay is None else delay / 1000,
        binding=_inode(root, card),
    )


def probe(root: Root, place: Place) -> Probe:
    on_bus = _is_on_bus(root, place)
    return Probe(on_bus, () if on_bus is False else tuple(_temperatures(root.look(), place)))


def _inode(root: Root, path: str) -> int | None:
    with suppress(OSError):
        if located := root.locate(path):
            return located.stat().st_ino
    return None


def _is_on_bus(root: Root, place: Place) -> bool | None:
    """Not through Files, which would read all 4 KiB of config space, a bus cycle for each word."""
    if (path := root.locate(f"{place.folder}/config")) is None:
        return None
    try:
        with path.open("rb", buffering=0) as config:
            header = config.read(_HEADER_BYTES)
    except OSError:
        return None
    return header != b"\xff" * _HEADER_BYTES


def _temperatures(files: Files, place: Place) -> Iterator[Temperature]:
    for monitor in files.names(f"{place.folder}/hwmon"):
        folder = f"{place.folder}/hwmon/{monitor}"
        for match in filter(None, map(_INPUT.fullmatch, files.names(folder))):
            if (millidegrees := sysfs.number(files, f"{folder}/{match[0]}")) is not None:
                # i915 has one sensor, the package's, and gives it no label.
                label = files.text(f"{folder}/{match[1]}_label") or "pkg"
                yield Temperature(label, _part(label), millidegrees / 1000)


def _part(label: str) -> Part:
    if label.startswith("vram"):
        return Part.MEMORY
    return Part.GPU if label == "pkg" else Part.OTHER
