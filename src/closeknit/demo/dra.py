"""The fake kubelet's DRA manager, and stand-ins for the scheduler's part in a claim."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import msgspec
from grpclib.client import Channel
from msgspec import Struct

from closeknit.daemon import rpc
from closeknit.daemon.watch import DirectoryWatch
from closeknit.demo.api_server import NODE_NAME, ApiServer, Object
from closeknit.dra import handlers
from closeknit.dra.proto import dra_pb2 as pb
from closeknit.host.state_file import file_identity
from closeknit.model import dra
from closeknit.model.errors import CloseknitError
from closeknit.structured import search
from closeknit.structured.catalog import Catalog

_CALL_SECONDS = 45.0
_RETRY_SECONDS = 0.05


class Edits(Struct, frozen=True):
    """What CDI adds to a container."""

    nodes: list[str] = []
    env: dict[str, str] = {}


def allocated_claim(name: str, pods: Iterable[str], *results: Object) -> Object:
    """A claim's UID is its name, as a pod's is."""
    requests = [
        {"name": one["request"].partition("/")[0], "exactly": {"deviceClassName": one["driver"]}}
        for one in {one["request"]: one for one in results}.values()
    ]
    return {
        "metadata": {"name": name, "namespace": "default", "uid": name},
        "spec": {"devices": {"requests": requests}},
        "status": {
            "allocation": {"devices": {"results": list(results)}},
            "reservedFor": [{"resource": "pods", "name": pod, "uid": pod} for pod in pods],
        },
    }


def allocate_together(api: ApiServer, name: str, amounts: Mapping[str, Mapping[str, str]]) -> None:
    """Allocate the claim of the pod `name`: capacities of each driver, all on one NUMA node."""
    exact = (dra.ExactRequest(one, capacity=dra.CapacityRequests(amounts[one])) for one in amounts)
    requests = tuple(dra.Request(f"r{at}", one) for at, one in enumerate(exact))
    wanted = dra.DeviceClaim(requests, (dra.Constraint(match_attribute=dra.NUMA_NODE),))
    # A class's selector is just its driver's name, so no CEL is needed.
    classes = [
        {"metadata": {"name": one}, "spec": {"selectors": [{"cel": {"expression": one}}]}}
        for one in amounts
    ]
    objects = dra.DraObjects(
        classes=msgspec.convert(classes, tuple[dra.DeviceClass, ...]),
        slices=msgspec.convert(list(api.slices.values()), tuple[dra.ResourceSlice, ...]),
    )
    claim = dra.ResourceClaim(dra.Metadata(name), dra.ClaimSpec(wanted))
    outcome = search.allocate(
        [claim], dra.Node(NODE_NAME), Catalog(objects), lambda text, driver, _: text == driver
    )
    if not outcome.claims:
        raise CloseknitError(f"The claim {name} cannot be allocated.")
    results = msgspec.to_builtins(outcome.claims[0].status.allocation)["devices"]["results"]
    api.claims[name] = allocated_claim(name, [name], *results)


def claiming(manifest: Object, *claims: str) -> Object:
    """Return the pod with these claims, for each of its containers."""
    uses = {"claims": [{"name": name} for name in claims]}
    spec = manifest["spec"]
    containers = [
        one | {"resources": one.get("resources", {}) | uses} for one in spec["containers"]
    ]
    named = [{"name": name, "resourceClaimName": name} for name in claims]
    return manifest | {"spec": spec | {"containers": containers, "resourceClaims": named}}


class DraManager:
    """An async context manager. Entering it again simulates a restart of the kubelet."""

    def __init__(self, registry: Path, cdi: Path, api: ApiServer) -> None:
        self.registry, self.cdi, self._api = registry, cdi, api
        self.refusal = ""  # with which it answers every registration
        self._sockets: dict[Path, tuple[object, str, Channel]] = {}  # oldest first
        self._cleanup = ExitStack()

    async def __aenter__(self) -> Self:
        for directory in (self.registry, self.cdi):
            directory.mkdir(parents=True, exist_ok=True)
        for name in list(self._api.slices):
            self._api.delete_slice(name)
        self._sockets = {}
        self._cleanup.callback(asyncio.create_task(self._register_all()).cancel)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def drivers(self) -> dict[str, Channel]:
        """The newest socket of each registered driver."""
        return {name: channel for _, name, channel in self._sockets.values()}

    async def _register_all(self) -> None:
        with DirectoryWatch([self.registry]) as watch:
            while True:
                present = {path: file_identity(path) for path in self.registry.iterdir()}
                self._sockets = {p: s for p, s in self._sockets.items() if present.get(p) == s[0]}
                for path in present.keys() - self._sockets.keys():
                    with suppress(*rpc.CALL_ERRORS):
                        await self._register(path, present[path])
                self._api.changes.set()
                is_done = present.keys() == self._sockets.keys() or self.refusal
                await watch.changed(None if is_done else _RETRY_SECONDS)

    async def _register(self, path: Path, identity: object) -> None:
        channel = self._cleanup.enter_context(rpc.dial(path))
        info = await handlers.GET_INFO.call(channel, pb.Empty(), _CALL_SECONDS)
        status = pb.RegistrationStatus(plugin_registered=not self.refusal, error=self.refusal)
        await handlers.NOTIFY.call(channel, status, _CALL_SECONDS)
        if not self.refusal:
            self._sockets[path] = identity, info.name, channel

    async def prepare(self, claim: Object) -> pb.Prepared:
        """Return the replies of all of the claim's drivers as one, up to the first error."""
        merged = pb.Prepared()
        for channel in self._channels(claim):
            reply = await handlers.PREPARE.call(channel, _request(claim), _CALL_SECONDS)
            merged.MergeFrom(reply.claims[claim["metadata"]["uid"]])
            if merged.error:
                break
        return merged

    async def unprepare(self, claim: Object) -> None:
        for channel in self._channels(claim):
            await handlers.UNPREPARE.call(channel, _request(claim), _CALL_SECONDS)

    def _channels(self, claim: Object) -> list[Channel]:
        results = claim["status"]["allocation"]["devices"]["results"]
        names = dict.fromkeys(one["driver"] for one in results)
        return [self.drivers[name] for name in names if name in self.drivers]

    def edits(self, cdi_names: Iterable[str]) -> Edits:
        """Resolve the names as a runtime does. Raise KeyError for one that has no spec."""
        specs = (msgspec.json.decode(path.read_bytes()) for path in self.cdi.glob("*.yaml"))
        known: Mapping[str, Object] = {
            f"{spec['kind']}={one['name']}": one["containerEdits"]
            for spec in specs
            for one in spec["devices"]
        }
        edits = [known[name] for name in dict.fromkeys(cdi_names)]
        return Edits(
            [node["path"] for one in edits for node in one.get("deviceNodes", ())],
            dict(pair.split("=", 1) for one in edits for pair in one.get("env", ())),
        )


def _request(claim: Object) -> pb.ClaimsRequest:
    metadata = claim["metadata"]
    named = pb.Claim(namespace=metadata["namespace"], name=metadata["name"], uid=metadata["uid"])
    return pb.ClaimsRequest(claims=[named])
