import gc
import os
import platform
import re
import subprocess
import sys
import weakref

import pytest

from closeknit.agent.cpu.resource_files import ResourceFiles
from closeknit.daemon.memory import trim
from closeknit.daemon.watch import DirectoryWatch
from closeknit.dra.cdi import CdiFiles
from closeknit.model.cdi import CdiDevice
from closeknit.model.idset import IdSet


class Connection:
    def __init__(self, buffers):
        self.peer, self.buffers = self, [[] for _ in range(buffers)]


def closed_after_a_long_life(buffers):
    connection = Connection(buffers)
    gc.collect(1)
    return weakref.ref(connection)


def test_old_cycles_are_freed_once_the_heap_has_grown():
    blocks = trim(0)
    small = closed_after_a_long_life(10)
    blocks = trim(blocks)
    assert small()
    large = closed_after_a_long_life(5000)
    trim(blocks)
    assert (small(), large()) == (None, None)


def test_no_name_of_a_container_or_a_claim_is_interned(tmp_path, monkeypatch):
    interned = []
    monkeypatch.setattr(sys, "intern", lambda name: interned.append(name) or name)
    files, specs = ResourceFiles(tmp_path), CdiFiles(tmp_path, "a.b", create=False)
    directory = files.create("unique")
    files.update("unique", {"SHARED_CPUS": IdSet(1)})
    files.write_now("unique")
    specs.sync((), {"unique": [CdiDevice(kind="a.b/c", name="d", env={"A": "b"})]})
    assert (len(os.listdir(tmp_path)), os.listdir(directory)) == (2, ["resources.sh"])
    files.remove("unique")
    files.write_now("unique")
    specs.remove_claims()
    assert not [name for name in interned if "unique" in name]
    assert [one.name for one in tmp_path.rglob("*")] == ["containers"]


async def test_a_watch_keeps_nothing_of_the_files_and_directories_that_have_gone(
    tmp_path, monkeypatch
):
    def watches():
        gc.collect()
        return sum(type(one).__name__ == "Watch" for one in gc.get_objects())

    interned, directory = [], tmp_path / "watched"
    monkeypatch.setattr(sys, "intern", lambda name: interned.append(name) or name)
    with DirectoryWatch([directory]) as watch:
        before = watches()
        for name in [directory, f"{directory}/unique"] * 3:
            os.mkdir(name)
            await watch.changed()
            if name != directory:
                os.rmdir(name), os.rmdir(directory)
                await watch.changed()
        assert watches() == before
    assert "unique" not in interned


only_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes only glibc")


def malloc_stats(*statements):
    first = "import ctypes, threading; from closeknit.daemon.memory import tune_malloc"
    program = ";".join((first, *statements, "ctypes.CDLL(None).malloc_stats()"))
    return subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stderr


@only_glibc
@pytest.mark.parametrize(("call", "is_in_heap"), [("tune_malloc()", False), ("pass", True)])
def test_a_large_block_stays_out_of_the_heap_after_another_was_freed(call, is_in_heap):
    stats = malloc_stats(call, "bytearray(21 << 20)", "kept = bytearray(20 << 20)")
    assert (int(re.search(rb"system bytes += +(\d+)", stats)[1]) > 20 << 20) == is_in_heap


@only_glibc
@pytest.mark.parametrize(("call", "heaps"), [("tune_malloc()", 1), ("pass", 2)])
def test_a_thread_gets_no_heap_of_its_own(call, heaps):
    thread = "thread = threading.Thread(target=bytearray, args=[9999])"
    assert malloc_stats(call, thread, "thread.start()", "thread.join()").count(b"Arena ") == heaps
