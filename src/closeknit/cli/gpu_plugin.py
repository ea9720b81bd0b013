"""`closeknit gpu-plugin`, also installed as `intel_gpu_device_plugin`."""

import gc
import logging
import os
import re
from collections.abc import Mapping
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from msgspec.structs import replace

from closeknit import __version__
from closeknit.cli.options.daemon import DAEMON_STATUSES, LABEL_VARIABLES, label_settings
from closeknit.cli.options.go_flags import KLOG_FLAGS, Flag, GoCommand, start_klog
from closeknit.gpu.paths import PluginPaths, plugin_paths
from closeknit.gpu.settings import (
    MAX_SHARES,
    AllocationPolicy,
    ByPath,
    GpuSettings,
    HealthSettings,
    Monitoring,
)
from closeknit.host.root import Root
from closeknit.model import node_paths, wording
from closeknit.model.errors import InputError
from closeknit.model.node_paths import USUAL_POD_RESOURCES_SOCKET
from closeknit.samples.roots import open_root

if TYPE_CHECKING:
    from closeknit.agent.cluster_link import ClusterLink
    from closeknit.agent.gpu.plugin_file import PluginFile
    from closeknit.daemon.supervision import Service
    from closeknit.gpu.settings import LabelSettings

log = logging.getLogger(__name__)

Option = TypeVar("Option", bound=StrEnum)
Flags = Mapping[str, Any]

_LIMITS = (
    Flag("temp-limit", 100, "The highest healthy temperature of a card, in Celsius."),
    Flag("gpu-temp-limit", 100, "The same for its chip."),
    Flag("memory-temp-limit", 100, "The same for its memory."),
)
SETTING_FLAGS = (
    Flag("shared-dev-num", 1, f"How many containers may share one GPU, up to {MAX_SHARES}."),
    Flag("allocation-policy", "none", "Which GPU a container gets: none, balanced or packed."),
    Flag("enable-monitoring", False, "Also offer a resource that gives one pod every GPU."),
    Flag("monitoring-mode", "single", "One such resource (single), or one a driver (split)."),
    Flag("allow-ids", "", "Offer only these PCI device IDs, such as 0x56a0,0xe20b."),
    Flag("deny-ids", "", "Offer all but these PCI device IDs."),
    Flag("bypath", "single", "What of /dev/dri/by-path to mount: single, all, links or none."),
    Flag("resource-manager", False, "Book millicores, memory and tiles. Needs GPUs to be shared."),
    Flag("health-management", False, "Also withhold hot GPUs, and ask the Level Zero sidecar."),
    Flag("levelzero-socket", node_paths.LEVEL_ZERO_SOCKET, "For health, and for -wsl."),
    Flag("xpumd-endpoint", "", "The socket of xpumd, as a source of health."),
    *_LIMITS,
    Flag("wsl", False, "Offer /dev/dxg, as under WSL. Needs the Level Zero sidecar."),
)
_CONFLICTING_FLAGS = (
    ("allow-ids", "deny-ids"),
    ("health-management", "xpumd-endpoint"),
    ("wsl", "enable-monitoring"),
    ("wsl", "resource-manager"),
    ("wsl", "health-management"),
    ("wsl", "xpumd-endpoint"),
    *(("xpumd-endpoint", limit.name) for limit in _LIMITS),
)


def _given(flags: Flags) -> list[str]:
    return [flag.name for flag in SETTING_FLAGS if flags[flag.name] != flag.default]


def settings_from(flags: Flags) -> GpuSettings:
    if not 1 <= (shares := flags["shared-dev-num"]) <= MAX_SHARES:
        fix = f"Give a number from 1 to {MAX_SHARES}"
        raise InputError("-shared-dev-num", f"{shares} is out of range", fix)
    if flags["resource-manager"] and shares == 1:
        fix = "Set -shared-dev-num above 1"
        raise InputError("-resource-manager", "needs GPUs to be shared", fix)
    for one, other in _CONFLICTING_FLAGS:
        if {one, other} <= set(_given(flags)):
            raise InputError(f"-{one}", f"cannot be combined with -{other}", "Use one of the two")
    monitoring = _one_of(Monitoring, "monitoring-mode", flags)
    try:
        by_path = _one_of(ByPath, "bypath", flags)
    except InputError as error:  # Intel's plugin starts all the same
        log.warning("%s Going on with single.", error)
        by_path = ByPath.SINGLE
    return GpuSettings(
        shares=shares,
        policy=_one_of(AllocationPolicy, "allocation-policy", flags),
        monitoring=monitoring if flags["enable-monitoring"] else None,
        by_path=by_path,
        allowed_ids=_device_ids("allow-ids", flags),
        denied_ids=_device_ids("deny-ids", flags),
        fractions=flags["resource-manager"],
        health=_health(flags),
    )


def _health(flags: Flags) -> HealthSettings | None:
    if not (flags["health-management"] or flags["xpumd-endpoint"]):
        return None
    return HealthSettings(
        temp_limit=flags["temp-limit"],
        gpu_temp_limit=flags["gpu-temp-limit"],
        memory_temp_limit=flags["memory-temp-limit"],
        level_zero_socket=flags["levelzero-socket"] or None if flags["health-management"] else None,
        xpumd_socket=flags["xpumd-endpoint"] or None,
    )


def _one_of(options: type[Option], name: str, flags: Flags) -> Option:
    try:
        return options(flags[name])
    except ValueError:
        fix = f"Choose {wording.listing(options, 'or')}"
        raise InputError(f"-{name}", f"{flags[name]!r} is unknown", fix) from None


def _device_ids(name: str, flags: Flags) -> frozenset[int]:
    items = [item.strip() for item in flags[name].split(",")] if flags[name] else []
    for item in items:
        if not re.fullmatch(r"0x[0-9a-f]{4}", item):
            fix = "Write 0x and four lower-case hex digits, such as 0x56a0,0xe20b"
            raise InputError(f"-{name}", f"{item!r} is not a PCI device ID", fix)
    return frozenset(int(item, 16) for item in items)


FLAGS = (
    *SETTING_FLAGS,
    Flag("config", "", "A file whose gpu section replaces the flags above. It is reloaded."),
    Flag("prefix", "", "Put in front of /sys and /dev, in the paths handed out too."),
    Flag("root", "", "The node: a directory, a snapshot or sample:NAME. Default paths lie in it."),
    Flag(
        "device-plugin-dir", "", f"The kubelet's sockets. [default: {node_paths.DEVICE_PLUGIN_DIR}]"
    ),
    Flag("cdi-dir", None, f"CDI specs; empty for none. [default: {node_paths.CDI_DIR}, if there]"),
    Flag("state-dir", "", "The plugin's records. [default: closeknit in -device-plugin-dir]"),
    Flag("pod-resources-socket", "", f"For fractions. [default: {USUAL_POD_RESOURCES_SOCKET}]"),
    Flag("feature-file", "", f"NFD's, for fractions. [default: {node_paths.FEATURE_FILE}]"),
    Flag("node-name", "", "This node, whose labels may disable cards. [fractions: $NODE_NAME]"),
    Flag("kubeconfig", "", "For those two. [default: $KUBECONFIG, or the pod's service account]"),
    Flag("debug", False, "The same as -v=4."),
    *KLOG_FLAGS,
)


@click.command(
    "gpu-plugin",
    cls=GoCommand,
    flags=FLAGS,
    variables={
        "NODE_NAME": "Stands for -node-name.",
        "KUBECONFIG": "Stands for -kubeconfig.",
        **LABEL_VARIABLES,
    },
    statuses=DAEMON_STATUSES,
    examples=[
        "closeknit gpu-plugin -shared-dev-num=4 -allocation-policy=balanced",
        "closeknit gpu-plugin -shared-dev-num=8 -resource-manager -node-name=node-1",
        "closeknit gpu-plugin -config examples/gpu-pools.yaml",
    ],
)
def command(flags: Flags, rest: list[str]) -> None:
    """Offer the node's Intel GPUs to the kubelet, with the flags of Intel's plugin.

    A flag takes one dash or two. Fractions are what -resource-manager books; only they read the
    environment. SIGUSR1 switches debug logging.
    """
    start_klog(flags, rest)
    if flags["config"] and (names := _given(flags)):
        raise InputError(f"-{names[0]}", "cannot be combined with -config", "Set it in the file")
    settings, root = settings_from(flags), _root(flags)
    paths = plugin_paths(
        root,
        kubelet=flags["device-plugin-dir"],
        state=flags["state-dir"],
        pod_resources=flags["pod-resources-socket"],
        feature_file=flags["feature-file"],
        cdi=flags["cdi-dir"],
    )
    file = None
    if flags["config"]:
        from closeknit.agent.gpu.plugin_file import PluginFile

        file = PluginFile(flags["config"], paths.state)
        settings = file.settings
    log.info("closeknit %s GPU plugin, allocation policy %s", __version__, settings.policy)
    paths.lock().wait()
    gc.disable()  # imports make much that stays: looking for garbage in it only delays the start
    try:
        from closeknit.daemon.supervision import run_daemon

        services = _services(flags, root, settings, paths, file)
    finally:
        gc.freeze()
        gc.enable()
    run_daemon(services)


def _services(
    flags: Flags, root: Root, settings: GpuSettings, paths: PluginPaths, file: "PluginFile | None"
) -> "dict[str, Service]":
    prefixed = partial(replace, path_prefix=flags["prefix"].rstrip("/"))
    if flags["wsl"]:
        from closeknit.gpu.wsl_plugin import serve_wsl

        socket = Path(flags["levelzero-socket"])
        return {"The WSL plugin": partial(serve_wsl, prefixed(settings), socket, paths.kubelet)}

    from closeknit.agent.gpu.standalone import StandalonePlugin

    plugin = StandalonePlugin(
        root,
        prefixed(settings),
        paths,
        partial(_connect, flags),
        version=__version__,
        is_connected=bool(flags["node-name"]),  # Intel's DaemonSet sets NODE_NAME without rights
    )
    services = plugin.services()
    if file:
        follow = partial(file.follow, lambda new: plugin.configure(prefixed(new)))
        services["The configuration's watch"] = follow
    return services


def _connect(flags: Flags) -> "tuple[ClusterLink, LabelSettings]":
    if not (node := flags["node-name"] or os.environ.get("NODE_NAME")):
        where = f"{flags['config']}: resourceManager" if flags["config"] else "-resource-manager"
        raise InputError(where, "needs the node's name", "Set NODE_NAME or -node-name")
    from closeknit.agent.cluster_link import ClusterLink

    return ClusterLink(flags["kubeconfig"] or None, node), label_settings()


def _root(flags: Flags) -> Root:
    if flags["root"] and flags["prefix"]:
        raise InputError("-root", "cannot be combined with -prefix", "Use one of the two")
    if flags["root"]:
        return open_root(flags["root"])
    if not flags["prefix"]:
        return Root("/")
    # A prefix may be filled later, by another container.
    return Root("/", moved={part: Path(flags["prefix"] + part) for part in ("/sys", "/dev")})
