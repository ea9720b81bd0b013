"""The kubelet's side of the protocol, on grpcio."""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter as now
from typing import Any

import grpc

from bench.deviceplugin.wire import PLUGIN_DIR, pb


class Kubelet:
    """Serves Registration, and follows the first matching plugin's device list."""

    def __init__(self, resource: str) -> None:
        self.resource = resource
        self.registrations: queue.Queue[tuple[float, Any]] = queue.Queue()
        self.lists: queue.Queue[tuple[float, Any]] = queue.Queue()
        self.channel: grpc.Channel | None = None
        self.server = grpc.server(ThreadPoolExecutor(2))
        handler = grpc.unary_unary_rpc_method_handler(self._register, pb.Register.FromString)
        self.server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("v1beta1.Registration", {"Register": handler})]
        )
        self.server.add_insecure_port(f"unix:{PLUGIN_DIR}/kubelet.sock")
        self.server.start()

    def _register(self, request: Any, _context: object) -> bytes:
        if self.resource in request.resource:
            self.registrations.put((now(), request))
        return b""

    def accept(self, timeout: float) -> tuple[float, Any]:
        when, request = self.registrations.get(timeout=timeout)
        self.channel = grpc.insecure_channel(
            f"unix:{PLUGIN_DIR / request.endpoint}",
            [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)],
        )
        threading.Thread(target=self._watch, args=(self.channel,), daemon=True).start()
        return when, request

    def _watch(self, channel: grpc.Channel) -> None:
        with contextlib.suppress(grpc.RpcError):
            for raw in channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b""):
                self.lists.put((now(), pb.DeviceList.FromString(raw)))

    def await_list(self, wanted: Callable[[int], bool], timeout: float) -> tuple[float, list[Any]]:
        """Wait for a list whose count of healthy devices is wanted; raise queue.Empty if late."""
        deadline = now() + timeout
        while True:
            when, listing = self.lists.get(timeout=max(0, deadline - now()))
            healthy = [device for device in listing.devices if device.health == "Healthy"]
            if wanted(len(healthy)):
                return when, healthy

    def method(self, name: str) -> Callable[..., bytes]:
        assert self.channel is not None
        call: Callable[..., bytes] = self.channel.unary_unary(f"/v1beta1.DevicePlugin/{name}")
        return call

    def stop(self) -> None:
        if self.channel is not None:
            self.channel.close()
        self.server.stop(0).wait()
