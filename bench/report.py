"""What every benchmark prints: figures beside their targets and baselines, as Markdown."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


class BenchError(Exception):
    """A benchmark could not be run."""


@dataclass(frozen=True)
class Target:
    limit: float
    strict: bool = False  # the limit itself is a miss
    at_least: bool = False  # more is better

    @property
    def sign(self) -> str:
        return (">" if self.at_least else "<") + ("" if self.strict else "=")

    def met_by(self, value: float) -> bool:
        return not self.strict if value == self.limit else (value > self.limit) == self.at_least


@dataclass(frozen=True)
class Figure:
    name: str
    value: float | None  # None if the program never finished the step
    unit: str
    target: Target | None = None
    baseline: float | None = None

    @property
    def met(self) -> bool:
        if self.value is None:
            return False
        return self.target is None or self.target.met_by(self.value)

    def cells(self) -> tuple[str, ...]:
        target = ""
        if self.target:
            target = f"{self.target.sign} {self._amount(self.target.limit)}"
        verdict = "MISSED" if not self.met else "met" if self.target else ""
        value = self._amount(self.value) or "never"
        return self.name, value, target, self._amount(self.baseline), verdict

    def over(self, others: Mapping[str, float]) -> float | None:
        other = others.get(self.name)
        return self.value / other if other and self.value is not None else None

    def beside(self, others: Mapping[str, float]) -> tuple[str, str]:
        ratio = self.over(others)
        return self._amount(others.get(self.name)), "" if ratio is None else f"{ratio:.2f}"

    def _amount(self, value: float | None) -> str:
        if value is None:
            return ""
        return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"


@dataclass(frozen=True)
class Table:
    title: str
    baseline: str  # whose figures the baselines are; empty for none
    figures: Sequence[Figure]

    def render(self, beside: Mapping[str, float] | None = None) -> str:
        """`beside` has another checkout's figures by name, which adds two columns."""
        head = ("figure", "closeknit", "target", self.baseline, "verdict")
        rows = [head, ("---",) * len(head), *(figure.cells() for figure in self.figures)]
        if beside is not None:
            added = [("beside", "ratio"), ("---", "---"), *(f.beside(beside) for f in self.figures)]
            rows = [row + more for row, more in zip(rows, added, strict=True)]
        if not self.baseline:
            rows = [row[:3] + row[4:] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
        return "\n".join((self.title, "", *lines))


def read_tables(text: str) -> list[tuple[str, dict[str, float]]]:
    """Read printed tables back: each title, with its figures by name."""
    value = r"^\| (.+?) +\| (-?[0-9][0-9,.e+-]*) "
    return [
        (title, {name: float(n.replace(",", "")) for name, n in re.findall(value, rows, re.M)})
        for title, rows in re.findall(r"^(.+)\n\n((?:\|.*\n)+)", text, re.M)
    ]


def hardware() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"Hardware: {len(os.sched_getaffinity(0))} CPUs of {model[1] if model else 'unknown model'}"
        f" ({platform.machine()}), Linux {platform.release()}, Python {platform.python_version()},"
        f" load average {os.getloadavg()[0]:.1f}"
    )
