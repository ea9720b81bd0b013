import gc
import platform
import subprocess
import sys
import weakref

import pytest

from closeknit.daemon.memory import trim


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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these heaps")
@pytest.mark.parametrize(("call", "heaps"), [("use_one_arena()", 1), ("pass", 2)])
def test_a_thread_gets_no_heap_of_its_own(call, heaps):
    program = (
        f"import ctypes, threading; from closeknit.daemon.memory import use_one_arena; {call};"
        "thread = threading.Thread(target=bytearray, args=[9999]); thread.start(); thread.join();"
        "ctypes.CDLL(None).malloc_stats()"
    )
    done = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    assert done.stderr.count(b"Arena ") == heaps
