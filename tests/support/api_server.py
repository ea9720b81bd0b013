"""A small Kubernetes API server on loopback. It runs in threads, so any test or process can use it.

with ApiServer(tmp_path) as api:
    uid = api.put_pod(pod_manifest("a", {"gpu.intel.com/i915": 1}))
    cluster = Cluster.connect(api.kubeconfig)
"""

import copy
import json
import socket
import ssl
import subprocess
import threading
import time
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

NODE = "node-a"
POLICIES, BALLOONS = "topologyawarepolicies", "balloonspolicies"
GPU_OBJECTS = "gpudeviceplugins"


def pod_manifest(name, *limits, annotations=None, **spec):
    """One container for each set of limits, called c0, c1 and so on."""
    containers = [
        {"name": f"c{at}", "resources": {"limits": {key: str(n) for key, n in one.items()}}}
        for at, one in enumerate(limits or [{}])
    ]
    return {
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {"containers": containers, **spec},
    }


def merged(target, patch):
    """A JSON merge patch."""
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key), value)
    return result


class ApiServer:
    def __init__(self, directory, node_name=NODE, tls=False):
        self.node_name = node_name
        self.node = {"metadata": {"name": node_name, "labels": {}}, "status": {}}
        self.events = []
        self.policies = {}  # TopologyAwarePolicy objects, by namespace and name
        self.balloons = {}  # BalloonsPolicy objects, likewise
        self.undefined = set()  # the resources whose CRD is missing
        self.gpu_objects = {}  # GpuDevicePlugin objects, by name
        self.other_nodes = set()  # their names; they have nothing else
        self.requests = []  # (verb, resource)
        self.headers = None  # of the last request
        self.forbidden = set()  # of the same
        self.token, self.token_file = "first", directory / "token"
        self.kubeconfig = str(directory / "kubeconfig")
        self._pods, self._config_maps = {}, {}
        self._history, self._version, self._oldest = [], 1, 0
        self._changed = threading.Condition()
        self._era = 0  # of the watches that are not frozen
        self._connections = set()
        self._server, self._port = None, 0
        self._certificate = make_certificate(directory) if tls else None

    def __enter__(self):
        self.start()
        self.rotate_token(self.token)
        cluster = {"server": f"{'https' if self._certificate else 'http'}://127.0.0.1:{self._port}"}
        if self._certificate:
            cluster["certificate-authority"] = str(self._certificate)
        config = {
            "current-context": "fake",
            "clusters": [{"name": "fake", "cluster": cluster}],
            "users": [{"name": "fake", "user": {"tokenFile": self.token_file.name}}],
            "contexts": [{"name": "fake", "context": {"cluster": "fake", "user": "fake"}}],
        }
        with open(self.kubeconfig, "w") as file:
            json.dump(config, file)
        return self

    def __exit__(self, *_):
        self.stop()

    def put_pod(self, manifest):
        """Add or replace a pod, by default a pending one on our node. Return its UID."""
        metadata = {"namespace": "default"} | manifest["metadata"]
        key = metadata["namespace"], metadata["name"]
        uid = self._pods[key]["metadata"]["uid"] if key in self._pods else str(uuid.uuid4())
        defaults = {
            "metadata": {"uid": uid} | metadata,
            "spec": {"nodeName": self.node_name},
            "status": {"phase": "Pending"},
        }
        pod = merged(defaults, copy.deepcopy(manifest))
        self._record("MODIFIED" if key in self._pods else "ADDED", key, pod)
        return pod["metadata"]["uid"]

    def patch_pod(self, name, patch, namespace="default"):
        self.put_pod(merged(self._pods[namespace, name], patch))

    def delete_pod(self, name, namespace="default"):
        self._record("DELETED", (namespace, name), self._pods[namespace, name])

    def put_config_map(self, name, data, namespace="default"):
        self._config_maps[namespace, name] = {"data": dict(data)}

    def put_policy(self, name, spec, namespace="kube-system", resource=POLICIES):
        with self._changed:
            old = self._objects(resource).get((namespace, name))
            metadata = {"name": name, "namespace": namespace, "uid": str(uuid.uuid4())}
            policy = old or {"metadata": metadata | {"generation": 0}}
            generation = policy["metadata"]["generation"] + (spec != policy.get("spec"))
            policy = merged(policy, {"metadata": {"generation": generation}}) | {"spec": spec}
            self._record("MODIFIED" if old else "ADDED", (namespace, name), policy, resource)

    def patch_policy(self, name, patch, namespace="kube-system", resource=POLICIES):
        with self._changed:
            policy = merged(self._objects(resource)[namespace, name], patch)
            self._record("MODIFIED", (namespace, name), policy, resource)

    def delete_policy(self, name, namespace="kube-system", resource=POLICIES):
        key = namespace, name
        self._record("DELETED", key, self._objects(resource)[key], resource)

    def policy_status(self, name, namespace="kube-system", resource=POLICIES):
        """By node."""
        return self._objects(resource)[namespace, name].get("status", {}).get("nodes", {})

    def patch_gpu_object(self, name, patch):
        """Create or change a GpuDevicePlugin. Return False if the patch names an old version."""
        with self._changed:
            old = self.gpu_objects.get(name, {"metadata": {"name": name, "uid": str(uuid.uuid4())}})
            version = old["metadata"].get("resourceVersion")
            if is_current := patch.get("metadata", {}).get("resourceVersion", version) == version:
                self._record("MODIFIED", name, merged(old, patch), GPU_OBJECTS)
            return is_current

    def delete_gpu_object(self, name):
        self._record("DELETED", name, self.gpu_objects[name], GPU_OBJECTS)

    def patch_node(self, patch):
        with self._changed:
            node = merged(self.node, patch)
            for amounts in node["status"].values():  # as the real one spells them
                amounts |= {key: f"{n[:-3]}k" for key, n in amounts.items() if n.endswith("000")}
            self.node = node
            if patch:
                self._record("MODIFIED", None, node, "nodes")

    def rotate_token(self, token):
        self.token_file.write_text(token)
        self.token = token

    def start(self):
        """After `stop`, on the same port and with the same objects."""
        self._server = _Server(("127.0.0.1", self._port), _Handler)
        self._server.api, self._port = self, self._server.server_port
        if self._certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._certificate, self._certificate.with_suffix(".key"))
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        server, self._server = self._server, None
        if server:
            server.shutdown()
            server.server_close()
        self.freeze_watches()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def freeze_watches(self):
        """Those that are open stay so, and never say another word."""
        with self._changed:
            self._era += 1
            self._changed.notify_all()

    def expire_versions(self):
        with self._changed:
            self._version += 1
            self._oldest = self._version
            self._changed.notify_all()

    def restore_from_backup(self):
        """Versions start again, below those that clients have seen."""
        with self._changed:
            self._history, self._version, self._oldest = [], 1, 0

    def _objects(self, resource):
        custom = {POLICIES: self.policies, BALLOONS: self.balloons, GPU_OBJECTS: self.gpu_objects}
        return {"pods": self._pods, "nodes": {None: self.node}, **custom}[resource]

    def _record(self, kind, key, one, resource="pods"):
        with self._changed:
            self._version += 1
            one = merged(one, {"metadata": {"resourceVersion": str(self._version)}})
            self._objects(resource)[key] = one
            if kind == "DELETED":
                del self._objects(resource)[key]
            self._history.append((self._version, resource, {"type": kind, "object": one}))
            self._changed.notify_all()


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        with suppress(OSError):  # clients hang up whenever they like
            raise


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.api = self.server.api
        self.api._connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.api._connections.discard(self.connection)

    def log_message(self, *_):
        pass

    def serve(self):
        api, url = self.api, urlsplit(self.path)
        query, steps = dict(parse_qsl(url.query)), [*map(unquote, url.path.split("/"))]
        steps = steps[4:] if steps[1] == "apis" else steps[3:]
        namespace, steps = (steps[1], steps[2:]) if steps[0] == "namespaces" else ("", steps)
        name, resource = "".join(steps[1:2]), "/".join(steps[::2])
        reading = "get" if name else "watch" if "watch" in query else "list"
        call = {"POST": "create", "PATCH": "patch"}.get(self.command, reading), resource
        content = self.rfile.read(length := int(self.headers["Content-Length"] or 0))
        if len(content) < length:
            raise ConnectionError("the client has hung up")
        body = json.loads(content or "null")
        api.requests.append(call)
        api.headers = self.headers
        if self.headers["Authorization"] != f"Bearer {api.token}":
            return self.reply(401, _status(401, "Unauthorized"))
        if call in api.forbidden:
            return self.reply(403, _status(403, f"{resource} is forbidden"))
        match None if steps[0] in api.undefined else call:
            case "list", _ if resource in ("pods", POLICIES, BALLOONS, GPU_OBJECTS):
                return self.list(resource, query | {"namespace": namespace})
            case "watch", _ if resource in ("pods", POLICIES, BALLOONS, GPU_OBJECTS, "nodes"):
                return self.watch(resource, query | {"namespace": namespace})
            case "patch", "topologyawarepolicies/status" | "balloonspolicies/status" if (
                namespace,
                name,
            ) in api._objects(steps[0]):
                api.patch_policy(name, {"status": body["status"]}, namespace, steps[0])
                return self.reply(200, {})
            case "patch", "gpudeviceplugins/status" if name in api.gpu_objects:
                is_current = api.patch_gpu_object(name, body)
                return self.reply(*(200, {}) if is_current else (409, _status(409, "modified")))
            case "get", "nodes" if name in api.other_nodes:
                return self.reply(200, {"metadata": {"name": name}})
            case "get", "configmaps" if (namespace, name) in api._config_maps:
                return self.reply(200, api._config_maps[namespace, name])
            case "create", "events":
                api.events.append(merged(body, {"metadata": {"namespace": namespace}}))
                return self.reply(201, body)
            case ("get", "nodes") | ("patch", "nodes/status") if name == api.node_name:
                api.patch_node(body or {})
                return self.reply(200, api.node)
        return self.reply(404, _status(404, f'{resource} "{name}" not found'))

    do_GET = do_POST = do_PATCH = serve  # noqa: N815

    def reply(self, status, document):
        content = json.dumps(document, ensure_ascii=False).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def list(self, resource, query):
        with self.api._changed:
            items = [one for one in self.api._objects(resource).values() if _selected(one, query)]
            version = self.api._version
        if int(query.get("resourceVersion", 0)) > version:
            return self.reply(504, _status(504, "Too large resource version"))
        return self.reply(200, {"metadata": {"resourceVersion": str(version)}, "items": items})

    def watch(self, resource, query):
        api = self.api
        with api._changed:  # without a version, it starts with all that there is
            seen = int(query.get("resourceVersion", api._version))
            present = [] if "resourceVersion" in query else [*api._objects(resource).values()]
        era, end = api._era, time.monotonic() + int(query.get("timeoutSeconds", 3600))
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if seen > api._version:  # the real server waits in silence for a version of the future
            time.sleep(max(end - time.monotonic(), 0))
            self.wfile.write(b"0\r\n\r\n")
            return
        for one in present:
            if _selected(one, query):
                self.send_event({"type": "ADDED", "object": one})
        while (left := end - time.monotonic()) > 0:
            with api._changed:
                if era != api._era:
                    return
                if seen < api._oldest:
                    self.send_event({"type": "ERROR", "object": _status(410, "too old")})
                    break
                events = [event for at, of, event in api._history if at > seen and of == resource]
                seen = api._version
                if not events:
                    api._changed.wait(left)
            for event in events:
                if _selected(event["object"], query):
                    self.send_event(event)
        else:
            mark = {"metadata": {"resourceVersion": str(seen)}}
            self.send_event({"type": "BOOKMARK", "object": mark})
        self.wfile.write(b"0\r\n\r\n")

    def send_event(self, event):
        line = json.dumps(event, ensure_ascii=False).encode() + b"\n"
        for piece in (line[:20], line[20:]):  # chunks need not end where lines do
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))


def _selected(one, query):
    if query["namespace"] not in ("", one["metadata"].get("namespace")):
        return False
    name, node = one["metadata"]["name"], one.get("spec", {}).get("nodeName")
    return query.get("fieldSelector") in (None, f"metadata.name={name}", f"spec.nodeName={node}")


def _status(code, message):
    return {"kind": "Status", "code": code, "message": message}


def make_certificate(directory):
    path = directory / "api.crt"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=fake -addext"
    files = "-out", path, "-keyout", path.with_suffix(".key")
    subprocess.run(
        [*command.split(), "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True
    )
    return path
