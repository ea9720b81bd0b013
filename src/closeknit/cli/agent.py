"""`closeknit agent`"""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from closeknit import __version__
from closeknit.cli.common import Command, noting, root_option, show
from closeknit.cli.options.daemon import (
    DAEMON_STATUSES,
    LABEL_VARIABLES,
    http_option,
    kubeconfig_option,
    label_settings,
    log_format_option,
)
from closeknit.cli.options.kubelet import path_option
from closeknit.model import node_paths
from closeknit.model.errors import InputError
from closeknit.model.node_paths import KubeletPaths

if TYPE_CHECKING:
    from closeknit.agent.agent import Agent, AgentOptions
    from closeknit.agent.cluster_link import ClusterLink
    from closeknit.agent.cluster_policy.daemons import ClusterConfiguredAgent
    from closeknit.agent.cluster_policy.gpu_source import GpuSource
    from closeknit.daemon.supervision import Service
    from closeknit.host.root import Root

log = logging.getLogger(__name__)

_Callback = Callable[..., None]


def _path_option(name: str, what: str, usual: str) -> Callable[[_Callback], _Callback]:
    metavar = "DIR" if name.endswith("-dir") else "PATH"
    return click.option(name, metavar=metavar, help=f"{what}. By default {usual} in the root.")


@click.command(
    "agent",
    cls=Command,
    variables=LABEL_VARIABLES,
    statuses=DAEMON_STATUSES,
    examples=[
        "closeknit agent --config agent.yaml --node-name worker-1 --kubeconfig admin.conf",
        "closeknit agent --root /host --http :8891 --log-format json",
    ],
)
@click.option(
    "--config",
    type=click.Path(readable=False),
    metavar="FILE",
    help="The configuration, reloaded when it changes. Without it, GPUs are offered and CPUs "
    "are left alone.",
)
@click.option("--check", is_flag=True, help="Only check the configuration, on any machine.")
@click.option(
    "--config-namespace",
    metavar="NAME",
    help="Take the CPU policy from this node's TopologyAwarePolicy or BalloonsPolicy there.",
)
@click.option(
    "--config-group-label",
    default="config.nri/group",
    show_default=True,
    metavar="KEY",
    help="The node label that names its group.",
)
@click.option(
    "--gpu-from-cluster",
    is_flag=True,
    help="Take the GPU settings from the GpuDevicePlugin object that selects this node.",
)
@root_option
@click.option(
    "--node-name",
    envvar="NODE_NAME",
    show_envvar=True,
    metavar="NAME",
    help="This node's name. Without it, no cluster is asked.",
)
@kubeconfig_option
@http_option
@log_format_option
@click.option(
    "-v",
    "--verbosity",
    type=int,
    default=0,
    show_default=True,
    metavar="N",
    help="From 2, log each allocation too.",
)
@click.option(
    "--report",
    is_flag=True,
    help="Publish the node's NodeResourceTopology, for the scheduler and `explain --node`.",
)
@click.option(
    "--daemon-set",
    metavar="NAMESPACE/NAME",
    help="On stopping, ask this DaemonSet which features go on, and put back what the others did.",
)
@click.option(
    "--features",
    default="",
    metavar="LIST",
    help="This pod's features, as in that DaemonSet's annotation closeknit/features.",
)
@path_option("kubelet_dir")
@path_option("kubelet_config")
@path_option("kubelet_config_dir")
@path_option("kubelet_version")
@_path_option(
    "--device-plugin-dir", "The kubelet's sockets for plugins", node_paths.DEVICE_PLUGIN_DIR
)
@path_option("pod_resources_socket")
@click.option(
    "--plugin-registry-dir",
    metavar="DIR",
    help="The kubelet's sockets for DRA drivers. "
    f"By default {node_paths.PLUGIN_REGISTRY} in --kubelet-dir.",
)
@_path_option(
    "--cdi-dir", "CDI specs, if the directory is there; empty for none", node_paths.CDI_DIR
)
@_path_option("--feature-file", "NFD's file of labels", node_paths.FEATURE_FILE)
@_path_option("--nri-socket", "The runtime's NRI socket", node_paths.NRI_SOCKET)
@_path_option("--cri-socket", "The runtime's CRI socket", "that of k3s, CRI-O or containerd")
@_path_option("--state-dir", "The CPU policy's state", node_paths.POLICY_STATE_DIR)
@_path_option("--gpu-state-dir", "The GPU plugin's state", node_paths.GPU_STATE_DIR)
@_path_option("--status-socket", "Where `closeknit status` asks", node_paths.STATUS_SOCKET)
@click.option(
    "--nri-plugin-index",
    type=click.IntRange(0, 99),
    default=90,
    show_default=True,
    metavar="NN",
    help="NRI plugins are called in this order.",
)
def command(config: str | None, root: str, **options: Any) -> None:
    """Run the node daemon: GPU plugin, labels and CPU policy, deciding together."""
    if options["check"]:
        return _check(config)

    from closeknit.agent.agent import Agent
    from closeknit.agent.agent_file import AgentFile
    from closeknit.agent.config import decode_agent_config
    from closeknit.daemon.logs import start_logging
    from closeknit.daemon.memory import tune_malloc
    from closeknit.daemon.supervision import run_daemon
    from closeknit.samples.roots import open_root

    tune_malloc()
    start_logging(options["verbosity"], as_json=options["log_format"] == "json")
    node = open_root(root)
    places = _options(node, options)
    file = AgentFile(config, places) if config else None
    plain = Agent(node, places, _link(options["node_name"], options["kubeconfig"]))
    agent = _from_cluster(plain, places, options) if options["config_namespace"] else plain
    log.info("closeknit %s agent", __version__)
    gpus = _gpu_source(node, plain, places) if options["gpu_from_cluster"] else None
    depart = _departure(plain, gpus, options) if options["daemon_set"] else None
    has_policy = bool(options["config_namespace"] or (file and file.has_cpu_policy))
    services = _follow_mode_label(plain, places, options["kubeconfig"], reads_first=has_policy)
    if file:
        file.start(plain, agent)
    else:
        where = "The default configuration"
        agent.start(decode_agent_config(b"", where)[0], where)
    services |= agent.services() | (gpus.services() if gpus else {})
    if options["report"]:
        services |= _reporter(node, plain, places.gpu.state, options)
    if file:
        services["The configuration's watch"] = file.follow
    return run_daemon(services, depart)


def _check(name: str | None) -> None:
    from closeknit.agent.config import decode_agent_file
    from closeknit.host.user_files import read_user_file

    if not name:
        raise InputError("--check", "has no file to check", "Give --config")
    with noting() as notes:
        notes += decode_agent_file(read_user_file(name), name)[1]
    show([f"{name} is valid."])


def _follow_mode_label(
    agent: "Agent", places: "AgentOptions", kubeconfig: str | None, *, reads_first: bool
) -> "dict[str, Service]":
    if (link := agent.link) is None:
        return {}
    import asyncio

    from closeknit.agent.mode_label import ModeLabel
    from closeknit.kube.client import Cluster

    label = ModeLabel(link.labels, places.cpu.state_dir)
    if reads_first:  # with a client of its own, since a client stays with one event loop
        asyncio.run(label.read_first(Cluster.connect(kubeconfig), link.node_name))
    label.on_change, agent.mode_of = agent.follow_mode, label.mode_of
    agent.problem_sources.append(label.problems)
    return {"The watch on the node's label": label.run}


def _departure(agent: "Agent", gpus: "GpuSource | None", given: dict[str, Any]) -> "Service | None":
    from closeknit.agent.departure import Departure, Undoing

    if agent.link is None:
        log.warning("Without the cluster, nothing is put back when the DaemonSet is deleted.")
        return None
    place = given["node_name"], given["daemon_set"]
    undoing = Undoing(
        settings=agent.restore_settings,
        pins=agent.unpin,
        pod_quotas=agent.restore_pod_quotas,
        slices=agent.drivers.withdraw,
        claims=agent.drivers.drain,
        gpu_objects=gpus.leave if gpus else None,
    )
    return partial(Departure(agent.link.cluster, *place, given["features"]).run, undoing)


def _reporter(
    root: "Root", agent: "Agent", state_dir: Path, given: dict[str, Any]
) -> "dict[str, Service]":
    from closeknit.agent.reporting.reporter import Reporter

    link = _needed_link(agent, "--report")
    paths = KubeletPaths(**{name: given[name] for name in KubeletPaths.__struct_fields__})
    reporter = Reporter(root, paths, agent.store, agent.parts, agent.health, link, state_dir)
    agent.reporter = reporter
    return reporter.services()


def _from_cluster(
    agent: "Agent", places: "AgentOptions", given: dict[str, Any]
) -> "ClusterConfiguredAgent":
    from closeknit.agent.cluster_policy.daemons import ClusterConfiguredAgent
    from closeknit.agent.cluster_policy.source import SourceOptions

    link = _needed_link(agent, "--config-namespace")
    options = SourceOptions(
        node_name=given["node_name"],
        namespace=given["config_namespace"],
        group_label=given["config_group_label"],
        state_dir=places.cpu.state_dir,
    )
    return ClusterConfiguredAgent(agent, link.cluster, options)


def _gpu_source(root: "Root", agent: "Agent", places: "AgentOptions") -> "GpuSource":
    from closeknit.agent.cluster_policy.gpu_source import GpuSource

    link = _needed_link(agent, "--gpu-from-cluster")
    return GpuSource(root, agent, link, places)


def _needed_link(agent: "Agent", option: str) -> "ClusterLink":
    if agent.link is None:
        fix = "Give --node-name, and a kubeconfig or a service account"
        raise InputError(option, "needs the cluster", fix)
    return agent.link


def _options(root: "Root", given: dict[str, Any]) -> "AgentOptions":
    from closeknit.agent.agent import AgentOptions
    from closeknit.agent.cpu.cpu_part import PolicyOptions
    from closeknit.agent.dra.places import driver_places
    from closeknit.cri.client import cri_sockets
    from closeknit.gpu.paths import plugin_paths

    def place(named: str | None, usual: str) -> Path:
        if (path := Path(named) if named else root.locate(usual)) is None:
            fix = "Give a directory, or try `closeknit demo`"
            raise InputError(root.name, "is not a live node", fix)
        return path.absolute()

    def in_kubelet_dir(option: str, name: str) -> str | None:
        moved = given["kubelet_dir"]
        return given[option] or (f"{moved}/{name}" if moved else None)

    state = place(given["state_dir"], node_paths.POLICY_STATE_DIR)
    gpu = plugin_paths(
        root,
        kubelet=given["device_plugin_dir"],
        state=given["gpu_state_dir"],
        pod_resources=in_kubelet_dir("pod_resources_socket", node_paths.POD_RESOURCES_SOCKET),
        feature_file=given["feature_file"],
        cdi=given["cdi_dir"],
    )
    cpu = PolicyOptions(
        nri_socket=place(given["nri_socket"], node_paths.NRI_SOCKET),
        cri_sockets=cri_sockets(root, given["cri_socket"]),
        plugin_name="closeknit",
        plugin_index=f"{given['nri_plugin_index']:02}",
        state_dir=state,
        pod_resources_socket=gpu.pod_resources,
        device_plugin_dir=gpu.kubelet,
    )
    moved = in_kubelet_dir("plugin_registry_dir", node_paths.PLUGIN_REGISTRY)
    registry = place(moved, node_paths.USUAL_PLUGIN_REGISTRY)
    gpu_driver, cpu_driver = driver_places(
        registry, gpu.state, state, gpu.cdi, gpu.create_cdi, tuple(cpu.cri_sockets)
    )
    status = place(given["status_socket"], node_paths.STATUS_SOCKET)
    return AgentOptions(
        version=__version__,
        gpu=gpu,
        cpu=cpu,
        gpu_driver=gpu_driver,
        cpu_driver=cpu_driver,
        sizing=label_settings(),
        status_socket=status,
        http=given["http"],
    )


def _link(node_name: str | None, kubeconfig: str | None) -> "ClusterLink | None":
    lacking = "So there are no fractions or events, and GPUs are chosen without knowing the pod."
    if not node_name:
        log.warning("No node name is given (NODE_NAME). %s", lacking)
        return None
    from closeknit.agent.cluster_link import ClusterLink

    try:
        return ClusterLink(kubeconfig, node_name)
    except InputError as error:
        if kubeconfig:
            raise
        log.warning("%s %s", error, lacking)
        return None
