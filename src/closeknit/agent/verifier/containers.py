"""Checks that the state holds the containers that run, and no others.

Either kind of difference means that an event was lost, as when the runtime drops a plugin in
silence. A difference counts only once it has lasted, since events and lists cross on their way.

A runtime that restarts just as it starts a container can lose track of it. The kubelet then starts
another instance and may leave the first running, which closeknit can only report.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterator

from closeknit.agent.cpu.exits import ListPods
from closeknit.agent.problems import Problem, Severity, Subject
from closeknit.agent.store import Store
from closeknit.agent.verifier.reasons import FIXES, PART, VerifierWhy
from closeknit.cpupolicy.container import Container
from closeknit.cri.api import CriError, ListedContainer
from closeknit.cri.client import CriClient
from closeknit.daemon.waiting import Backoff
from closeknit.model.pod import is_alive
from closeknit.nri.plugin import NriPlugin

log = logging.getLogger(__name__)

_LIST_SECONDS, _AGAIN_SECONDS = 10.0, 4.0
_REPAIR_AT, _REPORT_AT = 2, 4  # lists in a row that show the difference
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 15.0, 600.0  # between reconnections


class ContainerVerifier:
    def __init__(
        self,
        store: Store,
        cri: CriClient,
        plugin: NriPlugin,
        *,
        pods: ListPods,
        stopped: Collection[str],
        on_unknown: Callable[[str], None],
        on_running: Callable[[str], None],
        on_ended: Callable[[str], None],
        release: Callable[[str], None],
    ) -> None:
        self._store, self._cri, self._plugin, self._stopped = store, cri, plugin, stopped
        self._on_unknown, self._on_running, self._on_ended = on_unknown, on_running, on_ended
        self._release = release
        self.pods = pods
        self._differing: dict[str, Problem] = {}
        self._times_seen: dict[str, int] = {}  # by ID: how many lists in a row have differed
        self._lost: list[ListedContainer] = []  # those that two lists in a row have shown
        self._last_lost: set[str] = set()
        self._listed_pods: set[str] = set()
        self._error: str | None = None
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        self._next_reconnect = 0.0

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_AGAIN_SECONDS if self._times_seen else _LIST_SECONDS)
            if self._plugin.synchronized:
                await self.check()

    async def check(self) -> None:
        try:
            await self._check_runtime()
            await self._check_lost()
            self._error = None
        except CriError as error:
            self._error, self._differing, self._lost = str(error), {}, []
            self._check_pods()

    async def _check_runtime(self) -> None:
        before = self._placed()
        running = await self._cri.running_ids()
        in_stopped_sandbox: set[str] = set()
        if gone := before.keys() - running:
            # A container that never started stays in the runtime after its sandbox has stopped.
            sandboxes = await self._cri.stopped_sandboxes()
            in_stopped_sandbox = {id_ for id_ in gone if before[id_].pod_id in sandboxes}
            gone -= {one.id for one in await self._cri.starting_containers()} - in_stopped_sandbox
        # A busy runtime tells of a stop long before it ceases to list the container as running.
        unknown = (running - before.keys()).difference(self._stopped)
        listed = await self._cri.running_containers() if unknown else []
        placed = self._placed()
        for container_id in running:
            self._on_running(container_id)
        self._differing = {
            id_: _problem(VerifierWhy.CONTAINER_GONE, Subject.of(placed[id_]))
            for id_ in gone & placed.keys()
        } | {
            one.id: _problem(VerifierWhy.CONTAINER_UNKNOWN, Subject.of(one))
            for one in listed
            if one.id in unknown and one.id not in placed
        }
        self._count(set(self._differing))
        for container_id in [id_ for id_, count in self._times_seen.items() if count >= _REPAIR_AT]:
            if container_id in unknown:
                self._on_unknown(container_id)
            else:
                await self._end(container_id, container_id in in_stopped_sandbox)

    async def _check_lost(self) -> None:
        """Wait for a second list, since the kubelet usually stops such a container at once."""
        listed = await self._cri.lost_containers()
        self._lost = [one for one in listed if one.id in self._last_lost]
        self._last_lost = {one.id for one in listed}

    async def _end(self, container_id: str, is_sandbox_stopped: bool) -> None:
        """If the runtime has no record of the container, its pod may be gone too."""
        try:
            await self._cri.resources(container_id)
        except CriError:
            self._resync("it has not told of the end of a container")
        else:
            subject = self._differing.pop(container_id).subject
            log.warning("%s has ended, and the runtime did not say so.", subject)
            (self._release if is_sandbox_stopped else self._on_ended)(container_id)

    def _check_pods(self) -> None:
        """Without CRI, a container that outlasts its pod is the one sign of a lost event.

        A static pod is never listed under its own UID, so only a pod that was listed counts.
        """
        placed, pods = self._placed(), self.pods()
        uids = {one.pod_uid for one in placed.values()}
        self._listed_pods = uids & (self._listed_pods | (pods or {}).keys())
        ended = {
            uid for uid in self._listed_pods if pods is not None and not is_alive(pods.get(uid))
        }
        self._count({id_ for id_, one in placed.items() if one.pod_uid in ended})
        # Ask once. If the container is still there after a Synchronize, it really runs.
        if _REPORT_AT in self._times_seen.values():
            self._resync("a container has outlasted its pod")

    def _placed(self) -> dict[str, Container]:
        containers = (one.container for one in self._store.node.cpus.placed.values())
        return {one.id: one for one in containers if not one.is_reservation}

    def _count(self, differing: set[str]) -> None:
        self._times_seen = {id_: self._times_seen.get(id_, 0) + 1 for id_ in differing}
        if not differing:
            self._backoff.reset()

    def _resync(self, why: str) -> None:
        if (now := time.monotonic()) >= self._next_reconnect:
            self._next_reconnect = now + self._backoff.next_delay()
            self._plugin.reconnect(why)

    def problems(self) -> Iterator[Problem]:
        yield from (
            one for id_, one in self._differing.items() if self._times_seen[id_] >= _REPORT_AT
        )
        for one in self._lost:
            yield _problem(VerifierWhy.CONTAINER_LOST, Subject.of(one), Severity.WARNING)
        if self._error:
            reason = VerifierWhy.RUNTIME_NOT_CHECKED(error=self._error)
            yield Problem(PART, reason, FIXES[reason.code], Severity.NOTICE)


def _problem(code: VerifierWhy, subject: Subject, severity: Severity = Severity.ERROR) -> Problem:
    return Problem(PART, code(), FIXES[code], severity, subject)
