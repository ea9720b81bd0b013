"""The stored ledger of GPU claims."""

from collections.abc import Iterable

from msgspec import Struct

from closeknit.formats.stored import versioned
from closeknit.model.gpu_claim import Claim

NAME = "gpu-claims.json"
FORMAT = 1


class _File(Struct):
    format: int
    claims: list[Claim]


def decode(content: bytes, where: str) -> list[Claim]:
    cure = "It will be rebuilt from the kubelet's checkpoint"
    return versioned.decode(content, _File, FORMAT, where, cure).claims


def encode(claims: Iterable[Claim]) -> bytes:
    return versioned.encode(_File(FORMAT, list(claims)))
