"""Takes protobuf messages apart and joins them, without decoding their fields.

The library copies a message as it parses it, and each field again as it is read. That would make
three copies of the megabytes of a Synchronize.
"""

from collections.abc import Iterator
from functools import lru_cache

from google.protobuf.message import DecodeError

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MOST_BITS = 64


def key_of(number: int, *, is_varint: bool = False) -> int:
    """Return what `fields` yields for a field of bytes or of a message, or else for a number."""
    return number << 3 | (_VARINT if is_varint else _BYTES)


def fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield each field's key with a view of its bytes, or raise DecodeError."""
    at, end = 0, len(message)
    while at < end:
        key, start = _read_varint(message, at)
        if (kind := key & 7) == _BYTES:
            size, start = _read_varint(message, start)
            at = start + size
        elif kind == _VARINT:
            _, at = _read_varint(message, start)
        elif kind in _FIXED_SIZES:
            at = start + _FIXED_SIZES[kind]
        else:
            raise DecodeError(f"a field has the wire type {kind}")
        if at > end:
            raise DecodeError("a field is cut short")
        yield key, message[start:at]


def number_in(field: memoryview) -> int:
    return _read_varint(field, 0)[0]


def field(number: int, content: bytes) -> bytes:
    return _head(number, len(content)) + content


@lru_cache(maxsize=256)
def _head(number: int, size: int) -> bytes:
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
