"""Wires the CPU policy to the store, the runtime and the node."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from closeknit.agent.cpu import pins_format
from closeknit.agent.cpu.applier import Applier
from closeknit.agent.cpu.claim_users import ClaimUsers
from closeknit.agent.cpu.container_reader import ContainerReader
from closeknit.agent.cpu.exits import Exits, ListPods
from closeknit.agent.cpu.machine_watch import MachineWatch
from closeknit.agent.cpu.nri_handler import PolicyHandler, log_resync
from closeknit.agent.cpu.pod_devices import PodDevices
from closeknit.agent.cpu.policy_checks import PolicyChecks
from closeknit.agent.cpu.rivals import CPUS, RivalWatch, problems_of, standing_down
from closeknit.agent.cpu.unpinning import Pins, as_journaled, beside_rivals, record_file
from closeknit.agent.cpu.update_transport import UpdateTransport, until_quiet
from closeknit.agent.journal import Journal
from closeknit.agent.problems import PartWhy, Problem, not_saved
from closeknit.agent.store import Store
from closeknit.agent.verifier.containers import ContainerVerifier
from closeknit.agent.verifier.settings import SettingsVerifier
from closeknit.allocator.containers import adapt, reconfigure
from closeknit.cpupolicy.discovery import hardware_for, located, read_layout
from closeknit.cpupolicy.kinds import nearest_layout, new_policy
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.pinning import pinning_of
from closeknit.cpupolicy.settings import Mode, PolicySettings
from closeknit.cri.client import CriClient
from closeknit.daemon.lock import NodeLock
from closeknit.daemon.supervision import Service
from closeknit.host.root import Root
from closeknit.model import wording
from closeknit.model.errors import InputError
from closeknit.nri.plugin import NriPlugin
from closeknit.parse import versioned

if TYPE_CHECKING:
    from closeknit.agent.cluster_link import ClusterLink

log = logging.getLogger(__name__)


class PolicyOptions(Struct, frozen=True, kw_only=True):
    nri_socket: Path
    plugin_name: str
    plugin_index: str
    state_dir: Path
    pod_resources_socket: Path
    device_plugin_dir: Path | None = None  # it holds the kubelet's checkpoint
    cri_sockets: tuple[Path, ...] = ()  # to try in turn

    def lock(self) -> NodeLock:
        """Two policies conflict if they share a runtime, even with separate state."""
        return NodeLock("the CPU policy", self.nri_socket.parent, self.state_dir)


class CpuPart:
    def __init__(
        self,
        store: Store,
        root: Root,
        layout: CpuLayout,
        options: PolicyOptions,
        pods: ListPods = lambda: None,
        link: "ClusterLink | None" = None,
    ) -> None:
        self._store, self._root = store, root
        self._journal = Journal(options.state_dir)
        self._record_file = record_file(options.state_dir)
        saved = self._record_file.load(pins_format.decode) or pins_format.PinRecord()
        self._record = replace(saved, plugin=options.plugin_name)
        self._pod_devices = PodDevices(
            store, options.pod_resources_socket, options.device_plugin_dir, link
        )
        self.cri = CriClient(options.cri_sockets)
        self.applier = Applier(store, root, options.state_dir)
        self._machine = MachineWatch(store, root, layout.settings)
        self.checks = PolicyChecks(store, root)
        self.exits = Exits(store, pods)
        self._configured = layout.settings  # with what rivals have taken over
        self.rivals = RivalWatch(root, options.state_dir, options.pod_resources_socket)
        self._reader = reader = ContainerReader(
            store, root, layout.machine, self._pod_devices, pods, self.rivals
        )
        self.verifier = SettingsVerifier(
            store, root, self.cri, resend=self.resend, is_connected=lambda: self.plugin.synchronized
        )
        self._claim_users = ClaimUsers(store, pods)
        self.handler = PolicyHandler(
            store,
            self.applier,
            self._machine,
            self.exits,
            reader,
            self._pod_devices,
            self.verifier,
            self._claim_users,
            self.rivals,
        )
        name, index = options.plugin_name, options.plugin_index
        quiet = partial(until_quiet, self.cri)
        self.plugin = NriPlugin(options.nri_socket, name, index, self.handler, store.signal, quiet)
        self.transport = UpdateTransport(self.applier.updates, self.plugin, self.cri)
        self.container_verifier = ContainerVerifier(
            store,
            self.cri,
            self.plugin,
            pods=pods,
            stopped=self.handler.recently_stopped,
            on_unknown=self.notice_unknown,
            on_running=self.verifier.started,
            on_ended=self.handler.stopped,
            release=self.handler.RemoveContainer,
        )
        store.open_cpus(new_policy(layout), self._journal)
        store.subscribe(self.applier.apply)
        store.subscribe(self.verifier.notice)
        store.subscribe(self._pod_devices.notice)
        store.subscribe(reader.notice)
        store.subscribe(self._claim_users.notice)
        self._pod_devices.on_change = reader.correct
        _log_layout(layout)
        self.rivals.on_change = self._follow_rivals
        self._follow_rivals()

    def close(self) -> None:
        """Take the policy out of the store, once the part's services have ended."""
        self._store.unsubscribe(self.applier.apply)
        self._store.unsubscribe(self.verifier.notice)
        self._store.unsubscribe(self._pod_devices.notice)
        self._store.unsubscribe(self._reader.notice)
        self._store.unsubscribe(self._claim_users.notice)
        self._store.close_cpus()

    def pins(self) -> Pins:
        return Pins(tuple(self._store.remembered.values()), self._record)

    def _record_pins(self, settings: PolicySettings) -> None:
        """Call this while the state still shows the pins from before a stand-down."""
        node, placed = self._store.node, self._store.remembered.values()
        pinning = partial(pinning_of, node.cpus) if node.synchronized else as_journaled
        record = beside_rivals(self._record, self.rivals.found, placed, pinning)
        self._record = replace(
            record,
            cpus=settings.pin_cpu,
            memory=settings.pin_memory,
            left_cpus={} if settings.pin_cpu else record.left_cpus,
            left_mems={} if settings.pin_memory else record.left_mems,
        )
        self._record_file.save(versioned.encode(self._record))

    async def restore_pod_quotas(self) -> None:
        await self.applier.pod_quotas.restore()

    def _follow_rivals(self) -> None:
        """Stand down for the resources that another program pins, and resume for the others."""
        updates, node = self.applier.updates, self._store.node
        updates.restores_quotas = CPUS not in self.rivals.found
        settings, old = standing_down(self._configured, self.rivals.found), node.cpus.layout
        self._record_pins(settings)
        if settings == self._machine.settings:
            return
        self._machine.settings = settings
        hardware = hardware_for(self._root, old.machine, settings, old.hardware)
        settings = located(self._root, old.machine, settings)
        layout = nearest_layout(old.machine, settings, old.where, hardware)
        self._store.commit(adapt(node, layout)[0])
        updates.resend(self._store.node.cpus.placed)  # or a pin that is no longer ours is widened

    def resend(self, container_id: str) -> None:
        """Send a container all of its settings again, soon."""
        self.applier.updates.resend([container_id])

    def notice_unknown(self, container_id: str) -> None:
        """Learn of a running container that no event has shown, if need be by connecting again."""
        self.transport.notice_unknown(container_id)

    def problems(self) -> Iterator[Problem]:
        if not self.plugin.synchronized:
            fix = "Check that it runs, with NRI enabled."
            yield Problem("CPU policy", PartWhy.RUNTIME_NOT_CONNECTED(), fix)
        yield from problems_of(self._configured, self.rivals.found)
        if CPUS not in self.rivals.found:  # or else a lack of CPUs is only in closeknit's state
            yield from self._machine.problems()
        if self._journal.is_failing:
            yield not_saved("CPU policy", "its journal of placements")
        if self.applier.files.is_failing:
            yield not_saved("CPU policy", "containers' resources.sh")
        yield from self.transport.problems()
        yield from self.handler.problems()
        yield from self._pod_devices.problems()
        yield from self.applier.pod_quotas.problems()
        yield from self.checks.problems(self.handler.runtime)
        yield from self.applier.tuner.problems()
        yield from self.verifier.problems()
        yield from self.container_verifier.problems()

    def services(self) -> dict[str, Service]:
        return {
            "The NRI connection": self._answer_runtime,
            "The sender of updates": self.transport.run,
            "The watch on the machine": self._machine.run,
            "The watch on rivals": self.rivals.run,
            "The watch on the reserved CPUs": self.checks.run,
            "The journal": self._keep_journal,
            "The writer of resources.sh": self.applier.files.run,
            "The writer of pod quotas": self.applier.pod_quotas.run,
            "The writer of CPU classes": self.applier.tuner.run,
            "The writer of IRQ affinity": self.applier.tuner.steer_irqs,
            "The verifier of cgroups": self.verifier.check_kernel,
            "The verifier of the runtime's records": self.verifier.check_runtime,
            "The verifier of containers": self.container_verifier.run,
            "The watch on the kubelet's devices": self._pod_devices.run,
            "The watch on claims' devices": self._pod_devices.follow_claims,
        }

    async def _answer_runtime(self) -> None:
        try:
            await self.rivals.check()  # before Synchronize moves anybody
            await self.plugin.run()
        finally:
            self.handler.forget_cold_starts()  # they would change a later policy's state
            self.exits.close()

    async def _keep_journal(self) -> None:
        try:
            await self._journal.run()
        finally:
            self._journal.flush()
            self._journal.close()

    def reconfigure(self, settings: PolicySettings, where: str) -> None:
        """Raise InputError, with nothing changed, if the node does not allow these settings."""
        if settings == self._configured:
            return
        self._machine.check()
        old = self._store.node.cpus.layout
        configured, settings = settings, standing_down(settings, self.rivals.found)
        layout = read_layout(self._root, old.machine, settings, where, old.hardware)
        node, outcome = reconfigure(self._store.node, layout, where)
        self._configured, self._machine.settings = configured, settings
        self._record_pins(settings)
        self._store.commit(node)
        _log_layout(layout)
        log_resync(outcome)


def refuse_to_observe(settings: PolicySettings, where: str) -> None:
    """`nri-policy` has no status in which to show what it observes."""
    if settings.mode is Mode.OBSERVE:
        raise InputError(f"{where}: mode", "cannot be observe here", "Run `closeknit agent`")


def _log_layout(layout: CpuLayout) -> None:
    for warning in layout.warnings:
        log.warning("%s", warning)
    if balloons := layout.settings.balloons:
        names = wording.listing(one.name for one in balloons.types)
        log.info("CPUs: %s, for balloons of the types %s.", layout.allowed, names)
        return
    log.info(
        "CPUs: reserved %s, isolated %s, for all others %s; %s.",
        layout.reserved,
        layout.isolated or "none",
        layout.sharable or "none",
        wording.count(len(layout.pools), "pool"),
    )
