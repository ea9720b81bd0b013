"""Checks the CPU policy: NRI, conflicting kubelet managers, its configuration and its classes."""

from closeknit.cpuclass.config import CpuClass, PctPriority, Symbol
from closeknit.cpuclass.hardware import describe
from closeknit.cpupolicy.settings import Mode
from closeknit.doctor.checks.report import (
    Facts,
    Finding,
    Fine,
    NotChecked,
    Outcome,
    Outcomes,
    PolicyFacts,
    Severity,
    not_probed,
)
from closeknit.doctor.environment import CRIO, USUAL_NRI_SOCKETS, Runtime, Socket, SocketState
from closeknit.gpu.settings import pool_of
from closeknit.model import wording
from closeknit.model.gpu import INTEL
from closeknit.model.kubelet import CONFIGZ_FIX, TopologyPolicy
from closeknit.model.node_paths import NRI_SOCKET

# These distributions regenerate containerd's file at each start, so its source must be edited.
_SOURCES = {
    **dict.fromkeys(
        ("k3s", "rke2"), "config.toml.tmpl (config-v3.toml.tmpl for containerd 2) beside {file}"
    ),
    "k0s": "a file in /etc/k0s/containerd.d",
    "microk8s": "containerd-template.toml beside {file}",
    "Talos": "/etc/cri/conf.d/20-customization.part, through machine.files in the machine "
    "configuration",
}
_NO_KUBELET = (
    "The kubelet's configuration and state are missing or cannot be read. Run as root, "
    "or give --kubelet-dir and --kubelet-config. In the agent's pod, set the chart's "
    "reporter.enabled."
)
_MAX_SHOWN = 6


def check_nri(facts: Facts) -> Outcomes:
    if not facts.wants_cpu_policy:
        yield NotChecked(facts.why_no_cpu_policy)
        return
    runtime, socket = facts.env.runtime, facts.env.nri
    yield _nri(runtime, socket)
    if runtime and socket.path == runtime.nri_socket and socket.path not in USUAL_NRI_SOCKETS:
        yield Finding(
            "nri-socket-moved",
            f"{runtime.name} is set to serve NRI at {socket.path}, not at {NRI_SOCKET}.",
            f"Give the daemon --nri-socket={socket.path}, "
            "and in a pod mount that socket's directory.",
            Severity.WARNING,
        )


def _nri(runtime: Runtime | None, socket: Socket) -> Outcome:
    if socket.state is SocketState.SERVED:
        return Fine(f"The runtime serves NRI at {socket.path}.")
    if runtime and runtime.nri is False:
        return Finding("nri-off", f"{runtime.file} switches NRI off.", _switch_on(runtime))
    if socket.state in (SocketState.UNKNOWN, SocketState.DENIED):
        return not_probed(socket)
    absent = (
        f"{socket.path} is {'missing' if socket.state is SocketState.MISSING else 'not served'}"
    )
    if runtime and runtime.parsed and runtime.nri is None and not runtime.on_by_default:
        versions = "before 1.30" if runtime.name == CRIO else "1.7"
        cause = (
            f"{absent}, and {runtime.file} leaves NRI to the default, which in {runtime.name} "
            f"{versions} is off."
        )
        return Finding("nri-off", cause, _switch_on(runtime))
    if runtime and runtime.parsed:
        cause, first = f"{absent}, though {runtime.file} has NRI on.", f"Restart {runtime.name}."
    else:
        unread = runtime.file if runtime else "the runtime's configuration"
        cause = f"{absent}, and {unread} could not be read."
        first = "Run containerd 1.7 or CRI-O 1.26, or later, with NRI on."
    mount = "In a pod, mount the socket's directory, not the socket. If it is elsewhere, give"
    return Finding("nri-unreachable", cause, f"{first} {mount} --nri-socket.")


def _switch_on(runtime: Runtime) -> str:
    if runtime.name == CRIO:
        return f"Set enable_nri = true under [crio.nri] in {runtime.file}, and restart CRI-O."
    file = _SOURCES.get(runtime.distribution or "", "{file}").format(file=runtime.file)
    return (
        f'Set disable = false under [plugins."io.containerd.nri.v1.nri"] in {file}, keep that '
        f"plugin out of disabled_plugins, and restart {runtime.distribution or runtime.name}."
    )


def check_kubelet_start(facts: Facts) -> Outcomes:
    if (managers := facts.env.managers) is None:
        yield NotChecked(_NO_KUBELET)
    elif managers.doubt:
        yield NotChecked(_doubted(managers.doubt))
    elif not managers.faults:
        yield Fine("No fault was found in the settings and state of the kubelet's managers.")
    for fault in managers.faults if managers else ():
        yield Finding(
            "kubelet-wont-start",
            f"No kubelet would start here: {fault}.",
            "Correct that before the kubelet is next restarted.",
        )


def _doubted(doubt: str) -> str:
    return f"The kubelet's settings are not certain: {doubt}. {CONFIGZ_FIX}."


def check_conflicting_managers(facts: Facts) -> Outcomes:
    if not facts.wants_cpu_policy:
        yield NotChecked(facts.why_no_cpu_policy)
        return
    if facts.policy and facts.policy.settings.mode is Mode.OBSERVE:
        yield NotChecked("The CPU policy only observes, so no manager conflicts with it.")
        return
    if (managers := facts.env.managers) is None:
        yield NotChecked(_NO_KUBELET)
        return
    for is_on, name, setting in (
        (managers.static_cpus, "CPU", "cpuManagerPolicy to none"),
        (managers.static_memory, "memory", "memoryManagerPolicy to None"),
    ):
        if is_on:
            yield Finding(
                f"kubelet-{name.lower()}-manager",
                f"The kubelet's {name} manager is on, so it and closeknit both pin containers, "
                "each unaware of the other.",
                f"Drain the node, set {setting}, delete {managers.directory}/{name.lower()}"
                "_manager_state, and restart the kubelet.",
            )
        elif not managers.doubt:
            yield Fine(f"The kubelet's {name} manager is off.")
    if managers.doubt:
        yield NotChecked(_doubted(managers.doubt))
    elif managers.policy in (TopologyPolicy.RESTRICTED, TopologyPolicy.SINGLE_NUMA_NODE):
        yield Finding(
            "kubelet-topology-manager",
            f"The kubelet's Topology Manager is {managers.policy}, so it may refuse a "
            "pod, or narrow its choice of GPUs, before closeknit is asked.",
            "Set topologyManagerPolicy to best-effort, or to none if pods have only Intel GPUs, "
            "and restart the kubelet.",
            Severity.WARNING,
        )
    elif managers.policy == TopologyPolicy.NONE and _has_devices_to_align(facts):
        yield Finding(
            "kubelet-topology-none",
            "The kubelet's Topology Manager is none, so it picks a pod's GPUs and NICs on any of "
            "their NUMA nodes, perhaps apart from each other or from the free CPUs.",
            "Set topologyManagerPolicy to best-effort and restart the kubelet. Then let each "
            "container with a GPU ask for as many closeknit/cpus as it has CPUs; see "
            "docs/gpu-servers.md.",
            Severity.WARNING,
        )


def _has_devices_to_align(facts: Facts) -> bool:
    """Whether other vendors' GPUs and the NICs lie on several NUMA nodes."""
    gpus = {one.numa_node for one in facts.accelerators if one.vendor != INTEL} - {None}
    return bool(gpus) and len(gpus.union(one.numa_node for one in facts.nics) - {None}) > 1


def check_configuration(facts: Facts) -> Outcomes:
    if not facts.configured:
        yield NotChecked("No configuration was given with --config, so the defaults are assumed.")
        return
    findings = []
    if facts.policy and (error := facts.policy.refusal):
        cause = f"{error.where}: {error.problem}."
        findings.append(Finding("config-unsuitable", cause, f"{error.fix}."))
    if settings := facts.gpu:
        filled = {pool_of(gpu, settings).name for gpu in facts.gpus if gpu.vendor == INTEL}
        findings += [
            Finding(
                "config-pool-empty",
                f"No GPU of this node falls into the pool {pool.name}.",
                "If a GPU should, compare the pool's match with `closeknit topology`. A GPU goes "
                "to the first pool that matches.",
                Severity.WARNING,
            )
            for pool in settings.pools
            if pool.name not in filled
        ]
    yield from findings
    if not findings:
        yield Fine("The configuration suits this machine.")


def check_class_drivers(facts: Facts) -> Outcomes:
    if isinstance(policy := _with_classes(facts), NotChecked):
        yield policy
        return
    fix = (
        "Change the class. Or, for a missing driver, let the operating system control power in "
        "the firmware's setup, and load the driver; a virtual machine seldom has one."
    )
    findings = [Finding("class-ignored", warning, fix) for warning in policy.class_warnings]
    classes = policy.settings.classes.classes.values() if policy.settings.classes else ()
    policies = policy.hardware.policies if policy.hardware else ()
    base = max((one.base_khz or one.max_khz for one in policies), default=None)
    boosted = [one.name for one in classes if _wants_turbo(one, base)]
    if boosted and (switch := policy.turbo_off_by):
        findings.append(
            Finding(
                "turbo-disabled",
                f"Turbo is off ({switch}), so the CPUs in {wording.listing(boosted)} stay at or "
                "below their base frequency.",
                f"Write {int(switch.endswith('boost'))} to that file. If the write fails, enable "
                "turbo in the firmware's setup.",
            )
        )
    yield from findings
    if not findings:
        yield Fine("The machine has a driver for everything that the classes set.")


def check_class_settings(facts: Facts) -> Outcomes:
    if isinstance(policy := _with_classes(facts), NotChecked):
        yield policy
    elif policy.discrepancies is None:
        yield NotChecked("No CPU policy state was found. If a policy runs here, give --state-dir.")
    elif not policy.discrepancies:
        yield Fine("Every supported setting has the value that the classes want.")
    else:
        sentences = describe(policy.discrepancies)
        if (more := len(sentences) - _MAX_SHOWN) > 0:
            sentences[_MAX_SHOWN:] = [f"And {more} more."]
        yield Finding(
            "class-not-in-force",
            " ".join(sentences),
            "Check that the daemon runs with this configuration and may write to /sys; its log "
            "names each write that failed. Stop whatever else sets these, such as tuned or "
            "power-profiles-daemon.",
        )


def _with_classes(facts: Facts) -> PolicyFacts | NotChecked:
    if not facts.configured:
        return NotChecked("Classes are known only from a configuration. Give it with --config.")
    if facts.policy is None or facts.policy.settings.classes is None:
        return NotChecked("The configuration has no CPU classes.")
    if facts.policy.refusal:
        return NotChecked("The configuration does not suit this machine.")
    return facts.policy


def _wants_turbo(cpu_class: CpuClass, base_khz: int | None) -> bool:
    return cpu_class.pct_priority is PctPriority.HIGH or any(
        value is Symbol.TURBO or (isinstance(value, int) and value > (base_khz or value))
        for value in (cpu_class.min_freq, cpu_class.max_freq)
    )
