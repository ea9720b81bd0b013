#!/usr/bin/env python3
"""Stand in front of runc while the lab shows a fake machine.

The kernel refuses CPUs and NUMA nodes that do not exist. So take `cpus` and `mems` out of
`runc create` and `runc update`, and record them in /run/lab/cpusets/CONTAINER_ID.json.
CONTAINER_ID.history gains a line of CPUs each time.
containerd's own copy of the spec, which NRI plugins see, keeps the requested values.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any


def divert(resources: dict[str, Any], container_id: str) -> None:
    record = Path("/run/lab/cpusets", f"{container_id}.json")
    cpu = resources.get("cpu") or {}
    cpuset = json.loads(record.read_text()) if record.exists() else {}
    cpuset.update({key: cpu.pop(key) for key in ("cpus", "mems") if cpu.get(key)})
    record.parent.mkdir(parents=True, exist_ok=True)
    record.with_suffix(".new").write_text(json.dumps(cpuset) + "\n")
    record.with_suffix(".new").replace(record)
    with record.with_suffix(".history").open("a") as history:
        print(cpuset.get("cpus", ""), file=history)


def main(args: list[str]) -> int:
    stdin = None
    if "create" in args:
        config = Path(args[args.index("--bundle") + 1], "config.json")
        spec = json.loads(config.read_text())
        divert(spec["linux"].get("resources") or {}, args[-1])
        config.write_text(json.dumps(spec))
    elif "update" in args:
        update = json.load(sys.stdin)
        divert(update, args[-1])
        stdin = json.dumps(update).encode()
    return subprocess.run(["runc", *args], input=stdin, close_fds=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
