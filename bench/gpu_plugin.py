"""`closeknit gpu-plugin` on a small and a very large node."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.report import BenchError, Figure, Table, Target

Run = dict[str, Any]  # what bench.deviceplugin prints

RUNS = 3
# The idle window holds two of the plugin's 15 s safety rescans.
FULL = ("--idle=30", "--jitter=1")
QUICK = ("--idle=1", "--jitter=0.2", "--calls=200", "--hotplug=1", "--restarts=1")
WATCHED_PODS = 250


@dataclass(frozen=True)
class Load:
    gpus: int
    shares: int
    idle_ms_per_s: float  # the most that it may use


LOADS = (Load(8, 10, idle_ms_per_s=0.7), Load(64, 100, idle_ms_per_s=10))


def run(quick: bool) -> Iterator[Table]:
    if os.geteuid() != 0:
        raise BenchError("gpu-plugin needs root, to lay a fake node in a private mount namespace")
    how = "one quick trial" if quick else f"medians of {RUNS} runs"
    for load in LOADS:
        title = f"gpu-plugin, balanced, {load.gpus} GPUs x {load.shares} shares"
        print(f"Measuring {title} ...", file=sys.stderr)
        runs = [_drive(load, QUICK)] if quick else [_drive(load, FULL) for _ in range(RUNS)]
        yield Table(f"{title} ({how})", "", _figures(load, runs))
    title = f"gpu-plugin, fractions, watching {WATCHED_PODS} pods over TLS"
    print(f"Measuring {title} ...", file=sys.stderr)
    only_the_watch = (
        f"--pods={WATCHED_PODS}",
        "--idle=0",
        "--calls=0",
        "--hotplug=0",
        "--restarts=0",
    )
    runs = [
        _drive(LOADS[0], only_the_watch, "-resource-manager") for _ in range(1 if quick else RUNS)
    ]
    yield Table(f"{title} ({how})", "", _watch_figures(runs))


def _drive(load: Load, options: Iterable[str], *flags: str) -> Run:
    plugin = [
        str(Path(sys.executable).with_name("closeknit")),
        "gpu-plugin",
        f"-shared-dev-num={load.shares}",
        "-allocation-policy=balanced",
        *flags,
    ]
    with tempfile.NamedTemporaryFile("r") as log:
        driver = [sys.executable, "-m", "bench.deviceplugin", f"--gpus={load.gpus}", *options]
        done = subprocess.run(
            [*driver, f"--log={log.name}", "--", *plugin], capture_output=True, text=True
        )
        if done.returncode:
            raise BenchError(f"{done.stderr}The plugin's log:\n{log.read()}")
        result: Run = json.loads(done.stdout)
        if result["devices"] != load.gpus * load.shares or result["exit_status"] is not None:
            raise BenchError(f"wrong devices, or the plugin exited: {done.stdout}{log.read()}")
    return result


def _figures(load: Load, runs: list[Run]) -> list[Figure]:
    def median(read: Callable[[Run], float | None]) -> float | None:
        return _unless_missing(statistics.median, map(read, runs))

    def p50(method: str) -> float | None:
        return median(lambda run: run[method]["p50_ms"])

    registered = median(lambda run: run["registered_ms"])
    again = median(lambda run: _unless_missing(max, (r["registered_ms"] for r in run["restarts"])))
    seen = median(
        lambda run: _unless_missing(max, (ms for step in run["hotplug_ms"] for ms in step.values()))
    )
    ratio = median(lambda run: run["allocate"]["p50_ms"] / run["options"]["p50_ms"])
    resident = median(
        lambda run: max(run[when]["rss_mib"] for when in ("at_start", "idle", "after_calls"))
    )
    idle = median(lambda run: run["idle"]["cpu_ms"] / run["idle"]["seconds"])
    return [
        Figure("registered after start", registered, "ms", Target(400)),
        Figure("again after a kubelet restart, slowest", again, "ms", Target(50)),
        Figure("GPU change seen, slowest", seen, "ms", Target(100)),
        Figure("empty call, p50", p50("options"), "ms"),
        Figure("Allocate, p50", p50("allocate"), "ms"),
        Figure("Allocate over an empty call", ratio, "x", Target(1.3)),
        Figure("GetPreferredAllocation, p50", p50("preferred"), "ms"),
        Figure("resident memory", resident, "MiB", Target(38)),
        Figure("idle CPU", idle, "ms/s", Target(load.idle_ms_per_s)),
    ]


def _watch_figures(runs: list[Run]) -> list[Figure]:
    def median(read: Callable[[Run], float]) -> float:
        return statistics.median(map(read, runs))

    return [
        Figure("registered after start", median(lambda run: run["registered_ms"]), "ms"),
        Figure(
            "resident memory at its peak",
            median(lambda run: run["after_churn"]["peak_mib"]),
            "MiB",
            Target(55),
        ),
    ]


def _unless_missing(
    combine: Callable[[list[float]], float], values: Iterable[float | None]
) -> float | None:
    """One step that never finished must not hide behind those that did."""
    every = list(values)
    known = [value for value in every if value is not None]
    return combine(known) if len(known) == len(every) else None
