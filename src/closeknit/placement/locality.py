"""Whether a container is wholly near its devices."""

from closeknit.model.workload import Placed
from closeknit.placement.demand import hinted_cpus
from closeknit.placement.ledger import Ledger
from closeknit.placement.pinning import shared_cpus


def is_local(ledger: Ledger, placed: Placed) -> bool:
    """All of its CPUs and memory, but for memory that has no CPUs of its own."""
    if not (near := hinted_cpus(placed.workload)):
        return True
    memory, placement = ledger.policy.memory, placed.placement
    cpus = placement.exclusive | shared_cpus(ledger, placed)
    return not (cpus.bits & ~near or memory.beyond(placement.mems.bits, near))
