"""Answers the runtime's events. Each is one decision, one line in the journal, and the reply."""

import asyncio
import logging
from collections.abc import Sequence

from msgspec.structs import replace

from closeknit.host.discovery.device_hints import HintReader
from closeknit.model.nri_handler import Updates
from closeknit.model.runtime import Adjustment, BindMount, Cgroup, RuntimeContainer, RuntimePod
from closeknit.model.workload import NotPlacedError, Placed, Sharing, Workload
from closeknit.placement import decide
from closeknit.placement.adopt import Adoption, Running, adopt
from closeknit.placement.cpu_classes import is_about_class
from closeknit.placement.pinning import exported
from closeknit.placement.place import is_cold
from closeknit.services.cpu_policy import rivals, workloads
from closeknit.services.cpu_policy.books import Books, log_placement
from closeknit.services.cpu_policy.pod_devices import PodDevices

log = logging.getLogger(__name__)

RESOURCES_MOUNT = "/.nri-resource-policy"


class PolicyHandler:
    def __init__(self, books: Books, hints: HintReader, pod_devices: PodDevices) -> None:
        self._books = books
        self._hints = hints
        self._pod_devices = pod_devices
        self._cold_starts: dict[str, asyncio.TimerHandle] = {}

    def _hinted(self, workload: Workload, container: RuntimeContainer) -> Workload:
        reported = self._pod_devices.hints(self._books.ledger.policy, workload)
        hints = (*reported, *self._hints.hints(container, workload.wishes))
        return replace(workload, hints=hints) if hints else workload

    def _found(self, container: RuntimeContainer, record: Placed | None) -> Workload:
        is_live = self._books.remembered is None
        if record and is_live and not workloads.was_resized(container, record):
            return record.workload  # so a Synchronize that ran out of time is quick the next time
        workload = workloads.found_running(self._books.ledger.policy, container, record)
        if record and record.workload.gpus and not workload.gpus:  # it is privileged
            return replace(workload, gpus=record.workload.gpus, hints=record.workload.hints)
        return self._hinted(workload, container)

    async def synchronize(self, containers: Sequence[RuntimeContainer]) -> Updates:
        books = self._books
        if books.ledger.policy.settings.pod_resource_api:
            await self._pod_devices.refreshed()
        policy, remembered = books.ledger.policy, books.remembered or books.ledger.placed
        running = [
            Running(self._found(one, remembered.get(one.id)), one.cpus, one.mems)
            for one in _latest_instances(containers)
        ]
        adoption = adopt(policy, running, remembered)
        books.reopen(adoption.ledger)
        books.courier.restart(containers)
        # Our predecessor may have ended before it could repeat a lost update.
        if not books.placements:
            placed = books.ledger.placed.items()
            books.courier.doubt(i for i, one in placed if one.placement.sharing is Sharing.POOL)
        for container in containers:
            if container.started:
                self._time_cold_start(container.id)
        report_adoption(adoption)
        return books.courier.collect()

    async def create(self, container: RuntimeContainer) -> tuple[Adjustment, Updates]:
        books = self._books
        rivals.notice_pinning(container)
        if books.ledger.policy.settings.pod_resource_api:
            await self._pod_devices.ready()
        workload = self._hinted(workloads.workload_of(books.ledger.policy, container), container)
        try:
            ledger = books.admitted(workload)
        except NotPlacedError as error:
            raise _refusal("place", workload, error) from None
        folder = books.files.create(container.id, exported(ledger, ledger.placed[container.id]))
        books.commit(ledger)
        books.placements += 1
        adjustment = Adjustment(
            books.courier.creating(container.id),
            BindMount(str(folder), RESOURCES_MOUNT) if folder else None,
            decide.scheduling_class(ledger.policy, workload),
        )
        asyncio.get_running_loop().call_soon(log_placement, ledger, container.id)
        return adjustment, books.courier.collect()

    async def update(self, container: RuntimeContainer, wanted: Cgroup) -> Updates:
        books = self._books
        if placed := books.ledger.placed.get(container.id):
            workload = workloads.resized(books.ledger.policy, placed.workload, wanted)
            if workload is not placed.workload:
                try:
                    books.commit(books.resized(workload))
                except NotPlacedError as error:
                    raise _refusal("resize", workload, error) from None
                asyncio.get_running_loop().call_soon(log_placement, books.ledger, container.id)
            books.courier.doubt([container.id])  # or the kubelet's values would replace ours
        return books.courier.collect()

    async def stop(self, container_id: str) -> Updates:
        self.removed(container_id)
        return self._books.courier.collect()

    def starting(self, container: RuntimeContainer) -> None:
        if container.id not in self._books.ledger.placed:
            self._place_latecomer(container)
        self._books.courier.starting(container)
        self._time_cold_start(container.id)

    def _place_latecomer(self, container: RuntimeContainer) -> None:
        """It was being created as we connected, so neither Synchronize nor an event showed it."""
        books = self._books
        workload = self._hinted(workloads.workload_of(books.ledger.policy, container), container)
        try:
            books.commit(books.admitted(workload))
        except NotPlacedError:  # it is too late to refuse it
            placed = books.ledger.placed
            running = [*(Running(one.workload) for one in placed.values()), Running(workload)]
            adoption = adopt(books.ledger.policy, running, placed)
            books.commit(adoption.ledger)
            report_adoption(adoption)
        log_placement(books.ledger, container.id)

    def started(self, container_id: str) -> None:
        self._books.courier.started(container_id)

    def removed(self, container_id: str) -> None:
        """One that dies in runc is never stopped, only removed."""
        self._release([container_id])

    def pod_running(self, pod: RuntimePod) -> None:
        if self._books.ledger.policy.settings.pod_resource_api:
            self._pod_devices.expect()

    def pod_ended(self, pod_id: str) -> None:
        placed = self._books.ledger.placed
        self._release([id_ for id_, one in placed.items() if one.workload.pod_id == pod_id])

    def _release(self, container_ids: list[str]) -> None:
        self._books.release(container_ids)
        for container_id in container_ids:
            if timer := self._cold_starts.pop(container_id, None):
                timer.cancel()

    def forget_cold_starts(self) -> None:
        """Synchronize times them anew."""
        while self._cold_starts:
            self._cold_starts.popitem()[1].cancel()

    def _time_cold_start(self, container_id: str) -> None:
        ledger = self._books.ledger
        placed = ledger.placed.get(container_id)
        if placed and container_id not in self._cold_starts and is_cold(ledger, placed):
            self._cold_starts[container_id] = asyncio.get_running_loop().call_later(
                placed.workload.wishes.cold_start_seconds, self._end_cold_start, container_id
            )

    def _end_cold_start(self, container_id: str) -> None:
        del self._cold_starts[container_id]
        self._books.commit(decide.end_cold_start(self._books.ledger, container_id))


def _latest_instances(containers: Sequence[RuntimeContainer]) -> list[RuntimeContainer]:
    """Oldest first. One that runs wins: a restart of the runtime can leave one that never will."""
    in_order = sorted(containers, key=lambda one: (not one.started, one.created_at))
    latest: dict[tuple[str, str], RuntimeContainer] = {}
    for one in in_order:
        key = one.pod.uid or one.pod.id, one.name
        if key not in latest or one.started == latest[key].started:
            latest[key] = one
    return list(latest.values())


def _refusal(verb: str, workload: Workload, error: NotPlacedError) -> NotPlacedError:
    message = f"closeknit cannot {verb} {workload.title}: {error}."
    log.warning("%s", message, extra={"topic": "refusal"})
    return NotPlacedError(message)


def report_adoption(adoption: Adoption) -> None:
    placed = adoption.ledger.placed
    for container_id in adoption.moved:
        one = placed[container_id]
        cpus = one.placement.exclusive or "none"
        log.warning(
            "%s could not keep its exclusive CPUs, and now has %s.", one.workload.title, cpus
        )
    for one in placed.values():
        for note in filter(is_about_class, one.placement.unmet):
            log.warning("%s: %s", one.workload.title, note)
    for container_id, cause in adoption.homeless.items():
        log.warning("%s has to share all CPUs: %s.", placed[container_id].workload.title, cause)
