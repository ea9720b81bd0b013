"""Who gives way when a pool or a memory node is full, and what each is told."""

from closeknit import read_machine
from closeknit.model.idset import NodeSet
from closeknit.placement.locality import is_local
from tests.support.admission import machine
from tests.support.placement import GIB, admitted, empty_ledger, placement_of, workload

SOCKET_1 = "16-31,48-63"


def server():
    return empty_ledger(read_machine("sample:server"))


def test_memory_widened_away_from_a_device_is_an_unmet_wish():
    video = workload("video", "B", 1, memory=150 * GIB, near=[SOCKET_1])
    train = workload("train", "G", 2, memory=150 * GIB, near=[SOCKET_1])
    ledger = admitted(server(), video, train)
    assert list(placement_of(ledger, "train").mems) == [1]
    assert "widened to the nodes 0-1" in placement_of(ledger, "video").unmet[-1]


def test_one_that_is_apart_from_its_device_anyway_gives_way_first():
    large = workload("large", "B", 12, near=[SOCKET_1])
    spread = workload("spread", "B", 10, memory=300 * GIB, near=[SOCKET_1])
    ledger = admitted(server(), large, spread)
    assert placement_of(ledger, "spread").pool == "socket #1"
    ledger = admitted(ledger, workload("train", "G", 16, near=[SOCKET_1]))
    assert [is_local(ledger, one) for one in ledger.placed.values()].count(True) == 2
    assert placement_of(ledger, "spread").pool == "root"


def test_memory_that_is_apart_from_its_device_anyway_makes_room_for_a_local_container():
    small = machine(4, cores=2, per_socket=2, gib=4)
    first, third = (small.numa_nodes[node].cpus for node in (0, 2))
    ledger = admitted(empty_ledger(small), workload("apart", "G", 1, memory=4 * GIB, near=[first]))
    ledger.amend("apart", mems=NodeSet.of([0, 2]))
    ledger = admitted(ledger, workload("local", "G", 1, memory=3 * GIB, near=[third]))
    ledger = admitted(ledger, workload("new", "B", 1, memory=2 * GIB, near=[first]))
    assert list(placement_of(ledger, "new").mems) == [0]
    assert list(placement_of(ledger, "local").mems) == [2]
    assert list(placement_of(ledger, "apart").mems) == [0, 1, 2, 3]
