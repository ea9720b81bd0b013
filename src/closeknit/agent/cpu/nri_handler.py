"""Answers the runtime's events. Each is one call of the allocator, one commit, and the reply."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from closeknit.agent.cpu.applier import Applier
from closeknit.agent.cpu.claim_users import ClaimUsers
from closeknit.agent.cpu.container_reader import ContainerReader
from closeknit.agent.cpu.exits import Exits
from closeknit.agent.cpu.machine_watch import MachineWatch
from closeknit.agent.cpu.pod_devices import PodDevices
from closeknit.agent.cpu.rivals import CPUS, RivalWatch
from closeknit.agent.problems import PartWhy, Problem, Severity, Subject
from closeknit.agent.store import Store
from closeknit.agent.verifier.settings import SettingsVerifier
from closeknit.allocator import containers as allocator
from closeknit.cpupolicy import requests
from closeknit.cpupolicy.container import Container, CpuAllocation, Sharing, exited_id
from closeknit.cpupolicy.demand import hinted_cpus
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.pinning import pinning_of
from closeknit.cpupolicy.policy import CpuState, Resync
from closeknit.cpupolicy.reasons import ABOUT_CLASS, Why
from closeknit.cpupolicy.scheduling import control_class, scheduling_class
from closeknit.model.errors import NotPlacedError
from closeknit.model.reason import sentences
from closeknit.model.runtime import (
    Adjustment,
    BindMount,
    Cgroup,
    Pinning,
    RuntimeContainer,
    RuntimePod,
    RuntimeView,
)
from closeknit.nri.api import Updates

log = logging.getLogger(__name__)

RESOURCES_MOUNT = "/.nri-resource-policy"

_REMEMBERED_STOPS = 256
_FOLLOWING = (Sharing.POOL, Sharing.BALLOON)  # their CPUs change as others come and go
_RESTART = "Restart the pod if it reads that file, counts its CPUs at start, or needs local memory."


class PolicyHandler:
    def __init__(
        self,
        store: Store,
        applier: Applier,
        machine: MachineWatch,
        exits: Exits,
        reader: ContainerReader,
        pod_devices: PodDevices,
        verifier: SettingsVerifier,
        claim_users: ClaimUsers,
        rivals: RivalWatch,
    ) -> None:
        self._claim_users = claim_users
        self._store, self._machine, self._exits = store, machine, exits
        self._reader, self._pod_devices, self._verifier = reader, pod_devices, verifier
        self._updates, self._files = applier.updates, applier.files
        self._pod_quotas = applier.pod_quotas
        self._rivals = rivals
        self._cold_starts: dict[str, asyncio.TimerHandle] = {}
        self._late: set[str] = set()  # the containers that were created without us
        self.recently_stopped: deque[str] = deque(maxlen=_REMEMBERED_STOPS)
        self.runtime: RuntimeView | None = None  # as of the last Synchronize
        self.placements = 0  # of new containers, for the metrics
        self.before_create: Callable[[], None] = lambda: None  # it may change the state
        self.variables_of: Callable[[RuntimeContainer], Mapping[str, str]] = lambda _: {}

    @property
    def _layout(self) -> CpuLayout:
        return self._store.node.cpus.layout

    async def Synchronize(
        self, containers: Sequence[RuntimeContainer], view: RuntimeView
    ) -> Updates:
        self._machine.check_cpus()
        self.runtime = RuntimeView(view.name, frozenset(), view.version)
        store, remembered = self._store, self._store.remembered
        running, found = self._reader.running(latest_instances(containers), view)
        kept = self._exits.restore(running, remembered, view.sandboxes)
        running += [placed.container for placed in kept.values()]
        node, outcome = allocator.synchronize(
            store.node, running, found, {**remembered, **kept}, unstarted_ids(containers)
        )
        for one in _with_new_devices(node.cpus, remembered):
            node = allocator.follow_devices(node, one, may_move=False)
        store.commit_resync(node)
        # The last process may have ended before it repeated a lost update.
        placed = () if self.placements else node.cpus.placed.items()
        self._updates.restart(
            containers, (i for i, p in placed if p.placement.sharing in _FOLLOWING)
        )
        if preserved := _newly_preserved(node.cpus, remembered):
            for container in containers:
                if container.id in preserved:
                    self._updates.unpin(container)
        asyncio.get_running_loop().call_soon(self._after_synchronize, containers, outcome)
        return self._updates.collect()

    def _after_synchronize(self, containers: Sequence[RuntimeContainer], outcome: Resync) -> None:
        """The runtime starts and stops nothing until it has our reply, so this comes after it."""
        self._store.drop_journal_records()
        self._late = {one.id for one in containers if _is_late(one)}
        for container in containers:
            self._watch(container)
            if container.started:
                self._time_cold_start(container.id)
        log_resync(outcome)

    async def CreateContainer(self, created: RuntimeContainer) -> tuple[Adjustment, Updates]:
        if created.named_claims and CPUS not in self._rivals.found:
            try:
                await self._claim_users.confirm(created)
            except NotPlacedError as error:
                raise _refusal(
                    "place", requests.container_of(self._layout, created), error
                ) from None
        self.before_create()
        self._rivals.notice_created(created)
        self._machine.check_cpus()
        container = self._reader.completed(requests.container_of(self._layout, created), created)
        try:
            node = self._exits.create(container)
        except NotPlacedError as error:
            self._reader.forget([created.id])
            if CPUS in self._rivals.found:  # whether there is room is the rival's decision
                unpinned = Adjustment(Pinning(), env=self.variables_of(created))
                return unpinned, self._updates.collect()
            raise _refusal("place", container, error) from None
        # The file would name the wrong CPUs, and a rival may mount its own at the same path.
        has_file = CPUS not in self._rivals.found
        directory = self._files.create(created.id) if has_file else None
        self._store.commit(node)
        # The runtime waits for our answer to StartContainer, so the file need not delay this reply.
        after_reply = asyncio.get_running_loop().call_soon
        if directory:
            after_reply(self._files.write_now, created.id)
        self.placements += 1
        settings, preferences = self._layout.settings, container.preferences
        adjustment = Adjustment(
            self._updates.creating(created.id),
            BindMount(directory, RESOURCES_MOUNT) if directory else None,
            scheduling_class(self._layout, container),
            self.variables_of(created),
            control_class(settings.rdt, preferences.rdt_class, container),
            control_class(settings.block_io, preferences.block_io_class, container),
        )
        after_reply(_log_placement, node.cpus, created.id)
        return adjustment, self._updates.collect()

    async def UpdateContainer(self, updated: RuntimeContainer, wanted: Cgroup) -> Updates:
        self._machine.check_cpus()
        if placed := self._store.node.cpus.placed.get(updated.id):
            container = requests.resized(self._layout, placed.container, wanted)
            if container is not placed.container:
                try:
                    node = allocator.resize(self._store.node, container)
                except NotPlacedError as error:
                    if CPUS in self._rivals.found:
                        return {}
                    raise _refusal("resize", container, error) from None
                self._store.commit(node)
                if container.cgroup.quota != placed.container.cgroup.quota:
                    self._updates.resized(updated.id)
                asyncio.get_running_loop().call_soon(_log_placement, node.cpus, updated.id)
        elif updated.started and self._was_missed(updated):
            container = requests.found_running(self._layout, updated, None)
            self._add_running(requests.resized(self._layout, container, wanted), updated)
            self._updates.observe(updated)
        sets_nothing = not (wanted.shares or wanted.quota or wanted.memory_limit)
        return self._updates.answer_update(updated.id, sets_nothing=sets_nothing)

    async def StopContainer(self, container_id: str) -> Updates:
        self.stopped(container_id)
        return self._updates.collect()

    def stopped(self, container_id: str) -> None:
        self.recently_stopped.append(container_id)
        self._late.discard(container_id)
        self._exits.stop(container_id)
        self._cancel_cold_starts([container_id])

    def StartContainer(self, starting: RuntimeContainer) -> None:
        if starting.id not in self._store.node.cpus.placed:
            # It was being created as we connected, so neither Synchronize nor an event showed it.
            self._add_running(requests.container_of(self._layout, starting), starting)
        self._updates.starting(starting)
        self._watch(starting)
        self._time_cold_start(starting.id)

    def PostStartContainer(self, container_id: str) -> None:
        self._updates.started(container_id)
        self._verifier.started(container_id)

    def RemoveContainer(self, container_id: str) -> None:
        """A container that dies in runc is never stopped, only removed."""
        self._release([container_id, exited_id(container_id)])

    def RunPodSandbox(self, pod: RuntimePod) -> None:
        self._pod_devices.expect(pod)

    def StopPodSandbox(self, pod_id: str) -> None:
        self._exits.forget_sandbox(pod_id)
        self._pod_devices.forget(pod_id)
        placed = self._store.node.cpus.placed
        self._release([id_ for id_, one in placed.items() if one.container.pod_id == pod_id])

    def postpone(self, container_ids: Iterable[str]) -> None:
        self._updates.resend(container_ids)

    def problems(self) -> Iterator[Problem]:
        if CPUS in self._rivals.found:
            return
        for placed in filter(None, map(self._store.node.cpus.placed.get, sorted(self._late))):
            # The control plane has to start before closeknit, and has no CPUs of its own.
            at = placed.placement
            if at.sharing not in (Sharing.RESERVED, Sharing.PRESERVED) and not at.unconfined:
                one = placed.container
                subject = Subject.of(one)
                reason = PartWhy.PINNED_LATE()
                yield Problem("CPU policy", reason, _RESTART, Severity.NOTICE, subject)

    def _watch(self, container: RuntimeContainer) -> None:
        self._verifier.watch(container)
        self._pod_quotas.watch(container)

    def _was_missed(self, unknown: RuntimeContainer) -> bool:
        """The runtime still shows a container as running just after its StopContainer."""
        other = self._store.node.cpus.find(unknown.pod.uid or unknown.pod.id, unknown.name)
        return unknown.id not in self.recently_stopped and (
            not other or other.container.is_reservation
        )

    def _add_running(self, container: Container, shown: RuntimeContainer) -> None:
        container = self._reader.completed(container, shown)
        node, outcome = allocator.add_running(self._store.node, container)
        self._store.commit(node)
        if outcome:
            log_resync(outcome)
        if _is_late(shown):
            self._late.add(shown.id)
        self._watch(shown)
        _log_placement(node.cpus, shown.id)

    def _release(self, container_ids: list[str]) -> None:
        self._store.commit(allocator.release(self._store.node, container_ids))
        self._late.difference_update(container_ids)
        self._cancel_cold_starts(container_ids)

    def _cancel_cold_starts(self, container_ids: list[str]) -> None:
        for container_id in container_ids:
            if timer := self._cold_starts.pop(container_id, None):
                timer.cancel()

    def forget_cold_starts(self) -> None:
        """Cancel the timers of all cold starts. Synchronize starts them anew."""
        while self._cold_starts:
            self._cold_starts.popitem()[1].cancel()

    def _time_cold_start(self, container_id: str) -> None:
        policy = self._store.node.cpu_policy
        placed = policy.state.placed.get(container_id)
        if placed and container_id not in self._cold_starts and policy.is_cold(placed):
            self._cold_starts[container_id] = asyncio.get_running_loop().call_later(
                placed.container.preferences.cold_start_seconds, self._end_cold_start, container_id
            )

    def _end_cold_start(self, container_id: str) -> None:
        del self._cold_starts[container_id]
        self._store.commit(allocator.end_cold_start(self._store.node, container_id))


def _with_new_devices(cpus: CpuState, remembered: Mapping[str, CpuAllocation]) -> list[Container]:
    """Return the containers that were placed before their devices were known."""
    return [
        one
        for one in (placed.container for placed in cpus.placed.values())
        if one.hints and not one.is_reservation and (record := remembered.get(one.id))
        if hinted_cpus(one) & ~hinted_cpus(record.container)
    ]


def _newly_preserved(cpus: CpuState, remembered: Mapping[str, CpuAllocation]) -> set[str]:
    return {
        id_
        for id_, placed in cpus.placed.items()
        if placed.placement.sharing is Sharing.PRESERVED and (record := remembered.get(id_))
        if record.placement.sharing is not Sharing.PRESERVED
    }


def _is_late(container: RuntimeContainer) -> bool:
    """Whether it lacks the mount that CreateContainer adds. The agent's own pod always does."""
    return RESOURCES_MOUNT not in container.read_only_paths and not container.pod.is_own


def latest_instances(containers: Sequence[RuntimeContainer]) -> list[RuntimeContainer]:
    """Return one instance of each container, oldest first.

    A running instance wins, since a restart of the runtime can leave one that will never start.
    """
    in_order = sorted(containers, key=lambda one: (not one.started, one.created_at))
    latest: dict[tuple[str, str], RuntimeContainer] = {}
    for one in in_order:
        key = one.pod.uid or one.pod.id, one.name
        if key not in latest or one.started == latest[key].started:
            latest[key] = one
    return list(latest.values())


def unstarted_ids(containers: Sequence[RuntimeContainer]) -> set[str]:
    return {one.id for one in containers if not one.started}


def _refusal(verb: str, container: Container, error: NotPlacedError) -> NotPlacedError:
    reason = Why.CANNOT(verb=verb, container=container.title, cause=error.reason)
    log.warning("%s", reason, extra={"topic": "refusal"})
    return NotPlacedError(reason)


def _log_placement(cpus: CpuState, container_id: str) -> None:
    placed = cpus.placed[container_id]
    title, placement, pinning = placed.container.title, placed.placement, pinning_of(cpus, placed)
    own = f" ({placement.exclusive} its own)" if placement.exclusive else ""
    cpuset, mems = pinning.cpus or "unpinned", pinning.mems or "unpinned"
    log.info("%s: CPUs %s%s, memory %s. %s", title, cpuset, own, mems, sentences(placement.why))
    if placement.warnings:
        log.warning("%s: %s", title, sentences(placement.warnings))


def log_resync(outcome: Resync) -> None:
    placed = outcome.policy.state.placed
    for one in map(placed.__getitem__, outcome.moved):
        if one.placement.sharing is Sharing.BALLOON:
            log.warning(
                "%s has moved to other CPUs, in %s.", one.container.title, one.placement.pool
            )
        else:
            message = "%s could not keep its exclusive CPUs, and now has %s."
            log.warning(message, one.container.title, one.placement.exclusive or "none")
    for one in placed.values():
        for warning in one.placement.warnings:
            if warning.code in ABOUT_CLASS:
                log.warning("%s: %s", one.container.title, warning)
    for container_id, cause in outcome.unplaced.items():
        one = placed[container_id]
        shares = one.placement.pool if one.placement.sharing is Sharing.BALLOON else "all CPUs"
        log.warning("%s has to share %s: %s.", one.container.title, shares, cause)
