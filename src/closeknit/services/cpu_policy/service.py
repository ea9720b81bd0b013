"""Wires the CPU policy's parts together."""

import logging
from functools import partial
from pathlib import Path

from msgspec import Struct

from closeknit.host.discovery.device_hints import HintReader
from closeknit.host.root import Root
from closeknit.model import wording
from closeknit.model.policy import PolicySettings
from closeknit.nri.plugin import NriPlugin
from closeknit.placement.adopt import reconfigure
from closeknit.placement.policy import Policy
from closeknit.services.cpu_policy import rivals
from closeknit.services.cpu_policy.books import Books
from closeknit.services.cpu_policy.handler import PolicyHandler, report_adoption
from closeknit.services.cpu_policy.pod_devices import PodDevices
from closeknit.services.cpu_policy.setup import policy_on
from closeknit.services.cpu_policy.tuner import Tuner
from closeknit.services.daemon import Service

log = logging.getLogger(__name__)


class PolicyOptions(Struct, frozen=True, kw_only=True):
    nri_socket: Path
    plugin_name: str
    plugin_index: str
    state_folder: Path
    pod_resources_socket: Path


class CpuPolicy:
    def __init__(self, root: Root, policy: Policy, options: PolicyOptions) -> None:
        self.books = Books(policy, options.state_folder)
        self.tuner = Tuner(self.books, root, options.state_folder)
        self._root = root
        self._pod_devices = PodDevices(options.pod_resources_socket)
        self._handler = PolicyHandler(
            self.books, HintReader(root, policy.machine), self._pod_devices
        )
        self.plugin = NriPlugin(
            options.nri_socket, options.plugin_name, options.plugin_index, self._handler
        )
        rivals.notice_state_files(root.look())
        _describe(policy)

    def services(self) -> dict[str, Service]:
        return {
            "The NRI connection": self._answer_runtime,
            "The sender of updates": partial(self.books.courier.run, self.plugin),
            "The journal": self._keep_journal,
            "The writer of resources.sh": self.books.files.run,
            "The writer of CPU classes": self.tuner.run,
            "The PodResources client": self._pod_devices.run,
        }

    async def _answer_runtime(self) -> None:
        try:
            await self.plugin.run()
        finally:
            self._handler.forget_cold_starts()  # they would write to a later policy's journal

    async def _keep_journal(self) -> None:
        try:
            await self.books.journal.run()
        finally:
            self.books.journal.flush()
            self.books.journal.close()

    def reconfigure(self, settings: PolicySettings, where: str) -> None:
        """Raise InputError, with nothing changed, if the node does not allow these settings."""
        old = self.books.ledger
        if settings == old.policy.settings:
            return
        policy = policy_on(self._root, old.policy.machine, settings, where, old.policy.hardware)
        adoption = reconfigure(old, policy, where)
        self.books.commit(adoption.ledger)
        _describe(adoption.ledger.policy)
        report_adoption(adoption)


def _describe(policy: Policy) -> None:
    for warning in policy.classes.warnings if policy.classes else ():
        log.warning("%s", warning)
    log.info(
        "CPUs: reserved %s, isolated %s, for all others %s; %s.",
        policy.reserved,
        policy.isolated or "none",
        policy.sharable or "none",
        wording.count(len(policy.pools), "pool"),
    )
