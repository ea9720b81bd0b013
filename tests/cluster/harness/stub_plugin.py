"""A device plugin with no preferences, whose grant is nothing but CDI names. Run it in the lab.

python -m tests.cluster.harness.stub_plugin RESOURCE [CDI_NAME...] [--numa 0 0 1,2 ...]

It has one device for each word after --numa, or else a single one with no topology.
"""

import argparse
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from bench.deviceplugin.wire import PLUGIN_DIR, pb


def _device(number: int, home: str) -> object:
    topology = pb.Topology(nodes=[pb.NumaNode(id=int(node)) for node in home.split(",")])
    return pb.Device(id=f"device{number}", health="Healthy", topology=topology)


def main(resource: str, cdi_names: list[str], numa: list[str]) -> None:
    devices = [_device(*item) for item in enumerate(numa)] or [
        pb.Device(id="only", health="Healthy")
    ]
    grant = pb.Grant(cdi_devices=[pb.CdiDevice(name=name) for name in cdi_names])
    reply = pb.GrantPerContainer(containers=[grant]).SerializeToString()

    def list_and_watch(*_: object) -> Iterator[bytes]:
        yield pb.DeviceList(devices=devices).SerializeToString()
        threading.Event().wait()

    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(lambda *_: reply),
    }
    handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    endpoint = f"{resource.replace('/', '-')}.sock"
    server.add_insecure_port(f"unix:{PLUGIN_DIR / endpoint}")
    server.start()
    request = pb.Register(version="v1beta1", endpoint=endpoint, resource=resource)
    with grpc.insecure_channel(f"unix:{PLUGIN_DIR}/kubelet.sock") as kubelet:
        kubelet.unary_unary("/v1beta1.Registration/Register")(request.SerializeToString())
    server.wait_for_termination()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("resource")
    parser.add_argument("cdi_names", nargs="*")
    parser.add_argument("--numa", nargs="+", default=[])
    main(**vars(parser.parse_args()))
