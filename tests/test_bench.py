"""How the benchmarks compare closeknit with other programs. Nothing here is timed."""

from pathlib import Path

import pytest

from bench import __main__ as bench
from bench import peers
from bench.report import Figure, Table

LARGE, PREFERRED = "gpu-plugin, balanced, 64 GPUs x 100 shares", "GetPreferredAllocation, p50"


def tables(monkeypatch, ours, theirs, is_release):
    table = Table(LARGE, "", [Figure(PREFERRED, ours, "ms")])
    monkeypatch.setitem(bench.BENCHMARKS, "gpu-plugin", lambda _: [table])
    monkeypatch.setattr(bench, "_run_in", lambda *_: [(LARGE, {PREFERRED: theirs})])
    monkeypatch.setattr(peers, "is_release", lambda _: is_release)
    return [table for table, _ in bench._measure("gpu-plugin", Path("other"), True)]


@pytest.mark.parametrize("slowness", [1, 10])
@pytest.mark.parametrize(("over_release", "is_met"), [(1.4, True), (1.5, False)])
def test_the_machines_speed_does_not_decide_a_comparison_with_go(
    monkeypatch, slowness, over_release, is_met
):
    _, carried = tables(monkeypatch, slowness * over_release, slowness, is_release=True)
    (figure,) = (one for one in carried.figures if one.name == PREFERRED)
    assert (figure.value, figure.met) == (pytest.approx(2.89 / 1.98 / over_release), is_met)


def test_no_ratio_is_carried_over_by_another_checkout(monkeypatch, tmp_path):
    assert not peers.is_release(tmp_path)
    assert [one.title for one in tables(monkeypatch, 1, 1, is_release=False)] == [LARGE]
