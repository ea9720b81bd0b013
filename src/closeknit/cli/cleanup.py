"""`closeknit cleanup` removes what a stopped agent has left behind."""

import os
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

import click

from closeknit.cli import restore
from closeknit.cli.common import Command, Exit, show, state_dir_option
from closeknit.cli.options.daemon import kubeconfig_option, seconds_option
from closeknit.model import node_paths, wording
from closeknit.model.devices import CPU_DRIVER, CPUS_RESOURCE, GPU_DRIVER
from closeknit.model.errors import InputError

if TYPE_CHECKING:
    from closeknit.host.root import Root


@click.command(
    "cleanup",
    cls=Command,
    statuses={
        Exit.YES: "Everything is removed and restored.",
        Exit.NO: "A setting could not be restored, a container stays pinned, or a claim is left.",
        Exit.BAD_INPUT: "Bad input, or the API server refuses or does not answer.",
    },
    examples=["closeknit cleanup --node-name worker-1 --kubeconfig admin.conf --report"],
)
@restore.dir_root_option
@click.option(
    "--node-name",
    envvar="NODE_NAME",
    show_envvar=True,
    required=True,
    metavar="NAME",
    help="This node's name in the cluster.",
)
@kubeconfig_option
@state_dir_option
@click.option(
    "--cri-socket",
    metavar="PATH",
    help="The runtime's CRI socket. By default that of k3s, CRI-O or containerd in the root.",
)
@click.option("--feature-file", metavar="PATH", help="Delete this NFD feature file.")
@click.option("--report", is_flag=True, help="Delete the node's NodeResourceTopology.")
@seconds_option(
    "--wait",
    default=30,
    help="How long to answer the kubelet, so that pods with DRA claims can end.",
)
@click.pass_context
def command(
    ctx: click.Context,
    root: str,
    node_name: str,
    kubeconfig: str | None,
    state_dir: str | None,
    cri_socket: str | None,
    feature_file: str | None,
    report: bool,
    wait: int,
) -> None:
    """Remove the agent's labels, resources and slices, unpin containers, and run `restore`.

    Use this after stopping an agent that could not put its node back by itself.
    """
    import asyncio

    from closeknit.agent.gpu.labeler import check_feature_file
    from closeknit.samples.roots import open_root

    if feature_file:
        check_feature_file(Path(feature_file))
        try:
            Path(feature_file).unlink(missing_ok=True)
        except OSError as error:
            problem = f"cannot be deleted ({error.strerror})"
            raise InputError(feature_file, problem, "Mount its directory read-write") from error
    asyncio.run(_leave_cluster(kubeconfig, node_name, report))
    _remove_socket(node := open_root(root))
    _forget_gpu_object(node)
    is_done = asyncio.run(_unpin(node, state_dir, cri_socket))
    is_done &= asyncio.run(_end_claims(node, state_dir, wait))
    try:
        ctx.invoke(restore.command, root=root, state_dir=state_dir)
    except click.exceptions.Exit as restored:
        ctx.exit(restored.exit_code if is_done else Exit.NO)


def _remove_socket(root: "Root") -> None:
    """An agent that is killed leaves the socket of closeknit/cpus."""
    from closeknit.deviceplugin.serve import remove_dead_socket

    if directory := root.locate(node_paths.DEVICE_PLUGIN_DIR):
        remove_dead_socket(directory, CPUS_RESOURCE)


def _forget_gpu_object(root: "Root") -> None:
    """A later agent would begin with it, however old it is by then."""
    from closeknit.agent.cluster_policy.last_gpu_object import NAME

    if path := root.locate(f"{node_paths.GPU_STATE_DIR}/{NAME}"):
        with suppress(OSError):
            path.unlink()


async def _end_claims(root: "Root", state_dir: str | None, seconds: int) -> bool:
    from closeknit.agent.dra.part import drain
    from closeknit.agent.dra.places import driver_places

    locate = root.locate
    registry = locate(node_paths.USUAL_PLUGIN_REGISTRY)
    gpu_state = locate(node_paths.GPU_STATE_DIR)
    cpu_state = Path(state_dir) if state_dir else locate(node_paths.POLICY_STATE_DIR)
    if not (registry and gpu_state and cpu_state):
        return True
    places = driver_places(registry, gpu_state, cpu_state, locate(node_paths.CDI_DIR))
    if left := await drain(places, seconds):
        fix = "Delete those pods, and run this again."
        show([f"The pods of these claims cannot end: {wording.listing(left)}. {fix}"])
    return not left


async def _unpin(root: "Root", state_dir: str | None, cri_socket: str | None) -> bool:
    from closeknit.agent.cpu.unpinning import forget_placements, saved_pins, unpin
    from closeknit.cri.api import CriError
    from closeknit.cri.client import CriClient, cri_sockets
    from closeknit.host.discovery.machine import discover_machine

    directory = Path(state_dir) if state_dir else root.locate(node_paths.POLICY_STATE_DIR)
    if not (directory and (state_dir or os.path.isdir(directory))):
        return True
    if not (pins := saved_pins(root, directory)):
        return True
    cri = CriClient(cri_sockets(root, cri_socket))
    try:
        count = await unpin(cri, discover_machine(root), pins)
    except CriError as error:
        show([f"Running containers may still be pinned: {error}. Check --cri-socket."])
        return False
    forget_placements(directory)
    show([f"Unpinned {wording.count(count, 'container')}."])
    return True


async def _leave_cluster(kubeconfig: str | None, node_name: str, report: bool) -> None:
    from closeknit.agent.cluster_policy.gpu_status import unlist
    from closeknit.kube.client import Cluster
    from closeknit.kube.errors import ignoring
    from closeknit.kube.node_status import unpublish
    from closeknit.kube.slices import withdraw_slices
    from closeknit.report.publisher import delete_report

    cluster = Cluster.connect(kubeconfig)
    try:
        removed = wording.count(await unpublish(cluster, node_name), "key")
        show([f"Removed {removed} from the labels and resources of node {node_name}."])
        for driver in (GPU_DRIVER, CPU_DRIVER):
            # An account without DRA's rights has published nothing.
            with ignoring(HTTPStatus.FORBIDDEN):
                if await withdraw_slices(cluster, node_name, driver):
                    show([f"Deleted the node's ResourceSlices of {driver}."])
        with ignoring(HTTPStatus.FORBIDDEN):
            for name in await unlist(cluster, node_name):
                show([f"Removed the node from the status of GpuDevicePlugin {name}."])
        if report and await delete_report(cluster, node_name):
            show(["Deleted the node's NodeResourceTopology."])
    finally:
        await cluster.close()
