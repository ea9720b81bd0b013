"""Runs the GPU part by itself, as `gpu-plugin` does. It joins the cluster only if it must."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from closeknit.agent.gpu.gpu_part import GpuPart
from closeknit.agent.store import Store
from closeknit.daemon.supervision import Service, Slot
from closeknit.gpu.paths import PluginPaths
from closeknit.gpu.settings import GpuSettings, LabelSettings
from closeknit.host.root import Root

if TYPE_CHECKING:
    from closeknit.agent.cluster_link import ClusterLink


class StandalonePlugin:
    def __init__(
        self,
        root: Root,
        settings: GpuSettings,
        paths: PluginPaths,
        connect: "Callable[[], tuple[ClusterLink, LabelSettings]]",
        *,
        version: str,
        is_connected: bool,
    ) -> None:
        """Fractions need the cluster. With `is_connected`, the node's labels count without them."""
        self._paths, self._connect, self._version = paths, connect, version
        self._store = Store()
        self._part = GpuPart(self._store, root, settings, paths)
        self._cluster: tuple[ClusterLink, LabelSettings] | None = None
        self._cluster_slot, self._labeler_slot = Slot(), Slot()
        self._labels_node = False  # whether labels and resources go straight to the API server
        if is_connected or settings.fractions:
            self._join()
            self.configure(settings)

    def services(self) -> dict[str, Service]:
        return self._part.services() | {
            "The link to the cluster": self._cluster_slot.run,
            "The GPU part's labeler": self._labeler_slot.run,
        }

    def configure(self, settings: GpuSettings) -> None:
        """Raise InputError, with nothing changed, if fractions are on and there is no cluster."""
        if settings.fractions and not self._cluster:
            self._join()
        self._part.reconfigure(settings, reads_pods=settings.fractions)
        if self._cluster:
            self._run_labeler(settings, *self._cluster)

    def _join(self) -> None:
        """The plain plugin does not pay for these modules."""
        from closeknit.agent.monitoring.events import announce
        from closeknit.agent.monitoring.monitor import Monitor
        from closeknit.agent.parts import Parts

        link, sizing = self._cluster = self._connect()
        store, part = self._store, self._part
        store.subscribe(partial(announce, link))

        def parts() -> Parts:
            return Parts(node=store.node, gpu=part, link=link)

        services = part.keep_records(link, sizing) | link.services()
        self._cluster_slot.replace(services | {"The monitor": Monitor(self._version, parts).run})

    def _run_labeler(
        self, settings: GpuSettings, link: "ClusterLink", sizing: LabelSettings
    ) -> None:
        """Only fractions need labels and resources."""
        from closeknit.agent.gpu.labeler import publish_labels, uses_feature_file

        path, labelled_node = self._paths.feature_file, self._labels_node
        labeler = partial(publish_labels, self._store, settings, sizing, path, link)
        self._labeler_slot.replace({"The labeler": labeler} if settings.fractions else {})
        self._labels_node = settings.fractions and not uses_feature_file(settings.labels, path)
        if labelled_node and not self._labels_node:
            link.node.publish({}, {})
