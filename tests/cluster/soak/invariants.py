"""What must hold once a fault has passed. What containers really have is read from the runtime."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from itertools import combinations

from closeknit.agent.dra import claims_format
from closeknit.agent.monitoring import status_format
from closeknit.agent.monitoring.status_socket import ask_status
from closeknit.allocator.claims import PreparedClaim
from closeknit.cpupolicy import journal_format
from closeknit.gpu.fractions import checkpoint_format
from closeknit.gpu.fractions.allocation import GpuShare
from closeknit.gpu.slice_devices import address_and_copy
from closeknit.model import node_paths
from closeknit.model.dra import CPU_DRIVER, GPU_DRIVER
from closeknit.model.errors import InputError
from closeknit.model.idset import CpuSet
from tests.cluster.harness.containers import Running, running_containers
from tests.cluster.soak.pods import EXCLUSIVE_CPUS, KINDS, PROBES, REQUESTS, kind_of
from tests.cluster.soak.stage import (
    CPU_STATE,
    CPUS,
    FAST_KHZ,
    GPU_STATE,
    GPUS,
    OFFER,
    SLOW_KHZ,
    STATE_DIRS,
    TILES,
    TILES_PER_GPU,
    Stage,
)

_SILENT_SECONDS = 30
_OVERTAKEN = "took it first|other pods have left"


class Invariants:
    def __init__(self, stage: Stage) -> None:
        self._stage, self._lab = stage, stage.lab
        self._first_exclusive: dict[str, CpuSet] = {}
        self._silent_since: dict[str, float] = {}  # by what is wrong
        self.running: dict[str, Running] = {}  # by pod, as last seen
        self.unprepared: list[str] = []  # scheduled pods with claims that have not started
        self.may_lose_state = False  # the agent is killed while it cannot save
        self.losers: list[str] = []  # pods that the agent says to delete

    @property
    def followed(self) -> int:
        """Exclusive containers that have been watched for a move, the probes apart."""
        return sum(kind_of(pod) not in PROBES for pod in self._first_exclusive)

    def failed_pods(self) -> dict[str, str]:
        """With the reasons. A full node is no fault, since deleted pods take a moment to go."""
        statuses = {
            pod["metadata"]["name"]: pod["status"] for pod in self._lab.get("pods")["items"]
        }
        return {
            name: json.dumps(status)
            for name, status in statuses.items()
            if status["phase"] == "Failed" and not status.get("reason", "").startswith("OutOf")
            # The kubelet does not count the tiles of claims, so then it is the agent that refuses.
            if "no card has that much left" not in status.get("message", "")
        }

    def broken(self) -> list[str]:
        """What may still heal. What cannot, such as a move, fails at once."""
        assert self._stage.agent.running, "the agent has ended by itself"
        unsettled = list(self._unsettled())
        try:
            answer = ask_status(self._lab.outside(node_paths.STATUS_SOCKET))
            status = status_format.decode(answer, "the agent")
            self.running = {one.pod: one for one in running_containers(self._lab)}
            self._assert_not_silent(status)
            lost = [one for one in status.claims if re.search(_OVERTAKEN, one.refusal or "")]
            if self.may_lose_state and any("tiles are unknown" in p.state for p in status.parts):
                lost = list(status.claims)
            self.losers = [pod.removeprefix("default/") for one in lost for pod in one.pods]
            untracked = (one.pod for one in status.problems if one.kind == "container_lost")
            self.losers += [pod.removeprefix("default/") for pod in untracked]
            if unsettled:
                return unsettled
            # A refusal during a fault is shown until the next GPU pod comes.
            unwell = (p for p in status.parts if not p.fine and "could not identify" not in p.state)
            if problems := [f"{p.name}: {p.state}" for p in unwell]:
                return problems
            claims = {one.name for one in status.claims}  # those for CPUs are listed as pods too
            pods = (one for one in status.pods if one.name not in claims)
            shown = {pod.name.removeprefix("default/"): pod.containers for pod in pods}
            if shown.keys() != self.running.keys():
                return [f"the agent knows {sorted(shown)}, and {sorted(self.running)} run"]
            exclusive = {name: only.exclusive_cpus for name, (only,) in shown.items()}
            self._assert_none_moved(exclusive)
            return [
                *self._differences(status),
                *self._unverified(status),
                *self._cpus(exclusive),
                *self._tiles(),
                *self._claims(exclusive),
                *self._classes(exclusive),
                *self._stored(exclusive),
            ]
        except (InputError, FileNotFoundError) as error:
            return [str(error)]

    def _unsettled(self) -> Iterator[str]:
        self.unprepared, claims = [], 0
        for pod in self._lab.get("pods")["items"]:
            about, spec, status = pod["metadata"], pod["spec"], pod["status"]
            has_claim = spec.keys() >= {"nodeName", "resourceClaims"}
            if has_claim and status["phase"] == "Pending" and "deletionTimestamp" not in about:
                self.unprepared.append(about["name"])
            if status["phase"] == "Pending" or "deletionTimestamp" in about:
                states = [one["state"] for one in status.get("containerStatuses", ())]
                yield f"{about['name']} is on its way: {states or status.get('conditions')}"
            claims += has_claim and status["phase"] == "Running"
        offered = self._lab.allocatable()
        # Each claim has a share and a tile.
        if any(offered.get(name, 0) != count - claims for name, count in OFFER.items()):
            yield f"the node offers {offered}"

    def _differences(self, status: status_format.AgentStatus) -> Iterator[str]:
        shown = {pod.name.removeprefix("default/"): pod.containers[0] for pod in status.pods}
        for name, one in self.running.items():
            if name not in shown:
                yield f"{name} runs, and the agent does not know it"
            elif one.cpus != shown[name].cpus:
                yield f"{name} does not have the CPUs that the agent shows"
        for seen in status.verifications:
            if seen.at and (name := seen.pod.removeprefix("default/")) not in self.running:
                yield f"{name} has ended, and the agent still shows it"

    def _assert_not_silent(self, status: status_format.AgentStatus) -> None:
        """Whenever the node has been wrong for 30 s, the agent has said so."""
        now, is_green = time.monotonic(), all(part.fine for part in status.parts)
        wrong = self._differences(status) if is_green else ()
        self._silent_since = {what: self._silent_since.get(what, now) for what in wrong}
        for what, since in self._silent_since.items():
            assert now - since < _SILENT_SECONDS, f"{what}, and the status is green"

    def _unverified(self, status: status_format.AgentStatus) -> Iterator[str]:
        for one in status.verifications:
            if one.against != "kernel":
                yield f"{one.pod} is not verified against its cgroup"

    def _assert_none_moved(self, exclusive: dict[str, CpuSet]) -> None:
        for one in self.running.values():
            pinned = [cpus for cpus in one.history if cpus]
            if kind_of(one.pod) in EXCLUSIVE_CPUS and pinned:
                own = self._first_exclusive.setdefault(one.pod, exclusive[one.pod])
                assert own == exclusive[one.pod], f"{one.pod} had {own}, and was moved"
                kept = own.__le__ if kind_of(one.pod) == "mixed" else own.__eq__
                assert all(map(kept, pinned)), f"{one.pod} was moved: {[*map(str, pinned)]}"

    def _cpus(self, exclusive: dict[str, CpuSet]) -> Iterator[str]:
        for name, own in exclusive.items():
            if len(own) != EXCLUSIVE_CPUS.get(kind_of(name), 0):
                yield f"{name} has the exclusive CPUs {own}"
            for other in self.running.values():
                if other.pod != name and own & other.cpus:
                    yield f"{other.pod} runs on {other.cpus}, and {own} are {name}'s"

    def _tiles(self) -> Iterator[str]:
        users = [one for one in self.running.values() if TILES in KINDS[kind_of(one.pod)]]
        masked = [one for one in self.running.values() if one.mask is not None]
        for one, other in combinations(masked, 2):
            assert (one.cards, one.mask) != (other.cards, other.mask), f"{one} and {other}"
        allocations = self._read(GPU_STATE, checkpoint_format.NAME, checkpoint_format.decode) or []
        booked = {
            allocation.pod.removeprefix("default/"): allocation.shares for allocation in allocations
        }
        if booked.keys() != {one.pod for one in users}:
            yield f"the claims on disk are those of {sorted(booked)}"
            return
        for one in users:
            tiles = [str(tile) for share in booked[one.pod] for tile in share.tiles]
            if tiles != [one.mask]:
                yield f"{one.pod} has the mask {one.mask}, and the tiles {tiles} are booked for it"
        yield from self._published_tiles([share for shares in booked.values() for share in shares])

    def _published_tiles(self, booked: list[GpuShare]) -> Iterator[str]:
        """The scheduler counts the claims' tiles itself, and must not be offered the others."""
        slices = self._lab.get("resourceslices", f"--field-selector=spec.driver={GPU_DRIVER}")
        published = {
            address_and_copy(device["name"])[0]: int(device["capacity"]["tiles"]["value"])
            for one in slices["items"]
            for device in one["spec"].get("devices", ())
        }
        left = Counter({one.path.rpartition("/")[2]: TILES_PER_GPU for one in GPUS})
        left.subtract(share.gpu for share in booked for _ in share.tiles)
        if published != dict(left):
            yield f"the slice has the tiles {published}, and the device plugin leaves {dict(left)}"

    def _claims(self, exclusive: dict[str, CpuSet]) -> Iterator[str]:
        users = {name: one for name, one in self.running.items() if kind_of(name) in REQUESTS}
        tiles = {
            name: ",".join(str(tile) for one in claim.gpus for tile in one.share.tiles)
            for name, claim in self._prepared(GPU_STATE, GPU_DRIVER).items()
        }
        if tiles != {name: one.mask for name, one in users.items()}:
            yield f"the tiles of the claims on disk are {tiles}, and these run: {users}"
        cpus = {
            name: claim.devices[0].cpus
            for name, claim in self._prepared(CPU_STATE, CPU_DRIVER).items()
        }
        if cpus != {name: exclusive[name] for name in users if exclusive[name]}:
            yield f"the CPUs of the claims on disk are {cpus}, and these run: {users}"
        specs = sorted(self._lab.outside("/run/cdi").glob("closeknit-*-claim-*"))
        if len(specs) != len(tiles) + len(cpus):
            yield f"the claims {sorted(tiles)} have the CDI specs {specs}"
        published = [one["spec"]["driver"] for one in self._lab.get("resourceslices")["items"]]
        if sorted(published) != [CPU_DRIVER, GPU_DRIVER]:
            yield f"the slices are those of {published}"

    def _prepared(self, directory: str, driver: str) -> dict[str, PreparedClaim]:
        """By pod. A template's claim is called POD-POD-SUFFIX, since it has its pod's name."""
        saved = self._read(directory, f"{driver}-{claims_format.NAME}", claims_format.decode)
        prepared = (one for one in saved or () if isinstance(one, PreparedClaim))
        return {"-".join(one.name.split("-")[:2]): one for one in prepared}

    def _classes(self, exclusive: dict[str, CpuSet]) -> Iterator[str]:
        fast = CpuSet.union(own for name, own in exclusive.items() if kind_of(name) == "fast")
        if (khz := self._stage.max_khz()) != [FAST_KHZ if n in fast else SLOW_KHZ for n in CPUS]:
            yield f"only {fast} should be fast: {khz}"

    def _stored(self, exclusive: dict[str, CpuSet]) -> Iterator[str]:
        ids = {one.id: exclusive[one.pod] for one in self.running.values()}
        records = self._read(CPU_STATE, journal_format.NAME, journal_format.decode) or {}
        placed = {id_: one.placement for id_, one in records.items() if not one.container.is_claim}
        if {id_: one.exclusive | one.claimed for id_, one in placed.items()} != ids:
            yield f"the journal has {sorted(one.container.pod_name for one in records.values())}"
        directories = self._lab.outside(CPU_STATE).glob("containers/*")
        yield from (
            f"{directory} is left" for directory in directories if directory.name not in ids
        )
        for state in STATE_DIRS:
            yield from (f"{draft} is left" for draft in self._lab.outside(state).rglob("*.tmp"))

    def _read(self, directory, name, decode):
        path = self._lab.outside(f"{directory}/{name}")
        return decode(path.read_bytes(), name) if path.exists() else None
