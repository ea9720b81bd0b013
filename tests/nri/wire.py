"""Protobuf and frames spelt by hand, so that a wrong number in our .proto cannot hide."""

import struct


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def f(number, *parts):
    """A field: a varint for one int, or else the parts joined."""
    if parts and isinstance(parts[0], int):
        return varint(number << 3) + varint(parts[0])
    body = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return varint(number << 3 | 2) + varint(len(body)) + body


def frame(channel, payload):
    return struct.pack(">II", channel, len(payload)) + payload


def message(stream, kind, body):
    return struct.pack(">IIBB", len(body), stream, kind, 0) + body
