"""The demo, on one screen."""

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from closeknit.model.pod import CPU, MILLI
from closeknit.render.explain_text import explanation
from closeknit.render.topology_text import machine_tree
from closeknit.standins.demo import PLUGIN_FLAGS, PODS, RESOURCE, SAMPLE, Demo


def demo_screen(demo: Demo) -> list[RenderableType]:
    policy = demo.node.settings.policy
    return [
        Text(f"$ closeknit topology --root sample:{SAMPLE}", "bold"),
        machine_tree(demo.node.machine),
        "",
        Text(f"$ closeknit gpu-plugin {' '.join(PLUGIN_FLAGS)}", "bold"),
        f"Pods come to a stand-in kubelet with the policy {policy}:",
        _pods(demo),
        "",
        Text(f"$ closeknit explain {PODS[-1].name}.yaml", "bold"),
        Text.from_ansi("\n".join(explanation(demo.explanation))),
    ]


def _pods(demo: Demo) -> Table:
    table = Table("POD", "ASKS", "NUMA", "GPUS", "CPUS", box=None, pad_edge=False)
    for pod, outcome in zip(PODS, demo.outcomes, strict=True):
        (wanted,), (got,) = pod.containers, outcome.decision.containers
        asks = f"i915: {wanted.limits[RESOURCE]}, cpu: {wanted.limits[CPU] // MILLI}"
        if outcome.decision.reason:
            table.add_row(pod.name, asks, "", Text(outcome.decision.reason, "red"))
        else:
            cards = Text(" ".join(outcome.devices[wanted.name][RESOURCE].ids), "green")
            table.add_row(pod.name, asks, str(got.memory_numa), cards, str(got.cpus))
    return table
