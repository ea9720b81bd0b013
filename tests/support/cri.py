"""The CRI socket of the fake runtime."""

from contextlib import asynccontextmanager

from grpclib.const import Status
from grpclib.exceptions import GRPCError
from msgspec.structs import replace

from closeknit.cri import calls
from closeknit.cri.proto import cri_pb2 as pb
from closeknit.daemon.rpc import Listener
from closeknit.model.idset import IdSet
from closeknit.model.runtime import Cgroup


class FakeCri:
    def __init__(self, runtime):
        self.runtime = runtime
        self.updates = []  # each call's container
        self.settings = "{}"  # as containerd tells them
        self.exited = set()  # containers that are in no list, but have a status
        self.lost = set()  # containers whose state is unknown
        self.stopped_sandboxes = set()
        self.after_event = None  # awaited once, between the NRI event and the answer

    @asynccontextmanager
    async def serving(self, socket):
        socket.parent.mkdir(parents=True, exist_ok=True)
        routes = calls.LIST.answered_by(self._list) | calls.STATUS.answered_by(self._status)
        routes |= calls.RUNTIME_STATUS.answered_by(self._runtime_status)
        routes |= calls.LIST_SANDBOXES.answered_by(self._list_sandboxes)
        listener = Listener(socket, routes | calls.UPDATE.answered_by(self._update))
        await listener.listen()
        try:
            yield self
        finally:
            listener.stop()

    def _find(self, container_id):
        if container_id not in self.runtime.containers:
            raise GRPCError(Status.NOT_FOUND, "no such container")
        return self.runtime.containers[container_id]

    async def _runtime_status(self, request):
        return pb.RuntimeStatusResponse(info={"config": self.settings} if request.verbose else {})

    async def _list(self, request):
        reply = pb.ListResponse()
        for one in self.runtime.containers.values():
            state = calls.RUNNING if one.started else calls.CREATED
            state = calls.UNKNOWN if one.id in self.lost else state
            if state == request.filter.state.state and one.id not in self.exited:
                labels = {
                    "io.kubernetes.container.name": one.name,
                    "io.kubernetes.pod.name": one.pod.name,
                    "io.kubernetes.pod.uid": one.pod.uid,
                    "io.kubernetes.pod.namespace": one.pod.namespace,
                }
                reply.containers.add(
                    id=one.id, pod_id=one.pod.id, created_at=one.created_at, labels=labels
                )
        return reply

    async def _list_sandboxes(self, request):
        assert request.filter.state.state == calls.SANDBOX_NOTREADY
        return pb.SandboxListResponse(items=[pb.Sandbox(id=id_) for id_ in self.stopped_sandboxes])

    async def _status(self, request):
        one = self._find(request.container_id)
        linux = pb.LinuxResources(
            shares=one.cgroup.shares, quota=one.cgroup.quota, cpus=str(one.cpus), mems=str(one.mems)
        )
        return pb.StatusResponse(status=pb.Status(resources=pb.Resources(linux=linux)))

    async def _update(self, request):
        assert request.HasField("linux")
        one, linux = self._find(request.container_id), request.linux
        assert not (linux.ByteSize() and self.runtime.synchronized), "it would look like a resize"
        wanted = Cgroup(shares=linux.shares or None, quota=linux.quota or None)
        one = await self.runtime.resize(one.id, wanted)
        cpus, mems = IdSet.parse(linux.cpus) or one.cpus, IdSet.parse(linux.mems) or one.mems
        self.runtime.containers[one.id] = replace(one, cpus=cpus, mems=mems)
        self.updates.append(request.container_id)
        hook, self.after_event = self.after_event, None
        if hook:
            await hook()
        return pb.Empty()
