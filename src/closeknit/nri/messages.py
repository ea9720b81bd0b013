"""Converts NRI's messages to model values. A malformed field counts as left out.

Repeated fields are sliced first, since protobuf ends a loop over one by formatting an error.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice, product
from typing import Any

from google.protobuf.message import DecodeError
from msgspec import Struct
from msgspec.structs import replace

from closeknit.model.idset import EMPTY, IdSet
from closeknit.model.pci import NVIDIA_CDI_KIND
from closeknit.model.pod import CONFIG_SOURCE, STATIC_SOURCES, Qos
from closeknit.model.runtime import (
    CLAIM_VARIABLE,
    DOMAIN,
    MAX_NEAR_KEYS,
    MAX_POLICY_KEYS,
    NEAR_DOMAIN,
    OWN_LABEL,
    STATED_RESOURCES,
    BindMount,
    Cgroup,
    DeviceName,
    DeviceNode,
    NamedClaim,
    RuntimeContainer,
    RuntimePod,
)
from closeknit.nri import wire
from closeknit.nri.api import State
from closeknit.nri.proto import nri_pb2 as pb

MAX_LABELS = 256  # Kubernetes sets no limit, and each container keeps its pod's
MAX_DEVICE_NAMES = 256

_LONGEST_COMMON = 512
_LONGEST_CPUS = 4096
_DOMAIN, _STATED_RESOURCES = DOMAIN.encode(), STATED_RESOURCES.encode()
_NEAR_DOMAIN = re.compile(NEAR_DOMAIN.encode())
_CONFIG_SOURCE = CONFIG_SOURCE.encode()
_OWN_NAME = OWN_LABEL[1].encode()
_NO_LABELS: Mapping[str, str] = {}
_ANY = -1  # as a device's number in a rule
# cgroupfs has kubepods/burstable/podUID, systemd kubepods-burstable-podUID.slice.
_QOS_LEVEL = re.compile(rb"(burstable|besteffort)[/-]pod")
_PAGE_SIZE = re.compile(rb"([1-9][0-9]{0,8})([KMGT]?)i?B")
# NVIDIA's and AMD's runtimes, the SR-IOV plugin, and KubeVirt. No other variable is looked at.
_NVIDIA_VARIABLE = b"NVIDIA_VISIBLE_DEVICES"
_DEVICE_VARIABLES = (
    _NVIDIA_VARIABLE + b"=",
    b"AMD_VISIBLE_DEVICES=",
    b"PCIDEVICE_",
    b"PCI_RESOURCE_",
)
_VARIABLES = (*_DEVICE_VARIABLES, CLAIM_VARIABLE.encode())
_CLAIM = re.compile(CLAIM_VARIABLE.encode() + rb"([0-9A-Za-z-]{1,64})(?:_([0-9a-z-]{1,63}))?=(.*)")
_DEVICE_NAME = re.compile(
    rb"(GPU|MIG)-[0-9A-Za-z/-]{1,80}|([0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]"
)
_NVIDIA_INDEX = re.compile(rb"[0-9]{1,3}(:[0-9]{1,2})?")
_CDI_NAME = re.compile(rb"([\w.-]{1,128}/[\w.-]{1,64})=(?!all$)[\w.:-]{1,128}")
_STARTED = (State.RUNNING, State.PAUSED)
_ALIVE = (State.CREATED, *_STARTED)
# Every container has these mounts. None is a volume, and none can hold huge pages.
_RUNTIME_MOUNTS = frozenset(
    b"/proc /dev /dev/pts /dev/mqueue /dev/termination-log /sys /sys/fs/cgroup"
    b" /etc/hosts /etc/hostname /etc/resolv.conf"
    b" /var/run/secrets/kubernetes.io/serviceaccount".split()
)
_PODS = wire.key_of(pb.SynchronizeRequest.PODS_FIELD_NUMBER)
_CONTAINERS = wire.key_of(pb.SynchronizeRequest.CONTAINERS_FIELD_NUMBER)
_MORE = wire.key_of(pb.SynchronizeRequest.MORE_FIELD_NUMBER, is_varint=True)


class SynchronizeBuffer:
    """Collects the live containers of a Synchronize call, which may come in several pieces."""

    def __init__(self) -> None:
        self._pods: dict[str, RuntimePod] = {}
        self._containers: list[RuntimeContainer] = []
        self._has_more = False

    def add(self, fields: Iterable[wire.Field]) -> None:
        # One at a time, since all pods and containers decoded together take megabytes.
        for key, content in fields:
            if key == _CONTAINERS:
                message = pb.Container.FromString(bytes(content))
                if message.state in _ALIVE:
                    # The container holds CPUs even if its pod is listed later, or never.
                    its_pod = self._pods.get(text(message.pod_id)) or implied_pod(message)
                    self._containers.append(container(message, its_pod))
            elif key == _PODS:
                listed = pod(pb.Pod.FromString(bytes(content)))
                self._pods[listed.id] = listed
            elif key == _MORE:
                self._has_more = wire.number_in(content) != 0

    def end_piece(self) -> bool:
        """Return whether more pieces are to come."""
        has_more, self._has_more = self._has_more, False
        return has_more

    @property
    def sandboxes(self) -> frozenset[str]:
        return frozenset(self._pods)

    def take(self) -> list[RuntimeContainer]:
        pods, self._pods = self._pods, {}
        found, self._containers = self._containers, []
        for position, one in enumerate(found):
            if (its_pod := pods.get(one.pod.id, one.pod)) is not one.pod:
                found[position] = replace(one, pod=its_pod)
        return found


def text(raw: bytes) -> str:
    return raw.decode("utf-8", "replace")


_remembered = lru_cache(maxsize=256)(text)


def _common(raw: bytes) -> str:
    """Decode text that many containers share, so that it is held in memory only once."""
    return _remembered(raw) if len(raw) <= _LONGEST_COMMON else text(raw)


class _Settings(Struct, frozen=True):
    """All that a Resources message tells."""

    cgroup: Cgroup
    cpus: IdSet
    mems: IdSet
    is_privileged: bool
    hides_huge_pages: bool


def _settings(raw: bytes, oom_score_adj: int | None = None) -> _Settings:
    """Replicas have equal settings, which are then decoded and held in memory only once."""
    decode = _remembered_settings if len(raw) <= _LONGEST_COMMON else _decode_settings
    return decode(raw, oom_score_adj)


def _decode_settings(raw: bytes, oom_score_adj: int | None) -> _Settings:
    resources = pb.Resources.FromString(raw)
    return _Settings(
        cgroup(resources, oom_score_adj),
        ids(resources.cpu.cpus),
        ids(resources.cpu.mems),
        is_privileged=any(map(_allows_every_device, resources.device_rules[:])),
        hides_huge_pages=not resources.huge_pages,  # the kubelet lists every size, if only with 0
    )


_remembered_settings = lru_cache(maxsize=256)(_decode_settings)


def pod(message: pb.Pod) -> RuntimePod:
    linux = message.linux
    cgroup_parent = linux.cgroup_parent
    annotations, source = _annotations(message.annotations[:])
    labels = _Labels(pairs := message.labels[:])
    return RuntimePod(
        id=text(message.id),
        name=text(message.name),
        uid=text(message.uid),
        namespace=_common(message.namespace),
        qos=_qos(cgroup_parent),
        cgroup_parent=text(cgroup_parent),
        labels=labels,
        annotations=annotations,
        cgroup=_settings(linux.resources).cgroup,
        is_static=source in STATIC_SOURCES,
        is_own=_OWN_NAME in b"".join(pairs) and OWN_LABEL in labels.items(),
    )


def implied_pod(message: pb.Container) -> RuntimePod:
    """Build a pod from its container's labels and cgroup, for when the runtime lists no pod."""
    labels = _Labels(message.labels[:])
    return RuntimePod(
        id=text(message.pod_id),
        name=labels.get("io.kubernetes.pod.name", text(message.pod_id)),
        uid=labels.get("io.kubernetes.pod.uid", ""),
        namespace=labels.get("io.kubernetes.pod.namespace", ""),
        qos=_qos(message.linux.cgroups_path),
    )


def container(message: pb.Container, its_pod: RuntimePod) -> RuntimeContainer:
    linux = message.linux
    oom_score_adj = linux.oom_score_adj.value if linux.HasField("oom_score_adj") else None
    settings = _settings(linux.resources, oom_score_adj)
    mounts, read_only_paths = _bind_mounts(message.mounts[:])
    plain = RuntimeContainer(
        id=text(message.id),
        name=text(message.name),
        pod=its_pod,
        started=message.state in _STARTED,
        is_privileged=settings.is_privileged,
        created_at=message.created_at,
        labels=_Labels(message.labels[:]),
        cgroup=settings.cgroup,
        hides_huge_pages=settings.hides_huge_pages,
        cgroups_path=text(linux.cgroups_path),
        cpus=settings.cpus,
        mems=settings.mems,
        mounts=mounts,
        read_only_paths=read_only_paths,
    )
    variables = [one for one in message.env[:] if one.startswith(_VARIABLES)]
    if not (variables or message.cdi_devices or linux.devices):
        return plain
    return replace(
        plain,
        devices=_writable_devices(linux),
        device_names=tuple(islice(_device_names(message, variables), MAX_DEVICE_NAMES)),
        named_claims=_named_claims(variables),
    )


def cgroup(resources: pb.Resources, oom_score_adj: int | None = None) -> Cgroup:
    cpu, memory = resources.cpu, resources.memory
    return Cgroup(
        shares=cpu.shares.value if cpu.HasField("shares") else None,
        quota=cpu.quota.value if cpu.HasField("quota") else None,
        period=cpu.period.value if cpu.HasField("period") else None,
        memory_limit=memory.limit.value if memory.HasField("limit") else None,
        huge_pages={
            size: pages.limit
            for pages in resources.huge_pages[:]
            if pages.limit and (size := _page_size(pages.page_size))
        },
        oom_score_adj=oom_score_adj,
    )


def ids(raw: bytes) -> IdSet:
    try:
        return IdSet.parse(text(raw))
    except ValueError:
        return EMPTY


class _Labels(Mapping[str, str]):
    """They stay encoded until a rule asks for one, which on most nodes never happens."""

    __slots__ = ("_decoded", "_pairs")

    def __init__(self, pairs: list[bytes]) -> None:
        # All or none, since their order changes from one message to the next.
        self._pairs = pairs if len(pairs) <= MAX_LABELS else []
        self._decoded = _NO_LABELS

    def _all(self) -> Mapping[str, str]:
        if encoded := self._pairs:
            with suppress(DecodeError):
                pairs = map(pb.Pair.FromString, encoded)
                self._decoded = {_common(pair.key): text(pair.value) for pair in pairs}
            self._pairs = []
        return self._decoded

    def __getitem__(self, key: str) -> str:
        return self._all()[key]

    def get(self, key: str, default: Any = None) -> Any:  # Mapping's would raise and catch
        return self._all().get(key, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())


def _annotations(pairs: Iterable[pb.Pair]) -> tuple[dict[str, str], str]:
    """Return the policy's annotations, and where the kubelet has the pod from.

    Of too many, keep just enough to exceed the limit. A key that may be misspelt is kept for a
    warning, which does not need its value.
    """
    kept: dict[str, str] = {}
    near: dict[str, str] = {}
    source = ""
    for pair in pairs:
        if (key := pair.key) == _CONFIG_SOURCE:
            source = text(pair.value)
        elif len(key) <= _LONGEST_COMMON and _is_unrelated(key):
            continue
        elif (_DOMAIN in key and len(kept) <= MAX_POLICY_KEYS + 1) or key == _STATED_RESOURCES:
            kept[_common(key)] = text(pair.value)
        elif _DOMAIN not in key and len(near) < MAX_NEAR_KEYS and _NEAR_DOMAIN.search(key):
            near[_common(key)] = ""
    return near | kept, source


@lru_cache(maxsize=256)  # most pods have the same few keys
def _is_unrelated(key: bytes) -> bool:
    return not (_DOMAIN in key or key == _STATED_RESOURCES or _NEAR_DOMAIN.search(key))


def _qos(cgroup_path: bytes) -> Qos:
    if not (level := _QOS_LEVEL.search(cgroup_path)):
        return Qos.GUARANTEED
    return Qos.BURSTABLE if level[1] == b"burstable" else Qos.BEST_EFFORT


def _page_size(name: bytes) -> int:
    """The cgroup's 2MB is 2 MiB."""
    match = _PAGE_SIZE.fullmatch(name)
    return int(match[1]) << 10 * (b"", b"K", b"M", b"G", b"T").index(match[2]) if match else 0


def _bind_mounts(mounts: Iterable[pb.Mount]) -> tuple[tuple[BindMount, ...], tuple[str, ...]]:
    """Return the writable bind mounts, and the destinations of the read-only ones."""
    writable, read_only = [], []
    for mount in mounts:
        if (destination := mount.destination) in _RUNTIME_MOUNTS:
            continue
        if destination == b"/dev/shm" and b"/sandboxes/" in mount.source:  # containerd's own
            continue
        options = mount.options[:]
        if not (b"rbind" in options or b"bind" in options or mount.type == b"bind"):
            continue
        if b"ro" in options or b"rro" in options:
            read_only.append(_common(destination))
        else:
            writable.append(BindMount(text(mount.source), _common(destination)))
    return tuple(writable), tuple(read_only)


def _named_claims(variables: Iterable[bytes]) -> tuple[NamedClaim, ...]:
    """The last variables count, since those from CDI follow the pod's own."""
    matches = filter(None, map(_CLAIM.fullmatch, variables))
    last = {(one[1], one[2] or b""): one[3] for one in matches}
    return tuple(
        NamedClaim(text(uid), text(request), ids(cpus) if len(cpus) <= _LONGEST_CPUS else EMPTY)
        for (uid, request), cpus in list(last.items())[-MAX_DEVICE_NAMES:]
    )


def _device_names(message: pb.Container, variables: Iterable[bytes]) -> Iterator[DeviceName]:
    """Keep only values that look like a device's name. Skip `all`: every CUDA image sets it."""
    entries = [one for one in variables if one.startswith(_DEVICE_VARIABLES)]
    names = [(b"", one.name) for one in message.cdi_devices]
    for variable, value in dict(one.partition(b"=")[::2] for one in entries).items():
        names += ((variable, one.strip()) for one in value.split(b",")[:MAX_DEVICE_NAMES])
    for variable, name in names:
        source = text(variable[:_LONGEST_COMMON])
        if cdi := _CDI_NAME.fullmatch(name):
            yield DeviceName(source or text(cdi[1]), text(name))
        elif _DEVICE_NAME.fullmatch(name):
            yield DeviceName(source, text(name))
        elif variable == _NVIDIA_VARIABLE and _NVIDIA_INDEX.fullmatch(name):
            yield DeviceName(source, f"{NVIDIA_CDI_KIND}={text(name)}")


def _allows_every_device(rule: pb.DeviceRule) -> bool:
    """NRI does not say that a container is privileged, but no other container has this rule."""
    is_any = not rule.HasField("major") or rule.major.value == _ANY
    return rule.allow and is_any and rule.type in (b"", b"a") and b"w" in rule.access


def _writable_devices(linux: pb.LinuxContainer) -> tuple[DeviceNode, ...]:
    """Of the rules that cover a device, the last one decides."""
    rules: dict[tuple[bytes, int, int], tuple[int, bool]] = {}
    for position, rule in enumerate(pb.Resources.FromString(linux.resources).device_rules):
        major = rule.major.value if rule.HasField("major") else _ANY
        minor = rule.minor.value if rule.HasField("minor") else _ANY
        # A privileged container may write to everything, which says nothing of what it will use.
        if b"w" in rule.access and not (rule.allow and major < 0):
            rules[rule.type or b"a", major, minor] = position, rule.allow
    found = []
    for device in linux.devices:
        covers = product((device.type, b"a"), (device.major, _ANY), (device.minor, _ANY))
        _, allowed = max((rules[key] for key in covers if key in rules), default=(0, False))
        if allowed:
            block = device.type == b"b"
            found.append(DeviceNode(text(device.path), block, device.major, device.minor))
    return tuple(found)
