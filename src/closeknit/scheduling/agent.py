"""What the agent does for a pod that the kubelet admits: it books cards and places containers."""

from collections.abc import Mapping, Sequence

from closeknit.gpu.fractions.booking import book
from closeknit.gpu.fractions.portions import gpu_counts
from closeknit.gpu.stock import Request
from closeknit.model.devices import Choice, NotGrantedError
from closeknit.model.gpu_claim import Claim
from closeknit.model.idset import NodeSet
from closeknit.model.kubelet import Owner
from closeknit.model.pod import Container, Pod, Role
from closeknit.model.workload import NotPlacedError
from closeknit.placement import decide, joint
from closeknit.placement.demand import demand_of
from closeknit.placement.foresight import granted_ids, inherited_ids
from closeknit.placement.ledger import Ledger
from closeknit.scheduling import reasons
from closeknit.scheduling.fit import Fit
from closeknit.scheduling.kind import Kind
from closeknit.scheduling.state import State, held_devices


class TurnedAwayError(Exception):
    def __init__(self, fit: Fit) -> None:
        super().__init__(fit)
        self.fit = fit


class Agent:
    def __init__(
        self, kind: Kind, state: State, pod: Pod, hints: Mapping[str, NodeSet | None]
    ) -> None:
        """`hints` are the Topology Manager's, by container."""
        self._kind = kind
        self._stock = kind.stock
        self._pod = pod
        self._hints = hints
        self._assignments = state.assignments[0]
        self._ledger = state.ledger
        self._claims = list(state.claims)
        self._workloads = kind.formats.workloads_of(kind.policy, pod) if kind.policy else {}

    def serve(self) -> tuple[Ledger | None, tuple[Claim, ...]]:
        """Raise TurnedAwayError if it does not fit."""
        placed = self._ledger.placed.values() if self._ledger else ()
        running = {one.workload.name for one in placed if one.workload.pod_uid == self._pod.uid}
        for container in self._pod.containers:
            resources = gpu_counts(container, self._stock.resources)
            ids = [id_ for resource in resources for id_ in self._claim(container, resource).ids]
            if container.name not in running and not (running and container.role is Role.INIT):
                self._place(container, ids)
        return self._ledger, tuple(self._claims)

    def _place(self, container: Container, ids: Sequence[str]) -> None:
        if (ledger := self._ledger) is None:
            return
        gpus = filter(None, map(self._stock.gpu_of, ids))
        workload = joint.with_gpus(ledger.policy, self._workloads[container.name], gpus)
        try:
            after = decide.admit(ledger, workload, self._kind.sites)
        except NotPlacedError as error:
            demand = demand_of(ledger.policy, workload)
            raise TurnedAwayError(reasons.by_policy(error, demand)) from None
        self._ledger = (
            decide.release(after, [workload.id]) if container.role is Role.INIT else after
        )

    def _claim(self, container: Container, resource: str) -> Claim:
        stock, claims = self._stock, self._claims
        request = self._kind.formats.make_request(self._pod, container, resource)
        key = request.key
        if known := next((claim for claim in claims if claim.key == key), None):
            return known
        held = self._assignments.devices.get(Owner(self._pod.uid, container.name), {}).get(resource)
        try:
            ids = sorted(held) if held else self._choose(request)
            claims.append(book(stock, claims, request, ids, already_running=bool(held)))
        except NotGrantedError:
            raise TurnedAwayError(reasons.no_cards(stock, request)) from None
        return claims[-1]

    def _choose(self, request: Request) -> list[str]:
        choice = self._offer(request)
        if len(choice.available) < choice.size:
            raise NotGrantedError
        user = joint.final_user(request).name
        beside = (self._ledger, self._workloads[user]) if self._ledger else None
        return granted_ids(self._stock, self._claims, request, choice, beside)

    def _offer(self, request: Request) -> Choice:
        """As the kubelet asks: what init containers leave, then what lies within the hint."""
        resource, size = request.resource, request.container.limits[request.resource]
        claims = [claim for claim in self._claims if claim.key.resource == resource]
        busy = {id_ for claim in claims for id_ in claim.ids}
        busy.update(held_devices(self._assignments).get(resource, ()))
        known = self._kind.kubelet.devices.get(resource, {})
        free = [
            id_
            for id_ in self._stock.resources[resource].positions
            if id_ not in busy and (not known or (id_ in known and known[id_].healthy))
        ]
        must = inherited_ids(claims, request)
        if known and (hint := self._hints.get(request.container.name)):
            aligned = [id_ for id_ in free if (numa := known[id_].numa) and numa & hint]
            if len(must) + len(aligned) >= size:
                return Choice([*must, *aligned], must, size)
            must, free = [*must, *aligned], [id_ for id_ in free if id_ not in aligned]
        return Choice([*must, *free], must, size)
