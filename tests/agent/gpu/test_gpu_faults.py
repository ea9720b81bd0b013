"""The GPU plugin and the labeler get over faults of the node with no one's help."""

import asyncio
import errno
import gc
import json
import logging
import os
import shutil
import socket
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import pytest

from closeknit.agent.gpu import labeler
from closeknit.agent.gpu.gpu_part import GpuPart
from closeknit.agent.store import Store
from closeknit.daemon import rpc
from closeknit.daemon.logs import OncePerTopic
from closeknit.demo.kubelet import Kubelet
from closeknit.deviceplugin import serve as device_plugin
from closeknit.deviceplugin import serve as endpoint
from closeknit.gpu import scanner
from closeknit.gpu.paths import plugin_paths
from closeknit.gpu.settings import GpuSettings, LabelSettings
from closeknit.host.discovery import gpu_memory
from closeknit.samples.roots import load_root
from tests.support.gpus import layout, plug, unplug
from tests.support.waiting import eventually

I915, SOCKET = "gpu.intel.com/i915", "gpu.intel.com-i915.sock"
SPEC, CDI_NAME = "intel.cdi.k8s.io-gpu-card0.yaml", "intel.cdi.k8s.io/gpu=card0"
REFUSALS = pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)


@asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled(), task.exception()


@contextmanager
def refusing(directory, code):
    """Yield the files and sockets that were refused in it. Modes would not stop root."""
    refused, replace, bind = [], os.replace, socket.socket.bind

    def check(path):
        if Path(path).parent.resolve() == directory:
            refused.append(Path(path).name)
            raise OSError(code, os.strerror(code))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", lambda draft, path: check(path) or replace(draft, path))
        patch.setattr(socket.socket, "bind", lambda one, path: check(path) or bind(one, path))
        yield refused


class Node:
    def __init__(self, root, caplog):
        self.root, self.caplog = root, caplog
        self.sockets = root / "var/lib/kubelet/device-plugins"
        self.cdi, self.state = root / "var/run/cdi", self.sockets / "closeknit"
        self.kubelet = Kubelet(self.sockets)
        self.cdi.mkdir(parents=True)
        plug(root, layout(0))

    def plugin(self):
        root = load_root(str(self.root))
        usual = dict.fromkeys(("kubelet", "state", "pod_resources", "feature_file", "cdi"))
        part = GpuPart(Store(), root, GpuSettings(), plugin_paths(root, **usual))
        return running(part.services()["The GPU plugin"]())

    def scanner(self, sizing=None):
        return scanner.Scanner(load_root(str(self.root)), GpuSettings(), self.root, None, sizing)

    async def has(self, gpus):
        await self.kubelet.until(lambda: self.kubelet.capacity() == {I915: gpus})

    async def grant(self):
        grant = await self.kubelet.plugins[I915].allocate(["card0-0"])
        assert grant.nodes == ("/dev/dri/card0", "/dev/dri/renderD128")
        return grant

    def said(self, text):
        return sum(text in message for message in self.caplog.messages)


@pytest.fixture
def node(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "closeknit")
    monkeypatch.setattr(caplog.handler, "filters", [OncePerTopic()])
    return Node(tmp_path.resolve(), caplog)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(device_plugin, "RESCAN_SECONDS", 0.02)
    monkeypatch.setattr(labeler, "_CHECK_SECONDS", 0.02)
    monkeypatch.setattr(endpoint, "_QUIET_RETRY_SECONDS", 0.005)
    monkeypatch.setattr(endpoint, "_LAST_RETRY_SECONDS", 0.02)


@REFUSALS
async def test_pods_get_plain_nodes_until_cdi_specs_can_be_written(node, quick, code):
    async with node.kubelet, node.plugin():
        with refusing(node.cdi, code) as refused:
            (node.cdi / SPEC).unlink(missing_ok=True)
            await node.has(1)
            await eventually(lambda: len(refused) > 2)
            assert (await node.grant()).cdi_names == ()
        await eventually((node.cdi / SPEC).exists)
        assert (await node.grant()).cdi_names == (CDI_NAME,)
    assert node.said("Cannot keep CDI specs") == 1


async def test_lost_cdi_specs_are_written_again_without_waiting_for_a_rescan(node, monkeypatch):
    monkeypatch.setattr(device_plugin, "RESCAN_SECONDS", None)
    async with node.kubelet, node.plugin():
        await node.has(1)
        for lose in ((node.cdi / SPEC).unlink, lambda: shutil.rmtree(node.cdi)) * 2:
            lose()
            await eventually((node.cdi / SPEC).exists)
        with refusing(node.cdi, errno.ENOSPC) as refused:
            (node.cdi / SPEC).unlink()
            await eventually(lambda: refused)
            await asyncio.sleep(0.1)
        assert refused == [SPEC]  # its own failed write is no reason to try again


async def test_a_cdi_directory_that_comes_late_is_used(node, quick):
    node.cdi.rmdir()
    async with node.kubelet, node.plugin():
        await node.has(1)
        assert ((await node.grant()).cdi_names, node.cdi.exists()) == ((), False)
        node.cdi.mkdir()
        await eventually((node.cdi / SPEC).exists)
        assert (await node.grant()).cdi_names == (CDI_NAME,)


@REFUSALS
async def test_the_card_record_is_written_once_it_can_be(node, quick, code):
    record = node.state / "gpu-cards.json"
    async with node.kubelet, node.plugin():
        with refusing(node.state, code) as refused:
            await node.has(1)
            plug(node.root, layout(1))
            await eventually(lambda: len(refused) > 2)
            await node.grant()
        await eventually(lambda: record.exists() and "card1" in record.read_text())
        shutil.rmtree(node.state)
        await eventually(record.exists)
    assert node.said(f"Cannot write {record}") == 1


@pytest.mark.parametrize(
    ("code", "fix"), [(errno.ENOSPC, "Make room"), (errno.EROFS, "Mount the directory read-write")]
)
async def test_the_old_connection_serves_while_no_socket_can_be_made(node, quick, code, fix):
    async with node.kubelet, node.plugin():
        await node.has(1)
        old = node.kubelet.plugins[I915]
        with refusing(node.sockets, code) as refused:
            (node.sockets / SOCKET).unlink()
            await eventually(lambda: len(refused) > 6 and node.said(fix))
            await node.grant()
        await node.kubelet.until(lambda: node.kubelet.plugins[I915] is not old)
        await node.has(1)
    assert node.said("cannot serve") == 1


async def test_a_kubelet_that_starts_in_mid_look_is_not_sent_to_a_socket_it_removed(
    node, quick, monkeypatch
):
    identity, hidden, starting = rpc.file_identity, node.root / "kubelet.sock", []

    def look(path):
        found = identity(path)
        if starting and path.name == SOCKET and found:
            starting.clear()
            path.unlink()
            hidden.rename(node.sockets / hidden.name)
        return found

    monkeypatch.setattr(rpc, "file_identity", look)
    monkeypatch.setattr(endpoint, "file_identity", look)
    register = endpoint.Endpoint._register
    served = []

    async def noting(self):
        served.append((node.sockets / SOCKET).exists())
        await register(self)

    monkeypatch.setattr(endpoint.Endpoint, "_register", noting)
    async with node.kubelet:
        (node.sockets / hidden.name).rename(hidden)
        async with node.plugin():
            await eventually(lambda: node.said("Waiting for the kubelet"))
            starting.append(True)
            await node.has(1)
    assert served == [True]


async def test_a_running_kubelet_keeps_its_gpus_when_its_directory_is_removed(node, quick):
    async with node.plugin():
        async with node.kubelet:
            await node.has(1)
            shutil.rmtree(node.sockets)
            plug(node.root, layout(1))
            await node.has(2)
            node.sockets.mkdir()
            plug(node.root, layout(2))
            await node.has(3)
            await node.grant()
        async with node.kubelet:
            await node.has(3)


@pytest.mark.parametrize(
    ("code", "fix"), [(errno.ENOSPC, "Make room"), (errno.EROFS, "directory read-write")]
)
async def test_the_feature_file_is_written_once_it_can_be_and_again_if_lost(node, quick, code, fix):
    (directory := node.root / "features.d").mkdir()
    path = directory / "gpus.txt"
    async with running(labeler.keep_feature_file(load_root(str(node.root)), LabelSettings(), path)):
        with refusing(directory, code) as refused:
            await eventually(lambda: len(refused) > 2)
        await eventually(path.exists)
        shutil.rmtree(directory)
        await eventually(lambda: node.said("No such file"))
        directory.mkdir()
        await eventually(path.exists)
        assert "gpu.intel.com/cards=card0\n" in path.read_text()
    assert (node.said(os.strerror(code)), node.said("No such file")) == (1, 1)
    assert node.said(fix)


def test_a_gpu_that_no_pod_holds_returns_under_the_kernels_number(node):
    looker = node.scanner()
    looker.scan()
    unplug(node.root, layout(0))
    assert looker.scan().offered == ()
    plug(node.root, layout(4, bus=1))
    for _ in range(2):
        assert looker.scan().offered[0].devices[0].ids == ("card4-0",)
    cards = json.loads((node.root / "gpu-cards.json").read_text())["cards"]
    assert cards == {"card4": "0000:01:00.0"}


def test_a_gpu_that_goes_at_any_step_of_a_scan_is_offered_whole_or_not_at_all(node, monkeypatch):
    leaver, lstat = layout(1, driver="xe", numa_node=1), os.lstat
    alone = node.scanner().scan().offered
    plug(node.root, leaver)
    both, steps_left = node.scanner().scan().offered, -1

    def counting(*args, **options):
        nonlocal steps_left
        if (steps_left := steps_left - 1) == 0:
            unplug(node.root, leaver)
        return lstat(*args, **options)

    monkeypatch.setattr(os, "lstat", counting)
    for step in range(1, 1000):
        looker, steps_left = node.scanner(), step
        assert looker.scan().offered in (alone, both), step
        if steps_left > 0:
            break
        plug(node.root, leaver)
    assert step > 30


def test_memory_is_asked_for_until_known_and_then_kept(node, monkeypatch):
    answers = []
    monkeypatch.setattr(gpu_memory, "query_node", lambda *_: answers.pop() if answers else None)
    looker = node.scanner(LabelSettings())

    def memory():
        return looker.scan().by_card["card0"].memory_bytes

    assert memory() is None
    answers[:] = [7, 1 << 30]
    assert memory() is None  # asking wakes the GPU, so not at each scan
    monkeypatch.setattr(scanner, "_ASK_AGAIN_SECONDS", -1)
    assert (memory(), memory(), answers.pop()) == (1 << 30, 1 << 30, 7)
    plug(node.root, layout(1))
    assert memory() == 1 << 30


async def test_nothing_grows_over_kubelet_restarts_and_hot_plugs(node):
    async def after_rounds(count):
        for _ in range(count):
            async with node.kubelet:
                await node.has(1)
                plug(node.root, spare := layout(1, driver="xe"))
                await node.kubelet.until(lambda: len(node.kubelet.capacity()) == 2)
                await node.grant()
                unplug(node.root, spare)
                await node.has(1)
        async with node.kubelet:
            await node.has(1)
            await eventually(lambda: len(list(node.sockets.glob("*.sock"))) == 2)
            await asyncio.sleep(0.1)
            gc.collect()
            return len(os.listdir("/dev/fd")), len(asyncio.all_tasks()), len(gc.get_objects())

    node.caplog.set_level(logging.ERROR, "closeknit")  # the records would grow
    async with node.plugin():
        *before, objects = await after_rounds(3)
        *after, more_objects = await after_rounds(30)
    assert after == before
    assert more_objects - objects < 600  # the loop drops cancelled timers only in batches
