"""A fake API server with what one node's agent needs: pods, the node, events and DRA's objects."""

import asyncio
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

Object = dict[str, Any]

NODE_NAME = "sample"
_HEAD = b"HTTP/1.1 %d \r\nConnection: close\r\n\r\n"  # a body ends with its connection


class ApiServer:
    """An async context manager that listens on loopback and writes a kubeconfig for itself."""

    def __init__(self, kubeconfig: Path) -> None:
        self.kubeconfig = kubeconfig
        self.pods: dict[str, Object] = {}  # by name
        self.events: list[Object] = []
        self.claims: dict[str, Object] = {}  # by name, as are the slices
        self.slices: dict[str, Object] = {}
        self.minor_version = "36"
        self.gated: set[str] = set()  # the fields of a slice's devices that it drops
        self.forbidden: set[str] = set()  # resources
        self.requests: list[tuple[str, str]] = []  # methods and resources
        self.changes = asyncio.Event()
        self._history: list[tuple[str, bytes]] = []  # their count is the resourceVersion
        self._watchers: dict[asyncio.StreamWriter, str] = {}  # with the topic of each
        self._node: Object = {"metadata": {"name": NODE_NAME, "uid": NODE_NAME}}

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._serve, "127.0.0.1")
        url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        config = {
            "current-context": "it",
            "clusters": [{"name": "it", "cluster": {"server": url}}],
            "users": [{"name": "it", "user": {"token": "none"}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        for watcher in self._watchers:
            watcher.close()

    def put(self, manifest: Object, phase: str) -> Object:
        """Create or update a pod. Its UID is its name, unless the manifest has one."""
        name = manifest["metadata"]["name"]
        metadata = {"namespace": "default", "uid": name} | manifest["metadata"]
        self.pods[name] = manifest | {"metadata": metadata, "status": {"phase": phase}}
        self._announce("MODIFIED", self.pods[name])
        return self.pods[name]

    def delete(self, name: str) -> None:
        self._announce("DELETED", self.pods.pop(name))

    def patch_node(self, patch: Object) -> Object:
        self._node = self._announce("MODIFIED", _merged(self._node, patch), "nodes/")
        return self._node

    def devices(self, driver: str) -> dict[str, Object]:
        """Return the devices that the driver publishes, by name and in their order."""
        specs = (self.slices[name]["spec"] for name in sorted(self.slices))
        own = (spec for spec in specs if spec["driver"] == driver)
        return {device["name"]: device for spec in own for device in spec.get("devices", ())}

    def put_slice(self, one: Object) -> Object:
        stored = self.slices[one["metadata"]["name"]] = self._announce("MODIFIED", one)
        return stored

    def delete_slice(self, name: str) -> Object:
        return self._announce("DELETED", self.slices.pop(name))

    def _announce(self, kind: str, one: Object, topic: str = "pods/") -> Object:
        driver = one.get("spec", {}).get("driver")
        topic = f"resourceslices/{driver}" if driver else topic
        one = one | {"metadata": one["metadata"] | {"resourceVersion": str(len(self._history) + 1)}}
        line = json.dumps({"type": kind, "object": one}).encode() + b"\n"
        self._history.append((topic, line))
        for watcher, watched in self._watchers.items():
            if topic.startswith(watched):
                watcher.write(line)
        self.changes.set()
        return one

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.IncompleteReadError):
            request, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()
            headers = dict(line.lower().split(": ", 1) for line in lines if line)
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            method, url = request.split()[0], urlsplit(request.split()[1])
            query = dict(parse_qsl(url.query))
            driver = query.get("fieldSelector", "").partition("spec.driver=")[2]
            if "watch" in query:
                topic = f"{url.path.rpartition('/')[2]}/{driver}"
                missed = self._history[int(query.get("resourceVersion", 0)) :]
                writer.writelines(
                    [_HEAD % 200, *(line for of, line in missed if of.startswith(topic))]
                )
                self._watchers[writer] = topic
                with suppress(TimeoutError):  # a watch that outlasts its time looks like an outage
                    await asyncio.wait_for(reader.read(), int(query["timeoutSeconds"]))
            else:
                method = "TRY" if "dryRun" in query else method
                status, answer = self._respond(method, url.path, driver, json.loads(body or "{}"))
                writer.writelines([_HEAD % status, json.dumps(answer).encode()])
        self._watchers.pop(writer, None)
        writer.close()

    def _respond(self, method: str, path: str, driver: str, body: Object) -> tuple[int, Object]:
        steps = re.sub("^/(api|apis/[^/]+)/[^/]+(/namespaces/[^/]+)?", "", path).split("/")
        resource, name = steps[1], "".join(steps[2:3])
        self.requests.append((method, resource))
        if resource in self.forbidden:
            return HTTPStatus.FORBIDDEN, {}
        try:
            if resource == "resourceslices":
                return HTTPStatus.OK, self._answer_for_slices(method, name, driver, body)
            return HTTPStatus.OK, self._answer(resource, name, body)
        except KeyError:
            return HTTPStatus.NOT_FOUND, {}

    def _answer(self, resource: str, name: str, body: Object) -> Object:
        match resource:
            case "pods":
                return self._listing(self.pods.values())
            case "events":
                self.events.append(body)
                return body
            case "nodes":
                return self.patch_node(body) if body else self._node
            case "resourceclaims":
                return self.claims[name] if name else self._listing(self.claims.values())
            case "gpudeviceplugins":
                return self._listing(())
            case "version":
                return {"major": "1", "minor": self.minor_version}
        return {}

    def _answer_for_slices(self, method: str, name: str, driver: str, body: Object) -> Object:
        if method == "GET":
            slices = self.slices.values()
            return self._listing(one for one in slices if driver in ("", one["spec"]["driver"]))
        if method == "DELETE":
            return self.delete_slice(name)
        for device in body["spec"]["devices"]:
            for field in self.gated:
                device.pop(field, None)
        if method == "TRY":
            return body
        return self.put_slice(_merged(self.slices[name], body) if name else body)

    def _listing(self, items: Iterable[Object]) -> Object:
        return {"metadata": {"resourceVersion": str(len(self._history))}, "items": list(items)}


def _merged(target: Object, patch: Object) -> Object:
    changed = {
        key: _merged(target.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in patch.items()
    }
    return {key: value for key, value in (target | changed).items() if value is not None}
