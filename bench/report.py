"""What every benchmark prints: figures beside their targets and baselines, as Markdown."""

import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


class BenchError(Exception):
    """A benchmark could not be run."""


@dataclass(frozen=True)
class Target:
    limit: float
    strict: bool = False  # the limit itself is a miss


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
        if self.target is None:
            return True
        limit = self.target.limit
        return self.value < limit if self.target.strict else self.value <= limit

    def cells(self) -> tuple[str, ...]:
        target = ""
        if self.target:
            target = f"{'<' if self.target.strict else '<='} {self._amount(self.target.limit)}"
        verdict = "MISSED" if not self.met else "met" if self.target else ""
        value = self._amount(self.value) or "never"
        return self.name, value, target, self._amount(self.baseline), verdict

    def _amount(self, value: float | None) -> str:
        if value is None:
            return ""
        return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"


@dataclass(frozen=True)
class Table:
    title: str
    baseline: str  # whose figures the baselines are
    figures: Sequence[Figure]

    def __str__(self) -> str:
        head = ("figure", "closeknit", "target", self.baseline, "verdict")
        rows = [head, ("---",) * len(head), *(figure.cells() for figure in self.figures)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
        return "\n".join((self.title, "", *lines))


def hardware() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"Hardware: {len(os.sched_getaffinity(0))} CPUs of {model[1] if model else 'unknown model'}"
        f" ({platform.machine()}), Linux {platform.release()}, Python {platform.python_version()},"
        f" load average {os.getloadavg()[0]:.1f}"
    )
