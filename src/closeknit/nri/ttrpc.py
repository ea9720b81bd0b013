"""Unary ttrpc calls inside the frames of NRI's multiplexer. No I/O."""

import struct
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeAlias

from google.protobuf.message import DecodeError
from msgspec import Struct

from closeknit.nri import wire
from closeknit.nri.proto import ttrpc_pb2 as pb

Bytes: TypeAlias = bytes | memoryview
TakeFields: TypeAlias = Callable[[Iterable[wire.Field]], None]

REQUEST, RESPONSE = 1, 2
MAX_BODY = 4 << 20
MAX_PAYLOAD = MAX_BODY - 1024  # leaves room for the envelope

_MAX_ERROR_CHARACTERS = 8192
_FRAME = struct.Struct(">II")  # channel, length
_HEADER = struct.Struct(">IIBB")  # length, stream, kind, flags
_SERVICE = wire.key_of(pb.Request.SERVICE_FIELD_NUMBER)
_METHOD = wire.key_of(pb.Request.METHOD_FIELD_NUMBER)
_PAYLOAD = wire.key_of(pb.Request.PAYLOAD_FIELD_NUMBER)


class ProtocolError(ConnectionError):
    """The peer's bytes make no sense, so the connection is of no more use."""


class Message(Struct, frozen=True):
    channel: int
    stream: int
    kind: int
    body: Bytes


def frames(message: Message) -> bytes:
    """Header and body get a frame each: the runtime hangs up on one that outgrows its read."""
    channel, body = message.channel, message.body
    if len(body) > MAX_BODY:
        raise ValueError(f"a message of {len(body)} bytes is too long for ttrpc")
    header = _FRAME.pack(channel, _HEADER.size)
    header += _HEADER.pack(len(body), message.stream, message.kind, 0)
    return header + _FRAME.pack(channel, len(body)) + body if body else header


class Receiver:
    """Joins frames into messages. It holds at most one unfinished message for each channel."""

    def __init__(self, channels: Iterable[int]) -> None:
        self._unfinished = {channel: bytearray() for channel in channels}
        self._frame_header = b""
        self._channel = 0
        self._left = 0  # of the current frame

    def feed(self, data: Bytes) -> list[Message]:
        messages: list[Message] = []
        rest = memoryview(data)
        while rest:
            if not self._left:
                rest = self._start_frame(rest)
                continue
            part, rest = rest[: self._left], rest[self._left :]
            self._left -= len(part)
            if self._channel in self._unfinished:
                self._unfinished[self._channel] += part
                while message := self._finished():
                    messages.append(message)
        return messages

    def read_ahead(self, channel: int, service: str, method: str, take: TakeFields) -> None:
        """If a call of this method is arriving, pass on the whole fields of its payload so far.

        The message that `feed` returns in the end has only the rest of them.
        """
        if len(arrived := memoryview(self._unfinished[channel])) < _HEADER.size:
            return
        length, stream, kind, flags = _HEADER.unpack_from(arrived)
        envelope = wire.Reader(body := arrived[_HEADER.size :])
        names = {_SERVICE: service.encode(), _METHOD: method.encode()}
        if kind != REQUEST or dict(islice(envelope, len(names))) != names:
            return
        try:
            key, start, end = wire.bounds(body, envelope.at)
        except DecodeError:
            return
        if key != _PAYLOAD or end <= len(body):
            return
        take(payload := wire.Reader(body[start:]))
        if payload.at:
            head = wire.head(pb.Request.PAYLOAD_FIELD_NUMBER, end - start - payload.at)
            kept = b"".join((body[: envelope.at], head, payload.rest))
            header = _HEADER.pack(length - len(body) + len(kept), stream, kind, flags)
            self._unfinished[channel] = bytearray(header + kept)

    def _start_frame(self, data: memoryview) -> memoryview:
        missing = _FRAME.size - len(self._frame_header)
        self._frame_header += data[:missing]
        if len(self._frame_header) == _FRAME.size:
            self._channel, self._left = _FRAME.unpack(self._frame_header)
            self._frame_header = b""
            if self._left > _HEADER.size + MAX_BODY:
                raise ProtocolError(f"it sent a frame of {self._left} bytes")
        return data[missing:]

    def _finished(self) -> Message | None:
        if len(buffer := self._unfinished[self._channel]) < _HEADER.size:
            return None
        length, stream, kind, _ = _HEADER.unpack_from(buffer)
        if length > MAX_BODY:
            raise ProtocolError(f"it sent a message of {length} bytes")
        end = _HEADER.size + length
        if len(buffer) < end:
            return None
        self._unfinished[self._channel] = buffer[end:]
        del buffer[end:]
        return Message(self._channel, stream, kind, memoryview(buffer)[_HEADER.size :])


class StatusError(Exception):
    """The error of one call. The connection is still usable."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


class Call(Struct, frozen=True):
    service: str
    method: str
    payload: Bytes


def request(call: Call) -> bytes:
    envelope = pb.Request(service=call.service, method=call.method, payload=bytes(call.payload))
    return envelope.SerializeToString()


def success(payload: bytes) -> bytes:
    return pb.Response(payload=payload).SerializeToString()


def failure(error: StatusError) -> bytes:
    text = str(error)[:_MAX_ERROR_CHARACTERS].encode(errors="replace")
    return pb.Response(status=pb.Status(code=error.code, message=text)).SerializeToString()


def read_request(body: Bytes) -> Call:
    try:
        found = dict(wire.fields(memoryview(body)))
        service, method = (str(found.get(key, b""), "utf-8") for key in (_SERVICE, _METHOD))
    except (DecodeError, UnicodeDecodeError):
        raise ProtocolError("it sent a request that cannot be read") from None
    return Call(service, method, found.get(_PAYLOAD, b""))


def read_response(body: Bytes) -> bytes:
    """Return the payload, or raise StatusError."""
    try:
        envelope = pb.Response.FromString(bytes(body))
    except DecodeError:
        raise ProtocolError("it sent a response that cannot be read") from None
    if envelope.status.code:
        raise StatusError(envelope.status.code, envelope.status.message.decode(errors="replace"))
    return envelope.payload
