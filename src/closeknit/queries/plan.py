"""Works out offline what closeknit's own policy will do with some pods."""

import os
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from closeknit.formats.annotations.gpu_orders import make_request
from closeknit.formats.config.agent_config import decode_agent_config
from closeknit.formats.documents import decode_documents
from closeknit.formats.pods.manifests import decode_pods
from closeknit.gpu.labels import LabelSettings
from closeknit.host.discovery.machine import discover_machine
from closeknit.host.root import Root, open_root
from closeknit.model.pod import Pod
from closeknit.model.policy import PolicySettings
from closeknit.model.wishes import Wishes
from closeknit.model.workload import Placed, Workload
from closeknit.placement.adopt import Running, adopt
from closeknit.placement.ledger import Ledger
from closeknit.placement.planning import NodeState, Planner
from closeknit.placement.policy import Policy
from closeknit.placement.report import PodPlan
from closeknit.queries.gpu_use import read_gpu_use, stock_of
from closeknit.queries.placements import read_placements
from closeknit.queries.pod_files import limit_pods, require_pods
from closeknit.services.cpu_policy.setup import policy_on
from closeknit.services.cpu_policy.workloads import workloads_of_pod

_HANDS_OFF = PolicySettings(reserved=1, pin_cpu=False, pin_memory=False)
_NO_SIZING = LabelSettings()


class Plan(Struct, frozen=True):
    ledger: Ledger
    pods: list[PodPlan]


def plan(
    manifests: str | bytes, config: str | bytes, root: str | os.PathLike[str] = "/"
) -> list[PodPlan]:
    """Place the pods in YAML or JSON text, under the configuration in `config`.

    Raises CloseknitError for bad input.
    """
    manifests, config = (t.encode() if isinstance(t, str) else t for t in (manifests, config))
    pods = require_pods(decode_pods(manifests, "manifests")[0], "manifests")
    return make_plan(open_root(os.fspath(root)), config, "config", pods, []).pods


def make_plan(
    root: Root,
    config: bytes,
    where: str,
    pods: Sequence[Pod],
    notes: list[str],
    state_folder: str | None = None,
    sizing: LabelSettings = _NO_SIZING,
) -> Plan:
    limit_pods(len(pods))
    settings, warnings = decode_agent_config(config, where)
    machine = discover_machine(root)
    policy = policy_on(root, machine, settings.cpu_policy or _HANDS_OFF, where)
    notes += [*warnings, *(policy.classes.warnings if policy.classes else ())]
    residents = read_placements(root, state_folder) or {}
    adoption = adopt(policy, [_as_running(one) for one in residents.values()], residents)
    for container_id in (*adoption.moved, *adoption.homeless):
        title = residents[container_id].workload.title
        notes.append(f"Under this configuration {title} cannot keep the CPUs that it has.")
    # A TopologyAwarePolicy is nri-policy's, which has no say in the choice of GPUs.
    is_agents = not any(document["kind"].value for document in decode_documents(config, where))
    gpus = read_gpu_use(root, stock_of(machine, settings.gpu, sizing), residents.values(), notes)
    planner = Planner(
        gpus.stock,
        partial(workloads_of_pod if settings.cpu_policy else _left_alone, policy),
        make_request,
        together=is_agents and policy.settings.pin_cpu,
        unclaimed=gpus.unclaimed,
    )
    pods = [replace(pod, uid=f"planned-{number}") for number, pod in enumerate(pods)]
    state, plans = planner.plan(NodeState(adoption.ledger, gpus.claims), pods)
    return Plan(state.ledger, plans)


def _left_alone(policy: Policy, pod: Pod) -> Mapping[str, Workload]:
    wishes = Wishes(preserve_cpus=True, preserve_memory=True, hint_kinds=frozenset())
    return {
        name: replace(one, wishes=wishes) for name, one in workloads_of_pod(policy, pod).items()
    }


def _as_running(resident: Placed) -> Running:
    """The state holds no annotations, so its class stands for the one that it asked for."""
    wishes = Wishes(cpu_class=resident.placement.cpu_class or "")
    return Running(replace(resident.workload, wishes=wishes))
