"""Keeps a long-lived daemon's resident memory from creeping up."""

import asyncio
import ctypes
import gc
import sys

_TRIM_SECONDS = 10.0
_MOST_NEW_BLOCKS = 2000  # of Python's allocator, which is about 200 KiB
# glibc keeps the free pages inside its heap for good. Other C libraries lack the call.
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGE_BYTES = 300 << 10  # asyncio takes 256 KiB for each read


def tune_malloc() -> None:
    """Call this before the first thread starts.

    glibc gives each thread an arena of its own, and does not trim the free end of those. One is
    enough, since the GIL lets only one thread run. It also maps large blocks apart from the heap,
    but stops that for all sizes up to the largest that was freed, unless the limit is fixed.
    """
    if _MALLOC_TRIM:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)


def trim(least_blocks: int) -> int:
    """Free what closed connections have left, and give the free pages back to the kernel.

    A connection outlives the young generations, and Python seldom collects the oldest. A full
    collection holds replies up for a few milliseconds, so it waits until the heap has grown.
    Return the fewest blocks in use since the last collection, for the next call.
    """
    if sys.getallocatedblocks() > least_blocks + _MOST_NEW_BLOCKS:
        gc.collect()
        least_blocks = sys.getallocatedblocks()
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)
    return min(least_blocks, sys.getallocatedblocks())


async def keep_trimmed() -> None:
    blocks = 0
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        blocks = trim(blocks)
