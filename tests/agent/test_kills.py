"""A real SIGKILL before each system call of each kind of state write."""

import io
import itertools
import os
import shutil
import signal
import sys

import pytest

from closeknit.agent.journal import Journal
from closeknit.cpuclass.hardware import Limits, PolicyTarget, WantedPower
from closeknit.cpupolicy import journal_format
from closeknit.gpu import card_numbers
from closeknit.host.state_file import StateFile
from tests.cpuclass.power_node import MAX, Node, policy
from tests.support.records import by_id, placed

# Calls that only look change nothing, so a kill before one is a kill before the next of these.
CHANGING = {"open", "write", "flush", "fsync", "fchmod", "ftruncate", "close", "__exit__"} | {
    "mkdir", "rename", "replace", "unlink",
}  # fmt: skip

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def killed_at(step, work):
    """Do the work in a child, and say whether it had that many steps."""
    steps = itertools.count()

    def watch(_frame, event, function):
        if event == "c_call" and function.__name__ in CHANGING:
            is_io = function.__module__ in ("posix", "io", "_io")
            if (is_io or isinstance(function.__self__, io.IOBase)) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        status = 1
        try:
            sys.setprofile(watch)
            work()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def stages(prepare, work, look):
    """Return what a successor finds after each kill, without repeats. The last is of no kill."""
    found, was_killed = [], True
    while was_killed:
        prepare()
        was_killed = killed_at(len(found), work)
        found.append(look())
    assert len(found) > 5
    return [stage for stage, _ in itertools.groupby(found)]


@pytest.mark.parametrize("durable", [False, True])
def test_a_state_file_is_the_old_one_or_the_new(tmp_path, durable):
    file = StateFile(tmp_path / "cards.json", "", newest=1, durable=durable)
    old, new = {"card0": "a"}, {"card0": "b" * 100_000}

    def prepare():
        assert file.save(card_numbers.encode({})), "a draft that was left is in the way"
        assert file.save(card_numbers.encode(old))
        assert os.listdir(tmp_path) == ["cards.json"]

    def work():
        assert file.save(card_numbers.encode(new))

    assert stages(prepare, work, lambda: file.load(card_numbers.decode)) == [old, new]


def test_the_journal_goes_from_each_whole_state_to_the_next(tmp_path):
    directory, a, b, c = tmp_path / "state", placed("a"), placed("b", "4-5"), placed("c")

    def work():
        book = Journal(directory)
        book.append([a, b], [])
        book.flush()
        book.append([c], ["a"])  # the same CPUs
        book.replace_all([c])
        book.append([b], ["c"])
        book.flush()

    def look():
        successor = Journal(directory)
        found = successor.load()
        successor.replace_all([a])
        assert successor.flush()
        successor.close()
        assert os.listdir(directory) == [journal_format.NAME]
        assert (directory / journal_format.NAME).read_bytes() == journal_format.encode([a])
        return found

    found = stages(lambda: shutil.rmtree(directory, ignore_errors=True), work, look)
    assert found == [{}, by_id(a, b), by_id(b, c), by_id(c), by_id(b)]


def test_a_power_setting_can_always_be_put_back(tmp_path):
    node, writers = Node(tmp_path), []

    def work():
        writers[-1].apply(WantedPower(policies={0: PolicyTarget(Limits(None, 2_000_000))}))
        writers[-1].restore()

    def look():
        left = node.get(policy(0), MAX)
        assert node.writer().restore() == []
        assert (node.get(policy(0), MAX), node.record.exists()) == ("3800000", False)
        return left

    found = stages(lambda: writers.append(node.writer()), work, look)
    assert found == ["3800000", "2000000", "3800000"]
