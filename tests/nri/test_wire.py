import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from closeknit.nri import ttrpc, wire
from closeknit.nri.proto import ttrpc_pb2 as pb
from tests.nri.wire import f


def split(message):
    return [(key, bytes(content)) for key, content in wire.fields(memoryview(message))]


@given(st.text(), st.text(), st.integers(0, 20000).map(bytes))
def test_a_request_is_read_as_the_library_wrote_it(service, method, payload):
    body = pb.Request(service=service, method=method, payload=payload).SerializeToString()
    assert ttrpc.read_request(body) == ttrpc.Call(service, method, payload)
    assert pb.Request.FromString(wire.field(3, payload)).payload == payload


def test_fields_come_in_any_order_and_unknown_ones_are_passed_over():
    fixed = b"\x31" + bytes(8) + b"\x3d" + bytes(4)
    body = f(3, "old") + f(4, -1) + fixed + f(2, "m") + f(3, 7) + f(300, "x") + f(3, "new")
    assert ttrpc.read_request(body) == ttrpc.Call("", "m", b"new")


def test_a_number_is_read_from_its_bytes():
    ((key, content),) = split(f(3, 300))
    assert key == wire.key_of(3, is_varint=True)
    assert wire.number_in(memoryview(content)) == 300


@pytest.mark.parametrize(
    "message",
    [b"\x0a", b"\x0a\x02x", b"\x08\x80", b"\x08" + b"\x80" * 10 + b"\x01", b"\x0d123", b"\x0b"],
)
def test_a_broken_message_is_refused(message):
    with pytest.raises(DecodeError):
        split(message)
