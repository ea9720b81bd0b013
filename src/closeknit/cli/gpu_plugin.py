"""`closeknit gpu-plugin`, also installed as `intel_gpu_device_plugin`."""

import logging
import re
from collections.abc import Mapping
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from closeknit import __version__
from closeknit.cli.go_flags import KLOG_FLAGS, Flag, GoCommand, start_klog
from closeknit.gpu.settings import MAX_SHARES, ByPath, GpuSettings, Monitoring, Policy
from closeknit.host.root import Root, open_root
from closeknit.model import node_paths, wording
from closeknit.model.errors import InputError
from closeknit.services.daemon import run_daemon
from closeknit.services.gpu_plugin import PluginPaths, serve_gpus

log = logging.getLogger(__name__)

Option = TypeVar("Option", bound=StrEnum)
Flags = Mapping[str, Any]

_NOT_YET = "Not supported yet."
_UNSUPPORTED = (
    Flag("resource-manager", False, _NOT_YET),
    Flag("health-management", False, _NOT_YET),
    Flag("xpumd-endpoint", "", _NOT_YET),
    Flag("temp-limit", 100, _NOT_YET),
    Flag("gpu-temp-limit", 100, _NOT_YET),
    Flag("memory-temp-limit", 100, _NOT_YET),
    Flag("wsl", False, _NOT_YET),
)
FLAGS = (
    Flag("shared-dev-num", 1, "How many containers may share one GPU."),
    Flag("allocation-policy", "none", "Which GPU a container gets: none, balanced or packed."),
    Flag("enable-monitoring", False, "Also offer a resource that gives one pod every GPU."),
    Flag("monitoring-mode", "single", "One such resource (single), or one a driver (split)."),
    Flag("allow-ids", "", "Offer only these PCI device IDs, such as 0x56a0,0xe20b."),
    Flag("deny-ids", "", "Offer all but these PCI device IDs."),
    Flag("bypath", "single", "Links in /dev/dri/by-path to mount: single, all or none."),
    Flag("prefix", "", "Put in front of /sys and /dev, in the paths handed out too."),
    Flag("root", "", "The node: a folder, a snapshot or sample:NAME. Paths handed out stay."),
    Flag(
        "device-plugin-dir", "", f"The kubelet's sockets. [default: {node_paths.DEVICE_PLUGIN_DIR}]"
    ),
    Flag("cdi-dir", None, f"CDI specs; empty for none. [default: {node_paths.CDI_DIR}, if there]"),
    Flag("state-dir", "", "Remembers card numbers. [default: closeknit in -device-plugin-dir]"),
    Flag("debug", False, "The same as -v=4."),
    *_UNSUPPORTED,
    *KLOG_FLAGS,
)


@click.command("gpu-plugin", cls=GoCommand, flags=FLAGS)
def command(flags: Flags, rest: list[str]) -> None:
    """Offer the node's Intel GPUs to the kubelet, with the flags of Intel's plugin."""
    start_klog(flags, rest)
    settings, root = _settings(flags), _root(flags)
    paths = _paths(flags, root)
    log.info("closeknit %s GPU plugin, allocation policy %s", __version__, settings.policy)
    run_daemon({"The GPU plugin": partial(serve_gpus, root, settings, paths)})


def _settings(flags: Flags) -> GpuSettings:
    for flag in _UNSUPPORTED:
        if flags[flag.name] != flag.default:
            problem = "is not supported by this version of closeknit"
            raise InputError(f"-{flag.name}", problem, "Remove the flag")
    if not 1 <= flags["shared-dev-num"] <= MAX_SHARES:
        problem = f"{flags['shared-dev-num']} is out of range"
        raise InputError("-shared-dev-num", problem, f"Give a number from 1 to {MAX_SHARES}")
    if flags["allow-ids"] and flags["deny-ids"]:
        raise InputError("-allow-ids", "cannot be combined with -deny-ids", "Use one of the two")
    monitoring = _one_of(Monitoring, "monitoring-mode", flags)
    try:
        by_path = _one_of(ByPath, "bypath", flags)
    except InputError as error:  # Intel's plugin starts all the same
        log.warning("%s Going on with single.", error)
        by_path = ByPath.SINGLE
    return GpuSettings(
        shares=flags["shared-dev-num"],
        policy=_one_of(Policy, "allocation-policy", flags),
        monitoring=monitoring if flags["enable-monitoring"] else None,
        by_path=by_path,
        allowed_ids=_device_ids("allow-ids", flags),
        denied_ids=_device_ids("deny-ids", flags),
        path_prefix=flags["prefix"].rstrip("/"),
    )


def _one_of(options: type[Option], name: str, flags: Flags) -> Option:
    try:
        return options(flags[name])
    except ValueError:
        cure = f"Choose {wording.listing(options, 'or')}"
        raise InputError(f"-{name}", f"{flags[name]!r} is unknown", cure) from None


def _device_ids(name: str, flags: Flags) -> frozenset[int]:
    items = [item.strip() for item in flags[name].split(",")] if flags[name] else []
    for item in items:
        if not re.fullmatch(r"0x[0-9a-f]{4}", item):
            cure = "Write 0x and four lower-case hex digits, such as 0x56a0,0xe20b"
            raise InputError(f"-{name}", f"{item!r} is not a PCI device ID", cure)
    return frozenset(int(item, 16) for item in items)


def _root(flags: Flags) -> Root:
    if flags["root"] and flags["prefix"]:
        raise InputError("-root", "cannot be combined with -prefix", "Use one of the two")
    if flags["root"]:
        return open_root(flags["root"])
    # A prefix may be filled later, by another container.
    return Root("/", moved={part: Path(flags["prefix"] + part) for part in ("/sys", "/dev")})


def _paths(flags: Flags, root: Root) -> PluginPaths:
    given = flags["device-plugin-dir"]
    kubelet = Path(given) if given else root.locate(node_paths.DEVICE_PLUGIN_DIR)
    if kubelet is None:
        problem = f"{root.name} has no kubelet to register with"
        raise InputError("-root", problem, "Name a kubelet's folder with -device-plugin-dir")
    cdi = flags["cdi-dir"]
    return PluginPaths(
        kubelet=kubelet,
        state=Path(flags["state-dir"] or kubelet / "closeknit"),  # the kubelet spares folders
        cdi=root.locate(node_paths.CDI_DIR) if cdi is None else Path(cdi) if cdi else None,
        create_cdi=bool(cdi),
    )
