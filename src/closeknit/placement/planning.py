"""Places whole pods from their manifests, as the daemons would when the pods arrive."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec import Struct, field
from msgspec.structs import replace

from closeknit.gpu.fractions.booking import book, environment
from closeknit.gpu.fractions.portions import gpu_counts
from closeknit.gpu.resources import name_nodes_in_environment
from closeknit.gpu.settings import NAMESPACE
from closeknit.gpu.stock import Request, Stock
from closeknit.model.devices import Choice, Grant, NotGrantedError
from closeknit.model.gpu_claim import Claim
from closeknit.model.pod import Container, Pod, Role
from closeknit.model.workload import NotPlacedError, Workload
from closeknit.placement import decide, holds, joint
from closeknit.placement.foresight import granted_ids, inherited_ids
from closeknit.placement.ledger import Ledger
from closeknit.placement.report import ContainerPlan, PodPlan, describe

_NOT_GPUS = ("millicores", "memory.max", "tiles", "monitoring", "i915_monitoring", "xe_monitoring")


class NodeState(Struct, frozen=True):
    ledger: Ledger
    claims: tuple[Claim, ...] = ()


class _Arrival(Struct, frozen=True):
    workload: Workload
    env: dict[str, str]
    ledger_then: Ledger | None  # for an init container, which is gone by the end


class Planner(Struct, frozen=True):
    stock: Stock
    workloads_of: Callable[[Pod], Mapping[str, Workload]]  # by container
    make_request: Callable[[Pod, Container, str], Request]
    together: bool  # as the agent decides; otherwise as the two separate daemons do
    unclaimed: Mapping[str, int] = field(default_factory=dict)  # shares in use, by card

    def plan(self, state: NodeState, pods: Sequence[Pod]) -> tuple[NodeState, list[PodPlan]]:
        """Containers are shown as they end up, and init containers as they were when they ran."""
        outcomes: list[str | list[_Arrival]] = []
        for pod in pods:
            try:
                state, arrivals = self.admit(state, pod)
                outcomes.append(arrivals)
            except (NotPlacedError, NotGrantedError) as error:
                outcomes.append(f"{error}.")
        return state, [
            PodPlan(name=pod.name, placed=False, error=outcome)
            if isinstance(outcome, str)
            else PodPlan(
                name=pod.name, placed=True, containers=tuple(_show(state, one) for one in outcome)
            )
            for pod, outcome in zip(pods, outcomes, strict=True)
        ]

    def admit(self, state: NodeState, pod: Pod) -> tuple[NodeState, list[_Arrival]]:
        """Raise NotPlacedError or NotGrantedError; the state is then as it was."""
        ledger, claims = state.ledger, list(state.claims)
        workloads, held = dict(self.workloads_of(pod)), list[Workload]()
        envs: dict[str, dict[str, str]] = {one.name: {} for one in pod.containers}
        # The kubelet gives every container its devices before the runtime creates the first.
        for container in pod.containers:
            self._check_offered(container)
            name = container.name
            for resource in gpu_counts(container, self.stock.resources):
                request = self.make_request(pod, container, resource)
                user = workloads[joint.final_user(request).name]
                ids = self._choose(ledger, claims, request, user)
                claims.append(book(self.stock, claims, request, ids))
                envs[name] = self._environment(request, claims[-1]) | envs[name]
                gpus = filter(None, map(self.stock.gpu_of, ids))
                workloads[name] = joint.with_gpus(ledger.policy, workloads[name], gpus)
            if self.together and workloads[name].gpus and container.role is not Role.INIT:
                held.append(workloads[name])
                ledger = holds.hold(ledger, workloads[name])

        sites, arrivals = joint.sites_of(ledger.policy, self.stock) if self.together else (), []
        for container in pod.containers:
            workload, is_init = workloads[container.name], container.role is Role.INIT
            held = [one for one in held if one is not workload]
            place = partial(decide.admit, workload=workload, sites=sites)
            try:
                ledger = holds.make_way(ledger, held, workload, place)
            except NotPlacedError as error:
                raise NotPlacedError(f"closeknit cannot place {workload.title}: {error}") from None
            arrivals.append(_Arrival(workload, envs[container.name], ledger if is_init else None))
            if is_init:
                ledger = holds.renew(decide.release(ledger, [workload.id]), held)
        return NodeState(ledger, tuple(claims)), arrivals

    def _check_offered(self, container: Container) -> None:
        ours = {pool.name for pool in self.stock.settings.pools}
        for name, count in container.limits.items():
            namespace, _, short = name.partition("/")
            is_gpu = name in ours or (namespace == NAMESPACE and short not in _NOT_GPUS)
            if count and is_gpu and name not in self.stock.resources:
                raise NotGrantedError(f"This node offers no {name}")

    def _choose(
        self, ledger: Ledger, claims: list[Claim], request: Request, user: Workload
    ) -> list[str]:
        stock, size = self.stock, request.container.limits[request.resource]
        must, free = inherited_ids(claims, request), self._free(request.resource, claims)
        if len(must) + len(free) < size:
            raise NotGrantedError(
                f"{request.title} needs {size} of {request.resource}, and {len(free)} are free"
            )
        choice = Choice([*must, *free], must, size)
        return granted_ids(
            stock, claims, request, choice, (ledger, user) if self.together else None
        )

    def _free(self, resource: str, claims: Sequence[Claim]) -> list[str]:
        """Counted by card, since the IDs in use may be those of another number of shares."""
        busy = {id_ for claim in claims for id_ in claim.ids}
        used = Counter(gpu.card for gpu in map(self.stock.gpu_of, busy) if gpu)
        used.update(self.unclaimed)
        free: list[str] = []
        for device in self.stock.resources[resource].devices:
            left = max(len(device.ids) - used[device.name], 0) if device.healthy else 0
            free += [id_ for id_ in device.ids if id_ not in busy][:left]
        return free

    def _environment(self, request: Request, claim: Claim) -> dict[str, str]:
        resource = self.stock.resources[request.resource]
        grant = Grant.of(resource.devices[resource.positions[id_]] for id_ in claim.ids)
        hierarchy = next(
            (one for one in request.container.tile_hierarchy if isinstance(one, str)), None
        )
        return name_nodes_in_environment(resource, grant).env | environment(
            self.stock, request, claim, hierarchy
        )


def _show(state: NodeState, arrival: _Arrival) -> ContainerPlan:
    ledger = arrival.ledger_then or state.ledger
    return replace(
        describe(ledger, ledger.placed[arrival.workload.id], state.claims), env=arrival.env
    )
