"""Works out offline what closeknit's own policy will do with some pods."""

import os
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from closeknit.admission.totals import NodeTotals
from closeknit.admission.why import burstable_cause
from closeknit.agent.cluster_policy.in_force import ClusterPolicy, overriding
from closeknit.agent.config import decode_agent_config
from closeknit.agent.cpu.rivals import problems_of, read_rivals, standing_down
from closeknit.allocator.claim_masks import container_view
from closeknit.allocator.containers import synchronize, with_plugin_devices
from closeknit.allocator.describe import ContainerPlan, PodPlan, describe
from closeknit.allocator.devices import tile_variables
from closeknit.allocator.pod_claims import claimed_gpus
from closeknit.allocator.pods import PodRefusedError
from closeknit.allocator.state import NodeState
from closeknit.api.claim_use import device_plans, node_claims, read_claims
from closeknit.api.gpu_use import (
    inventory_of,
    read_gpu_use,
    read_kubelet_facts,
    with_recorded_labels,
)
from closeknit.api.other_devices import Planner, PlanWhy, asked_of_others, kubelet_node, not_offered
from closeknit.api.plan_claims import ClaimPlanWhy, ClaimScheduler, Scheduled, UndecidedError
from closeknit.api.pod_files import limit_pods, require_pods
from closeknit.cpupolicy.container import Container
from closeknit.cpupolicy.discovery import read_layout, read_placements
from closeknit.cpupolicy.kinds import new_policy
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.policy import CpuState
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.requests import containers_of_pod
from closeknit.cpupolicy.settings import PolicySettings
from closeknit.gpu.fractions.annotations import make_request
from closeknit.gpu.inventory import Inventory, name_nodes_in_environment, node_variables
from closeknit.gpu.recorded import with_recorded_names
from closeknit.gpu.settings import NAMESPACE, GpuSettings, LabelSettings
from closeknit.host.discovery.machine import discover_machine
from closeknit.host.root import Root
from closeknit.model.claimed_devices import gpus_on_offer
from closeknit.model.devices import CPU_DRIVER, CPUS_RESOURCE, GPU_DRIVER, AllocateResponse
from closeknit.model.dra import ResourceClaim
from closeknit.model.errors import NotPlacedError, RefusalError
from closeknit.model.pod import MEMORY, ContainerSpec, Pod, Qos
from closeknit.model.reason import Reason
from closeknit.parse.documents import decode_documents
from closeknit.parse.manifests import Manifests, decode_manifests
from closeknit.samples.roots import open_root
from closeknit.structured.release import StatedRelease

_NO_PINNING = PolicySettings(reserved=1, pin_cpu=False, pin_memory=False)
_NO_SIZING = LabelSettings()
_NEWEST = StatedRelease()
_NOT_GPUS = ("millicores", "memory.max", "tiles", "monitoring", "i915_monitoring", "xe_monitoring")


class Plan(Struct, frozen=True):
    cpu_state: CpuState
    pods: list[PodPlan]


def plan(
    manifests: str | bytes, config: str | bytes, root: str | os.PathLike[str] = "/"
) -> list[PodPlan]:
    """Place the pods in YAML or JSON text, under the configuration in `config`.

    Raises CloseknitError for bad input.
    """
    manifests, config = (t.encode() if isinstance(t, str) else t for t in (manifests, config))
    read, _ = decode_manifests(manifests, "manifests")
    require_pods(list(read.pods), "manifests")
    return make_plan(open_root(os.fspath(root)), config, "config", read, []).pods


def make_plan(
    root: Root,
    config: bytes,
    where: str,
    manifests: Manifests,
    notes: list[str],
    state_dir: str | None = None,
    sizing: LabelSettings = _NO_SIZING,
    stated: StatedRelease = _NEWEST,
    cluster_policy: ClusterPolicy | None = None,
    cluster_gpu: GpuSettings | None = None,
) -> Plan:
    limit_pods(len(pods := manifests.pods))
    settings, warnings = decode_agent_config(config, where)
    settings = replace(settings, gpu=overriding(settings.gpu, cluster_gpu or settings.gpu))
    if cluster_policy:
        warnings += cluster_policy.warnings
        settings, where = (
            replace(settings, cpu_policy=cluster_policy.settings),
            cluster_policy.title,
        )
    machine = discover_machine(root)
    policy = settings.cpu_policy or _NO_PINNING
    rivals = read_rivals(root, state_dir)
    notes += [f"The CPU policy {one.advice}" for one in problems_of(policy, rivals)]
    layout = read_layout(root, machine, standing_down(policy, rivals), where)
    notes += [*warnings, *layout.warnings]
    running = read_placements(root, state_dir) or {}
    inventory = inventory_of(with_recorded_names(root, machine, notes), settings.gpu, sizing)
    inventory = with_recorded_labels(root, inventory, notes)
    has_devices = inventory.resources or any(asked_of_others(inventory, p.containers) for p in pods)
    facts = (
        read_kubelet_facts(root, machine, notes if has_devices else [])
        if has_devices or pods
        else None
    )
    claims = read_claims(root, state_dir)
    # A retired plugin lists no healthy share, whatever the state of the cards.
    of_gpus = None if settings.dra.retires_plugin else facts
    node, own = read_gpu_use(root, inventory, running.values(), of_gpus, claims.values(), notes)
    switches = {GPU_DRIVER: settings.dra.gpu, CPU_DRIVER: settings.dra.cpu and settings.cpu_policy}
    drivers = [name for name, is_on in switches.items() if is_on]
    scheduler = ClaimScheduler(manifests, settings.dra, drivers, stated)
    kubelet = kubelet_node(facts, machine, rivals)
    # A TopologyAwarePolicy is nri-policy's, which has no say in the choice of GPUs.
    is_agents = not any(document["kind"].value for document in decode_documents(config, where))
    if not is_agents and any(CPUS_RESOURCE in one.limits for p in pods for one in p.containers):
        notes.append(
            f"{where} is planned as for nri-policy, which does not offer {CPUS_RESOURCE}. "
            "To plan for the agent, put the policy's spec under cpuPolicy."
        )
    node = replace(node, policy=new_policy(layout), joint=is_agents, claims=claims)
    if policy.pod_resource_api:
        claimable = gpus_on_offer(machine, inventory.by_key, scheduler.foreign)
        node = with_plugin_devices(node, {**kubelet.devices, **claimable})
    node, outcome = synchronize(node, [one.container for one in running.values()], {}, running)
    for container_id in (*outcome.moved, *outcome.unplaced):
        title = (running.get(container_id) or node.cpus.placed[container_id]).container.title
        notes.append(f"Under this configuration {title} cannot keep the CPUs that it has.")
    node = scheduler.with_allocated(node, notes)
    pods = [
        replace(pod, uid=f"planned-{number}", extended_claim="") for number, pod in enumerate(pods)
    ]
    totals = NodeTotals(kubelet)
    if not settings.cpu_policy:
        planner = Planner(replace(node, policy=None), own, kubelet)
        return Plan(node.cpus, _admit_all(planner, scheduler, pods, layout, totals))
    if running:
        notes += _affinity_caveats(layout, pods)
    plans = _admit_all(planner := Planner(node, own, kubelet), scheduler, pods, layout, totals)
    return Plan(planner.node.cpus, plans)


def _admit_all(
    planner: Planner,
    scheduler: ClaimScheduler,
    pods: Sequence[Pod],
    layout: CpuLayout,
    totals: NodeTotals,
) -> list[PodPlan]:
    """Admit the pods in turn. An init container is shown as it ran, and others as they end up."""
    refused: dict[str, PodPlan] = {}
    admitted: dict[str, Scheduled] = {}
    during_init: dict[str, dict[str, NodeState]] = {}
    caveats: dict[str, dict[str, list[Reason]]] = {}
    for pod in pods:
        try:
            _check_totals(totals, pod, has_policy=planner.node.policy is not None)
            bound = scheduler.schedule(pod, planner.node, planner.busy)
            _check_offered(planner.node.inventory, bound.pod, scheduler.settings.retires_plugin)
            claims, remarks = node_claims(planner.node, bound, scheduler)
            during_init[pod.uid], caveats[pod.uid] = planner.admit(bound.pod, claims)
        except RefusalError as error:
            text, undecided = _refusal_text(error), isinstance(error, UndecidedError)
            refused[pod.uid] = PodPlan(name=pod.name, placed=False, error=text, undecided=undecided)
        else:
            scheduler.keep(bound.claims)
            totals.add(pod)
            admitted[pod.uid] = replace(bound, remarks=(*bound.remarks, *remarks))

    def shown(pod: Pod, spec: ContainerSpec) -> ContainerPlan:
        node = during_init[pod.uid].get(spec.name, planner.node)
        one = _container_plan(node, layout, pod, spec)
        why = (*map(str, caveats[pod.uid][spec.name]), *one.why)
        looks_guaranteed = replace(pod, containers=(spec,)).qos is Qos.GUARANTEED
        if node.policy and looks_guaranteed and pod.qos is Qos.BURSTABLE:
            why = (f"Its pod is Burstable, because {burstable_cause(pod)}.", *why)
        return replace(one, why=why)

    def placed(bound: Scheduled) -> PodPlan:
        return PodPlan(
            name=bound.pod.name,
            placed=True,
            containers=tuple(shown(bound.pod, spec) for spec in bound.pod.containers),
            claims=tuple(device_plans(planner.node, bound)),
            why=tuple(bound.remarks),
        )

    return [refused.get(pod.uid) or placed(admitted[pod.uid]) for pod in pods]


def _check_totals(totals: NodeTotals, pod: Pod, *, has_policy: bool) -> None:
    """A CPU policy has its own words for all but the memory of pods that are not Guaranteed."""
    short = totals.shortage(pod)
    if short and (not has_policy or (short.resource == MEMORY and pod.qos is Qos.BURSTABLE)):
        raise NotPlacedError(PlanWhy.TOO_LARGE(reason=short.reason, cause=short.why))


def _check_offered(inventory: Inventory, pod: Pod, is_retired: bool) -> None:
    pools = {pool.name for pool in inventory.settings.pools}
    for name, count in (limit for spec in pod.containers for limit in spec.limits.items()):
        namespace, _, short = name.partition("/")
        is_gpu = name in pools or (namespace == NAMESPACE and short not in _NOT_GPUS)
        if count and is_gpu and name not in inventory.resources:
            raise not_offered(name, inventory.resources)
        if count and is_gpu and is_retired:
            raise UndecidedError(ClaimPlanWhy.PLUGIN_RETIRED(resource=name))


def _refusal_text(error: RefusalError) -> str:
    if isinstance(error, PodRefusedError) and isinstance(error.subject, Container):
        return str(Why.CANNOT(verb="place", container=error.subject.title, cause=error.reason))
    if isinstance(error, PodRefusedError) and isinstance(error.subject, ResourceClaim):
        claim, why = error.subject.metadata.name, str(error).rstrip(".")
        return f"{ClaimPlanWhy.CLAIM_NOT_PREPARED(claim=claim, why=why)}."
    return f"{error}."


def _container_plan(
    node: NodeState, layout: CpuLayout, pod: Pod, spec: ContainerSpec
) -> ContainerPlan:
    env: dict[str, str] = {}
    hierarchy = next((one for one in spec.tile_hierarchy if isinstance(one, str)), None)
    for allocation in node.devices_of(pod.uid, spec.name):
        resource = node.inventory.resources[name := allocation.key.resource]
        devices = (resource.devices[resource.positions[id_]] for id_ in allocation.ids)
        nodes = name_nodes_in_environment(resource, AllocateResponse.of(devices)).env
        env = nodes | tile_variables(node, make_request(pod, spec, name), hierarchy) | env
    keys = {one.share.gpu for _, one in claimed_gpus(node, pod, spec)}
    claimed = [gpu.card for gpu in node.inventory.gpus if gpu.key in keys and gpu.card]
    if claimed:
        view, prefix = container_view(node, pod, spec), node.inventory.settings.path_prefix
        env |= node_variables([prefix + path for gpu in view.gpus(node) for path in gpu.nodes])
        env |= view.mask(node)
    shown = replace(describe(node, pod.uid, spec.name, claimed), env=env)
    if node.policy:
        return shown
    return replace(
        shown,
        pool=layout.root.name,
        cpus=layout.machine.cpus,
        mems=layout.memory.unpinned,
        why=(*shown.why, str(Why.PRESERVED())),
    )


def _affinity_caveats(layout: CpuLayout, pods: Sequence[Pod]) -> Iterator[str]:
    for pod in pods:
        containers = containers_of_pod(layout, pod).values()
        if any(rule.scope for one in containers for rule in one.preferences.affinity):
            yield (
                f"{pod.name} has an affinity beyond its own pod. The node's state holds no labels "
                "of running containers, so the agent may place it elsewhere."
            )
