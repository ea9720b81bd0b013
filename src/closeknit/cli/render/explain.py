"""The output of `closeknit explain`. Its JSON keys are stable, so each is spelled out here."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from msgspec.structs import replace

from closeknit.admission import phrases
from closeknit.admission.verdict import (
    ContainerPrediction,
    DevicePrediction,
    NodeClaims,
    PodPrediction,
    Verdict,
)
from closeknit.cli.render.plain import (
    BOLD,
    GREEN,
    RED,
    YELLOW,
    paragraph,
    sparse_table,
    styled,
    table,
)
from closeknit.model import wording
from closeknit.model.idset import NodeSet
from closeknit.model.kubelet import KubeletSettings, TopologyPolicy
from closeknit.model.pod import MEMORY

if TYPE_CHECKING:
    from closeknit.api.explain import Explanation, Replicas
    from closeknit.api.explain_nodes import Survey
    from closeknit.api.explain_running import Placed
    from closeknit.structured.release import Release

UNKNOWN = "unknown"
_MOST_ROWS = 8  # with more NUMA nodes, those with equal amounts share a row
_MOST_GROUPS = 8  # of nodes that are alike for a pod's claims
_LONG_ID = 24  # of candidates such as GPU UUIDs, one is all that a row has room for
_COLOURS = {Verdict.ADMITTED: GREEN, Verdict.REFUSED: RED}


def coloured(text: str, verdict: Verdict) -> str:
    return styled(text, _COLOURS.get(verdict, YELLOW))


def explanation_lines(result: "Explanation") -> Iterator[str]:
    if result.release:
        yield _release(result.release)
    if result.node:
        yield wording.printable(_settings(result.node.settings))  # a report is foreign text
    shown: set[str] = set()

    def with_new_warnings(pod: PodPrediction) -> PodPrediction:
        fresh = tuple(warning for warning in pod.warnings if warning not in shown)
        shown.update(fresh)
        return replace(pod, warnings=fresh)

    for group in result.replicas or ():
        yield from ("", *_replicas(group))
        others = (pod for pod in group.pods if pod.verdict is not Verdict.ADMITTED)
        for pod in group.pods:
            if pod.verdict is Verdict.ADMITTED:
                yield from _warnings(with_new_warnings(pod), f"{pod.name}: ")
        if first := next(others, None):
            yield from ("", *pod_lines(with_new_warnings(first)))
    for at, pod in enumerate(() if result.replicas else result.pods):
        placed = result.running.get(at)
        yield from (
            "",
            *(_running(pod.name, "here", placed) if placed else pod_lines(with_new_warnings(pod))),
        )


def _running(name: str, where: str, placed: "Placed") -> Iterator[str]:
    from closeknit.cli.render.running import locality_text, placed_lines

    state = styled(f"already running {where}", GREEN)
    yield f"{styled(name, BOLD)}: {state}{locality_text(placed)}"
    yield from placed_lines(placed)


def _running_document(placed: "Placed | None") -> dict[str, object]:
    if not placed:
        return {}
    from closeknit.cli.render.running import placed_document

    return {"running": placed_document(placed)}


def _release(release: "Release") -> str:
    off = f", without {wording.listing(sorted(release.off))}" if release.off else ""
    return "\n".join(paragraph(f"Kubernetes {release}{off}", "Scheduler: "))


def _settings(settings: KubeletSettings) -> str:
    scope = "" if settings.policy is TopologyPolicy.NONE else f", scope {settings.scope}"
    options = f" ({', '.join(sorted(settings.cpu_options))})" if settings.cpu_options else ""
    release = f" 1.{settings.release}" if settings.release else ""
    return (
        f"Kubelet{release}: policy {settings.policy}{scope}, "
        f"CPU manager {'static' + options if settings.static_cpus else 'none'}, "
        f"memory manager {'Static' if settings.static_memory else 'None'}"
    )


def pod_lines(pod: PodPrediction) -> Iterator[str]:
    verdict = f"{pod.verdict} refused" if pod.verdict is Verdict.SOMETIMES else pod.verdict
    is_pending = pod.verdict is Verdict.REFUSED and pod.claims is not None and not pod.containers
    cause = pod.reason or ("by kube-scheduler" if is_pending and not pod.message else "")
    reason = f" ({cause})" if cause else ""
    yield f"{styled(pod.name, BOLD)}: {coloured(verdict, pod.verdict)}{reason}"
    yield from detail_lines(pod)


def detail_lines(pod: PodPrediction) -> Iterator[str]:
    yield from _free_against_needed(pod)
    yield from _cards(pod)
    if pod.verdict is not Verdict.REFUSED:
        yield from _placements("CONTAINER", [(one.name, one) for one in pod.containers])
    fits = [one for one in pod.claims or () if one.verdict is Verdict.ADMITTED]
    if not (fits and pod.reason):  # a pod that the kubelet refuses gets no devices
        yield from _claims(fits if pod.verdict is Verdict.ADMITTED else pod.claims or (), pod.why)
    yield from _advice(pod)


def _advice(pod: PodPrediction) -> Iterator[str]:
    yield from paragraph(" ".join(pod.why), "  Why: ")
    was_tried = pod.reason or any(one.findings for one in pod.claims or ())  # for fixes
    is_stuck = pod.verdict is Verdict.REFUSED and bool(was_tried)
    for fix in pod.fixes or ["No single change was found that admits the pod."] * is_stuck:
        yield from paragraph(fix, "  Fix: ")
    yield from _warnings(pod)


def _claims(groups: Sequence[NodeClaims], why: Sequence[str]) -> Iterator[str]:
    """Show the devices that the claims get on each kind of node, or what rules them out."""
    for group in groups[:_MOST_GROUPS]:
        where = some_names(group.nodes, 3) or "any node"
        if group.verdict is Verdict.ADMITTED:
            first = f", as on {group.nodes[0]}" * (len(group.nodes) > 1)
            others = " (kube-scheduler may pick other devices)" * group.varies
            yield from paragraph(f"The claims fit on {where}{first}{others}:")
            yield from (f"  {line}" for line in _claimed([("", group)]))
        elif group.findings or groups[1:]:
            is_said_below = (group.why or "").lower() in " ".join(why).lower()
            yield from paragraph(f"On {where}: {'' if is_said_below else group.why}")
            rows = [(one.request, some_names(one.devices, 2), one.why) for one in group.findings]
            yield from table(("REQUEST", "DEVICES", "FINDING"), rows, "    ") if rows else ()
    if rest := sum(len(one.nodes) for one in groups[_MOST_GROUPS:]):
        yield f"  For {wording.count(rest, 'more node')}, see -o json."


def some_names(names: Sequence[str], most: int) -> str:
    shown = names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"]
    return wording.listing(shown)


def _claimed(named: Sequence[tuple[str, NodeClaims]]) -> list[str]:
    rows = [
        {
            "POD": name,
            "NODE": group.nodes[0] if name else "",
            "CLAIM": one.claim if len({other.claim for other in group.devices}) > 1 else "",
            "REQUEST": one.request,
            "DRIVER": one.driver,
            "DEVICE": one.device,
            "SHARE": ", ".join(f"{key} {n}" for key, n in one.capacity.items() if n != "0"),
        }
        for name, group in named
        for one in group.devices
    ]
    return sparse_table(rows) if rows else []


def _warnings(pod: PodPrediction, subject: str = "") -> Iterator[str]:
    for warning in pod.warnings:
        yield from paragraph(subject + warning, "  Warning: ")


def _free_against_needed(pod: PodPrediction) -> list[str]:
    if not pod.needs:
        return []
    nodes = sorted({node for need in pod.needs for node in need.free})
    columns = (
        phrases.figures(n.resource, n.amount, [n.free.get(node, 0) for node in nodes])
        for n in pod.needs
    )
    amounts, *by_node = zip(*columns, strict=True)
    alike: dict[tuple[int, tuple[str, ...]], list[int]] = {}
    for node, free in zip(nodes, by_node, strict=True):
        alike.setdefault((node if len(nodes) <= _MOST_ROWS else 0, free), []).append(node)
    rows = [
        (f"free on {'node' if len(ids) == 1 else 'each of'} {NodeSet.of(ids)}", *free)
        for (_, free), ids in alike.items()
    ]
    if any(need.free_on_no_node for need in pod.needs):
        rows.append(("free on no node", *(str(need.free_on_no_node) for need in pod.needs)))
    whose = f" by {pod.needs_of}" if pod.needs_of and len(pod.containers) > 1 else ""
    needed = (f"needed{whose}", *amounts)
    return table(("", *(need.resource for need in pod.needs)), [needed, *rows])


def _cards(pod: PodPrediction) -> list[str]:
    if not pod.cards:
        return []
    need, *cards = pod.cards
    sizes = phrases.figures(MEMORY, need.memory or 0, [one.memory or 0 for one in cards])
    rows = [
        {
            "": f"free on {one.card}" if one.card else "needed of each GPU",
            "NUMA": "" if one.numa is None else str(one.numa),
            "shares": str(one.shares),
            "millicores": str(one.millicores) if need.millicores else "",
            "memory.max": (UNKNOWN if one.memory is None else size) if need.memory else "",
            "tiles": str(one.tiles) if need.tiles else "",
        }
        for one, size in zip(pod.cards, sizes, strict=True)
    ]
    return sparse_table(rows)


def _placements(title: str, named: Sequence[tuple[str, ContainerPrediction]]) -> list[str]:
    rows = [
        (
            name + " (varies)" * one.varies,
            one.pool or _hint(one),
            str(one.cpus or "shared"),
            str(one.memory_numa or "any"),
            "; ".join(map(_devices, one.devices.values())) or "none",
        )
        for name, one in named
    ]
    place = "POOL" if any(one.pool for _, one in named) else "NUMA"
    return table((title, place, "CPUS", "MEMORY", "DEVICES"), rows) if rows else []


def _hint(container: ContainerPrediction) -> str:
    if container.hint is None or container.hint.numa is None:
        return "any"
    return f"{container.hint.numa}{'' if container.hint.preferred else ' (not preferred)'}"


def _devices(devices: DevicePrediction) -> str:
    parts = [phrases.some_of(devices.certain, 8)] if devices.certain else []
    if open_count := devices.count - len(devices.certain):
        most = 1 if any(len(id_) > _LONG_ID for id_ in devices.candidates) else 4
        shown = ", ".join(devices.candidates[:most]) + ", ..." * (len(devices.candidates) > most)
        parts.append(f"{open_count} of {shown}")
    return " + ".join(parts)


def _replicas(group: "Replicas") -> Iterator[str]:
    colour = GREEN if group.fit == len(group.pods) else RED
    fit = styled(f"{group.fit} of {wording.count(len(group.pods), 'replica')} fit", colour)
    unsure = sum(pod.verdict in (Verdict.SOMETIMES, Verdict.UNDECIDED) for pod in group.pods)
    yield f"{styled(group.name, BOLD)}: {fit}{f', and {unsure} more may' if unsure else ''}"
    admitted = [pod for pod in group.pods if pod.verdict is Verdict.ADMITTED]
    named = []
    for containers, run in groupby(admitted, lambda pod: pod.containers):
        first, *rest = (pod.name for pod in run)
        name = f"{first} and {len(rest)} more" if rest else first
        named += [(f"{name}/{one.name}" if containers[1:] else name, one) for one in containers]
    yield from _placements("POD", named)
    yield from _claimed([(pod.name, pod.claims[0]) for pod in admitted if pod.claims])


def survey_lines(surveys: Sequence["Survey"], release: "Release | None") -> Iterator[str]:
    yield from (_release(release), "") if release else ()
    for at, one in enumerate(surveys):
        fit = sum(answer.verdict is Verdict.ADMITTED for answer in one.answers)
        summary = f"fits on {fit} of {wording.count(len(one.answers), 'node')}"
        yield from [""] * bool(at)
        if one.running:
            yield from _running(one.pod, f"on {one.running[0]}", one.running[1])
            continue
        yield f"{styled(one.pod, BOLD)}: {coloured(summary, one.verdict)}"
        rows = [(answer.node, answer.verdict or UNKNOWN, answer.why) for answer in one.answers]
        yield from table(("NODE", "VERDICT", "WHY"), rows) if rows else ()
        if one.claims:
            yield from _claims(one.claims.claims or (), one.claims.why)
            yield from _advice(one.claims)


def no_report_lines(node: str) -> Iterator[str]:
    from closeknit.api.explain_cluster import NO_REPORT

    yield f"{styled(node, BOLD)}: {styled(UNKNOWN, YELLOW)}"
    yield from paragraph(NO_REPORT, "  Why: ")


def explanation_document(result: "Explanation") -> dict[str, object]:
    pods = (
        pod_document(pod) | _running_document(result.running.get(at))
        for at, pod in enumerate(result.pods)
    )
    document: dict[str, object] = {"pods": list(pods)}
    if result.replicas:
        document["replicas"] = [
            {"name": group.name, "asked": len(group.pods), "fit": group.fit}
            for group in result.replicas
        ]
    return document | release_document(result.release)


def release_document(release: "Release | None") -> dict[str, object]:
    if not release:
        return {}
    return {"scheduler": {"release": str(release), "gates_off": sorted(release.off)}}


def pod_document(pod: PodPrediction) -> dict[str, object]:
    return {
        "name": pod.name,
        "verdict": pod.verdict,
        "reason": pod.reason,
        "message": pod.message,
        "other_messages": pod.other_messages,
        "why": pod.why,
        "fixes": pod.fixes,
        "warnings": pod.warnings,
        "containers": [_container_document(container) for container in pod.containers],
        **({} if pod.claims is None else {"claims": [*map(_claims_document, pod.claims)]}),
    }


def _claims_document(group: NodeClaims) -> dict[str, object]:
    return {
        "nodes": [name for name in group.nodes if name],
        "verdict": group.verdict,
        "why": group.why,
        "devices": [
            {
                "claim": one.claim,
                "request": one.request,
                "driver": one.driver,
                "pool": one.pool,
                "device": one.device,
                "capacity": one.capacity,
            }
            for one in group.devices
        ],
        "varies": group.varies,
        "findings": [
            {"request": one.request, "devices": one.devices, "why": one.why}
            for one in group.findings
        ],
    }


def _container_document(container: ContainerPrediction) -> dict[str, object]:
    hint = container.hint
    return {
        "name": container.name,
        "hint": hint and {"numa": hint.numa, "preferred": hint.preferred},
        "cpus": container.cpus,
        "memory_numa": container.memory_numa,
        "devices": {
            resource: {"count": one.count, "certain": one.certain, "candidates": one.candidates}
            for resource, one in container.devices.items()
        },
        "varies": container.varies,
    }


def survey_document(survey: "Survey") -> dict[str, object]:
    nodes = [
        {"name": answer.node, "verdict": answer.verdict or UNKNOWN, "why": answer.why or None}
        for answer in survey.answers
    ]
    document: dict[str, object] = {"name": survey.pod, "verdict": survey.verdict, "nodes": nodes}
    if survey.claims:
        whole = pod_document(survey.claims)
        document |= {key: whole[key] for key in ("why", "fixes", "warnings", "claims")}
    return document | _running_document(survey.running[1] if survey.running else None)
