"""CRI's calls on the wire. Each goes to the first of the sockets that serves CRI."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError
from grpclib.const import Status
from grpclib.exceptions import GRPCError

from closeknit.cri.api import ContainerResources, CriError, ListedContainer, UnreachableError
from closeknit.cri.proto import cri_pb2 as pb
from closeknit.daemon import rpc
from closeknit.model.idset import IdSet
from closeknit.model.runtime import Cgroup, Pinning

CREATED, RUNNING, UNKNOWN = 0, 1, 3
SANDBOX_NOTREADY = 1

_SERVICE = "/runtime.v1.RuntimeService"
LIST = rpc.Method(f"{_SERVICE}/ListContainers", pb.ListRequest, pb.ListResponse)
LIST_SANDBOXES = rpc.Method(
    f"{_SERVICE}/ListPodSandbox", pb.SandboxListRequest, pb.SandboxListResponse
)
STATUS = rpc.Method(f"{_SERVICE}/ContainerStatus", pb.StatusRequest, pb.StatusResponse)
RUNTIME_STATUS = rpc.Method(f"{_SERVICE}/Status", pb.RuntimeStatusRequest, pb.RuntimeStatusResponse)
UPDATE = rpc.Method(f"{_SERVICE}/UpdateContainerResources", pb.UpdateRequest, pb.Empty)

_TIMEOUT_SECONDS = 10.0


class _Settings(msgspec.Struct):
    enable_cdi: bool = msgspec.field(name="enableCDI", default=True)


async def ignores_cdi(sockets: Sequence[Path]) -> bool:
    """Only containerd tells its settings, and only containerd can have CDI off."""
    reply = await _call(sockets, RUNTIME_STATUS, pb.RuntimeStatusRequest(verbose=True))
    try:
        return not msgspec.json.decode(reply.info["config"] or "{}", type=_Settings).enable_cdi
    except msgspec.DecodeError as error:
        raise CriError(f"the runtime reports malformed settings: {error}") from None


async def _list(sockets: Sequence[Path], state: int) -> pb.ListResponse:
    request = pb.ListRequest(filter=pb.ContainerFilter(state=pb.StateFilter(state=state)))
    return await _call(sockets, LIST, request)


async def list_ids(sockets: Sequence[Path], state: int) -> set[str]:
    """This takes a fraction of the time of reading each container's labels."""
    return {one.id for one in (await _list(sockets, state)).containers}


async def ListContainers(sockets: Sequence[Path], state: int) -> list[ListedContainer]:
    return [
        ListedContainer(
            id=one.id,
            name=one.labels["io.kubernetes.container.name"],
            pod_id=one.pod_id,
            pod_name=one.labels["io.kubernetes.pod.name"],
            pod_uid=one.labels["io.kubernetes.pod.uid"],
            namespace=one.labels["io.kubernetes.pod.namespace"],
            created_at=one.created_at,
        )
        for one in (await _list(sockets, state)).containers
    ]


async def ListPodSandbox(sockets: Sequence[Path], state: int) -> set[str]:
    request = pb.SandboxListRequest(filter=pb.SandboxFilter(state=pb.StateFilter(state=state)))
    return {one.id for one in (await _call(sockets, LIST_SANDBOXES, request)).items}


async def ContainerStatus(sockets: Sequence[Path], container_id: str) -> ContainerResources:
    reply = await _call(sockets, STATUS, pb.StatusRequest(container_id=container_id))
    linux = reply.status.resources.linux
    cgroup = Cgroup(
        shares=linux.shares or None,
        quota=linux.quota or None,
        period=linux.period or None,
        memory_limit=linux.memory_limit or None,
    )
    try:
        return ContainerResources(cgroup, IdSet.parse(linux.cpus), IdSet.parse(linux.mems))
    except ValueError as error:
        raise CriError(f"the runtime reports a malformed cpuset: {error}") from None


async def UpdateContainerResources(
    sockets: Sequence[Path], container_id: str, pinning: Pinning
) -> None:
    # Without `linux`, CRI-O skips NRI, and containerd writes through a nil pointer.
    cpus, mems = str(pinning.cpus or ""), str(pinning.mems or "")
    linux = pb.LinuxResources(cpus=cpus, mems=mems, shares=pinning.shares, quota=pinning.quota)
    request = pb.UpdateRequest(container_id=container_id, linux=linux)
    await _call(sockets, UPDATE, request)


async def _call(
    sockets: Sequence[Path], method: rpc.Method[rpc.Request, rpc.Reply], request: rpc.Request
) -> rpc.Reply:
    failures = []
    for socket in sockets:
        try:
            with rpc.dial(socket) as channel:
                return await method.call(channel, request, _TIMEOUT_SECONDS)
        except GRPCError as error:
            if error.status is not Status.UNIMPLEMENTED:  # Docker's containerd has no CRI
                raise CriError(rpc.describe(error)) from None
            failures.append(f"{socket} does not serve CRI")
        except (*rpc.CALL_ERRORS, DecodeError) as error:
            failures.append(f"{socket} gave no answer ({rpc.describe(error)})")
    raise UnreachableError(", and ".join(failures))
