"""Reads all that a kubelet's next decision depends on."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from closeknit.admission.release import without_pods
from closeknit.formats import devices_file
from closeknit.formats.kubelet_state import StateFiles
from closeknit.host.discovery.machine import discover_machine
from closeknit.host.root import Root
from closeknit.kubelet import pod_folders
from closeknit.kubelet.active_pods import match_pods
from closeknit.kubelet.config import read_settings
from closeknit.kubelet.layout import Layout
from closeknit.kubelet.state import disagreements, read_state
from closeknit.model.errors import InputError
from closeknit.model.kubelet import KnownDevice, KubeletNode, KubeletSettings
from closeknit.model.node_paths import KubeletPaths
from closeknit.queries.kubelet_places import locate_files, locate_socket, top_of

if TYPE_CHECKING:
    from closeknit.kubelet.pod_resources import Report

__all__ = ["KubeletFacts", "KubeletPaths", "read_kubelet", "read_kubelet_node"]

_FOUND = KubeletPaths()


class KubeletFacts(Struct, frozen=True, kw_only=True):
    """What was found, with what was not as None, so that a snapshot can lack the same."""

    settings: KubeletSettings | None
    state: StateFiles  # without departed pods
    devices: Mapping[str, tuple[KnownDevice, ...]] | None
    pod_names: Mapping[str, str]


def read_kubelet_node(root: Root, paths: KubeletPaths = _FOUND) -> tuple[KubeletNode, list[str]]:
    """Return the node, and notes for the user on what had to be assumed."""
    facts, notes = read_kubelet(root, paths)
    held, registered = facts.state.assignments, facts.state.registered or {}
    devices = dict(facts.devices or {})
    unlocated = frozenset(name for name, ids in registered.items() if ids and name not in devices)
    for name in (*registered, *(name for names in held.devices.values() for name in names)):
        if name not in unlocated:
            devices.setdefault(name, ())
    node = KubeletNode(
        machine=discover_machine(root),
        settings=facts.settings or KubeletSettings(),
        devices=devices,
        unlocated_resources=unlocated,
        assignments=held,
        pod_names=facts.pod_names,
    )
    return node, notes


def read_kubelet(root: Root, paths: KubeletPaths) -> tuple[KubeletFacts, list[str]]:
    if root.manifest.kubelet_unread and not paths.kubelet_dir:
        problem = "holds only hardware: the kubelet's files could not be read when it was taken"
        raise InputError(root.name, problem, "Take it again as root, or give --kubelet-dir")
    top = top_of(root)
    layout = locate_files(top, paths)
    settings, notes = read_settings(layout)
    # The files first: a pod that arrives between the two steps is then not taken for departed.
    state = read_state(layout)
    notes += disagreements(state, settings or KubeletSettings())
    report = _ask_kubelet(root, layout, paths, notes)
    devices = None
    if (content := (top / devices_file.PATH).read()) is not None:
        devices = devices_file.decode(content, str(top / devices_file.PATH))
    elif report:  # it leaves out a resource that has no healthy device
        devices = dict.fromkeys(state.registered or (), ()) | report.devices
    state, names = _without_departed(state, layout, report, pod_folders.read_pod_names(top.files))
    return KubeletFacts(settings=settings, state=state, devices=devices, pod_names=names), notes


def _ask_kubelet(
    root: Root, layout: Layout, paths: KubeletPaths, notes: list[str]
) -> "Report | None":
    lacking = "Without the PodResources API, finished pods may seem to hold their resources still."
    if (socket := locate_socket(root, layout, paths)) is None:
        if layout.flags:
            notes.append(f"{lacking} Name its socket with --pod-resources-socket.")
        return None
    from closeknit.kubelet.pod_resources import ask  # gRPC costs more than all the rest

    try:
        return ask(socket)
    except InputError as error:
        if paths.pod_resources_socket:
            raise
        notes.append(f"{error} {lacking}")
        return None


def _without_departed(
    state: StateFiles, layout: Layout, report: "Report | None", names: Mapping[str, str]
) -> tuple[StateFiles, dict[str, str]]:
    held = state.assignments
    # A copied root may have only some of the pods' folders, so they count on a live node alone.
    with_folder = pod_folders.read_pod_uids(layout.folder) if report or layout.flags else None
    if report:
        active = match_pods(held, report.pods, names, with_folder)
    else:
        active = {uid: names.get(uid) for uid in held.pods if not with_folder or uid in with_folder}
    if departed := frozenset(held.pods) - active.keys():
        state = replace(state, assignments=without_pods(held, departed))
    return state, {uid: name for uid, name in active.items() if name}
