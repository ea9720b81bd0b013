"""Starts, connects and reconfigures the agent's parts. Each part runs and fails by itself."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from closeknit.agent.config import AgentConfig
from closeknit.agent.cpu.cpu_part import CpuPart, PolicyOptions
from closeknit.agent.cpu.cpu_plugin import CpuPlugin
from closeknit.agent.cpu.tuner import restore_originals
from closeknit.agent.cpu.unpinning import Pins, forget_placements, saved_pins, unpin
from closeknit.agent.dra.drivers import Drivers
from closeknit.agent.dra.places import DriverPlaces
from closeknit.agent.gpu.gpu_part import GpuPart
from closeknit.agent.gpu.labeler import publish_labels, uses_feature_file
from closeknit.agent.monitoring import status, status_format
from closeknit.agent.monitoring.events import announce
from closeknit.agent.monitoring.monitor import Monitor
from closeknit.agent.monitoring.status_format import PartStatus
from closeknit.agent.monitoring.status_socket import serve_status
from closeknit.agent.parts import Parts
from closeknit.agent.problems import PartWhy, Problem, Severity
from closeknit.agent.store import Store
from closeknit.agent.turns import Turns, holding
from closeknit.allocator.containers import release
from closeknit.allocator.effects import Effects
from closeknit.cpupolicy.discovery import read_layout
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.settings import Mode, PolicySettings
from closeknit.cri.api import CriError
from closeknit.cri.client import CriClient
from closeknit.daemon.memory import keep_trimmed
from closeknit.daemon.supervision import Service, Slot
from closeknit.daemon.waiting import Backoff
from closeknit.gpu.paths import PluginPaths
from closeknit.gpu.settings import GpuSettings, LabelSettings
from closeknit.host.discovery.machine import discover_machine, refreshed
from closeknit.host.root import Root
from closeknit.model import wording
from closeknit.model.errors import InputError
from closeknit.model.pod import Pod, is_alive
from closeknit.model.runtime import RuntimeContainer

if TYPE_CHECKING:
    from closeknit.agent.cluster_link import ClusterLink
    from closeknit.agent.cpu.observer import Observer
    from closeknit.agent.reporting.reporter import Reporter
    from closeknit.report.overview_wire import Health

log = logging.getLogger(__name__)

_OFF = AgentConfig(None, None)
_RESERVATION_SECONDS = 300.0  # an image has to be pulled first


class AgentOptions(Struct, frozen=True, kw_only=True):
    version: str
    gpu: PluginPaths
    cpu: PolicyOptions
    gpu_driver: DriverPlaces
    cpu_driver: DriverPlaces
    sizing: LabelSettings
    status_socket: Path
    http: str | None = None


class Agent:
    def __init__(self, root: Root, options: AgentOptions, link: "ClusterLink | None") -> None:
        self._root, self._options, self.link = root, options, link
        self._machine = discover_machine(root)
        self._gpu_slot, self._labeler_slot, self._cpu_slot = Slot(), Slot(), Slot()
        self._stopping: CpuPart | None = None  # switched off, but its services may still run
        self._is_restored = False  # whether restoring has begun since the policy last ran
        self._pins: Pins | None = None  # of a policy that was switched off, until they are undone
        self._unpin_error: str | None = None
        self._label_error: str | None = None
        self._has_tried_unpinning = asyncio.Event()  # since the policy last ran
        self.store = Store()
        self.policy_error: str | None = None
        self._turns = Turns(options.gpu.lock(), options.cpu.lock())
        self._wanted = _OFF, ""  # with the parts that wait for their turn, and where it is from
        self._enforces = False  # whether that has a CPU policy which is to pin
        self.config = _OFF
        self.gpu: GpuPart | None = None
        self.cpu: CpuPart | None = None
        self.observer: Observer | None = None  # in place of `cpu`
        self._observer_slot = Slot()
        self.mode_of: Callable[[PolicySettings], Mode] = attrgetter("mode")
        # It answers None for a section that is on while the settings for it are not known.
        self.gpu_of: Callable[[GpuSettings | None], GpuSettings | None] = lambda section: section
        self._cpu_plugin: CpuPlugin | None = None  # it runs whenever the CPU policy does
        self.drivers = Drivers(self.store, link, options.gpu_driver, options.cpu_driver)
        self.reporter: Reporter | None = None
        self.more_parts: list[Callable[[], PartStatus | None]] = [self._tokens]  # for the status
        self.problem_sources: list[Callable[[], Iterable[Problem]]] = [self._problems]
        self._monitor = Monitor(options.version, self.parts, options.http)
        self.store.subscribe(partial(announce, link))
        self.store.subscribe(self._time_reservations)
        self.store.subscribe(self._follow_layout)
        if link:
            link.listeners.append(self._drop_orphaned_reservations)

    def parts(self) -> Parts:
        node, gpu, cpu = self.store.node, self.gpu, self.cpu
        others = tuple(problem for source in self.problem_sources for problem in source())
        drivers, link = tuple(self.drivers.parts.values()), self.link
        return Parts(
            node=node,
            gpu=gpu,
            cpu=cpu,
            observer=self.observer,
            drivers=drivers,
            reporter=self.reporter,
            link=link,
            other_problems=others,
        )

    def _problems(self) -> Iterator[Problem]:
        yield from self._turns.problems()
        if self._cpu_plugin:
            yield from self._cpu_plugin.problems()
        if self.policy_error:
            reason = PartWhy.POLICY_NOT_STARTED(error=self.policy_error)
            yield Problem("CPU policy", reason, is_logged=True)
        if self._label_error:
            reason = PartWhy.LABELS_NOT_WRITTEN(error=self._label_error)
            yield Problem("Labels", reason, severity=Severity.WARNING, is_logged=True)
        if self._pins and self._unpin_error:
            fix = "Mount the directory of the runtime's CRI socket, or restart the pods."
            reason = PartWhy.STILL_PINNED(error=self._unpin_error)
            yield Problem("Pins", reason, fix, Severity.WARNING)

    def _tokens(self) -> PartStatus | None:
        return self._cpu_plugin.status() if self._cpu_plugin else None

    def services(self) -> dict[str, Service]:
        answer = partial(serve_status, self._options.status_socket, self._status)
        parts: dict[str, Service] = {
            "The GPU part": partial(holding, self._turns.gpu, self._gpu_slot.run),
            "The GPU part's labeler": self._labeler_slot.run,
            "The CPU part": partial(holding, self._turns.cpu, self._cpu_slot.run),
            "The observer": self._observer_slot.run,
            "The wait for another daemon": partial(self._turns.run, self._take_over),
            "The status socket": answer,
            "The monitor": self._monitor.run,
            "The trimming of memory": keep_trimmed,
        }
        return parts | self.drivers.services() | (self.link.services() if self.link else {})

    def start(self, config: AgentConfig, where: str, restore: bool = True) -> None:
        """Run without a CPU policy that does not suit this node, since nodes may share a file."""
        try:
            self.configure(config, where, restore)
        except InputError as error:
            log.error("%s The CPU policy is off until that is fixed.", error)
            self.configure(AgentConfig(config.gpu, None, config.dra), where, restore=False)
            self.policy_error, self._wanted = str(error), (config, where)
            self._enforces = bool(config.cpu_policy)
            self._configure_monitor(config)  # so that /readyz can say why

    def _take_over(self) -> None:
        log.info("Taking over from the daemon that has ended.")
        self.start(*self._wanted)

    def follow_mode(self) -> None:
        """Call this when `mode_of` may answer differently."""
        if self._wanted[0].cpu_policy:
            self.start(*self._wanted)

    def follow_gpu(self) -> None:
        """Call this when `gpu_of` may answer differently."""
        self.start(*self._wanted, restore=False)

    def reload(self, config: AgentConfig, where: str, restore: bool = True) -> None:
        """Apply a changed file. A CPU policy that never started does not block GPU changes."""
        (self.start if self.policy_error else self.configure)(config, where, restore)

    def configure(self, config: AgentConfig, where: str, restore: bool = True) -> None:
        """Raise InputError, with nothing changed, if the node does not allow it."""
        had_cpu_policy = self.cpu is not None
        wanted, policy = config, config.cpu_policy
        observed = policy if policy and self.mode_of(policy) is Mode.OBSERVE else None
        enforces = bool(policy and not observed)
        config = replace(config, gpu=self.gpu_of(config.gpu))
        config = self._turns.allowed(config if enforces else replace(config, cpu_policy=None))
        if observed:
            self._observe(observed, where)
        if config.cpu_policy and self.cpu:
            self.cpu.reconfigure(config.cpu_policy, where)
        elif config.cpu_policy:
            self._machine = refreshed(self._root, self._machine)
            self._start_cpu(read_layout(self._root, self._machine, config.cpu_policy, where))
        elif restore and not self._is_restored:
            self._stopping, self.cpu, self._is_restored = self.cpu or self._stopping, None, True
            self._cpu_plugin = None
            self._cpu_slot.replace({"The restoring of CPU settings": self._restore_cpus})
        if self.observer and not observed:
            self.observer = None
            self._observer_slot.replace({})
        if config.gpu != self.config.gpu or had_cpu_policy != (self.cpu is not None):
            self._configure_gpu(config.gpu)
        if self.gpu:
            self.gpu.serve_claims(config.dra.gpu, with_plugin=config.dra.device_plugin)
        if not wanted.gpu:
            self._turns.gpu.release()
        if not (enforces or self._stopping):
            self._turns.cpu.release()
        if config.gpu or not wanted.gpu:  # or else it waits for its turn, or for its settings
            self.drivers.configure_gpu(config.dra, self.gpu)
        if not self._turns.cpu.obstacle:
            self.drivers.configure_cpu(config.dra, self.cpu)
            self._offer_classes()
        self.config, self.policy_error, self._wanted = config, None, (wanted, where)
        self._enforces = enforces
        self._configure_monitor(wanted if observed else config)
        self.store.signal()

    async def _restore_cpus(self) -> None:
        await self.restore_pod_quotas()
        self._close_stopped_part()
        if not self._enforces:  # or else it waits for its turn
            self._pins = self._pins or self._pins_of_last_run()
            await asyncio.gather(self.restore_settings(), self.unpin())

    def _pins_of_last_run(self) -> Pins | None:
        """The policy may have been switched off while the agent was stopped."""
        options = self._options.cpu
        try:
            pins = saved_pins(self._root, options.state_dir, options.plugin_name)
        except InputError as error:
            log.warning("%s Containers may still be pinned.", error)
            return None
        return pins if pins and self._is_policy_unused() else None

    def _is_policy_unused(self) -> bool:
        """Otherwise the pins and the settings on the node are another daemon's."""
        is_unused = self._turns.cpu.acquire()
        self._turns.cpu.release()
        return is_unused

    async def restore_settings(self) -> None:
        """Restore what CPU classes and IRQ affinity changed, and try until that has worked."""
        if self._is_policy_unused():
            await restore_originals(self._root, self._machine, self._options.cpu.state_dir)

    async def restore_pod_quotas(self) -> None:
        if part := self.cpu or self._stopping:
            await part.restore_pod_quotas()

    async def unpin(self) -> None:
        """Unpin the containers of a policy that has stopped, and try until that has worked."""
        if part := self.cpu or self._stopping:
            self._pins = part.pins()
        cri, backoff = CriClient(self._options.cpu.cri_sockets), Backoff(0.1, 60.0)
        while pins := self._pins:
            try:
                count = await unpin(cri, refreshed(self._root, self._machine), pins)
            except CriError as error:
                self._unpin_error = str(error)
                self._has_tried_unpinning.set()
                log.warning("Cannot unpin the containers: %s.", error, extra={"topic": "unpin"})
                await backoff.sleep()
            else:
                log.info("Unpinned %s.", wording.count(count, "container"))
                if self._pins is pins:  # or else the policy has started again meanwhile
                    self._pins = self._unpin_error = None
                    forget_placements(self._options.cpu.state_dir)
        self._has_tried_unpinning.set()

    def _close_stopped_part(self) -> None:
        if part := self._stopping:
            self._stopping, self._pins = None, part.pins()
            part.close()

    def _offer_classes(self) -> None:
        if self.link and self.cpu:
            cpus = self.store.node.cpus
            self.link.classes.publish(None, cpus.class_resources(), cpus.layout.class_domain)
        elif self.link:  # the domain may now be another plugin's, so only our own keys go
            self.link.classes.publish(None, {})

    def _follow_layout(self, effects: Effects) -> None:
        if effects.has_new_classes:
            self._offer_classes()

    def _pods(self) -> Mapping[str, Pod] | None:
        return self.link.pods if self.link else None

    def _tile_mask(self, created: RuntimeContainer) -> Mapping[str, str]:
        return self.gpu.claimed_mask(created.pod.uid, created.name) if self.gpu else {}

    def _configure_monitor(self, config: AgentConfig) -> None:
        self._monitor.configure(config.cpu_policy.http_endpoint if config.cpu_policy else None)

    def _observe(self, settings: PolicySettings, where: str) -> None:
        """New settings start over from the running containers, as a new agent would."""
        if self.observer and self.observer.settings == settings:
            return
        from closeknit.agent.cpu.observer import Observer

        self._machine = refreshed(self._root, self._machine)
        layout = read_layout(self._root, self._machine, settings, where)
        options = self._options.cpu
        self.observer = Observer(self.store, self._root, layout, options, self._pods, self.link)
        self._observer_slot.replace(self.observer.services(self._until_unpinned))

    async def _until_unpinned(self) -> None:
        """An observer would take our own pins and CPU shares for the kubelet's."""
        if self._is_restored:
            await self._has_tried_unpinning.wait()

    def _start_cpu(self, layout: CpuLayout) -> None:
        self._close_stopped_part()
        self._is_restored, self._pins = False, None
        self._has_tried_unpinning.clear()
        self.cpu = CpuPart(self.store, self._root, layout, self._options.cpu, self._pods, self.link)
        if self.link:
            self.cpu.checks.allocatable = self.link.classes.follow_allocatable()
        paths = self._options.gpu
        self._cpu_plugin = CpuPlugin(self.store, paths.kubelet, paths.pod_resources)
        self.cpu.handler.before_create = self._cpu_plugin.confirm
        self.cpu.handler.variables_of = self._tile_mask
        self._cpu_slot.replace(self.cpu.services() | self._cpu_plugin.services())

    def _configure_gpu(self, settings: GpuSettings | None) -> None:
        """Start, change or stop the GPU plugin. Running pods do not notice."""
        if settings:
            self._run_gpu(settings)
        else:
            if self.gpu:
                self.gpu.close()
            self.gpu = None
            self.store.close_devices()
            self._gpu_slot.replace({})
            self._labeler_slot.replace({})
        if self.link and self._is_on_node(self.config.gpu) and not self._is_on_node(settings):
            self.link.node.publish({}, {})

    def _run_gpu(self, settings: GpuSettings) -> None:
        store, paths, sizing = self.store, self._options.gpu, self._options.sizing
        if settings.fractions and not self.link:
            log.error("GPUs are shared, but fractions are not booked: that needs the cluster.")
        reads_pods = settings.fractions or self.cpu is not None
        if self.gpu:
            self.gpu.reconfigure(settings, reads_pods=reads_pods)
        else:
            self.gpu = GpuPart(
                store,
                self._root,
                settings,
                paths,
                sizing=sizing,
                records=True,
                link=self.link,
                reads_pods=reads_pods,
            )
            self._gpu_slot.replace(self.gpu.services())
        labeler = partial(
            publish_labels,
            store,
            settings,
            sizing,
            paths.feature_file,
            self.link,
            self._notice_labels,
        )
        self._labeler_slot.replace({"The labeler": labeler})

    def _notice_labels(self, error: str | None) -> None:
        self._label_error = error

    def _is_on_node(self, settings: GpuSettings | None) -> bool:
        """Whether labels and resources go straight to the API server."""
        path = self._options.gpu.feature_file
        return settings is not None and not uses_feature_file(settings.labels, path)

    def _time_reservations(self, effects: Effects) -> None:
        for id_ in effects.new.reservations.keys() - effects.old.reservations.keys():
            asyncio.get_running_loop().call_later(_RESERVATION_SECONDS, self._release, [id_])

    def _drop_orphaned_reservations(self) -> None:
        if self.link and (pods := self.link.pods) is not None:
            waiting = self.store.node.reservations.values()
            self._release([one.id for one in waiting if not is_alive(pods.get(one.pod_uid))])
            self._release(self.cpu.exits.finished() if self.cpu else [])

    def _release(self, reservation_ids: list[str]) -> None:
        try:
            self.store.commit(release(self.store.node, reservation_ids))
        except Exception:  # the watch on pods serves the GPUs too
            log.exception("CPUs may stay reserved for a pod that has ended, because of a fault")

    def health(self) -> "Health":
        return status.health_of(self._options.version, self.parts(), self._more_parts())

    def _more_parts(self) -> Iterator[PartStatus]:
        return filter(None, (part() for part in self.more_parts))

    async def _status(self) -> bytes:
        local_memory = await self.cpu.verifier.local_memory() if self.cpu else {}
        version = self._options.version
        gathered = status.gather(version, self.parts(), self._more_parts(), local_memory)
        return status_format.encode(gathered)
