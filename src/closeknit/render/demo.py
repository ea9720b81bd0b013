"""The demo, on one screen."""

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from closeknit.render.topology_text import machine_tree
from closeknit.standins.demo import PLUGIN_FLAGS, RESOURCE, SAMPLE, Demo


def demo_screen(demo: Demo) -> list[RenderableType]:
    return [
        Text(f"$ closeknit topology --root sample:{SAMPLE}", "bold"),
        machine_tree(demo.machine),
        "",
        Text(f"$ closeknit gpu-plugin {' '.join(PLUGIN_FLAGS)}", "bold"),
        f"A stand-in kubelet now has {demo.capacity} of {RESOURCE}, and pods ask for them:",
        "",
        _pods(demo),
    ]


def _pods(demo: Demo) -> Table:
    nodes = {gpu.card: gpu.numa_node for gpu in demo.machine.gpus}
    table = Table("POD", "ASKS", "GETS", "NUMA", "CLOSEKNIT_RENDER_NODES", box=None, pad_edge=False)
    for pod in demo.pods:
        if pod.allocation is None:
            table.add_row(pod.name, str(pod.wanted), Text(f"refused: {pod.free} free", "red"))
            continue
        numa = sorted({str(nodes[id_.rpartition("-")[0]]) for id_ in pod.allocation.ids})
        table.add_row(
            pod.name,
            str(pod.wanted),
            Text(" ".join(pod.allocation.ids), "green"),
            ",".join(numa),
            pod.allocation.grant.env["CLOSEKNIT_RENDER_NODES"],
        )
    return table
