"""The plugin against a runtime that is spelt out byte by byte, and misbehaves."""

import asyncio
import gc
import struct
from contextlib import asynccontextmanager

import pytest

from closeknit.model.runtime import Pinning
from closeknit.nri import plugin as plugin_module
from closeknit.nri import session
from tests.nri.recorder import Recorder, running
from tests.nri.wire import f, frame, message
from tests.support.waiting import eventually

PLUGIN, RUNTIME = "nri.pkg.api.v1alpha1.Plugin", "nri.pkg.api.v1alpha1.Runtime"


class Peer:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def receive(self):
        header = await self.reader.readexactly(18)
        channel, _, length, stream, kind, _ = struct.unpack(">IIIIBB", header)
        body = await self.reader.readexactly(8 + length) if length else b""
        return channel, stream, kind, body[8:]

    async def call(self, method, payload=b"", service=PLUGIN):
        self.writer.write(frame(1, message(9, 1, f(1, service) + f(2, method) + f(3, payload))))
        *route, body = await self.receive()
        assert route == [1, 9, 2]
        return body

    def answer(self, stream, body=b""):
        self.writer.write(frame(2, message(stream, 2, body)))

    async def welcome(self):
        await self.receive()
        self.answer(1)
        await self.call("Synchronize")


@asynccontextmanager
async def connected(directory, **options):
    """Yields the plugin, and a function that waits for its next connection."""
    peers, writers = asyncio.Queue(), []

    def accept(reader, writer):
        writers.append(writer)
        peers.put_nowait(Peer(reader, writer))

    server = await asyncio.start_unix_server(accept, directory / "nri.sock")
    try:
        async with running(directory / "nri.sock", Recorder(), **options) as plugin:
            yield plugin, peers.get
    finally:
        server.close()
        for writer in writers:
            writer.close()


async def test_the_opening_with_configure_before_the_answer_to_register(tmp_path):
    async with connected(tmp_path) as (plugin, accept):
        peer = await accept()
        register = f(1, RUNTIME) + f(2, "RegisterPlugin") + f(3, f(1, "closeknit"), f(2, "90"))
        assert await peer.receive() == (2, 1, 1, register)
        assert await peer.call("Configure", f(2, "containerd")) == f(2, f(2, 0x6EF))
        peer.answer(1)
        assert await peer.call("Synchronize", f(3, 1)) == f(2, f(2, 1))
        assert not plugin.synchronized
        assert await peer.call("Synchronize") == b""
        assert plugin.synchronized


def containers(count):
    return b"".join(f(2, f(1, f"c{at}"), f(4, 3), f(8, "A=" + "a" * 999)) for at in range(count))


async def test_a_piece_of_synchronize_may_say_early_that_more_will_come(tmp_path):
    async with connected(tmp_path) as (plugin, accept):
        peer = await accept()
        await peer.receive()
        assert await peer.call("Synchronize", f(3, 1) + containers(300)) == f(2, f(2, 1))
        await peer.call("Synchronize", containers(300))
        assert plugin.synchronized
        await eventually(gc.isenabled)


async def test_a_synchronize_that_breaks_while_it_arrives_is_tried_again(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(plugin_module, "_FAULT_PAUSE_SECONDS", 0)
    async with connected(tmp_path) as (plugin, accept):
        call = f(1, PLUGIN) + f(2, "Synchronize") + f(3, f(2, b"\xff") + containers(9))
        (await accept()).writer.write(frame(1, message(9, 1, call))[:-1])
        peer = await accept()
        assert gc.isenabled()
        assert "Synchronize failed, and will be tried again: DecodeError" in caplog.text
        await peer.welcome()
        assert plugin.synchronized


async def test_odd_calls_leave_the_connection_standing(tmp_path):
    async with connected(tmp_path) as (plugin, accept):
        peer = await accept()
        await peer.welcome()
        assert await peer.call("Dance") == f(1, f(1, 12), f(2, "no method Dance"))
        assert await peer.call("Configure", service="x") == f(1, f(1, 12), f(2, "no service x"))
        assert await peer.call("StateChange", f(1, 99)) == b""
        peer.answer(77)
        assert await peer.call("CreateContainer", b"\xff") == b""
        assert plugin.synchronized


@pytest.mark.parametrize("garbage", [b"\xff" * 8, frame(1, message(1, 1, b"\xff"))])
async def test_garbage_leads_to_a_new_connection(tmp_path, garbage):
    async with connected(tmp_path) as (plugin, accept):
        (await accept()).writer.write(garbage)
        await (await accept()).welcome()
        assert plugin.synchronized


async def test_what_follows_a_reply_precedes_a_call_that_already_waits(tmp_path, monkeypatch):
    order = []

    def remove(self, container_id):
        order.append(container_id)
        asyncio.get_running_loop().call_soon(order.append, f"after {container_id}")

    monkeypatch.setattr(Recorder, "RemoveContainer", remove)
    async with connected(tmp_path) as (_, accept):
        peer = await accept()
        await peer.welcome()
        calls = (f(1, PLUGIN) + f(2, "RemoveContainer") + f(3, f(2, f(1, id_))) for id_ in "ab")
        peer.writer.write(b"".join(frame(1, message(9, 1, call)) for call in calls))
        await eventually(lambda: len(order) == 4)
    assert order == ["a", "after a", "b", "after b"]


async def test_a_runtime_that_reads_no_answers_is_left(tmp_path, caplog):
    async with connected(tmp_path) as (_, accept):
        peer = await accept()
        await peer.welcome()
        unknown = frame(1, message(9, 1, f(1, PLUGIN) + f(2, "x" * 8000)))  # its error quotes it
        while not peer.writer.is_closing():
            peer.writer.write(unknown)
            await asyncio.sleep(0.001)
        await accept()
    assert "it does not wait for answers" in caplog.text


async def test_a_late_synchronize_leads_to_a_new_connection(tmp_path, monkeypatch):
    monkeypatch.setattr(plugin_module, "REQUEST_SECONDS", 1e-9)
    async with connected(tmp_path) as (plugin, accept):

        async def synchronize(configuration):
            peer = await accept()
            await peer.receive()
            peer.answer(1)
            await peer.call("Configure", configuration)
            await peer.call("Synchronize")

        with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
            await synchronize(f(2, "containerd") + f(3, "1.7.24"))
        assert not plugin.synchronized
        await synchronize(f(2, "containerd") + f(3, "1.7.26") + f(5, 2000))  # it would hang up
        assert plugin.synchronized


async def test_a_runtime_that_connecting_can_hang_is_joined_when_it_is_quiet(tmp_path):
    quiet, asked = asyncio.Event(), asyncio.Event()

    async def until_quiet():
        asked.set()
        await quiet.wait()

    async with connected(tmp_path, until_quiet=until_quiet) as (plugin, accept):

        async def configure():
            peer = await accept()
            await peer.receive()
            await peer.call("Configure", f(2, "cri-o") + f(3, "1.30.4"))
            return peer

        with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
            await configure()
        await asked.wait()
        assert plugin.connections == 1
        quiet.set()
        await (await configure()).call("Synchronize")
        assert plugin.synchronized


async def test_a_refused_registration_is_explained(tmp_path, caplog):
    async with connected(tmp_path) as (_, accept):
        peer = await accept()
        await peer.receive()
        peer.answer(1, f(1, f(1, 2), f(2, "bad index")))
        await eventually(lambda: "does not register 90-closeknit: bad index" in caplog.text)


async def test_a_push_that_is_refused_late_or_cut_off(tmp_path, monkeypatch):
    async with connected(tmp_path) as (plugin, accept):
        peer = await accept()
        await peer.welcome()

        async def push():
            task = asyncio.create_task(plugin.push({"a": Pinning(shares=2)}))
            return task, (await peer.receive())[1]

        refused, stream = await push()
        assert await peer.call("StopContainer") == b""  # events go on meanwhile
        peer.answer(stream, f(1, f(1, 2)))
        assert await refused == {"a"}

        with monkeypatch.context() as patch:
            patch.setattr(session, "_CALL_SECONDS", 0)
            late, _ = await push()
            with pytest.raises(ConnectionError, match="in time"):
                await late
        assert plugin.synchronized

        cut_off, _ = await push()
        peer.writer.close()
        with pytest.raises(ConnectionError, match="closed"):
            await cut_off
