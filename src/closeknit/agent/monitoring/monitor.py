"""How a daemon shows its health: its HTTP endpoint, and its problems in the log and in Events."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from closeknit.agent.monitoring.events import ProblemAnnouncer
from closeknit.agent.parts import Parts
from closeknit.agent.problems import not_ready
from closeknit.daemon.supervision import Slot, supervise
from closeknit.model.errors import InputError

log = logging.getLogger(__name__)

_ANNOUNCE_SECONDS = 2.0  # a peer that is back sooner is not worth a line


class Monitor:
    def __init__(self, version: str, parts: Callable[[], Parts], fixed: str | None = None) -> None:
        """A `fixed` address outranks the configuration's. Raise InputError if it is bad."""
        self._version, self._parts, self._fixed = version, parts, fixed
        self._address: str | None = None
        self._slot = Slot()
        self._move(fixed)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._slot.run())
            group.create_task(supervise("The announcer of problems", self._announce))

    async def _announce(self) -> None:
        announcer = ProblemAnnouncer()
        while True:
            await asyncio.sleep(_ANNOUNCE_SECONDS)
            announcer.update(self._parts().problems(), self._parts().link)

    def configure(self, address: str | None) -> None:
        try:
            self._move(self._fixed or address, "instrumentation.httpEndpoint")
        except InputError as error:
            log.warning("%s It is ignored.", error)

    def _move(self, address: str | None, where: str = "--http") -> None:
        if not address:
            self._slot.replace({})
        elif address != self._address:
            # A daemon without an endpoint does not pay for these.
            from closeknit.daemon.http import parse_address
            from closeknit.daemon.probes import serve_probes

            parse_address(address, where)
            serve = partial(
                serve_probes,
                address,
                metrics=self._scrape,
                not_ready=lambda: not_ready(self._parts().problems()),
            )
            self._slot.replace({"The HTTP server": serve})
        self._address = address

    def _scrape(self) -> bytes:
        # The chart always serves the probes, but only some clusters ask for the metrics.
        from closeknit.agent.monitoring.metrics import scrape

        return scrape(self._version, self._parts())
