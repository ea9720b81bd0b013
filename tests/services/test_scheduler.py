"""The extender over its socket, with the API server faked below the HTTP client."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import httpx2
import pytest

from closeknit.cluster import mirror
from closeknit.cluster.client import Cluster
from closeknit.formats.reports import node_report
from closeknit.host.root import open_root
from closeknit.queries.kubelet_node import read_kubelet_node
from closeknit.scheduling.report import NodeSetup, NodeUsage
from closeknit.services.scheduler.server import MAX_REQUEST_BYTES
from closeknit.services.scheduler.service import scheduler_services
from tests.support.cli import closeknit
from tests.support.waiting import eventually

SERVER = read_kubelet_node(open_root("sample:server"))[0]  # 30 and 32 CPUs, single-numa-node
SETUP = NodeSetup(machine=SERVER.machine, kubelet=SERVER.settings, devices=SERVER.devices)
TEXTS = {
    node_report.SETUP: node_report.encode_setup(SETUP),
    node_report.USAGE: node_report.encode_usage(NodeUsage()),
}


def pod(name, cpus, node=None):
    container = {"name": "c", "resources": {"limits": {"cpu": str(cpus), "memory": "1Gi"}}}
    return {
        "metadata": {"name": name, "namespace": "default", "uid": name},
        "spec": {"containers": [container]} | ({"nodeName": node} if node else {}),
    }


class Api:
    def __init__(self):
        self.pods, self.bindings, self.bind_status = {}, [], 201
        self.reports = [
            {"metadata": {"name": "a", "annotations": TEXTS}},
            {"metadata": {"name": "foreign"}},
            {"metadata": {"name": "damaged", "annotations": dict.fromkeys(TEXTS, "?")}},
        ]
        self.events = asyncio.Queue()

    async def answer(self, request):
        query, last = request.url.params, request.url.path.rpartition("/")[2]
        if "watch" in query:
            return httpx2.Response(200, content=self.stream(last))
        if last == "binding":
            self.bindings.append(json.loads(request.content))
            return httpx2.Response(self.bind_status, json={})
        if "limit" not in query:
            return httpx2.Response(200, json=self.pods[last])
        bound = [one for one in self.pods.values() if "nodeName" in one["spec"]]
        if (items := bound if last == "pods" else self.reports) is None:
            return httpx2.Response(404, json={})
        start = int(query.get("continue", 0))
        end = start + int(query["limit"])
        metadata = {"resourceVersion": "1", "continue": str(end) if end < len(items) else ""}
        return httpx2.Response(200, json={"metadata": metadata, "items": items[start:end]})

    async def stream(self, resource):
        events = self.events if resource == "pods" else asyncio.Queue()
        while True:
            kind, item = await events.get()
            yield json.dumps({"type": kind, "object": item}).encode() + b"\n"


class Caller:
    def __init__(self, api, http):
        self.api, self.http = api, http

    async def filter(self, one, nodes=("a",)):
        return (await self.http.post("/filter", json={"Pod": one, "NodeNames": nodes})).json()

    async def takes(self, cpus):
        return (await self.filter(pod("probe", cpus))).get("NodeNames") == ["a"]

    async def until(self, condition):
        async with asyncio.timeout(10):
            while not await condition():
                await self.filter(pod("probe", 1))

    async def bind(self, one, uid=None):
        name = one["metadata"]["name"]
        self.api.pods[name] = one
        body = {"PodName": name, "PodNamespace": "default", "PodUID": uid or name, "Node": "a"}
        return (await self.http.post("/bind", json=body)).json().get("Error")


@pytest.fixture
def api(monkeypatch):
    api = Api()
    client = httpx2.AsyncClient(transport=httpx2.MockTransport(api.answer), base_url="http://fake")
    monkeypatch.setattr(Cluster, "connect", lambda _: Cluster(client))
    monkeypatch.setattr(mirror, "_PAGE_SIZE", 2)
    return api


@asynccontextmanager
async def running(api, ready=True):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    listen = "{}:{}".format(*address)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    tasks = [
        asyncio.create_task(run()) for run in scheduler_services("0", None, listen, None).values()
    ]
    try:
        await eventually(listens)
        async with httpx2.AsyncClient(base_url=f"http://{listen}", trust_env=False) as http:
            caller = Caller(api, http)
            if ready:
                await caller.until(lambda: caller.takes(1))
            yield caller
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def test_a_node_that_would_refuse_is_filtered_and_those_with_no_state_pass(api):
    nodes = ["a", "foreign", "damaged", "silent"]
    async with running(api) as caller:
        answer = await caller.filter(pod("big", 40), nodes)
        ranked = await caller.http.post(
            "/prioritize", json={"Pod": pod("p", 2), "NodeNames": nodes}
        )
    assert answer["NodeNames"] == nodes[1:]
    assert "40 exclusive CPUs" in answer["FailedAndUnresolvableNodes"]["a"]
    assert [one["Host"] for one in ranked.json()] == nodes
    assert ranked.json()[0]["Score"] >= ranked.json()[-1]["Score"]


async def test_of_binds_at_once_only_those_that_fit_are_written(api):
    async with running(api) as caller:
        errors = await asyncio.gather(*(caller.bind(pod(f"p{n}", 18)) for n in range(5)))
    assert errors.count(None) == len(api.bindings) == 2
    assert {one["target"]["name"] for one in api.bindings} == {"a"}


@pytest.mark.parametrize(("status", "kept"), [(403, False), (409, False), (504, True)])
async def test_a_failed_bind_keeps_its_room_only_if_it_may_have_been_written(api, status, kept):
    api.bind_status = status
    async with running(api) as caller:
        assert str(status) in await caller.bind(pod("p", 32))
        assert await caller.takes(32) is not kept
        api.bind_status = 201
        assert await caller.bind(pod("p", 32)) is None


async def test_only_the_pod_that_was_scheduled_is_bound_and_only_once(api):
    async with running(api) as caller:
        assert "another pod" in await caller.bind(pod("p", 1), uid="earlier")
        assert "a node already" in await caller.bind(pod("q", 1, node="b"))
    assert api.bindings == []


async def test_pods_bound_before_the_start_count_until_they_are_deleted(api):
    api.pods = {f"p{n}": pod(f"p{n}", 10, node="a") for n in range(5)}
    async with running(api) as caller:
        assert not await caller.takes(14)
        api.events.put_nowait(("DELETED", api.pods.pop("p4")))
        assert await caller.takes(14)


async def test_a_deletion_that_the_watch_missed_is_found_by_the_next_list(api):
    api.pods = {"p": pod("p", 32, node="a")}
    async with running(api) as caller:
        assert not await caller.takes(32)
        api.pods.clear()
        api.events.put_nowait(("ERROR", {"code": 410}))
        await caller.until(lambda: caller.takes(32))


async def test_nothing_is_scheduled_blind(api):
    api.reports = None

    async def says_why():
        return "CustomResourceDefinition" in (await caller.filter(pod("p", 1)))["Error"]

    async with running(api, ready=False) as caller:
        await caller.until(says_why)
        assert await caller.bind(pod("p", 1))
    assert api.bindings == []


@pytest.mark.parametrize(
    ("method", "path", "kind", "body", "status", "words"),
    [
        ("POST", "/other", "application/json", b"{}", 404, "/filter"),
        ("GET", "/bind", "application/json", b"", 405, "POST"),
        ("POST", "/bind", "text/plain", b"{}", 415, "application/json"),
        ("POST", "/bind", "application/json", b"{", 400, "makes no sense"),
        ("POST", "/filter", "application/json", b'{"Pod": {}}', 400, "nodeCacheCapable"),
    ],
)
async def test_a_wrong_request_is_told_why(api, method, path, kind, body, status, words):
    async with running(api) as caller:
        reply = await caller.http.request(
            method, path, content=body, headers={"Content-Type": kind}
        )
        assert await caller.takes(1)
    assert (reply.status_code, words in reply.text) == (status, True)


async def test_a_large_request_is_refused_before_it_is_read(api):
    head = "POST /filter HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    async with running(api) as caller:
        reader, writer = await asyncio.open_connection("127.0.0.1", caller.http.base_url.port)
        writer.write(f"{head}Content-Length: {MAX_REQUEST_BYTES + 1}\r\n\r\n".encode())
        assert (await reader.read()).startswith(b"HTTP/1.1 413")
        writer.close()


@pytest.mark.parametrize("address", [":8892", "0.0.0.0:8892", "[::]:8892", "example.invalid:8892"])
def test_it_listens_only_on_loopback(address):
    result = closeknit("scheduler", "--listen", address, "--kubeconfig", "/nonexistent")
    assert result.exit_code == 2
    assert "is not on loopback" in result.stderr
