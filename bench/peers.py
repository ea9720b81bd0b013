"""Compares closeknit with the Go programs, by way of release 0.1.0.

Times differ between machines, so only ratios are carried over. The Go programs ran beside that
release, in one run under the drivers of these benchmarks.
"""

import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from bench.report import Figure, Table, Target

RELEASE = "971e786be5a44a33852260c4f63c7824a7b443ec"

_INTEL = "Intel v0.36.0"
_STARTED, _RESTARTED = "registered after start", "again after a kubelet restart, slowest"
_PREFERRED = "GetPreferredAllocation, p50"

# By the start of a table's title: the Go program, and its figures over the release's.
_OVER_RELEASE: dict[str, tuple[str, dict[str, float]]] = {
    "gpu-plugin, balanced, 8 GPUs": (
        _INTEL,
        {
            _STARTED: 1013 / 213,
            _RESTARTED: 1006 / 4.6,
            "Allocate, p50": 1.49 / 0.69,
            _PREFERRED: 0.36 / 0.95,
            "resident memory": 17.2 / 33.3,
        },
    ),
    "gpu-plugin, balanced, 64 GPUs": (
        _INTEL,
        {
            _STARTED: 1033 / 250,
            _RESTARTED: 1006 / 4.6,
            "Allocate, p50": 9.93 / 0.68,
            _PREFERRED: 2.89 / 1.98,
            "resident memory": 18.2 / 35.1,
        },
    ),
    "nri-policy, 250": (
        "topology-aware v0.14.0",
        {"CreateContainer": 56.6 / 2.4, "Synchronize": 6933 / 48},
    ),
    "balloons, 250": ("balloons v0.14.0", {"CreateContainer": 16.1 / 2.4, "Synchronize": 693 / 48}),
}
_TARGETS = {("gpu-plugin, balanced, 64 GPUs", _PREFERRED): Target(1, at_least=True)}


def is_release(checkout: Path) -> bool:
    head = subprocess.run(["git", "-C", checkout, "rev-parse", "HEAD"], capture_output=True)
    return head.stdout.decode().strip() == RELEASE


def carried_over(title: str, over_release: Mapping[str, float | None]) -> Iterator[Table]:
    """`over_release` has today's figures over the release's, by their names in that table."""
    for start, (peer, ratios) in _OVER_RELEASE.items():
        if title.startswith(start):
            figures = []
            for name, ratio in ratios.items():
                value = ratio / own if (own := over_release.get(name)) else None
                figures.append(Figure(name, value, "x", _TARGETS.get((start, name))))
            yield Table(f"{peer} over closeknit, carried over by 0.1.0", "", figures)
