"""Reads the kubelet repeatedly, for the node report.

`explain` assumes a default for a missing file and says so. Here a missing file is an error.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from closeknit.host.discovery.machine import discover_machine
from closeknit.host.files.directory import Directory
from closeknit.host.root import Root
from closeknit.host.state_file import file_identity
from closeknit.kubelet import active_pods
from closeknit.kubelet.active_pods import ListedPod
from closeknit.kubelet.config import read_config
from closeknit.kubelet.distributions import find_kubelet
from closeknit.kubelet.flags_format import KubeletFlags
from closeknit.kubelet.layout import Layout
from closeknit.kubelet.listed_state import listed_cpus, listed_memory
from closeknit.kubelet.node import (
    KubeletFacts,
    known_devices,
    layout_with,
    locate_socket,
    node_of,
    top_of,
    without_departed,
)
from closeknit.kubelet.pod_resources import ask
from closeknit.kubelet.start_faults import policy_faults
from closeknit.kubelet.state import (
    CPU_FILE,
    DEVICE_FILE,
    MEMORY_FILE,
    StateFiles,
    read_state,
)
from closeknit.model import node_paths
from closeknit.model.errors import InputError
from closeknit.model.kubelet import KubeletNode, KubeletSettings, without_pods
from closeknit.model.machine import Machine
from closeknit.model.node_paths import KubeletPaths
from closeknit.model.pod import Pod
from closeknit.parse.mountinfo import MountTable

_CONFIG_FIX = (
    "List it in the chart's reporter.kubeletConfigFiles or kubeletConfigDirs, "
    "or give --kubelet-config and --kubelet-config-dir"
)
_STATE_FIX = "Set the chart's reporter.mountKubeletDir, or give --kubelet-dir"


class StaleMountError(InputError):
    """The configuration is mounted as a single file, and the kubelet has started on another."""


class KubeletView:
    """Reading blocks, so call it on a thread, one call at a time."""

    def __init__(self, root: Root, paths: KubeletPaths) -> None:
        self._root, self._paths = root, paths
        self._flags: KubeletFlags | None = None
        self._machine: Machine | None = None
        self.instance: object = None  # identifies the kubelet process that those two belong to
        self._mounted: dict[str, str | None] = {}  # what was first mounted at a configuration file
        self.directories: tuple[Path, ...] = ()  # the directories to watch for changes
        # The active pods' UIDs, if the last reading came from PodResources alone.
        self.listed: list[str] | None = None

    def read(self, pods: Mapping[str, Pod]) -> KubeletNode:
        """`pods` are the API server's, by UID. Raises InputError.

        If the memory manager's state file is out of reach, the result lacks `node_memory`.
        """
        names = {uid: pod.title for uid, pod in pods.items()}
        finished = {uid for uid, pod in pods.items() if pod.has_finished}
        top = top_of(self._root)
        layout = layout_with(top, self._paths, self._flags)
        socket = locate_socket(self._root, layout, self._paths)
        instance = file_identity(socket) if socket else None
        # Like the kubelet itself, read the flags and the machine only when it starts.
        if self._machine is None or instance != self.instance:
            self._flags = find_kubelet(top.files)
            layout = layout_with(top, self._paths, self._flags)
            self._check_mount(layout)
            self._machine, self.instance = discover_machine(self._root, devices=()), instance
        socket = locate_socket(self._root, layout, self._paths)
        self.directories = _directories(layout, socket)
        settings = _settings(layout)
        # Read the files first, so that a pod that arrives in between does not look departed.
        state = read_state(layout)
        _check(state, settings, layout)
        report = ask(socket) if socket else None
        if (devices := known_devices(top, state, report)) is None:
            where = str(layout.directory / node_paths.POD_RESOURCES_SOCKET)
            raise InputError(where, "is missing", "Mount it, or give --pod-resources-socket")
        if report and report.devices and state.registered is None:
            where = str(layout.device_plugins / DEVICE_FILE)
            raise InputError(
                where, "is missing", "Mount its directory, or give --device-plugin-dir"
            )
        if report:
            _check_listed(report.pods, settings, layout)
        unread = replace(
            settings,
            static_cpus=settings.static_cpus and state.cpu_policy is None,
            static_memory=settings.static_memory and state.memory_policy is None,
        )
        self.listed = None
        if unread.static_cpus or unread.static_memory:
            listed = report.pods if report else None
            state = _with_listed(state, unread, listed, pods, layout)
            shown = {one.name for one in listed or ()}
            self.listed = [uid for uid in pods if names[uid] in shown and uid not in finished]
        # Before 1.34, PodResources lists finished pods as well.
        state = replace(state, assignments=without_pods(state.assignments, finished))
        all_names = {**active_pods.read_pod_names(top.files), **names}
        state, active = without_departed(state, layout, report, all_names, alive=names)
        facts = KubeletFacts(settings=settings, state=state, devices=devices, pod_names=active)
        return node_of(facts, self._machine)

    def _check_mount(self, layout: Layout) -> None:
        """A mount of one file stays with the old file when that is replaced, renamed or deleted."""
        if not (layout.config and isinstance(layout.config.files, Directory)):
            return
        path = layout.config.files.locate_as_text(layout.config.path)
        with suppress(OSError):
            mount = MountTable(Path("/proc/self/mountinfo").read_bytes()).holding(path)
            source = mount.root if mount else None
            if self._mounted.setdefault(path, source) != source:
                raise StaleMountError(path, "was replaced on the node", "Restart the agent")


def _with_listed(
    state: StateFiles,
    unread: KubeletSettings,
    listed: Sequence[ListedPod] | None,
    pods: Mapping[str, Pod],
    layout: Layout,
) -> StateFiles:
    """Add the assignments of the managers that are on in `unread`, as PodResources lists them."""
    file = str(layout.directory / (CPU_FILE if unread.static_cpus else MEMORY_FILE))
    if listed is None:
        raise InputError(file, "is missing", _STATE_FIX)
    if not listed and any(pod.phase == "Running" for pod in pods.values()):
        raise InputError("The kubelet", "lists no pods yet", "Wait until it has started")
    uids = {pod.title: uid for uid, pod in pods.items()}
    owners, held = [(uids.get(one.name, one.name), one) for one in listed], state.assignments
    held = replace(
        held,
        cpus=listed_cpus(owners) if unread.static_cpus else held.cpus,
        memory=listed_memory(owners) if unread.static_memory else held.memory,
    )
    return replace(state, assignments=held)


def _directories(layout: Layout, socket: Path | None) -> tuple[Path, ...]:
    places = layout.directory, layout.directory / "pods", layout.device_plugins
    found = [one.files.locate(one.path) for one in places if isinstance(one.files, Directory)]
    return (*found, socket.parent) if socket else tuple(found)


def _settings(layout: Layout) -> KubeletSettings:
    is_missing = layout.flags and layout.config and not layout.config.exists
    if is_missing or (config := read_config(layout)).settings is None:
        raise InputError(str(layout.config), "the kubelet's configuration is missing", _CONFIG_FIX)
    if config.doubt:
        raise InputError("The kubelet's settings", f"are not known: {config.doubt}", _CONFIG_FIX)
    return config.settings


def _check(state: StateFiles, settings: KubeletSettings, layout: Layout) -> None:
    if policy_faults(state, settings):
        problem = "names other CPU or memory policies than the kubelet's state files do"
        raise InputError(str(layout.config or "The kubelet's flags"), problem, _CONFIG_FIX)


def _check_listed(listed: Sequence[ListedPod], settings: KubeletSettings, layout: Layout) -> None:
    """Only a static manager assigns anything. k3s can turn one on without a file or a flag."""
    pods = [(one.name, one) for one in listed]
    if (listed_cpus(pods) and not settings.static_cpus) or (
        listed_memory(pods) and not settings.static_memory
    ):
        problem = "does not name a static CPU or memory manager that the kubelet runs"
        raise InputError(str(layout.config or "The kubelet's flags"), problem, _CONFIG_FIX)
