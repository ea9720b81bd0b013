import asyncio
from pathlib import Path

import pytest

from closeknit.daemon import rpc
from closeknit.gpu.health.proto.level_zero_pb2 import Empty
from tests.support.waiting import eventually

ASK = rpc.Method("/Test/Ask", Empty, Empty)


@pytest.mark.parametrize("steps_between", range(6))
async def test_a_caller_is_cancelled_even_as_its_connection_breaks(
    tmp_path, monkeypatch, steps_between
):
    monkeypatch.chdir(tmp_path)  # for a short socket path
    asked = asyncio.Event()

    async def never_answer(request):
        asked.set()
        await asyncio.Future()

    async def ask(channel):
        with pytest.raises(rpc.CALL_ERRORS):
            await ASK.call(channel, Empty(), 60)
        await asyncio.Future()  # as a loop that retries would go on

    server = rpc.Listener(Path("test.sock"), ASK.answered_by(never_answer))
    await server.listen()
    with rpc.dial(Path("test.sock")) as channel:
        caller = asyncio.create_task(ask(channel))
        await asked.wait()
        server.stop()
        for _ in range(steps_between):
            await asyncio.sleep(0)
        caller.cancel()
        await asyncio.wait([caller], timeout=5)
    assert caller.cancelled()


async def test_closed_connections_are_not_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    async def echo(request):
        return request

    server = rpc.Listener(Path("test.sock"), ASK.answered_by(echo))
    await server.listen()
    for _ in range(8):
        with rpc.dial(Path("test.sock")) as channel:
            await ASK.call(channel, Empty(), 60)
        await eventually(lambda: not server.has_clients)
    server.stop()
    assert len(server._handlers) <= 2
