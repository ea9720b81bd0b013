"""The envelopes of unary ttrpc calls. No I/O."""

from google.protobuf.message import DecodeError
from msgspec import Struct

from closeknit.nri.framing import ProtocolError
from closeknit.nri.proto import ttrpc_pb2 as pb

_MAX_ERROR_CHARACTERS = 8192


class StatusError(Exception):
    """A call's error. The connection stays."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


class Call(Struct, frozen=True):
    service: str
    method: str
    payload: bytes


def request(call: Call) -> bytes:
    envelope = pb.Request(service=call.service, method=call.method, payload=call.payload)
    return envelope.SerializeToString()


def success(payload: bytes) -> bytes:
    return pb.Response(payload=payload).SerializeToString()


def failure(error: StatusError) -> bytes:
    text = str(error)[:_MAX_ERROR_CHARACTERS].encode(errors="replace")
    return pb.Response(status=pb.Status(code=error.code, message=text)).SerializeToString()


def read_request(body: bytes) -> Call:
    try:
        envelope = pb.Request.FromString(body)
    except DecodeError:
        raise ProtocolError("it sent a request that cannot be read") from None
    return Call(envelope.service, envelope.method, envelope.payload)


def read_response(body: bytes) -> bytes:
    """Return the payload, or raise StatusError."""
    try:
        envelope = pb.Response.FromString(body)
    except DecodeError:
        raise ProtocolError("it sent a response that cannot be read") from None
    if envelope.status.code:
        raise StatusError(envelope.status.code, envelope.status.message.decode(errors="replace"))
    return envelope.payload
