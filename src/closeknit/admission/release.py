"""The managers' sweep of pods that have left."""

from collections.abc import Collection

from closeknit.admission.memory.account import refunded
from closeknit.model.kubelet import Assignments


def without_pods(assignments: Assignments, uids: Collection[str]) -> Assignments:
    account = assignments.node_memory
    for owner, blocks in assignments.memory.items():
        for block in blocks if owner.pod in uids else ():
            account = refunded(account, block)
    return Assignments(
        devices={o: held for o, held in assignments.devices.items() if o.pod not in uids},
        cpus={o: held for o, held in assignments.cpus.items() if o.pod not in uids},
        memory={o: held for o, held in assignments.memory.items() if o.pod not in uids},
        node_memory=account,
    )
