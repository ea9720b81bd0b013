"""The bytes on the runtime's socket."""

import asyncio
import io
import logging
import struct
from contextlib import suppress
from unittest.mock import patch

from google.protobuf.message import DecodeError

from closeknit.cpupolicy import requests
from closeknit.cpupolicy.kinds import new_policy
from closeknit.cpupolicy.pinning import pinning_of
from closeknit.daemon.rpc_metrics import RpcMetrics
from closeknit.demo import runtime_messages
from closeknit.model.idset import IdSet
from closeknit.model.pod import Qos
from closeknit.model.runtime import (
    DOMAIN,
    Adjustment,
    BindMount,
    Cgroup,
    DeviceNode,
    Pinning,
    RuntimeContainer,
    RuntimePod,
)
from closeknit.nri import api, ttrpc
from closeknit.nri.link import Link
from closeknit.nri.proto import nri_pb2 as pb
from closeknit.nri.proto import ttrpc_pb2
from closeknit.nri.session import Session, SynchronizeError
from closeknit.nri.ttrpc import Message, ProtocolError
from fuzz.pods import LAYOUT
from fuzz.target import Target


def _received(pieces):
    """By channel, or None if the connection is given up."""
    receiver = ttrpc.Receiver((1, 2))
    try:
        found = [message for piece in pieces for message in receiver.feed(piece)]
    except ProtocolError:
        return None
    return sorted(found, key=lambda message: message.channel)


def _all_at_once(data):
    """A second reader, which joins each channel's frames before it looks for messages."""
    streams, found = {1: b"", 2: b""}, []
    while len(data) >= 8:
        channel, length = struct.unpack_from(">II", data)
        if length > ttrpc.MAX_BODY + 10:
            return None
        if channel in streams:
            streams[channel] += data[8 : 8 + length]
        data = data[8 + length :]
    for channel, stream in streams.items():
        while len(stream) >= 10:
            length, number, kind = struct.unpack_from(">IIB", stream)
            if length > ttrpc.MAX_BODY:
                return None
            if len(stream) >= 10 + length:
                found.append(Message(channel, number, kind, stream[10 : 10 + length]))
            stream = stream[10 + length :]
    return found


def check_multiplexer(data):
    wanted = _all_at_once(data)
    for size in (len(data) + 1, 1 + len(data) // 64, 7 + len(data) % 13):
        assert _received(data[at : at + size] for at in range(0, len(data), size)) == wanted
    assert wanted is None or _received(map(ttrpc.frames, wanted)) == wanted


def _outcome(response):
    try:
        return ttrpc.read_response(response)
    except ttrpc.StatusError as error:
        return error.code, str(error)


def check_ttrpc(data):
    with suppress(ProtocolError):
        call = ttrpc.read_request(data)
        assert ttrpc.read_request(ttrpc.request(call)) == call
        with suppress(DecodeError):  # the library also refuses a field with the number 0
            same = ttrpc_pb2.Request.FromString(data)
            assert call == ttrpc.Call(same.service, same.method, same.payload)
    assert _outcome(ttrpc.success(data)) == data
    try:
        outcome = _outcome(data)
    except ProtocolError:
        return
    if isinstance(outcome, tuple):
        assert _outcome(ttrpc.failure(ttrpc.StatusError(*outcome))) == outcome


class _Policy:
    """The real decisions, without the files that the daemon keeps beside them."""

    def __init__(self):
        self._policy = new_policy(LAYOUT)

    def _pinnings(self):
        state = self._policy.state
        return {key: pinning_of(state, one) for key, one in state.placed.items()}

    def postpone(self, container_ids):
        pass

    async def Synchronize(self, containers, view):
        latest = {(one.pod.uid or one.pod.id, one.name): one for one in containers}.values()
        running = [requests.found_running(LAYOUT, one, None) for one in latest]
        found = {one.id: Pinning(one.cpus, one.mems) for one in latest}
        self._policy = self._policy.resync(running, found, {}).policy
        return self._pinnings()

    async def CreateContainer(self, container):
        self._policy = self._policy.allocate(requests.container_of(LAYOUT, container))
        return Adjustment(self._pinnings()[container.id]), self._pinnings()

    async def UpdateContainer(self, container, wanted):
        if placed := self._policy.state.placed.get(container.id):
            resized = requests.resized(LAYOUT, placed.container, wanted)
            self._policy = self._policy.resize(resized)
        return self._pinnings()

    async def StopContainer(self, container_id):
        self._policy = self._policy.release([container_id])
        return self._pinnings()

    def _ignore(self, _):
        pass

    StartContainer = PostStartContainer = RemoveContainer = _ignore
    RunPodSandbox = StopPodSandbox = _ignore


_READ_BYTES = 61  # so that a Synchronize is decoded while it arrives


class _Runtime:
    """In place of the transport: it makes its next call when the last one is answered."""

    def __init__(self, calls):
        self.link, self.unanswered = Link(api.PLUGIN, api.RUNTIME), calls
        self._receiver = ttrpc.Receiver((api.PLUGIN.channel,))
        self._is_closing = False
        self.link.connection_made(self)

    def call(self):
        if not self.unanswered:
            return self.link.connection_lost(None)
        body = ttrpc.request(self.unanswered[0])
        message = Message(api.PLUGIN.channel, len(self.unanswered), ttrpc.REQUEST, body)
        stream = io.BytesIO(ttrpc.frames(message))
        buffer = self.link.get_buffer(-1)[:_READ_BYTES]
        while not self._is_closing and (count := stream.readinto(buffer)):
            self.link.buffer_updated(count)
        return None

    def write(self, data):
        for message in self._receiver.feed(data):
            assert (message.stream, message.kind) == (len(self.unanswered), ttrpc.RESPONSE)
            del self.unanswered[0]
            self.call()

    def is_closing(self):
        return self._is_closing

    def abort(self):
        self._is_closing = True
        self.link.connection_lost(None)


_METHODS = ("Configure", "Synchronize", "StateChange", *api.Event.__members__, "Other")
_BETWEEN_CALLS = b"\xfe\xfe"


async def _converse(calls):
    runtime = _Runtime(calls)
    session = Session(runtime.link, _Policy(), RpcMetrics())
    runtime.call()
    try:
        await session.run("closeknit", "90")
    except SynchronizeError as error:
        if not isinstance(error.__cause__, DecodeError):
            raise
    except ConnectionError:
        assert not runtime.unanswered


def check_session(data):
    """Every call is answered, and whatever is sound protobuf is placed or refused."""

    def only_bad_protobuf(_message, _method, error, **_):
        if not isinstance(error, DecodeError):
            raise error

    calls = [
        ttrpc.Call(api.PLUGIN.name, _METHODS[call[0] % len(_METHODS)], call[1:])
        for call in data.split(_BETWEEN_CALLS)[:8]
        if call
    ]
    with patch.object(logging.getLogger(Session.__module__), "exception", only_bad_protobuf):
        asyncio.run(_converse(calls))


def _conversations():
    notes = {f"hide-hyperthreads.{DOMAIN}": "true"}
    pod = RuntimePod(
        id="p", name="p", uid="u", namespace="n", qos=Qos.GUARANTEED, annotations=notes
    )
    cgroup = Cgroup(
        shares=2560, quota=250_000, period=100_000, memory_limit=1 << 30, huge_pages={2 << 20: 1}
    )
    first, second = (
        runtime_messages.container(
            RuntimeContainer(
                id=name,
                name=name,
                pod=pod,
                cgroup=cgroup,
                cpus=IdSet.parse("2-5"),
                mems=IdSet.parse("0"),
                devices=(DeviceNode("/dev/dri/card0", False, 226, 0),),
                mounts=(BindMount("/a", "/b"),),
            )
        )
        for name in "ab"
    )
    sandbox, smaller = runtime_messages.pod(pod), runtime_messages.resources(Cgroup(shares=1024))
    event = pb.EventRequest(pod=sandbox, container=first, resources=smaller)
    messages = {
        "Configure": pb.ConfigureRequest(runtime_name=b"containerd"),
        "Synchronize": pb.SynchronizeRequest(pods=[sandbox], containers=[first, second]),
        "StateChange": pb.StateChangeRequest(event=6, pod=sandbox, container=first),
    }
    for methods in (
        ("Configure", "Synchronize"),
        ("CreateContainer", "UpdateContainer"),
        ("RunPodSandbox", "StateChange", "StopContainer"),
    ):
        yield _BETWEEN_CALLS.join(
            bytes([_METHODS.index(method)]) + messages.get(method, event).SerializeToString()
            for method in methods
        )


_CALL = ttrpc.request(ttrpc.Call(api.PLUGIN.name, "Configure", b"payload"))
_VARINTS = (b"\0", b"\xff\xff\x03", b"\xff" * 8 + b"\x7f", b"\xff" * 9 + b"\x01")

MULTIPLEXER = Target(
    check_multiplexer,
    [b"".join(ttrpc.frames(Message(at, 1, at, b"body" * (at - 1))) for at in (2, 1, 3, 2))],
    [struct.pack(">I", number) for number in (0, 1, 2, 10, ttrpc.MAX_BODY, ttrpc.MAX_BODY + 10)],
)
TTRPC = Target(
    check_ttrpc, [_CALL, ttrpc.success(b"yes"), ttrpc.failure(ttrpc.StatusError(2, "no"))], _VARINTS
)
SESSION = Target(check_session, list(_conversations()), [_BETWEEN_CALLS, *_VARINTS])
