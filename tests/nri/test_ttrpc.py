import pytest
from hypothesis import given
from hypothesis import strategies as st

from closeknit.nri import wire
from closeknit.nri.ttrpc import MAX_BODY, Message, ProtocolError, Receiver, frames, read_request
from tests.nri.wire import f, frame, message

FIRST, SECOND = message(1, 1, b"a request"), message(3, 2, b"")
STREAM = (
    frame(1, FIRST[:4])
    + frame(2, SECOND)
    + frame(7, b"no such channel")
    + frame(1, b"")
    + frame(1, FIRST[4:] + SECOND)
)
MESSAGES = [Message(2, 3, 2, b""), Message(1, 1, 1, b"a request"), Message(1, 3, 2, b"")]


def received(pieces):
    receiver = Receiver((1, 2))
    return [found for piece in pieces for found in receiver.feed(piece)]


def test_the_stream_may_be_split_at_every_byte():
    for cut in range(len(STREAM) + 1):
        assert received([STREAM[:cut], STREAM[cut:]]) == MESSAGES
    assert received(bytes([byte]) for byte in STREAM) == MESSAGES


@pytest.mark.parametrize("size", [1, 4086, 4097, MAX_BODY])
def test_header_and_body_get_a_frame_each(size):
    sent = Message(2, 5, 1, bytes(size))
    assert frames(sent) == frame(2, message(5, 1, sent.body)[:10]) + frame(2, sent.body)
    assert received([frames(sent)]) == [sent]


def test_an_empty_body_gets_no_frame():
    assert frames(Message(1, 3, 2, b"")) == frame(1, SECOND)


def test_nothing_oversized_is_sent_or_waited_for():
    with pytest.raises(ValueError, match="too long"):
        frames(Message(1, 1, 2, bytes(MAX_BODY + 1)))
    with pytest.raises(ProtocolError, match="a frame of"):
        received([bytes.fromhex("00000001 0040000b")])
    with pytest.raises(ProtocolError, match="a message of"):
        received([frame(1, bytes.fromhex("00400001 00000001 01 00"))])


def read_ahead(body, size, kind=1):
    """Return the fields that were passed on early, and the body that was left."""
    stream, receiver = frame(1, message(5, kind, body) + SECOND), Receiver((1,))
    early, found = [], []
    for at in range(0, len(stream), size):
        found += receiver.feed(stream[at : at + size])
        receiver.read_ahead(1, "s", "m", early.extend)
    assert found == [Message(1, 5, kind, found[0].body), Message(1, 3, 2, b"")]
    return early, found[0].body


@given(st.lists(st.integers(0, 300).map(bytes) | st.integers(0, 1 << 40)), st.integers(1, 400))
def test_reading_ahead_loses_and_repeats_no_field(values, size):
    payload = b"".join(f(1 + at, value) for at, value in enumerate(values))
    early, body = read_ahead(f(1, "s") + f(2, "m") + f(3, payload) + f(4, 2_000_000), size)
    left = wire.fields(memoryview(read_request(body).payload))
    assert [*early, *left] == list(wire.fields(memoryview(payload)))


def test_only_the_last_read_is_left_of_a_call_that_is_read_ahead():
    early, body = read_ahead(f(1, "s") + f(2, "m") + f(3, f(1, bytes(98)) * 1000), 1000)
    assert len(early) >= 989
    assert len(body) <= 1200


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (f(1, "s") + f(2, "other"), 1),
        (f(1, "other") + f(2, "m"), 1),
        (f(1, "s") + f(2, "m"), 2),
        (f(1, "s") + f(2, "m") + f(5, f(1, "metadata") * 9), 1),
    ],
)
def test_nothing_else_is_read_ahead(start, kind):
    body = start + f(3, f(1, "field") * 9)
    assert read_ahead(body, 7, kind) == ([], body)
