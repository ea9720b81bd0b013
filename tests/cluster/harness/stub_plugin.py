"""A device plugin with one device, whose grant is nothing but CDI names. Run it in the lab.

python -m tests.cluster.harness.stub_plugin RESOURCE CDI_NAME...
"""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from bench.deviceplugin.wire import PLUGIN_DIR, pb


def main(resource: str, *cdi_names: str) -> None:
    grant = pb.Grant(cdi_devices=[pb.CdiDevice(name=name) for name in cdi_names])
    reply = pb.GrantPerContainer(containers=[grant]).SerializeToString()

    def list_and_watch(*_: object) -> Iterator[bytes]:
        yield pb.DeviceList(devices=[pb.Device(id="only", health="Healthy")]).SerializeToString()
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
    main(*sys.argv[1:])
