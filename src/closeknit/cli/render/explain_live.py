"""The output of `closeknit explain TYPE/NAME`. Its JSON keys are stable."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from closeknit.admission.verdict import Verdict
from closeknit.api.explain_live import Finding, State, Subject
from closeknit.api.explain_pending import MOST_DETAILED, NodeGroup
from closeknit.cli.render.explain import coloured, detail_lines, pod_document, some_names
from closeknit.cli.render.plain import BOLD, paragraph, styled
from closeknit.cli.render.running import (
    locality_text,
    many_placed_lines,
    placed_document,
    placed_lines,
)
from closeknit.kube.live_pods import Statement
from closeknit.model import wording
from closeknit.model.kinds import POD

_MOST_FINDINGS = 10  # of pods that do not run
_LONGEST_STATEMENT = 1000
_NODE_VERDICTS = {
    Verdict.ADMITTED: "fits",
    Verdict.REFUSED: "does not fit",
    Verdict.SOMETIMES: "sometimes refused",
    Verdict.UNDECIDED: "not certain",
}


def subject_lines(subjects: Sequence[Subject]) -> Iterator[str]:
    for at, subject in enumerate(subjects):
        yield from [""] * bool(at)
        if subject.workload.kind == POD:
            yield from _finding(subject.findings[0])
        else:
            yield from _workload(subject)


def _workload(subject: Subject) -> Iterator[str]:
    counts = Counter[State]()
    for one in subject.findings:
        counts[one.state] += 1 + len(one.like)
    summary = ", ".join(
        f"{n} {state}" for state, n in counts.items() if state is not State.TEMPLATE
    )
    summary = summary or "no pods" + " (suspended, or scaled to 0)" * subject.workload.is_paused
    yield f"{styled(subject.workload.title, BOLD)}: {coloured(summary, subject.verdict)}"
    yield from _said(subject.said)
    running = [
        (f.name, f.node, f.placed)
        for f in subject.findings
        if f.placed and f.state is State.RUNNING
    ]
    yield from many_placed_lines(running) if running else ()
    others = [one for one in subject.findings if one.state not in (State.RUNNING, State.SUCCEEDED)]
    for one in others[:_MOST_FINDINGS]:
        yield from ("", *_finding(one))
    if rest := sum(1 + len(one.like) for one in others[_MOST_FINDINGS:]):
        yield from ("", f"For {wording.count(rest, 'more pod')}, see -o json.")


def _finding(one: Finding) -> Iterator[str]:
    name = styled(one.name, BOLD) + (f" and {len(one.like)} more" if one.like else "")
    state = "a new pod" if one.state is State.TEMPLATE else one.state
    line = f"{name}: {coloured(state, one.verdict)}"
    line += f" on {wording.printable(one.node)}" if one.node else ""
    if one.groups:
        by_verdict = Counter(group.answer.verdict for group in one.groups for _ in group.nodes)
        fit, total = by_verdict[Verdict.ADMITTED], by_verdict.total()
        line += f", fits on {fit} of {wording.count(total, 'node')}"
        line += f" and may fit on {n}" if (n := total - fit - by_verdict[Verdict.REFUSED]) else ""
    yield line + (locality_text(one.placed) if one.placed else "")
    yield from _said(one.said)
    yield from detail_lines(one.cause) if one.cause else ()
    yield from placed_lines(one.placed) if one.placed else ()
    for group in one.groups[:MOST_DETAILED]:
        yield from ("", *(f"  {line}" for line in _group(group)))
    if rest := sum(len(group.nodes) for group in one.groups[MOST_DETAILED:]):
        yield from ("", f"  For {wording.count(rest, 'more node')}, see -o json.")


def _said(statements: Sequence[Statement]) -> Iterator[str]:
    for one in statements:
        message = " ".join(one.message.split())
        message = message[:_LONGEST_STATEMENT] + "..." * (len(message) > _LONGEST_STATEMENT)
        source = wording.printable(one.source[0].upper() + one.source[1:])
        yield from paragraph(": ".join(filter(None, (one.reason, message))), f"  {source}: ")


def _group(group: NodeGroup) -> Iterator[str]:
    answer = group.answer
    verdict = coloured(_NODE_VERDICTS[answer.verdict], answer.verdict)
    first = f", as on {wording.printable(group.nodes[0])}" * (
        len(group.nodes) > 1 and bool(answer.fixes)
    )
    reason = f" ({answer.reason})" if answer.reason else ""
    yield f"{styled(some_names(group.nodes, 3), BOLD)}: {verdict}{reason}{first}"
    if answer.verdict is not Verdict.ADMITTED:
        yield from detail_lines(replace(answer, containers=()))


def subjects_document(subjects: Sequence[Subject]) -> dict[str, object]:
    objects = [
        {
            "kind": one.workload.kind.kind,
            "namespace": one.workload.namespace,
            "name": one.workload.metadata.name,
            "said": _said_document(one.said),
            "pods": [*map(_finding_document, one.findings)],
        }
        for one in subjects
    ]
    return {"objects": objects}


def _said_document(statements: Sequence[Statement]) -> list[dict[str, str]]:
    return [{"source": s.source, "reason": s.reason, "message": s.message} for s in statements]


def _finding_document(one: Finding) -> dict[str, object]:
    cause = pod_document(one.cause) if one.cause else {}
    nodes = [
        {
            "names": group.nodes,
            "verdict": group.answer.verdict,
            "reason": group.answer.reason,
            "why": group.answer.why,
            "fixes": group.answer.fixes,
        }
        for group in one.groups
    ]
    return {
        "name": one.name,
        "like": one.like,
        "state": one.state,
        "node": one.node or None,
        "said": _said_document(one.said),
        **{key: cause.get(key, ()) for key in ("why", "fixes", "warnings", "claims")},
        "nodes": nodes,
        "running": one.placed and placed_document(one.placed),
    }
