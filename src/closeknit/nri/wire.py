"""Takes protobuf messages apart and joins them, without decoding their fields.

The library parses only a whole message, copies it, and copies each field again as it is read. That
would make three copies of the megabytes of a Synchronize.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import TypeAlias

from google.protobuf.message import DecodeError

Field: TypeAlias = tuple[int, memoryview]  # its key, and its bytes

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MOST_BITS = 64


def key_of(number: int, *, is_varint: bool = False) -> int:
    """Return the key of a field of bytes or of a message, or else of a number."""
    return number << 3 | (_VARINT if is_varint else _BYTES)


class Reader:
    """Yields the whole fields of a message that may be cut short, and keeps what is left."""

    def __init__(self, message: memoryview) -> None:
        self._message = message
        self.at = 0

    def __iter__(self) -> Iterator[Field]:
        message, at, size = self._message, self.at, len(self._message)
        with suppress(DecodeError):
            while at < size:
                key, start, at = bounds(message, at)
                if at > size:
                    return
                self.at = at
                yield key, message[start:at]

    @property
    def rest(self) -> memoryview:
        return self._message[self.at :]


def fields(message: memoryview) -> Iterator[Field]:
    """Yield all of a message's fields, or raise DecodeError."""
    yield from (reader := Reader(message))
    if reader.rest:
        raise DecodeError("a field is damaged or cut short")


def bounds(message: memoryview, at: int = 0) -> tuple[int, int, int]:
    """Return a field's key, and where its bytes start and end. They need not have arrived."""
    key, start = _read_varint(message, at)
    if (kind := key & 7) == _BYTES:
        size, start = _read_varint(message, start)
        return key, start, start + size
    if kind == _VARINT:
        return key, start, _read_varint(message, start)[1]
    if kind in _FIXED_SIZES:
        return key, start, start + _FIXED_SIZES[kind]
    raise DecodeError(f"a field has the wire type {kind}")


def number_in(field: memoryview) -> int:
    return _read_varint(field, 0)[0]


def field(number: int, content: bytes) -> bytes:
    return head(number, len(content)) + content


@lru_cache(maxsize=256)
def head(number: int, size: int) -> bytes:
    """Return what precedes a field of this many bytes."""
    return _varint(key_of(number)) + _varint(size)


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    """Return the number, and where it ends."""
    if at < len(message) and (number := message[at]) < 0x80:  # as every key of ours is
        return number, at + 1
    number = shift = 0
    while at < len(message) and shift < _MOST_BITS:
        byte = message[at]
        number, shift, at = number | (byte & 0x7F) << shift, shift + 7, at + 1
        if byte < 0x80:
            return number, at
    raise DecodeError("a number is cut short")


def _varint(number: int) -> bytes:
    if number < 0x80:
        return number.to_bytes()
    return (number & 0x7F | 0x80).to_bytes() + _varint(number >> 7)
