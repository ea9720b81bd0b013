"""Trouble with a stream or a Ctrl-C never passes for one of the answers 0, 1 and 3."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.shared import REPOSITORY

CLOSEKNIT = (sys.executable, "-m", "closeknit")
EXPLAIN = ("explain", REPOSITORY / "examples/transcoder.yaml", "--root", "sample:server")
TOPOLOGY = ("topology", "--root", "sample:laptop")  # drawn by rich, which has its own ways
each_writer = pytest.mark.parametrize("words", [EXPLAIN, TOPOLOGY], ids=lambda words: words[0])


def run(*words, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.run([*CLOSEKNIT, *words], **streams | options)


@pytest.fixture
def full():
    with open("/dev/full", "wb") as device:
        yield device


@each_writer
def test_a_closed_pipe_ends_it_quietly(words):
    reader, writer = os.pipe()
    os.close(reader)
    result = run(*words, stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, b"")


@each_writer
def test_a_full_disk_is_one_line_of_error(words, full):
    result = run(*words, stdout=full)
    (line,) = result.stderr.decode().splitlines()
    assert result.returncode == 2
    assert line.startswith("Error: standard output: cannot be written (No space left on device)")


def test_an_error_that_cannot_be_said_keeps_its_status(full):
    assert run("explain", "nowhere.yaml", stderr=full).returncode == 2


def test_no_standard_output_at_all():
    result = run(*TOPOLOGY, preexec_fn=lambda: os.close(1))
    assert (result.returncode, result.stderr) == (0, b"")


def test_ctrl_c_ends_it_by_that_signal():
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    heed = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen([*CLOSEKNIT, "explain", "-"], **pipes, **heed) as process:
        process.stdin.write(b"#" * (1 << 20))  # more than a pipe holds: it is reading by now
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1] == b""
    assert process.returncode == -signal.SIGINT


def test_an_ascii_locale():
    result = run(*TOPOLOGY, env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"})
    assert "-- node 0: CPUs 0-19" in result.stdout.decode("ascii")


@pytest.mark.parametrize(("no_color", "styled"), [("", True), ("1", False)])
def test_a_terminal_gets_colours_unless_it_is_told_not_to(no_color, styled):
    ours, theirs = pty.openpty()
    run(*EXPLAIN, stdout=theirs, env=os.environ | {"NO_COLOR": no_color})
    os.close(theirs)
    text = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as screen:
        while piece := screen.read(4096):
            text += piece
    assert b"transcoder" in text
    assert (b"\x1b[" in text) == styled


def test_explain_starts_without_the_heavy_libraries():
    result = run(*EXPLAIN, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split()[-1] for line in result.stderr.decode().splitlines()}
    assert imported & {"click", "rich", "grpclib", "httpx2", "asyncio"} == {"click"}


@pytest.mark.parametrize("words", [("snapshot", "-"), ("doctor",)], ids=lambda words: words[0])
def test_what_a_laptop_runs_on_a_node_starts_without_an_http_client(words):
    result = run(*words, "--root=sample:laptop", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split()[-1] for line in result.stderr.decode().splitlines()}
    assert imported & {"click", "httpx2"} == {"click"}
