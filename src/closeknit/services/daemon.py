"""Runs services until a signal ends them, and starts again any that fails."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias

from closeknit.services.logs import toggle_debug

log = logging.getLogger(__name__)

Service: TypeAlias = Callable[[], Awaitable[None]]

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 30.0


def run_daemon(services: Mapping[str, Service]) -> None:
    asyncio.run(_until_signalled(services))


async def _until_signalled(services: Mapping[str, Service]) -> None:
    stop = asyncio.Event()
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, toggle_debug)
    gc.freeze()  # what start-up has made stays for good, and need not be walked again
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(supervise(name, run)) for name, run in services.items()]
        await stop.wait()
        log.info("Stopping")
        for task in tasks:
            task.cancel()


async def supervise(name: str, service: Service) -> None:
    """Services deal with missing peers themselves. What arrives here is a fault of ours."""
    clock, pause = asyncio.get_running_loop().time, _FIRST_PAUSE_SECONDS
    while True:
        started = clock()
        try:
            # A task of its own, so that only our caller's cancel() counts in cancelling() below.
            return await asyncio.ensure_future(service())
        except Exception:
            task = asyncio.current_task()
            if task and task.cancelling():
                log.exception("%s did not stop cleanly", name)
                return None
            if clock() - started > _LONGEST_PAUSE_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            log.exception("%s failed, and starts again in %.1f s", name, pause)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
