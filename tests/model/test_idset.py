import pytest
from hypothesis import given
from hypothesis import strategies as st

from closeknit.model.idset import EMPTY, IdSet

ids = st.frozensets(st.integers(0, 200))


@pytest.mark.parametrize(
    ("text", "members", "written"),
    [
        ("", [], ""),
        (" \n", [], ""),
        ("0", [0], "0"),
        ("0-3,8", [0, 1, 2, 3, 8], "0-3,8"),
        ("8, 1 - 2,2-3\n", [1, 2, 3, 8], "1-3,8"),
        ("65535", [65535], "65535"),
    ],
)
def test_lists(text, members, written):
    assert list(IdSet.parse(text)) == members
    assert str(IdSet.parse(text)) == written


@pytest.mark.parametrize("text", ["a", "-1", "1-", "3-1", "1,,2", "1 2", "65536", "0-999999999"])
def test_bad_lists_are_refused(text):
    with pytest.raises(ValueError, match=r"id|ascend"):
        IdSet.parse(text)


@pytest.mark.parametrize(("mask", "ids"), [("0", ""), ("f0", "4-7"), ("00ff,00000001", "0,32-39")])
def test_masks(mask, ids):
    assert IdSet.parse_mask(mask) == IdSet.parse(ids)


@pytest.mark.parametrize(
    "mask", ["", "xyz", "-1", "0x1", "1_0", "f" * 20000], ids=lambda mask: mask[:5]
)
def test_bad_masks_are_refused(mask):
    with pytest.raises(ValueError, match="not a mask"):
        IdSet.parse_mask(mask)


@given(ids)
def test_text_reads_back(members):
    assert list(IdSet.parse(str(IdSet.of(members)))) == sorted(members)


@given(ids, ids, st.integers(-2, 210))
def test_it_behaves_as_a_set(one, other, member):
    left, right = IdSet.of(one), IdSet.of(other)
    assert set(left | right) == set(IdSet.union([left, right])) == one | other
    assert set(left & right) == one & other
    assert set(left - right) == one - other
    assert (left <= right, left == right) == (one <= other, one == other)
    assert (len(left), bool(left), member in left) == (len(one), bool(one), member in one)
    assert left.first == min(one, default=-1)


def test_equal_sets_are_one_key():
    assert len({IdSet.of([1, 2]), IdSet.parse("1-2"), EMPTY, IdSet()}) == 2
