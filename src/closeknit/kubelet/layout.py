"""Where a kubelet's files are: as the user says, as its flags say, or where they usually are."""

from collections.abc import Iterable

from msgspec import Struct

from closeknit.formats.kubelet.kubelet_flags import KubeletFlags
from closeknit.kubelet.place import Place
from closeknit.model import node_paths

_USUAL_CONFIGS = (node_paths.KUBELET_CONFIG, "/etc/kubernetes/kubelet/config.json")
_USUAL_DROP_INS = (
    "/etc/kubernetes/kubelet.conf.d",
    "/etc/kubernetes/kubelet/config.json.d",
    "/etc/openshift/kubelet.conf.d",
    "/var/lib/rancher/k3s/agent/etc/kubelet.conf.d",
    "/var/lib/rancher/rke2/agent/etc/kubelet.conf.d",
)


class Overrides(Struct, frozen=True, kw_only=True):
    folder: Place | None
    config: Place | None
    drop_ins: Place | None
    device_plugins: Place | None


class Layout(Struct, frozen=True, kw_only=True):
    folder: Place
    config: Place | None
    drop_ins: Place | None
    device_plugins: Place
    flags: KubeletFlags | None
    drop_ins_guessed: bool


def find_layout(top: Place, flags: KubeletFlags | None, given: Overrides) -> Layout:
    folder = given.folder or top / ((flags and flags.root_dir) or node_paths.KUBELET_DIR)
    if flags:  # a kubelet reads only what it was told to
        config = top / flags.config if flags.config else None
        drop_ins = top / flags.config_dir if flags.config_dir else None
    else:
        configs = [folder / "config.yaml", *(top / path for path in _USUAL_CONFIGS)]
        config = _first(configs) or configs[0]
        beside = [folder / "kubelet.conf.d", folder / "config.d"]
        drop_ins = _first([*beside, *(top / path for path in _USUAL_DROP_INS)])
    # The kubelet's --root-dir does not move this folder, but a copy of the whole has it inside.
    fixed, inside = top / node_paths.DEVICE_PLUGIN_DIR, folder / "device-plugins"
    device_plugins = _first([inside, fixed] if given.folder else [fixed, inside]) or fixed
    return Layout(
        folder=folder,
        config=given.config or config,
        drop_ins=given.drop_ins or drop_ins,
        device_plugins=given.device_plugins or device_plugins,
        flags=flags,
        drop_ins_guessed=not (flags or given.drop_ins),
    )


def _first(places: Iterable[Place]) -> Place | None:
    return next((place for place in places if place.exists), None)
