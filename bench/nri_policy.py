"""`closeknit nri-policy` while a 256-CPU node fills up."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Any

from bench.report import BenchError, Figure, Table, Target

Run = dict[str, Any]  # what the driver prints

SHARED = Path(os.environ.get("CLOSEKNIT_SHARED", Path(__file__).parents[2] / "shared"))
DRIVER = SHARED / "checks/nri/nri_driver.py"
USUAL, HUGE = 250, 2500
FULL = ("--idle=5", "--restarts=9")  # a ratio of two short times needs steady medians
QUICK = ("--idle=0.2", "--starts=1", "--restarts=1")

CLASSES = {
    "cpuClasses": [
        {"name": "idle", "minFreq": "min", "maxFreq": "base"},
        {"name": "fast", "minFreq": "base", "maxFreq": "turbo"},
    ],
    "sharedPoolCPUClass": "idle",
    "defaultExclusiveCPUClass": "fast",
}
BALLOONS = {  # as upstream's chart has them
    "allocatorTopologyBalancing": True,
    "balloonTypes": [
        {
            "name": "own",
            "preferNewBalloons": True,
            "matchExpressions": [
                {"key": "qosclass", "operator": "Equals", "values": ["Guaranteed"]}
            ],
        },
        {
            "name": "default",
            "preferNewBalloons": True,
            "maxBalloons": 2,
            "shareIdleCPUsInSame": "package",
        },
    ],
}
_POLICY = {
    "nri-policy": (),
    "balloons": ("--kind=BalloonsPolicy", "--config", json.dumps(BALLOONS)),
}

ROUNDS = 7
_CALLS = {"CreateContainer": "create", "Synchronize": "synchronize"}
_MOST_OF_RELEASE = {"nri-policy": (0.75, 0.7), "balloons": (0.67, 1)}  # of 0.1.0's times for those


def run(quick: bool) -> Iterator[Table]:
    how = "one quick trial" if quick else "one run"
    options = QUICK if quick else FULL

    print("Measuring nri-policy ...", file=sys.stderr)
    plain = _drive(*options, "--sizes", USUAL, HUGE)
    yield Table(f"nri-policy, 256 CPUs, {USUAL} containers ({how})", "", _usual(plain))
    yield Table(f"nri-policy, 256 CPUs, {HUGE:,} containers ({how})", "", _huge(*plain["sizes"]))

    print("Measuring nri-policy with CPU classes ...", file=sys.stderr)
    classed = _drive(*options, "--sizes", USUAL, "--config", json.dumps(CLASSES))
    title = f"nri-policy with CPU classes, 256 CPUs, {USUAL} containers ({how})"
    yield Table(title, "", _usual(classed))


def run_balloons(quick: bool) -> Iterator[Table]:
    print("Measuring nri-policy with balloons ...", file=sys.stderr)
    figures = _usual(_drive(*(QUICK if quick else FULL), "--sizes", USUAL, *_POLICY["balloons"]))
    figures[-1] = replace(figures[-1], target=Target(38))
    how = "one quick trial" if quick else "one run"
    yield Table(f"balloons, 256 CPUs, {USUAL} containers ({how})", "", figures)


def in_turns(name: str, python: Path, quick: bool, is_release: bool) -> Table:
    """Compare a policy with the topology-aware policy that is installed beside `python`.

    The machine's speed drifts, so each figure is the median of the ratios of neighbouring runs.
    """
    print(f"Measuring {name} in turns with {python.parent} ...", file=sys.stderr)
    options = ("--idle=0.2", "--starts=1", "--restarts=3", "--sizes", USUAL)
    rounds = [
        (_drive(*options, *_POLICY[name]), _drive(*options, python=python))
        for _ in range(1 if quick else ROUNDS)
    ]
    figures = []
    for (call, key), most in zip(_CALLS.items(), _MOST_OF_RELEASE[name], strict=True):
        ours, theirs = (
            [run["sizes"][0][key]["p50_ms"] for run in side] for side in zip(*rounds, strict=True)
        )
        target = Target(most) if is_release else None
        figures += [
            Figure(f"{call}, p50", median(ours), "ms", None, median(theirs)),
            Figure(f"{call}, ratio", median(map(truediv, ours, theirs)), "x", target),
        ]
    return Table(f"{name}, {USUAL} containers ({len(rounds)} rounds in turns)", "beside", figures)


def _drive(*options: object, python: Path = Path(sys.executable)) -> Run:
    if not DRIVER.is_file():
        raise BenchError(f"nri-policy needs {DRIVER}: set CLOSEKNIT_SHARED to the shared test data")
    policy = (python.with_name("closeknit"), "nri-policy")
    # Another checkout must not import this one's source.
    env = os.environ if python == Path(sys.executable) else {**os.environ, "PYTHONPATH": ""}
    with tempfile.NamedTemporaryFile("r") as log:
        command = (sys.executable, DRIVER, "bench", *options, f"--log={log.name}", "--", *policy)
        done = subprocess.run(
            [str(word) for word in command], capture_output=True, text=True, env=env
        )
        last_words = f"The plugin's log ends:\n{''.join(log.readlines()[-20:])}"
    if done.returncode:
        raise BenchError(f"{done.stdout}{done.stderr}{last_words}")
    result: Run = json.loads(done.stdout)
    for size in result["sizes"]:
        # A plugin that pins nothing would be the fastest of all.
        placed = size["filled"] == size["containers"] and size["create"]["updates_per_event"]
        if size["refused"] or not placed:
            raise BenchError(f"not every container was placed: {done.stdout}{last_words}")
    return result


def _usual(run: Run) -> list[Figure]:
    size = run["sizes"][0]
    create, synchronize = size["create"], size["synchronize"]["p50_ms"]
    started = run["start_to_synchronized_ms"]
    return [
        Figure("synchronized after start", started, "ms"),
        Figure("CreateContainer, p50", create["p50_ms"], "ms", Target(5)),
        Figure("CreateContainer, p99", create["p99_ms"], "ms", Target(20)),
        Figure("CPU for an event", size["cpu_ms_per_event"], "ms"),
        Figure("Synchronize", synchronize, "ms", Target(150)),
        Figure("resident memory, empty", run["idle"]["rss_mib"], "MiB"),
        Figure("resident memory, loaded", _resident(size), "MiB", Target(48)),
    ]


def _huge(usual: Run, huge: Run) -> list[Figure]:
    def growth(name: str, *keys: str) -> Figure:
        before, after = usual, huge
        for key in keys:
            before, after = before[key], after[key]
        return Figure(f"{name}, over that with {USUAL}", after / before, "x", Target(HUGE / USUAL))

    return [
        Figure("CreateContainer, p50", huge["create"]["p50_ms"], "ms"),
        Figure("CreateContainer, p99", huge["create"]["p99_ms"], "ms"),
        Figure("Synchronize, slowest", huge["synchronize"]["max_ms"], "ms", Target(2000)),
        Figure("resident memory, loaded", _resident(huge), "MiB"),
        growth("CPU for an event", "cpu_ms_per_event"),
        growth("Synchronize", "synchronize", "p50_ms"),
    ]


def _resident(size: Run) -> float:
    return max(size[when]["rss_mib"] for when in ("loaded", "after_synchronize"))
