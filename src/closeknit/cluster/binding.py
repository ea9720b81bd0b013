"""Where a pod is, and the call that puts it there."""

from collections.abc import Mapping

import msgspec
from msgspec import Raw, Struct, field

from closeknit.cluster.client import Cluster
from closeknit.cluster.errors import Access
from closeknit.cluster.pod_objects import Identity

PODS = Access("list", "pods")
BOUND_AND_ALIVE = {"fieldSelector": "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"}


class _Annotations(Struct):
    static_uid: str = field(name="kubernetes.io/config.mirror", default="")


class _Metadata(Struct):
    uid: str = ""
    annotations: _Annotations | None = None


class _Spec(Struct, rename="camel"):
    node_name: str = ""


class _Whereabouts(Struct):
    metadata: _Metadata = field(default_factory=_Metadata)
    spec: _Spec = field(default_factory=_Spec)


def kubelet_uid(content: Raw) -> str:
    """A static pod's is not that of its mirror."""
    metadata = msgspec.json.decode(content, type=_Whereabouts).metadata
    return (metadata.annotations and metadata.annotations.static_uid) or metadata.uid


def node_of(content: Raw) -> str:
    return msgspec.json.decode(content, type=_Whereabouts).spec.node_name


async def get_pod(cluster: Cluster, namespace: str, name: str) -> Raw:
    return await cluster.call(Access("get", "pods", name, namespace), Raw)


async def bind(cluster: Cluster, pod: Identity, node: str, annotations: Mapping[str, str]) -> None:
    """The API server copies the annotations to the pod in the same write."""
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": pod.name, "uid": pod.uid, "annotations": annotations},
        "target": {"apiVersion": "v1", "kind": "Node", "name": node},
    }
    await cluster.call(Access("create", "pods/binding", pod.name, pod.namespace), Raw, binding)
