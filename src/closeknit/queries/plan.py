"""Works out offline what closeknit's own policy will do with some pods."""

import os
from collections.abc import Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from closeknit.formats import journal
from closeknit.formats.pods import decode_pods
from closeknit.formats.policy_config import decode_policy
from closeknit.host.discovery.machine import discover_machine
from closeknit.host.root import Root, open_root
from closeknit.model import node_paths
from closeknit.model.pod import CPU, MEMORY, Container, Pod, huge_pages_name
from closeknit.model.runtime import RuntimeContainer, RuntimePod
from closeknit.model.wishes import Wishes
from closeknit.model.workload import Placed, Resources, Workload
from closeknit.placement.adopt import Running, adopt
from closeknit.placement.cgroups import cgroup_for
from closeknit.placement.ledger import Ledger
from closeknit.placement.planning import PodPlan, plan_pods
from closeknit.placement.policy import Policy
from closeknit.queries.pod_files import limit_pods, require_pods
from closeknit.services.cpu_policy.setup import policy_on
from closeknit.services.cpu_policy.workloads import workload_of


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
) -> Plan:
    limit_pods(len(pods))
    settings, warnings = decode_policy(config, where)
    notes += warnings
    policy = policy_on(root, discover_machine(root), settings, where)
    notes += policy.classes.warnings if policy.classes else ()
    residents = _residents(root, state_folder)
    adoption = adopt(policy, [_as_running(one) for one in residents.values()], residents)
    for container_id in (*adoption.moved, *adoption.homeless):
        title = residents[container_id].workload.title
        notes.append(f"Under this configuration {title} cannot keep the CPUs that it has.")
    pods = [replace(pod, uid=f"planned-{number}") for number, pod in enumerate(pods)]
    return Plan(*plan_pods(adoption.ledger, pods, partial(_workloads, policy)))


def _as_running(resident: Placed) -> Running:
    """The state holds no annotations, so its class stands for the one that it asked for."""
    wishes = Wishes(cpu_class=resident.placement.cpu_class or "")
    return Running(replace(resident.workload, wishes=wishes))


def _residents(root: Root, state_folder: str | None) -> dict[str, Placed]:
    root, folder = (Root(state_folder), "") if state_folder else (root, node_paths.POLICY_STATE_DIR)
    content = root.look().read(path := f"{folder}/{journal.NAME}")
    return journal.decode(content, f"{root.name.rstrip('/')}{path}") if content else {}


def _workloads(policy: Policy, pod: Pod) -> list[Workload]:
    """By way of cgroup settings, so that a plan has the daemon's rounding and estimates too."""
    sandbox = RuntimePod(
        id=pod.uid,
        uid=pod.uid,
        name=pod.name,
        namespace=pod.namespace,
        qos=pod.qos,
        labels=pod.labels,
        annotations=pod.annotations,
    )
    return [
        workload_of(
            policy,
            RuntimeContainer(
                id=f"{pod.uid}/{one.name}",
                name=one.name,
                pod=sandbox,
                labels=_kubelet_labels(pod, one),
                cgroup=cgroup_for(_resources(policy, pod, one), pod.qos, policy.memory.total_bytes),
            ),
        )
        for one in pod.containers
    ]


def _kubelet_labels(pod: Pod, container: Container) -> dict[str, str]:
    return {
        "io.kubernetes.container.name": container.name,
        "io.kubernetes.pod.name": pod.name,
        "io.kubernetes.pod.namespace": pod.namespace,
    }


def _resources(policy: Policy, pod: Pod, container: Container) -> Resources:
    """A container with no limit of its own is given its pod's."""
    requests, limits = container.requests, {**pod.pod_limits, **container.limits}
    pages = {size: limits.get(huge_pages_name(size), 0) for size in policy.memory.page_sizes}
    return Resources(
        cpu=requests.get(CPU, 0),
        cpu_limit=limits.get(CPU, 0),
        memory=requests.get(MEMORY, 0),
        memory_limit=limits.get(MEMORY, 0),
        huge_pages={size: amount for size, amount in pages.items() if amount},
    )
