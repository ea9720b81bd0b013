import asyncio
import time


async def eventually(condition, seconds=10):
    """Wait for something that sends no event. The limit only ends a test that has failed."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)
    return result
