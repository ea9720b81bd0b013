"""What a running process costs, read from outside."""

import contextlib
import time
from pathlib import Path


def ms(seconds: float) -> float:
    return round(seconds * 1000, 3)


def _status(task: Path) -> dict[str, str]:
    return dict(line.split(":", 1) for line in (task / "status").read_text().splitlines())


def memory(pid: int) -> dict[str, float]:
    status = _status(Path(f"/proc/{pid}"))
    fields = {"rss_mib": "VmRSS", "anon_mib": "RssAnon", "peak_mib": "VmHWM"}
    sizes = {name: round(int(status[key].split()[0]) / 1024, 1) for name, key in fields.items()}
    return sizes | {"threads": int(status["Threads"])}


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime((~pid << 3) | 2)  # the clock of clock_getcpuclockid(3)


def wakeups(pid: int) -> int:
    total = 0
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            total += int(_status(task)["voluntary_ctxt_switches"])
    return total


def measure_idle(pid: int, seconds: float) -> dict[str, float]:
    cpu, woken = cpu_seconds(pid), wakeups(pid)
    time.sleep(seconds)
    return {
        "seconds": seconds,
        "cpu_ms": ms(cpu_seconds(pid) - cpu),
        "wakeups": wakeups(pid) - woken,
    } | memory(pid)
