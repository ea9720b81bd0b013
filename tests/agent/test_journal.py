import asyncio
import errno
import itertools
import os
import shutil

import pytest

from closeknit.agent import journal as module
from closeknit.agent.journal import Journal
from closeknit.cpupolicy import journal_format as form
from tests.support.records import by_id, placed
from tests.support.waiting import eventually

A, B, C = placed("a"), placed("b", "4-5"), placed("c", "6")
NEWER = b'{"format":%d}\n' % (form.FORMAT + 1)
STEPS = ("open", "write", "fsync", "rename", "unlink", "close")


class Calls:
    """Stands in for `os` in the journal, and calls a hook before each step."""

    def __init__(self, hook):
        self._hook = hook

    def __getattr__(self, name):
        def call(*arguments, **options):
            self._hook(name)
            return getattr(os, name)(*arguments, **options)

        return call if name in STEPS else getattr(os, name)


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def journal(directory):
    opened = Journal(directory)
    yield opened
    opened.close()


def on_disk(directory):
    return form.decode((directory / form.NAME).read_bytes(), "f")


def refuse(*steps):
    def hook(name):
        if name in steps:
            raise OSError(errno.ENOSPC, "No space left on device")

    return Calls(hook)


def test_a_change_is_one_write_and_private(journal, directory, monkeypatch):
    assert journal.load() == {}
    calls = []
    monkeypatch.setattr(module, "os", Calls(calls.append))
    journal.append([A, B], [])
    journal.append([C], ["a"])
    assert calls == ["write", "write"]
    assert on_disk(directory) == by_id(B, C)
    assert directory.stat().st_mode & 0o777 == 0o700
    assert (directory / form.NAME).stat().st_mode & 0o777 == 0o600


def test_a_resync_is_in_the_file_before_the_rewrite(journal, directory):
    """Or else a kill would leave later changes on top of the state before the resync."""
    moved, later = placed("b", "8-9"), placed("d", "4-5")
    journal.append([A, B, placed("gone", "6")], [])
    journal.replace_all([placed("a"), moved, C])
    assert on_disk(directory) == by_id(A, moved, C)
    assert (directory / form.NAME).read_bytes().count(b'"id":"a"') == 1
    journal.append([later], [])
    assert on_disk(directory) == by_id(A, moved, C, later)


def test_a_torn_end_does_not_spoil_the_next_change(journal, directory, caplog):
    journal.append([A, B], [])
    os.truncate(directory / form.NAME, (directory / form.NAME).stat().st_size - 9)
    assert journal.load() == by_id(A)
    assert "1 damaged line" in caplog.text
    journal.append([C], [])
    assert on_disk(directory) == by_id(A, C)
    journal.flush()
    assert (directory / form.NAME).read_bytes() == form.encode([A, C])


def test_a_kill_at_any_step_of_a_rewrite_loses_no_change(journal, directory, tmp_path, monkeypatch):
    wanted, kills, numbers, busy = by_id(A, B), [], itertools.count(), []

    def hook(step):
        if busy:
            return
        busy.append(step)
        if not journal._lock.locked():  # the loop gets its turn
            new, gone = placed(f"n{next(numbers)}"), next(iter(wanted))
            journal.append([new], [gone])
            del wanted[gone]
            wanted.update(by_id(new))
        kills.append((step, shutil.copytree(directory, tmp_path / str(len(kills))), dict(wanted)))
        busy.clear()

    journal.append([A, B], [])
    journal.replace_all([A, B])
    with monkeypatch.context() as patch:
        patch.setattr(module, "os", Calls(hook))
        assert journal.flush()
    assert {step for step, _, _ in kills} == set(STEPS)
    assert on_disk(directory) == wanted
    for step, left, expected in kills:
        successor = Journal(left)
        assert successor.load() == expected, step
        successor.replace_all([C])
        assert successor.flush()
        successor.close()
        assert (on_disk(left), os.listdir(left)) == (by_id(C), [form.NAME])


@pytest.mark.parametrize("step", ["open", "write", "fsync", "rename"])
def test_a_full_disk_is_said_once_and_heals(journal, directory, monkeypatch, caplog, step):
    journal.append([A], [])
    with monkeypatch.context() as patch:
        patch.setattr(module, "os", refuse(step))
        for record in (B, C):
            journal.append([record], [])
            assert not journal.flush()
        assert "a" in on_disk(directory)
        assert os.listdir(directory) == [form.NAME]
    assert len(caplog.records) == 1
    assert journal.flush()
    assert on_disk(directory) == by_id(A, B, C)


def test_a_short_write_is_made_good(journal, directory, monkeypatch):
    journal.append([A], [])
    journal.flush()
    half = Calls(lambda _: None)
    half.write = lambda descriptor, content: os.write(descriptor, content[:50])
    with monkeypatch.context() as patch:
        patch.setattr(module, "os", half)
        journal.append([B], [])
    journal.append([C], [])
    assert on_disk(directory) == by_id(A, C)
    journal.flush()
    assert on_disk(directory) == by_id(A, B, C)


def test_a_removed_directory_comes_back(journal, directory):
    journal.append([A], [])
    journal.flush()
    shutil.rmtree(directory)
    journal.append([B], [])
    journal.flush()
    assert on_disk(directory) == by_id(A, B)


@pytest.mark.parametrize("late", [False, True])
def test_a_newer_file_is_never_overwritten(journal, directory, caplog, late):
    directory.mkdir()
    if late:
        journal.load()
        (directory / form.NAME).unlink()
    (directory / form.NAME).write_bytes(NEWER)
    journal.append([A], [])
    journal.replace_all([B])
    journal.flush()
    assert (directory / form.NAME).read_bytes() == NEWER
    assert "Upgrade closeknit" in caplog.text


@pytest.mark.parametrize("kind", ["link", "hard link", "pipe", "open to all", "directory link"])
def test_what_is_not_ours_is_neither_read_nor_written(journal, directory, tmp_path, caplog, kind):
    other = tmp_path / "other" / form.NAME
    other.parent.mkdir()
    other.write_bytes(form.encode([A]))
    path = directory / form.NAME
    if kind == "directory link":
        directory.symlink_to(other.parent)
    else:
        directory.mkdir()
        {
            "link": lambda: path.symlink_to(other),
            "hard link": lambda: path.hardlink_to(other),
            "pipe": lambda: os.mkfifo(path),
            "open to all": lambda: shutil.copy(other, path).chmod(0o666),
        }[kind]()
    assert journal.load() == {}
    assert "Cannot read" in caplog.text
    journal.append([B], [])
    journal.flush()
    assert other.read_bytes() == form.encode([A])
    assert kind == "directory link" or on_disk(directory) == by_id(B)


async def test_compaction_beside_a_busy_loop_loses_nothing(journal, directory, monkeypatch):
    monkeypatch.setattr(module, "SYNC_SECONDS", 0)
    monkeypatch.setattr(module, "SPARE_LINES", 5)
    task, wanted = asyncio.create_task(journal.run()), {}
    for turn in range(400):
        record, gone = placed(f"c{turn % 7}", str(turn)), f"c{(turn + 3) % 7}"
        journal.append([record], [gone])
        wanted.pop(gone, None)
        wanted |= by_id(record)
        assert on_disk(directory) == wanted
        await asyncio.sleep(0)
    await eventually(lambda: (directory / form.NAME).read_bytes().count(b"\n") < 20)
    journal.replace_all([A])
    await eventually(lambda: on_disk(directory) == by_id(A))
    task.cancel()


async def test_it_heals_with_no_further_change(journal, directory, monkeypatch):
    monkeypatch.setattr(module, "RETRY_SECONDS", 0.01)
    directory.write_text("a file is in the way")
    journal.append([A], [])
    task = asyncio.create_task(journal.run())
    await asyncio.sleep(0.03)
    directory.unlink()
    await eventually(lambda: (directory / form.NAME).exists() and on_disk(directory) == by_id(A))
    task.cancel()
