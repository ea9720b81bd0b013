"""Keeps the claims on the GPUs true to the kubelet and the API server, and on disk."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from closeknit.formats.annotations.gpu_orders import make_request
from closeknit.formats.kubelet import kubelet_state
from closeknit.formats.stored import gpu_claims
from closeknit.gpu.fractions.masks import MASK
from closeknit.gpu.fractions.reconcile import reconcile
from closeknit.gpu.stock import Stock
from closeknit.host.files.folder import Folder
from closeknit.host.state.state_file import StateFile
from closeknit.kubelet.granted import granted_variable
from closeknit.model.errors import InputError
from closeknit.model.gpu_claim import Claim, ClaimKey
from closeknit.model.pod import Pod

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.2  # the kubelet writes its checkpoint just after our reply
_UNCONFIRMED_SECONDS = 10.0
_RECHECK_SECONDS = 60.0
_RETRY_SECONDS = 2.0


class Bookkeeper:
    def __init__(
        self,
        stock: Callable[[], Stock],
        pods: Callable[[], Mapping[str, Pod] | None],
        kubelet_folder: Path,
        state_folder: Path,
    ) -> None:
        self._stock, self._pods, self._kubelet_folder = stock, pods, kubelet_folder
        self._file = StateFile(
            state_folder / gpu_claims.NAME,
            "a restart will go by the kubelet's checkpoint",
            newest=gpu_claims.FORMAT,
        )
        self._is_saved = True
        self._checkpoint = b""
        self._booked_at: dict[ClaimKey, float] = {}
        self._wake = asyncio.Event()
        self.claims = {claim.key: claim for claim in self._file.load(gpu_claims.decode) or ()}
        self.held: Mapping[ClaimKey, tuple[str, ...]] = {}
        self.on_claim: Callable[[Claim], None] = lambda _: None
        self.listeners: list[Callable[[], None]] = []

    def look_again(self) -> None:
        self._wake.set()

    def add(self, claim: Claim) -> None:
        self._booked_at[claim.key] = time.monotonic()
        self._replace({**self.claims, claim.key: claim})
        self.look_again()

    def correct(self) -> None:
        held, now = self._read_checkpoint(), time.monotonic()
        self.held = held or {}
        self._booked_at = {
            k: at for k, at in self._booked_at.items() if now - at < _UNCONFIRMED_SECONDS
        }
        known = self._stock(), self.claims, held, self._pods(), self._booked_at
        masks = cache(partial(granted_variable, self._checkpoint, MASK))  # seldom needed
        self._replace(reconcile(*known, make_request, lambda key: masks().get(key, "")))

    def _save(self) -> None:
        self._is_saved = self._file.save(gpu_claims.encode(self.claims.values()))

    def _replace(self, claims: dict[ClaimKey, Claim]) -> None:
        before, self.claims = self.claims, claims
        if claims != before:
            self._save()
            for listener in self.listeners:
                listener()
        for key, claim in claims.items():
            if key not in before or before[key].ids != claim.ids:
                log.info("%s/%s: %s", claim.pod, key.container, " ".join(claim.why))
                if claim.unmet:
                    log.warning("%s/%s: %s", claim.pod, key.container, " ".join(claim.unmet))
                self.on_claim(claim)

    def _read_checkpoint(self) -> dict[ClaimKey, tuple[str, ...]] | None:
        name = kubelet_state.DEVICE_FILE
        try:
            if (content := Folder(self._kubelet_folder).read(f"/{name}")) is None:
                return None
            self._checkpoint = content
            state = kubelet_state.decode({name: content}, {name: str(self._kubelet_folder / name)})
        except InputError as error:
            log.warning("%s Going by our own records.", error, extra={"topic": "checkpoint"})
            return None
        return {
            ClaimKey(*owner, resource): tuple(sorted(ids))
            for owner, resources in state.assignments.devices.items()
            for resource, ids in resources.items()
        }

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_SECONDS if self._is_saved else _RETRY_SECONDS):
                    await self._wake.wait()
            await asyncio.sleep(_SETTLE_SECONDS)
            self._wake.clear()
            self.correct()
            if self.claims or not self._is_saved:  # the file may also have been removed
                self._save()
