"""Values to the API's messages and back, with no step in Python for each of thousands of IDs."""

from collections.abc import Iterable
from itertools import groupby

from closeknit.kubelet.device_plugin import api
from closeknit.kubelet.proto import device_plugin_pb2 as pb
from closeknit.model.devices import Choice, Device, Grant, PackedIds


def encode_list(devices: Iterable[Device]) -> bytes:
    """A ListAndWatchResponse. Messages laid end to end read as one, with their lists joined."""
    parts = []
    for device in devices:
        # The kubelet takes an empty topology for "fits on no node", and none for "fits anywhere".
        nodes = [pb.NUMANode(id=node) for node in device.numa]
        entry = pb.Device(
            health=api.HEALTHY if device.healthy else api.UNHEALTHY,
            topology=pb.TopologyInfo(nodes=nodes) if nodes else None,
        )
        after = entry.SerializeToString()
        # The same bytes stand around all of a device's IDs of one length.
        for length, ids in groupby(map(str.encode, device.ids), len):
            entry.id = "x" * length
            sample = pb.ListAndWatchResponse(devices=[entry]).SerializeToString()
            before = sample[: -length - len(after)]
            parts += [before, (after + before).join(ids), after]
    return b"".join(parts)


def take_choice(asked: pb.ContainerPreferredAllocationRequest) -> Choice:
    """It leaves only the available IDs in the message."""
    must_include, size = asked.must_include_ids[:], asked.allocation_size
    asked.ClearField("must_include_ids")
    asked.ClearField("allocation_size")
    asked.DiscardUnknownFields()
    return Choice(PackedIds(asked.SerializeToString(), asked.available_ids), must_include, size)


def fill_grant(reply: pb.ContainerAllocateResponse, grant: Grant) -> None:
    for node in grant.nodes:
        reply.devices.add(container_path=node, host_path=node, permissions="rw")
    for mount in grant.mounts:
        reply.mounts.add(container_path=mount, host_path=mount, read_only=True)
    for inside, outside in grant.folders.items():
        reply.mounts.add(container_path=inside, host_path=outside, read_only=True)
    for name in grant.cdi_names:
        reply.cdi_devices.add(name=name)
    for name, value in grant.env.items():
        reply.envs[name] = value
