"""The methods and fixed names of the device plugin API."""

from closeknit.kubelet.proto import device_plugin_pb2 as pb
from closeknit.rpc import Method

VERSION = "v1beta1"
KUBELET_SOCKET = "kubelet.sock"
HEALTHY, UNHEALTHY = "Healthy", "Unhealthy"
MAX_MESSAGE_BYTES = 4 << 20  # what the kubelet will receive

_PLUGIN = "/v1beta1.DevicePlugin"

REGISTER = Method("/v1beta1.Registration/Register", pb.RegisterRequest, pb.Empty)
GET_OPTIONS = Method(f"{_PLUGIN}/GetDevicePluginOptions", pb.Empty, pb.DevicePluginOptions)
LIST_AND_WATCH = Method(f"{_PLUGIN}/ListAndWatch", pb.Empty, pb.ListAndWatchResponse)
GET_PREFERRED = Method(
    f"{_PLUGIN}/GetPreferredAllocation",
    pb.PreferredAllocationRequest,
    pb.PreferredAllocationResponse,
)
ALLOCATE = Method(f"{_PLUGIN}/Allocate", pb.AllocateRequest, pb.AllocateResponse)
