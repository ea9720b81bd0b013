"""The verifier's problems, with their causes and fixes."""

from collections.abc import Collection

from closeknit.agent.verifier.comparison import History, differences
from closeknit.model.reason import Code, Reason
from closeknit.model.runtime import CgroupReading, Pinning

PART = "Verifier"

# Programs that are known to write cpusets, by the name that the kernel keeps of a process.
RIVALS = {
    "nri-resource-po": "an NRI resource policy plugin",
    "cri-resmgr": "CRI Resource Manager",
    "dracpu": "the DRA driver for CPUs",
    "koordlet": "Koordinator",
    "katalyst-agent": "Katalyst",
    "cgrulesengd": "cgrulesengd",
    "numad": "numad",
}


class VerifierWhy(Code):
    SETTINGS_NOT_APPLIED = (
        "It has {differences}, and sending its settings again has not helped. "
        "Either the runtime does not apply them, or {rival} undoes them at once."
    )
    SETTINGS_OVERWRITTEN = (
        "It has {differences}, since {rival} keeps changing its settings. "
        "closeknit now repairs them only every few minutes."
    )
    CPUSET_NARROWED = (
        "It has {differences}. Its cpuset is right, but the kernel narrows it: "
        "the rest is offline, or a parent cgroup does not allow it."
    )
    CONTAINER_UNKNOWN = (
        "It runs, but the runtime has not told closeknit of it, so it is not placed."
    )
    CONTAINER_GONE = "closeknit holds CPUs for it, but the runtime's CRI socket does not list it."
    CONTAINER_LOST = (
        "The runtime has lost track of one of its instances, whose cpuset it no longer updates. "
        "If that instance still runs, it may be on other containers' exclusive CPUs."
    )
    KERNEL_NOT_CHECKED = "The kernel was not checked for {which}, because {cause}. {instead}"
    RUNTIME_NOT_CHECKED = "The runtime's list of containers was not checked: {error}."


FIXES: dict[Code, str] = {
    VerifierWhy.SETTINGS_NOT_APPLIED: "Look for failed updates in the runtime's log, and let only "
    "one program manage CPUs.",
    VerifierWhy.SETTINGS_OVERWRITTEN: "Let only one program manage CPUs on this node.",
    VerifierWhy.CPUSET_NARROWED: "Widen the parent's cpuset, or set availableResources to match.",
    VerifierWhy.CONTAINER_UNKNOWN: "Look for NRI errors in the runtime's log, or restart the pod.",
    VerifierWhy.CONTAINER_GONE: "Check that the CRI socket and the NRI socket are one runtime's.",
    VerifierWhy.CONTAINER_LOST: "Delete the pod, which ends all of its instances.",
    VerifierWhy.RUNTIME_NOT_CHECKED: "Mount the directory of its CRI socket, or set --cri-socket.",
}


def diagnose(history: History, written: CgroupReading | None, rival: str) -> Reason:
    """Say why a container stays wrong. `written` is its cpuset before the kernel narrowed it."""
    assert history.mismatch
    wanted, seen = history.mismatch.wanted, history.mismatch.seen
    found = differences(wanted, seen)
    if written and _has_cpuset(written, wanted) and not _has_cpuset(seen, wanted):
        return VerifierWhy.CPUSET_NARROWED(differences=found)
    if history.has_rival:
        return VerifierWhy.SETTINGS_OVERWRITTEN(differences=found, rival=rival)
    return VerifierWhy.SETTINGS_NOT_APPLIED(differences=found, rival=rival)


def _has_cpuset(reading: CgroupReading, wanted: Pinning) -> bool:
    return wanted.cpus in (None, reading.cpus) and wanted.mems in (None, reading.mems)


def name_rival(suspects: Collection[str], is_through_runtime: bool) -> str:
    """The kernel does not record who wrote a file, so name the way and the likely programs."""
    way = "another NRI plugin" if is_through_runtime else "a program that writes to its cgroup"
    return f"{way} (probably {' or '.join(sorted(suspects))})" if suspects else way
