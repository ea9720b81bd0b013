"""Adds to what the runtime shows of a container: its devices, its huge pages, and its record."""

import logging
import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from closeknit.agent.cpu.exits import ListPods
from closeknit.agent.cpu.pod_devices import PodDevices
from closeknit.agent.cpu.rivals import RivalWatch
from closeknit.agent.store import Store
from closeknit.allocator.containers import follow_devices
from closeknit.allocator.effects import Effects
from closeknit.allocator.locality import cards_of
from closeknit.cpupolicy import requests
from closeknit.cpupolicy.container import Container, CpuAllocation, HintKind
from closeknit.cpupolicy.demand import hinted_cpus
from closeknit.cpupolicy.devices import KUBELET_SOURCE, with_devices
from closeknit.cpupolicy.hints import HintReader
from closeknit.cpupolicy.huge_pages import PageReader
from closeknit.host.root import Root
from closeknit.model.devices import DeviceType
from closeknit.model.gpu import INTEL
from closeknit.model.machine import Machine
from closeknit.model.runtime import Pinning, RuntimeContainer, RuntimeView

log = logging.getLogger(__name__)

# After this long, a program may have bound its threads to its exclusive CPUs.
MOVABLE_SECONDS = 10.0


class ContainerReader:
    def __init__(
        self,
        store: Store,
        root: Root,
        machine: Machine,
        pod_devices: PodDevices,
        pods: ListPods,
        rivals: RivalWatch | None,
    ) -> None:
        """An observer has no `rivals`, since it shows what would be without them."""
        self._rivals = rivals
        self._store, self._pod_devices, self._pods = store, pod_devices, pods
        self._hints = HintReader(root, machine)
        self._pages = PageReader(root, self._hints.mounts)
        self._shown: dict[str, RuntimeContainer] = {}  # those that show a device, by ID
        self._placed_before_answer: dict[str, float] = {}  # the time of placement, by ID

    def completed(self, container: Container, shown: RuntimeContainer) -> Container:
        """Return the container with its GPUs, its hints and its huge pages."""
        self._pod_devices.catch_up()
        return self._completed(container, shown, None)

    def _completed(
        self, container: Container, shown: RuntimeContainer, record: CpuAllocation | None
    ) -> Container:
        cpus = self._store.node.cpus
        if shown.devices or shown.device_names:
            self._shown[shown.id] = replace(shown, mounts=(), read_only_paths=(), labels={})
        container, has_answer = self._with_devices(container, shown)
        if not has_answer:
            self._pod_devices.expect(shown.pod)
            earlier = record or cpus.find(container.pod_uid, container.name)
            known = earlier.container if earlier else container
            if known.hints and _lacks_kubelet_hints(container, known):
                container = replace(
                    container, gpus=known.gpus, hints=known.hints, unlocated=known.unlocated
                )
            elif not (record or shown.cpus):
                self._placed_before_answer[shown.id] = time.monotonic()
        if self._rivals:
            container = self._rivals.near_pins(container, shown, cpus.layout.machine)
        pod = (self._pods() or {}).get(container.pod_uid)
        return self._pages.with_pages(cpus, container, shown, pod)

    def _with_devices(
        self, container: Container, shown: RuntimeContainer | None
    ) -> tuple[Container, bool]:
        """Also return whether the kubelet and the cluster have answered for this container."""
        node, answer = self._store.node, self._pod_devices.of(container)
        allocated, has_answer = answer.devices, answer.is_whole
        machine, inventory = node.cpus.layout.machine, node.inventory
        self._hints.follow(machine)
        seen = self._hints.shown(shown, container.preferences, inventory.by_key) if shown else []
        if not (allocated or seen or container.gpus or (shown and shown.device_names)):
            return container, has_answer
        devices = list(allocated)
        # Another vendor's GPU goes by the machine's name for it, which may not be its card's.
        cards = [card for card in container.gpus if not _is_other_vendors(machine, card)]
        if cards:
            devices = [one for one in devices if one.resource not in inventory.resources]
        if any(one.name in cards for one in devices):  # Intel's plugin is a daemon of its own
            cards = []
        gpus = tuple(cards_of(node, container.pod_uid, container.name, cards))
        if shown and shown.device_names:
            # A variable may be the image's, so the kubelet's answer stands where it has one.
            told = {one.type for one in devices} - {one.type for one in devices if not one.numa}
            seen += self._hints.named(shown, seen, told - {DeviceType.OTHER})
        container = with_devices(machine, replace(container, gpus=gpus), devices, seen)
        return container, has_answer

    def running(
        self, containers: Sequence[RuntimeContainer], view: RuntimeView
    ) -> tuple[list[Container], dict[str, Pinning]]:
        """For Synchronize: return the containers, and by ID the pinnings that can be believed."""
        running, found, remembered = [], {}, self._store.remembered
        reconnects = self._store.node.synchronized
        self._pod_devices.catch_up()
        self._pod_devices.synchronize(shown.pod for shown in containers)
        self.forget(
            {*self._shown, *self._placed_before_answer} - {shown.id for shown in containers}
        )
        for shown in containers:
            record = remembered.get(shown.id)
            is_outdated = False
            if record and view.forgets_updates:
                if requests.predates_resize(shown, record):
                    shown, is_outdated = replace(shown, cgroup=record.container.cgroup), True
                is_outdated |= reconnects  # CRI-O has restarted, since we have not
            running.append(self._running(shown, record))
            if not is_outdated:
                found[shown.id] = Pinning(shown.cpus, shown.mems)
        return running, found

    def _running(self, shown: RuntimeContainer, record: CpuAllocation | None) -> Container:
        node = self._store.node
        if record and node.synchronized and not requests.was_resized(shown, record):
            return record.container  # so a Synchronize that ran out of time is quick the next time
        found = requests.found_running(node.cpus.layout, shown, record)
        container = self._completed(found, shown, record)
        if record and record.container.gpus and not container.gpus:  # it is privileged
            container = replace(container, gpus=record.container.gpus, hints=record.container.hints)
        return replace(container, page_needs=()) if container.page_needs else container

    def notice(self, effects: Effects) -> None:
        self.forget(effects.gone)

    def forget(self, container_ids: Iterable[str]) -> None:
        for container_id in container_ids:
            self._shown.pop(container_id, None)
            self._placed_before_answer.pop(container_id, None)

    def correct(self) -> None:
        """Follow the devices that the kubelet or the machine has shown since a placement."""
        if self._rivals and self._rivals.found:  # the hints then follow the rival's pins
            return
        self._pod_devices.catch_up()
        for placed in list(self._store.node.cpus.placed.values()):
            old, shown = placed.container, self._shown.get(placed.container.id)
            if old.is_reservation or not (shown or self._pod_devices.of(old).devices):
                continue
            volumes = tuple(hint for hint in old.hints if hint.kind is HintKind.MOUNT)
            bare = replace(old, gpus=requests.cards_in(shown) if shown else (), hints=volumes)
            new, has_answer = self._with_devices(bare, shown)
            is_new = _devices(new) != _devices(old)
            # An unplugged device, or a kubelet that is silent, is no reason to move anything.
            has_lost = len(new.hints) == len(volumes) < len(old.hints)
            if is_new and not has_lost and (has_answer or not _lacks_kubelet_hints(new, old)):
                self._follow(new, old)

    def _follow(self, new: Container, old: Container) -> None:
        placed_at = self._placed_before_answer.pop(new.id, None)
        is_young = placed_at is not None and time.monotonic() - placed_at < MOVABLE_SECONDS
        self._store.commit(follow_devices(self._store.node, new, may_move=is_young))
        if hinted_cpus(new) != hinted_cpus(old):
            placement = self._store.node.cpus.placed[new.id].placement
            cpus = placement.exclusive or f"those of {placement.pool}"
            log.info("%s: its devices became known late. Its CPUs are now %s.", new.title, cpus)


def _devices(container: Container) -> set[object]:
    return {*container.hints, *container.gpus, *container.unlocated}


def _lacks_kubelet_hints(new: Container, old: Container) -> bool:
    return any(hint.source.startswith(KUBELET_SOURCE) for hint in {*old.hints} - {*new.hints})


def _is_other_vendors(machine: Machine, card: str) -> bool:
    return any(one.vendor != INTEL for one in machine.find_devices(f"/dev/dri/{card}"))
