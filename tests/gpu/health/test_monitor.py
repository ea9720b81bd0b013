"""The health monitor, on generated trees and against fake sidecars."""

import asyncio
import errno
import logging
import os
import socket
import sys
import threading
from contextlib import asynccontextmanager

import pytest

from closeknit.daemon import uevents
from closeknit.daemon.logs import OncePerTopic
from closeknit.doctor.snapshot import copy_hardware
from closeknit.gpu.health import findings, level_zero, xpumd
from closeknit.gpu.health import kernel as gpu_wedged
from closeknit.gpu.health import kernel as reading
from closeknit.gpu.health import monitor as gpu_health
from closeknit.gpu.settings import HealthSettings
from closeknit.host.discovery.gpus import find_places, read_gpus
from closeknit.samples.roots import load_root
from tests.support.gpus import layout, plug, unplug
from tests.support.shared import SHARED
from tests.support.sidecars import FAILURE, WELL, LevelZero, Xpumd, double, number
from tests.support.waiting import eventually

GPU, OTHER = "0000:01:00.0", "0000:02:00.0"
DEVICE = f"/devices/pci0000:01/{GPU}"


class Netlink(socket.socket):
    """One end of a socket pair. A message's first byte is its sender's port; 255 is an overflow."""

    def recvfrom(self, size):
        message = self.recv(size)
        if message[0] == 255:
            raise OSError(errno.ENOBUFS, "full")
        return message[1:], (message[0], 1)


class Node:
    def __init__(self, root, kernel, caplog):
        self.root, self.kernel, self.caplog = root, kernel, caplog
        self.pci = root / f"sys{DEVICE}"
        self.changes = 0

    def write(self, name, content):
        (path := self.pci / name).parent.mkdir(parents=True, exist_ok=True)
        (fresh := self.root / "fresh").write_bytes(
            content if isinstance(content, bytes) else f"{content}\n".encode()
        )
        fresh.replace(path)

    def uevent(self, action, subsystem, path, *more, port=0):
        lines = [f"{action}@{path}", f"ACTION={action}", f"DEVPATH={path}"]
        self.kernel.send(
            bytes([port]) + "\0".join([*lines, f"SUBSYSTEM={subsystem}", *more]).encode()
        )

    def wedge(self, how="rebind,bus-reset", port=0):
        self.uevent("change", "drm", f"{DEVICE}/drm/card0", f"WEDGED={how}", port=port)

    def changed(self):
        self.changes += 1

    def scan(self):
        self.monitor.watch(read_gpus(load_root(str(self.root)).files()))

    @asynccontextmanager
    async def running(self, opted_in=True, **settings):
        root = load_root(str(self.root))
        settings = HealthSettings(**settings) if opted_in else None
        self.monitor = gpu_health.HealthMonitor(root, settings, self.changed)
        self.scan()
        task = asyncio.create_task(self.monitor.run())
        try:
            yield self.monitor
        finally:
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled(), task.exception()

    async def sick(self, cause):
        await eventually(lambda: cause in self.monitor.unhealthy.get(GPU, ""))

    async def well(self):
        await eventually(lambda: not self.monitor.unhealthy)

    def said(self, text):
        return sum(text in message for message in self.caplog.messages)


@pytest.fixture
def node(tmp_path, monkeypatch, caplog):
    kernel, ours = socket.socketpair(type=socket.SOCK_DGRAM)
    monkeypatch.setattr(uevents, "open_socket", lambda: Netlink(fileno=ours.detach()))
    monkeypatch.setattr(gpu_health, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(gpu_health, "_PROBE_SECONDS", 10)  # a busy machine is no slow GPU
    monkeypatch.setattr(level_zero, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(xpumd, "RETRY_SECONDS", 0.01)
    monkeypatch.chdir(tmp_path)  # for short socket paths
    caplog.set_level(logging.INFO, "closeknit")
    monkeypatch.setattr(caplog.handler, "filters", [OncePerTopic()])
    with kernel, ours:
        yield Node(tmp_path, kernel, caplog)


@pytest.mark.parametrize(
    ("driver", "sensor", "limit"),
    [
        ("i915", "temp1", "temp_limit"),
        ("i915", "temp1", "gpu_temp_limit"),
        ("xe", "temp2", "gpu_temp_limit"),
        ("xe", "temp3", "memory_temp_limit"),
    ],
)
async def test_a_hot_gpu_is_unhealthy_from_the_start_and_recovers(node, driver, sensor, limit):
    plug(node.root, layout(0, driver=driver), layout(1))
    node.write(f"hwmon/hwmon0/{sensor}_input", 81000)
    async with node.running(**{limit: 80}) as monitor:
        assert list(monitor.unhealthy) == [GPU]
        node.write(f"hwmon/hwmon0/{sensor}_input", 75000)
        await node.well()
    assert (node.changes, node.said("is unhealthy: the kernel read 81 °C")) == (1, 1)
    assert node.said("is healthy again") == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("survivability_mode", "Runtime", "survivability mode"),
        ("drm/card0/device_memory_health", "EC_FAILED", "memory health is EC_FAILED"),
        ("config", b"\xff" * 64, "fallen off the PCI bus"),
    ],
)
async def test_the_kernels_signals_come_and_go(node, name, content, cause):
    plug(node.root, layout(0))
    node.write("config", b"\xff" * 4 + bytes(60))  # as on a VF in good health
    node.write("drm/card0/device_memory_health", "OK")
    async with node.running() as monitor:
        assert not monitor.unhealthy
        node.write(name, content)
        await node.sick(cause)
        (node.pci / name).unlink()
        await node.well()
    assert node.changes == 2


async def test_survivability_without_a_card_and_files_that_go(node):
    plug(node.root, gpu := layout(None, bus=1, driver="xe"))
    node.write("survivability_mode", "Boot")
    async with node.running() as monitor:
        assert "survivability" in monitor.unhealthy[GPU]
        unplug(node.root, gpu)
        await node.sick("files have gone")
        node.scan()
        assert not monitor.unhealthy


async def test_vfs_share_the_fate_of_their_pf(node):
    vf = layout(1, path="pci0000:01/0000:01:00.1", parent=GPU)
    plug(node.root, layout(0, vfs=1), vf)
    node.write("hwmon/hwmon0/temp1_input", 101000)
    async with node.running() as monitor:
        assert f"its PF {GPU} is unhealthy" in monitor.unhealthy[vf.address]


async def test_a_poll_interns_no_name_of_a_gpu(node, monkeypatch):
    plug(node.root, layout(0))
    interned, asked = set(), []
    monkeypatch.setattr(gpu_wedged, "is_wedged", lambda *_: asked.append(1) or True)
    async with node.running():
        monkeypatch.setattr(sys, "intern", lambda name: interned.add(name) or name)
        asked.clear()
        await eventually(lambda: len(asked) > 2)
    assert not interned & {GPU, "card0", "renderD128"}


async def test_a_gpu_that_wedged_before_the_start_is_not_offered(node, monkeypatch):
    plug(node.root, layout(0, driver="xe"), layout(1))
    asked, wedged = [], {"renderD128"}

    def is_wedged(path, driver):
        asked.append((name := os.path.basename(path), driver))
        return name in wedged

    monkeypatch.setattr(gpu_wedged, "is_wedged", is_wedged)
    async with node.running() as monitor:
        assert monitor.unhealthy == {
            GPU: "its driver refuses work, so it is wedged (to recover: rebind)"
        }
        await eventually(lambda: asked.count(("renderD128", "xe")) > 2)
        wedged.clear()
        await node.well()
    assert asked.count(("renderD129", "i915")) == 1


async def test_a_sleeping_gpu_is_not_woken(node, monkeypatch):
    plug(node.root, layout(0))
    node.write("hwmon/hwmon0/temp1_input", 101000)
    async with node.running():
        node.write("power/runtime_status", "suspended")
        await node.well()
    monkeypatch.setattr(gpu_health, "_start_probe", None)
    async with node.running() as monitor:
        assert not monitor.unhealthy


async def test_a_read_that_hangs_holds_up_nothing_else(node, monkeypatch):
    plug(node.root, layout(0), layout(1))
    release, held, probe = threading.Event(), [], reading.probe

    def hanging(root, place):
        if place.address == OTHER:
            held.append(place)
            release.wait()
        return probe(root, place)

    monkeypatch.setattr(reading, "probe", hanging)
    monkeypatch.setattr(gpu_health, "_PROBE_SECONDS", 0.01)
    monkeypatch.setattr(gpu_health, "_STUCK_SECONDS", 0)
    async with node.running():
        node.write("hwmon/hwmon0/temp1_input", 101000)
        await node.sick("101 °C")
        await eventually(lambda: node.said(f"{OTHER}) does not answer") == 1)
        assert len(held) == 1
        release.set()


async def test_with_no_settings_heat_is_ignored_and_a_wedge_outlasts_a_reload(node):
    plug(node.root, layout(0))
    node.write("hwmon/hwmon0/temp1_input", 150_000)
    async with node.running(opted_in=False) as monitor:
        assert not monitor.unhealthy
        node.wedge()
        await node.sick("wedged")
        for settings, is_hot in ((HealthSettings(), True), (None, False)):
            monitor.reconfigure(settings)
            node.scan()
            await node.sick("150" if is_hot else "wedged")
            assert ("wedged" in monitor.unhealthy[GPU], "150" in monitor.unhealthy[GPU]) == (
                True,
                is_hot,
            )


async def test_with_no_settings_the_driver_is_asked_again_but_never_in_its_sleep(node, monkeypatch):
    plug(node.root, layout(0))
    node.write("power/runtime_status", "suspended")
    answers = []
    monkeypatch.setattr(gpu_wedged, "can_ask", lambda *_: True)
    monkeypatch.setattr(gpu_wedged, "is_wedged", lambda *_: answers.append(1) or len(answers) > 1)
    monkeypatch.setattr(gpu_health, "_IDLE_POLL_SECONDS", 0.01)
    monkeypatch.setattr(gpu_health, "_ASK_SECONDS", 0)
    async with node.running(opted_in=False):
        await asyncio.sleep(0.05)
        assert not answers
        node.write("power/runtime_status", "active")
        await node.sick("refuses work")


async def test_only_the_kernel_can_wedge_a_gpu_and_a_rebind_cures_it(node):
    plug(node.root, layout(0), layout(1))
    async with node.running() as monitor:
        node.wedge(port=7)
        node.wedge("none")
        node.uevent("add", "net", "/devices/virtual/net/veth0")
        node.kernel.send(b"\0\xfe\xff junk")
        node.kernel.send(b"\xff")
        await eventually(lambda: node.changes == 2)  # `none`, and the overflow
        assert not monitor.unhealthy
        node.wedge()
        await node.sick("wedged (to recover: rebind,bus-reset)")
        node.uevent("bind", "pci", f"/devices/pci0000:02/{OTHER}")
        await eventually(lambda: node.changes == 4)
        node.scan()
        assert list(monitor.unhealthy) == [GPU]
        node.uevent("bind", "pci", DEVICE)
        await node.well()

        node.wedge()
        await node.sick("wedged")
        (node.pci / "drm/card0").rename(node.root / "old")  # a rebind whose events are lost
        (node.pci / "drm/card0").mkdir()
        await node.well()


async def test_it_works_where_netlink_is_refused(node, monkeypatch):
    def refuse():
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(uevents, "open_socket", refuse)
    plug(node.root, layout(0))
    async with node.running():
        node.write("survivability_mode", "")
        await node.sick("survivability")
    assert node.said("No uevents (Operation not permitted)") == 1


async def test_level_zero_may_be_late_fail_and_die(node, monkeypatch):
    plug(node.root, layout(0))
    sidecar = LevelZero("l0.sock", GetDeviceHealth=FAILURE, GetDeviceTemperature=b"\xff")
    sidecar.replies["GetDeviceMemoryAmount"] = number(1, 16 << 30)
    async with node.running(level_zero_socket="l0.sock", memory_temp_limit=80) as monitor:
        await eventually(lambda: node.said("No answer from a Level Zero sidecar"))
        with sidecar:
            await eventually(lambda: monitor.memory_bytes == {GPU: 16 << 30})
            assert sidecar.requests[0] == ("GetDeviceHealth", b"\n\x0c0000:01:00.0")
            assert (monitor.unhealthy, node.changes) == ({}, 1)
            for reply, cause in [
                (b"\x10\x01\x18\x01", "reports a memory fault"),
                (b"\x08\x01\x18\x01", "reports a bus fault"),
                (b"", "a memory fault, a bus fault and a SoC fault"),
            ]:
                sidecar.replies["GetDeviceHealth"] = reply
                await node.sick(cause)
            sidecar.replies["GetDeviceHealth"] = WELL
            await node.well()
            monkeypatch.setattr(findings, "STALE_SECONDS", 0.5)
            sidecar.replies["GetDeviceTemperature"] = (
                double(1, 90) + double(2, 85) + double(3, 80.5)
            )
            await node.sick("80.5 °C on its memory sensor")
        await node.well()
        assert node.said("Nothing has confirmed this")
        with sidecar:
            await node.sick("80.5 °C")
    assert node.said("gives no health for 0000:01:00.0: nope") == 1


async def test_xpumd_is_followed_however_its_stream_ends(node, monkeypatch):
    plug(node.root, layout(0))
    sidecar = Xpumd("x.sock")
    async with node.running(xpumd_socket="x.sock") as monitor:
        await eventually(lambda: node.said("No news from xpumd"))
        with sidecar:
            for count, end in enumerate([Xpumd.END, b"\xff", *[Xpumd.BREAK] * 7], start=2):
                sidecar.report(GPU, 2, memory=[1 << 30, 2 << 30])
                await node.sick(r"xpumd reports a warning in memory (ecc\n)")
                sidecar.report("01:00.0", count % 2)  # unknown, or OK
                await node.well()
                sidecar.outbox.put(end)
                await eventually(lambda count=count: len(sidecar.requests) == count)
            assert monitor.memory_bytes == {GPU: 3 << 30}
            monkeypatch.setattr(findings, "STALE_SECONDS", 0.5)
            sidecar.report(GPU, 4)
            await node.sick("a failure")
        await node.well()


async def test_a_silent_xpumd_is_asked_afresh_and_its_news_awaits_a_new_gpu(node, monkeypatch):
    monkeypatch.setattr(xpumd, "SILENCE_SECONDS", 0.3)
    plug(node.root, layout(1))
    with Xpumd("x.sock") as sidecar:
        sidecar.report(GPU, 3)
        async with node.running(xpumd_socket="x.sock") as monitor:
            await eventually(lambda: node.said("xpumd answers") and len(sidecar.requests) > 1)
            plug(node.root, layout(0))
            node.scan()
            assert "a critical state" in monitor.unhealthy[GPU]


def test_a_snapshot_holds_the_health_files(node):
    plug(node.root, layout(0, driver="xe"))
    files = {"drm/card0/device_memory_health": "ALARM", "power/runtime_status": "active"}
    for name, content in (files | {"survivability_mode": "", "config": "serial"}).items():
        node.write(name, content)
    copy = copy_hardware(load_root(str(node.root)).files())
    files |= {"hwmon/hwmon0/temp3_label": "vram", "hwmon/hwmon0/temp3_input": "48000"}
    files |= {"survivability_mode": "", "config": None}
    assert {name: copy.text(f"/sys{DEVICE}/{name}") for name in files} == files


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ("arc-a380-i915", {("pkg", "gpu", 55)}),
        ("arc-b580-xe", {("pkg", "gpu", 54), ("vram_ch_4", "memory", 52), ("pcie", "other", 58)}),
    ],
)
def test_the_sensors_of_real_cards(machine, expected):
    if not (path := SHARED / f"machines/gpu-only/{machine}.tar.xz").exists():
        pytest.skip("needs the shared captures")
    root = load_root(str(path))
    (place,) = find_places(root.files())
    found = reading.probe(root, place).temperatures
    assert expected <= {(one.sensor, one.part, one.celsius) for one in found}
