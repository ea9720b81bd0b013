"""The fuzzers' properties, on mutations of their seeds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_the_property_holds_near_the_seeds(name):
    check, seeds, words = TARGETS[name]
    for seed in seeds:
        check(seed)
    pieces = st.sampled_from(words) | st.binary(max_size=2)
    splices = st.tuples(st.integers(0, 9999), pieces, st.booleans())

    @settings(max_examples=60)
    @given(st.sampled_from(seeds), st.lists(splices, min_size=1, max_size=3))
    def holds(seed, changes):
        data = bytearray(seed)
        for position, piece, overwrite in changes:
            start = position % (len(data) + 1)
            data[start : start + overwrite * len(piece)] = piece
        check(bytes(data))

    holds()
