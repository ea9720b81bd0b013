"""Converts pods and containers to the NRI messages that containerd would send."""

from collections.abc import Mapping

from closeknit.model.pod import CONFIG_SOURCE, Qos
from closeknit.model.runtime import CLAIM_VARIABLE, Cgroup, RuntimeContainer, RuntimePod
from closeknit.nri.api import State
from closeknit.nri.proto import nri_pb2 as pb


def pod(value: RuntimePod) -> pb.Pod:
    level = "" if value.qos is Qos.GUARANTEED else f"/{value.qos.lower()}"
    parent = value.cgroup_parent or f"/kubepods{level}/pod{value.uid}"
    source = {CONFIG_SOURCE: "file"} if value.is_static else {}
    return pb.Pod(
        id=value.id.encode(),
        name=value.name.encode(),
        uid=value.uid.encode(),
        namespace=value.namespace.encode(),
        labels=_encoded(value.labels),
        annotations=_pairs({**value.annotations, **source}),
        linux=pb.LinuxPod(
            cgroup_parent=parent.encode(), resources=resources(value.cgroup).SerializeToString()
        ),
    )


def container(value: RuntimeContainer) -> pb.Container:
    linux = pb.LinuxContainer(oom_score_adj=_number(value.cgroup.oom_score_adj))
    settings = resources(value.cgroup)
    if not (value.cgroup.huge_pages or value.hides_huge_pages):
        settings.huge_pages.add(page_size=b"2MB")
    linux.cgroups_path = value.cgroups_path.encode()
    settings.cpu.cpus = str(value.cpus).encode()
    settings.cpu.mems = str(value.mems).encode()
    settings.device_rules.add(allow=value.is_privileged, access=b"rwm")
    for node in value.devices:
        kind = b"b" if node.block else b"c"
        linux.devices.add(path=node.path.encode(), type=kind, major=node.major, minor=node.minor)
        settings.device_rules.add(
            allow=True,
            type=kind,
            major=_number(node.major),
            minor=_number(node.minor),
            access=b"rw",
        )
    linux.resources = settings.SerializeToString()
    message = pb.Container(
        id=value.id.encode(),
        pod_id=value.pod.id.encode(),
        name=value.name.encode(),
        state=State.RUNNING if value.started else State.CREATED,
        labels=_encoded(value.labels),
        linux=linux,
        created_at=value.created_at,
    )
    for key in dict.fromkeys(one.source for one in value.device_names):
        names = [one.name for one in value.device_names if one.source == key]
        if "/" in key:
            message.cdi_devices.extend(pb.CdiDevice(name=name.encode()) for name in names)
        else:
            message.env.append(f"{key}={','.join(names)}".encode())
    for claim in value.named_claims:
        name = "_".join(filter(None, (claim.uid, claim.request)))
        message.env.append(f"{CLAIM_VARIABLE}{name}={claim.cpus}".encode())
    for mount in value.mounts:
        source, destination = mount.source.encode(), mount.destination.encode()
        message.mounts.add(destination=destination, type=b"bind", source=source, options=[b"rw"])
    for path in value.read_only_paths:
        message.mounts.add(destination=path.encode(), type=b"bind", options=[b"ro"])
    return message


def resources(cgroup: Cgroup) -> pb.Resources:
    return pb.Resources(
        memory=pb.Memory(limit=_number(cgroup.memory_limit)),
        cpu=pb.Cpu(
            shares=_number(cgroup.shares),
            quota=_number(cgroup.quota),
            period=_number(cgroup.period),
        ),
        huge_pages=[
            pb.HugePageLimit(page_size=b"%dKB" % (size >> 10), limit=limit)
            for size, limit in cgroup.huge_pages.items()
        ],
    )


def _number(value: int | None) -> pb.Number | None:
    return None if value is None else pb.Number(value=value)


def _encoded(labels: Mapping[str, str]) -> list[bytes]:
    return [pair.SerializeToString() for pair in _pairs(labels)]


def _pairs(mapping: Mapping[str, str]) -> list[pb.Pair]:
    return [pb.Pair(key=key.encode(), value=value.encode()) for key, value in mapping.items()]
