from collections.abc import Callable, Sequence
from typing import NamedTuple


class Target(NamedTuple):
    check: Callable[[bytes], None]  # raises if the property does not hold for these bytes
    seeds: Sequence[bytes]  # sound inputs, to be mutated
    words: Sequence[bytes] = ()  # to be spliced in: coverage cannot see into a regex or into C


def as_text(data: bytes) -> str:
    """With lone surrogates, as JSON and command lines can give."""
    return data.decode(errors="surrogateescape")
