"""Measure closeknit against its targets. Exit status: 0 all met, 1 one missed, 2 could not run."""

import argparse
import compileall
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import closeknit
from bench import (
    agent,
    binding,
    by_name,
    dra,
    explain,
    gpu_plugin,
    joint,
    nodes,
    nri_policy,
    peers,
    pod_start,
    scheduler,
    verifier,
)
from bench.report import BenchError, Table, hardware, read_tables

# A benchmark is a module with `run(quick)`, which yields each table as soon as it is measured.
BENCHMARKS: dict[str, Callable[[bool], Iterator[Table]]] = {
    "gpu-plugin": gpu_plugin.run,
    "explain": explain.run,
    "by-name": by_name.run,
    "nri-policy": nri_policy.run,
    "balloons": nri_policy.run_balloons,
    "joint": joint.run,
    "agent": agent.run,
    "pod-start": pod_start.run,
    "dra": dra.run,
    "verifier": verifier.run,
    "scheduler": scheduler.run,
    "binding": binding.run,
    "nodes": nodes.run,
}
_IN_TURNS = ("nri-policy", "balloons")  # with --beside, these drive both programs themselves
_PYTHON = ".venv/bin/python"


def _run_in(checkout: Path, name: str, quick: bool) -> list[tuple[str, dict[str, float]]]:
    """Read the printed tables, since every release has those."""
    command = [checkout.absolute() / _PYTHON, "-m", "bench", name, *["--quick"] * quick]
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=checkout, env=env, stdout=subprocess.PIPE, text=True)
    if not (tables := read_tables(done.stdout)):
        print(f"bench: {checkout} has no figures for {name}", file=sys.stderr)
    return tables


def _take_match(tables: list[tuple[str, dict[str, float]]], title: str) -> dict[str, float]:
    """Titles hold measured counts, so they match by their words, and then by their order."""
    for at, (other, _) in enumerate(tables):
        if re.sub("[0-9,]", "", other) == re.sub("[0-9,]", "", title):
            return tables.pop(at)[1]
    return {}


def _measure(
    name: str, checkout: Path | None, quick: bool
) -> Iterator[tuple[Table, dict[str, float] | None]]:
    """Yield each table, with the other checkout's figures if it is to show them."""
    others = _run_in(checkout, name, quick) if checkout and name not in _IN_TURNS else None
    is_release = bool(checkout and peers.is_release(checkout))
    for table in BENCHMARKS[name](quick):
        beside = None if others is None else _take_match(others, table.title)
        yield table, beside
        if is_release and beside is not None:
            ratios = {one.name: one.over(beside) for one in table.figures}
            yield from ((one, None) for one in peers.carried_over(table.title, ratios))
    if checkout and name in _IN_TURNS:
        table = nri_policy.in_turns(name, checkout.absolute() / _PYTHON, quick, is_release)
        yield table, None
        if is_release:
            ratios = {one.name.removesuffix(", ratio"): one.value for one in table.figures}
            yield from ((one, None) for one in peers.carried_over(table.title, ratios))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    known = ", ".join(BENCHMARKS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{known}; all by default")
    parser.add_argument("--quick", action="store_true", help="a short trial: not for quoting")
    parser.add_argument(
        "--beside",
        type=Path,
        metavar="DIR",
        help="also run the benchmarks of the checkout in DIR, with its .venv, and print the "
        "ratios. If that is a git checkout of release 0.1.0, also print those to the Go programs",
    )
    args = parser.parse_args()
    if args.beside and not (args.beside / _PYTHON).exists():
        parser.error(f"{args.beside / _PYTHON} does not exist; install that checkout first")
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark is called {unknown[0]}; choose from {known}")

    for directory in closeknit.__path__:  # an installed package starts from bytecode
        compileall.compile_dir(directory, quiet=1)
    print(hardware(), flush=True)
    met = True
    try:
        for name in args.names or BENCHMARKS:
            for table, beside in _measure(name, args.beside, args.quick):
                print(f"\n{table.render(beside)}", flush=True)
                met &= all(figure.met for figure in table.figures)
    except BenchError as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
