"""The device plugin API's messages, as far as a stand-in for either side needs them."""

from pathlib import Path
from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PLUGIN_DIR = Path("/var/lib/kubelet/device-plugins")

# message -> (field name, number, type); a leading "*" marks a repeated field.
MESSAGES: dict[str, list[tuple[str, int, str]]] = {
    "Empty": [],
    "Options": [("pre_start", 1, "bool"), ("preferred", 2, "bool")],
    "Register": [
        ("version", 1, "string"),
        ("endpoint", 2, "string"),
        ("resource", 3, "string"),
        ("options", 4, "Options"),
    ],
    "NumaNode": [("id", 1, "int64")],
    "Topology": [("nodes", 1, "*NumaNode")],
    "Device": [("id", 1, "string"), ("health", 2, "string"), ("topology", 3, "Topology")],
    "DeviceList": [("devices", 1, "*Device")],
    "Ids": [("ids", 1, "*string")],
    "IdsPerContainer": [("containers", 1, "*Ids")],
    "Choice": [("available", 1, "*string"), ("must_include", 2, "*string"), ("size", 3, "int32")],
    "ChoicePerContainer": [("containers", 1, "*Choice")],
    "DeviceSpec": [
        ("container_path", 1, "string"),
        ("host_path", 2, "string"),
        ("permissions", 3, "string"),
    ],
    "CdiDevice": [("name", 1, "string")],
    "Grant": [("devices", 3, "*DeviceSpec"), ("cdi_devices", 5, "*CdiDevice")],
    "GrantPerContainer": [("containers", 1, "*Grant")],
}


def build_messages() -> SimpleNamespace:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="driver.proto", package="d", syntax="proto3")
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, number, kind in fields:
            label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            kind = kind.lstrip("*")
            if kind in MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".d.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return SimpleNamespace(
        **{
            name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"d.{name}"))
            for name in MESSAGES
        }
    )


pb = build_messages()
