"""Keeps the fleet true to the cluster: each node's report, and every pod that is bound."""

import logging
import time

import msgspec
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from closeknit.cluster import binding
from closeknit.cluster.client import Cluster
from closeknit.cluster.errors import Access
from closeknit.cluster.mirror import Mirror
from closeknit.cluster.pod_objects import decode_pod
from closeknit.formats.reports.node_report import SETUP, USAGE
from closeknit.formats.reports.resource_topology import API, RESOURCE
from closeknit.model.errors import InputError
from closeknit.scheduling.fleet import Fleet

log = logging.getLogger(__name__)

_REPORTS = Access("list", RESOURCE, api=API)


class _Metadata(Struct):
    name: str = ""
    annotations: dict[str, str] | None = None


class _Report(Struct):
    metadata: _Metadata = field(default_factory=_Metadata)


class ClusterView:
    def __init__(self, cluster: Cluster, fleet: Fleet) -> None:
        self._fleet = fleet
        self.pods = Mirror(
            cluster,
            binding.PODS,
            binding.BOUND_AND_ALIVE,
            key_of=binding.kubelet_uid,
            put=self._put_pod,
            drop=fleet.drop_pod,
        )
        self.reports = Mirror(
            cluster,
            _REPORTS,
            {},
            key_of=lambda content: _metadata(content).name,
            put=self._put_report,
            drop=fleet.drop_report,
        )

    @property
    def changes(self) -> int:
        return self.pods.changes + self.reports.changes

    def obstacles(self) -> list[str]:
        """Once both have been listed, the last view serves while the API server is away."""
        return [one.trouble for one in (self.pods, self.reports) if one.trouble]

    def _put_pod(self, uid: str, content: Raw) -> None:
        try:
            pod = replace(decode_pod(content, f"pod {uid}"), uid=uid)
        except InputError as error:
            log.warning("Not counting %s", error, extra={"topic": "pods"})
        else:
            self._fleet.put_pod(binding.node_of(content), pod, time.monotonic())

    def _put_report(self, node: str, content: Raw) -> None:
        texts = _metadata(content).annotations or {}
        if SETUP not in texts or USAGE not in texts:  # another tool's object
            self._fleet.drop_report(node)
            return
        try:
            self._fleet.set_report(node, texts[SETUP], texts[USAGE], time.monotonic())
        except InputError as error:
            log.warning("%s Pods go to %s unchecked.", error, node, extra={"topic": node})


def _metadata(content: Raw) -> _Metadata:
    return msgspec.json.decode(content, type=_Report).metadata
