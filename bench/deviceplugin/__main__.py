"""Measure a kubelet device plugin from the outside.

    python -m bench.deviceplugin [OPTIONS] -- PLUGIN [ARG ...]

The driver moves into its own network and mount namespace (as root), lays a fake node over
/sys, /dev, /run and /var/lib there, plays the kubelet, starts the plugin with its default
paths, and prints one JSON object. It speaks only the v1beta1 device plugin protocol and
treats device IDs as opaque. A step that the plugin does not finish in time is reported as null.
Memory and CPU figures are those of the started process, so a wrapper script must `exec`.
"""

import argparse
import contextlib
import json
import os
import queue
import random
import subprocess
import sys
import time
from collections.abc import Callable
from time import perf_counter as now
from typing import Any

from bench.deviceplugin.cluster import FakeCluster
from bench.deviceplugin.kubelet import Kubelet
from bench.deviceplugin.node import Gpu, enter_fake_node
from bench.deviceplugin.wire import PLUGIN_DIR, pb
from bench.process import cpu_seconds, measure_idle, memory, ms


def measure_calls(
    pid: int, call: Callable[..., bytes], requests: list[bytes], args: argparse.Namespace
) -> dict[str, float]:
    """Time sequential calls after one warm-up pass, within a count and a time budget."""
    first = now()
    call(requests[0], timeout=args.timeout)
    first = now() - first
    for request in requests:
        call(request, timeout=args.timeout)
    samples: list[float] = []
    cpu, deadline = cpu_seconds(pid), now() + args.call_seconds
    while len(samples) < args.calls and now() < deadline:
        start = now()
        call(requests[len(samples) % len(requests)], timeout=args.timeout)
        samples.append(now() - start)
    cpu = cpu_seconds(pid) - cpu
    samples.sort()
    count = len(samples)
    return {
        "n": count,
        "first_ms": ms(first),
        "p50_ms": ms(samples[count // 2]),
        "p99_ms": ms(samples[int(count * 0.99)]),
        "cpu_ms": ms(cpu / count),
    }


def measure_rpcs(
    pid: int, kubelet: Kubelet, ids: list[str], preferred: bool, args: argparse.Namespace
) -> dict[str, Any]:
    shuffler = random.Random(0)  # the kubelet sends IDs in no particular order
    result = {"options": measure_calls(pid, kubelet.method("GetDevicePluginOptions"), [b""], args)}
    if preferred:
        call = kubelet.method("GetPreferredAllocation")
        requests = [
            pb.ChoicePerContainer(
                containers=[pb.Choice(available=shuffler.sample(ids, len(ids)), size=args.size)]
            ).SerializeToString()
            for _ in range(8)
        ]
        result["preferred"] = measure_calls(pid, call, requests, args)
        chosen = set(
            pb.IdsPerContainer.FromString(call(requests[0], timeout=args.timeout)).containers[0].ids
        )
        if len(chosen) != args.size or not chosen <= set(ids):
            sys.exit(f"GetPreferredAllocation gave a wrong answer: {sorted(chosen)}")
    call = kubelet.method("Allocate")
    spread = sorted(ids)[:: max(1, len(ids) // args.gpus)]  # in time, every GPU has been in use
    requests = [
        pb.IdsPerContainer(
            containers=[pb.Ids(ids=[spread[(i + k) % len(spread)] for k in range(args.size)])]
        ).SerializeToString()
        for i in range(len(spread))
    ]
    result["allocate"] = measure_calls(pid, call, requests, args)
    grant = pb.GrantPerContainer.FromString(call(requests[0], timeout=args.timeout)).containers[0]
    if not grant.devices and not grant.cdi_devices:
        sys.exit("Allocate granted no device")
    return result


def measure_hotplug(kubelet: Kubelet, count: int, args: argparse.Namespace) -> list[dict[str, Any]]:
    """Add and remove one GPU at random moments; stop at the first change that goes unnoticed."""
    spare = Gpu(args.gpus)
    steps = [
        ("add", spare.plug, lambda n: n > count),
        ("remove", spare.unplug, lambda n: n == count),
    ]
    if args.remove_first:
        spare = args.cards[-1]
        steps = [
            ("remove", spare.unplug, lambda n: n < count),
            ("add", spare.plug, lambda n: n == count),
        ]
    events: list[dict[str, Any]] = []
    for name, change, wanted in steps * args.hotplug:
        time.sleep(random.uniform(0, args.jitter))
        start = now()
        change()
        try:
            events.append({name: ms(kubelet.await_list(wanted, args.timeout)[0] - start)})
        except queue.Empty:
            return [*events, {name: None}]
    return events


def restart_kubelet(old: Kubelet, timeout: float) -> tuple[Kubelet, dict[str, float | None]]:
    """Do what a restarting kubelet does: drop connections, delete every socket, listen again."""
    old.stop()
    time.sleep(0.2)
    start = now()
    for path in PLUGIN_DIR.iterdir():
        if path.is_socket():
            path.unlink()
    kubelet = Kubelet(old.resource)
    result: dict[str, float | None] = {"registered_ms": None, "listed_ms": None}
    with contextlib.suppress(queue.Empty):
        result["registered_ms"] = ms(kubelet.accept(timeout)[0] - start)
        result["listed_ms"] = ms(kubelet.await_list(bool, timeout)[0] - start)
    return kubelet, result


def measure(args: argparse.Namespace) -> dict[str, Any]:
    enter_fake_node()
    args.cards = [Gpu(index) for index in range(args.gpus)]
    for card in args.cards:
        card.plug()
    kubelet = Kubelet(args.resource)
    cluster = FakeCluster(args.pods) if args.pods else None
    environment = os.environ | (cluster.environment if cluster else {})
    with open(args.log, "ab") as log:
        start = now()
        plugin = subprocess.Popen(
            args.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
    try:
        registered, request = kubelet.accept(args.timeout)
        listed, devices = kubelet.await_list(bool, args.timeout)
        ids = [device.id for device in devices]
        result: dict[str, Any] = {
            "resource": request.resource,
            "gpus": args.gpus,
            "devices": len(ids),
            "with_numa": sum(bool(device.topology.nodes) for device in devices),
            "registered_ms": ms(registered - start),
            "listed_ms": ms(listed - start),
            "start_cpu_ms": ms(cpu_seconds(plugin.pid)),
            "at_start": memory(plugin.pid),
        }
        if cluster:
            cluster.churn(args.timeout)
            result["after_churn"] = memory(plugin.pid)
        if args.idle:
            result["idle"] = measure_idle(plugin.pid, args.idle)
        if args.calls:
            result |= measure_rpcs(plugin.pid, kubelet, ids, request.options.preferred, args)
            result["after_calls"] = memory(plugin.pid)
        result["hotplug_ms"] = measure_hotplug(kubelet, len(ids), args)
        result["restarts"] = []
        for _ in range(args.restarts):
            kubelet, outcome = restart_kubelet(kubelet, args.timeout)
            result["restarts"].append(outcome)
        return result | {"exit_status": plugin.poll()}
    except queue.Empty:
        sys.exit(
            f"no registration or device list in {args.timeout} s (exit status {plugin.poll()})"
        )
    finally:
        plugin.kill()
        plugin.wait()
        kubelet.stop()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--gpus", type=int, default=8)
    add("--resource", default="", help="follow the first resource whose name contains this")
    add("--idle", type=float, default=30, help="seconds to watch the idle plugin")
    add("--calls", type=int, default=1000, help="most calls per method")
    add("--call-seconds", type=float, default=5, help="most seconds per method")
    add("--size", type=int, default=1, help="devices per request")
    add("--hotplug", type=int, default=3, help="add/remove rounds")
    add("--remove-first", action="store_true", help="start each round with the removal")
    add("--jitter", type=float, default=5, help="longest random pause before a change")
    add("--restarts", type=int, default=3, help="kubelet restarts")
    add("--pods", type=int, default=0, help="serve this many from a fake API server")
    add("--timeout", type=float, default=15)
    add("--log", default=os.devnull, help="file for the plugin's output")
    add("command", nargs="+")
    print(json.dumps(measure(parser.parse_args())))


if __name__ == "__main__":
    main()
