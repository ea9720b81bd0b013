"""Timed waits, and the daemons' one back-off."""

import asyncio
from collections.abc import Callable
from contextlib import suppress


async def wait(event: asyncio.Event, seconds: float | None) -> bool:
    """Wait until the event is set or the time is up, and return whether the event is set.

    None means no time limit. The event is not cleared.
    """
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def wait_until(
    changed: asyncio.Event, condition: Callable[[], object], seconds: float
) -> bool:
    """Return whether the condition became true in time. The event must be set after each change."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                changed.clear()
                await changed.wait()
            return True
    return False


class Backoff:
    """Delays between attempts, which double from `first` up to `longest` seconds."""

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest = first, longest
        self.seconds = first  # the next delay

    def next_delay(self) -> float:
        """Return the next delay, and double the delay after it."""
        delay, self.seconds = self.seconds, min(2 * self.seconds, self._longest)
        return delay

    async def sleep(self) -> None:
        await asyncio.sleep(self.next_delay())

    def reset(self) -> None:
        self.seconds = self._first
