"""The CPU policy's state file: a header line, then a line for each change.

    {"format":2}
    CRC {"type":"put", ...}     a container and its placement; it replaces any earlier one
    CRC {"type":"drop","id":...}

CRC is the CRC-32 of the JSON, as eight hexadecimal digits. Every format starts with such a header.
The stored types are not the model's, so that the model can change while old files keep opening.

Format 1 had sentences in place of reasons, and no preferences. Its lines are read under any
header, since new lines are added to an old file until it is rewritten.
"""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Annotated

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from closeknit.cpupolicy.container import (
    NO_PREFERENCES,
    UNKNOWN_AFFINITY,
    Container,
    CpuAllocation,
    DeviceHint,
    HintKind,
    Placement,
    Preferences,
    Resources,
    Sharing,
)
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.settings import Level, Priority
from closeknit.model.devices import DeviceType
from closeknit.model.idset import IdSet
from closeknit.model.machine import MemoryKind
from closeknit.model.pod import Qos
from closeknit.model.reason import Reason
from closeknit.model.runtime import Cgroup, NamedClaim
from closeknit.parse import versioned

NAME = "placements.journal"
FORMAT = 2
HEADER = b'{"format":%d}\n' % FORMAT

_Amount = Annotated[int, msgspec.Meta(ge=0)]


class _Resources(Struct, omit_defaults=True):
    cpu: _Amount = 0
    cpu_limit: _Amount = 0
    memory: _Amount = 0
    memory_limit: _Amount = 0
    huge_pages: dict[int, _Amount] = {}


class _Cgroup(Struct, omit_defaults=True):
    shares: int | None = None
    quota: int | None = None
    period: int | None = None
    memory_limit: int | None = None
    huge_pages: dict[int, int] = {}
    oom_score_adj: int | None = None


class _Preferences(Struct, omit_defaults=True):
    """The preferences that still matter once a container is placed. `plan` needs them."""

    shared_cpus: bool | None = None
    isolated_cpus: bool | None = None
    isolation_required: bool = False
    reserved_cpus: bool | None = None
    priority: Priority | None = None
    hide_hyperthreads: bool | None = None
    unlimited_burstable: Level | None = None
    preserve_cpus: bool = False
    preserve_memory: bool = False
    memory_kinds: frozenset[MemoryKind] | None = None
    cold_start_seconds: float = 0
    cpu_class: str | None = None
    strict_hints: bool = False
    pick_by_hints: bool = False
    balloon_type: str | None = None
    has_affinity: bool = False  # its rules stay with the pod, like the labels that they match


class _Reason(Struct, omit_defaults=True):
    code: str
    values: "dict[str, str | int | tuple[str, ...] | _Reason]" = {}


class _Hint(Struct, array_like=True):
    kind: HintKind
    source: str
    cpus: str
    device: str = ""  # format 1 ends before this
    type: DeviceType = DeviceType.OTHER


class _Put(Struct, tag="put", kw_only=True, omit_defaults=True):
    id: str
    name: str
    pod_id: str
    pod_name: str
    pod_uid: str
    namespace: str
    qos: Qos
    resources: _Resources
    cgroup: _Cgroup
    created_with: _Cgroup | None = None
    hints: tuple[_Hint, ...] = ()
    gpus: tuple[str, ...] = ()
    claims: tuple[tuple[str, str], ...] = ()  # the UID and request of each that it names
    is_privileged: bool = False
    is_static: bool = False
    is_own: bool = False
    pool: str
    sharing: Sharing
    millicores: _Amount = 0
    exclusive: str = ""
    idle: str = ""
    claimed: str = ""
    mems: str = ""
    cpu_class: str | None = None
    unconfined: bool = False
    group: str = ""
    preferences: _Preferences | None = None
    reasons: tuple[_Reason, ...] = ()
    warnings: tuple[_Reason, ...] = ()
    why: tuple[str, ...] = ()  # format 1
    unmet: tuple[str, ...] = ()  # format 1


class _Drop(Struct, tag="drop"):
    id: str


class Replay(Struct, frozen=True):
    records: dict[str, CpuAllocation]
    lines: int
    damaged: int  # lines that were skipped, a torn last one among them
    is_outdated: bool  # its header is of an earlier format


_encoder = msgspec.json.Encoder()
_decoder: msgspec.json.Decoder[_Put | _Drop] = msgspec.json.Decoder(_Put | _Drop)


def decode(content: bytes, where: str) -> dict[str, CpuAllocation]:
    """Return the records by container id. Raises only NewerFormatError."""
    return replay(content, where).records


def check_format(content: bytes, where: str) -> bool:
    """Say whether the header is sound; raise NewerFormatError if it is a newer closeknit's."""
    return versioned.check(content.partition(b"\n")[0], FORMAT, where)


def replay(content: bytes, where: str) -> Replay:
    lines = content.splitlines()
    # Each record has its own checksum, so they are worth reading even after a damaged header.
    if check_format(content, where):
        del lines[0]
    records: dict[str, CpuAllocation] = {}
    damaged = 0
    for line in filter(None, lines):
        try:
            if line[:9] != _checksum(line[9:]):
                raise ValueError
            if isinstance(change := _decoder.decode(line[9:]), _Put):
                records[change.id] = _placed(change)
            else:
                records.pop(change.id, None)
        except (ValueError, msgspec.DecodeError, RecursionError):
            damaged += 1
    return Replay(records, len(lines), damaged, not content.startswith(HEADER))


def encode_changes(changed: Iterable[CpuAllocation], removed: Iterable[str] = ()) -> bytes:
    """Removals come first, so that a torn write cannot leave their CPUs with two owners."""
    lines = []
    for change in (*map(_Drop, removed), *map(_stored, changed)):
        with suppress(UnicodeEncodeError):  # no runtime sends such text; it must not cost the rest
            text = _encoder.encode(change)
            lines.append(_checksum(text) + text + b"\n")
    return b"".join(lines)


def encode(records: Iterable[CpuAllocation]) -> bytes:
    return HEADER + encode_changes(records)


def _checksum(text: bytes) -> bytes:
    return b"%08x " % zlib.crc32(text)


def _stored(placed: CpuAllocation) -> _Put:
    container, placement = placed.container, placed.placement
    return _Put(
        id=container.id,
        name=container.name,
        pod_id=container.pod_id,
        pod_name=container.pod_name,
        pod_uid=container.pod_uid,
        namespace=container.namespace,
        qos=container.qos,
        resources=_Resources(**asdict(container.resources)),
        cgroup=_Cgroup(**asdict(container.cgroup)),
        created_with=_Cgroup(**asdict(first)) if (first := container.created_with) else None,
        hints=tuple(
            _Hint(h.kind, h.source, str(h.cpus), h.device, h.type) for h in container.hints
        ),
        gpus=container.gpus,
        claims=tuple([(one.uid, one.request) for one in container.named_claims]),
        is_privileged=container.is_privileged,
        is_static=container.is_static,
        is_own=container.is_own,
        pool=placement.pool,
        sharing=placement.sharing,
        millicores=placement.millicores,
        exclusive=str(placement.exclusive),
        idle=str(placement.idle),
        claimed=str(placement.claimed) if container.claims else "",
        mems=str(placement.mems),
        cpu_class=placement.cpu_class,
        unconfined=placement.unconfined,
        group=placement.group,
        preferences=_stored_preferences(container.preferences),
        reasons=tuple(map(_stored_reason, placement.why)),
        warnings=tuple(map(_stored_reason, placement.warnings)),
    )


_SAME_NAMES = _Preferences.__struct_fields__[:-1]  # as in the model; a test checks that
_read_same_names = attrgetter(*_SAME_NAMES)


def _stored_preferences(preferences: Preferences) -> _Preferences:
    if preferences is NO_PREFERENCES:
        return _Preferences()
    stored = _Preferences(*_read_same_names(preferences))
    stored.has_affinity = bool(preferences.affinity)
    return stored


def _preferences(put: _Put) -> Preferences:
    if put.preferences is None:  # format 1: the class that it has stands for the one it asked for
        return Preferences(cpu_class=put.cpu_class or "")
    same = dict(zip(_SAME_NAMES, _read_same_names(put.preferences), strict=True))
    return Preferences(**same, affinity=UNKNOWN_AFFINITY if put.preferences.has_affinity else ())


def _stored_reason(reason: Reason) -> _Reason:
    values = reason.values.items()
    return _Reason(
        reason.code.name, {k: _stored_reason(v) if isinstance(v, Reason) else v for k, v in values}
    )


def _reason(stored: _Reason) -> Reason:
    """A later release may have more codes. An unknown code must not cost the record."""
    code = Why.__members__.get(stored.code)
    if code is None or not code.fields <= stored.values.keys():
        return Why.RECORDED(text=f"{stored.code}.")
    values = stored.values.items()
    return code(**{k: _reason(v) if isinstance(v, _Reason) else v for k, v in values})


def _format_1_reason(sentence: str) -> Reason:
    """Recover the two kinds of warning that a resync acts on."""
    if (cause := sentence.removeprefix("It has to share all CPUs: ")) != sentence:
        return Why.UNPLACED(cause=cause.removesuffix("."))
    if (text := sentence.removeprefix("Its CPU class ")) != sentence:
        return Why.RECORDED_CLASS(text=text)
    return Why.RECORDED(text=sentence)


def _placed(put: _Put) -> CpuAllocation:
    container = Container(
        id=put.id,
        name=put.name,
        pod_id=put.pod_id,
        pod_name=put.pod_name,
        pod_uid=put.pod_uid,
        namespace=put.namespace,
        qos=put.qos,
        resources=Resources(**asdict(put.resources)),
        cgroup=Cgroup(**asdict(put.cgroup)),
        created_with=Cgroup(**asdict(put.created_with)) if put.created_with else None,
        hints=tuple(
            DeviceHint(h.kind, h.source, IdSet.parse(h.cpus), h.device, h.type) for h in put.hints
        ),
        gpus=put.gpus,
        named_claims=tuple(NamedClaim(*one) for one in put.claims),
        is_privileged=put.is_privileged,
        is_static=put.is_static,
        is_own=put.is_own,
        preferences=_preferences(put),
    )
    placement = Placement(
        pool=put.pool,
        sharing=put.sharing,
        millicores=put.millicores,
        exclusive=IdSet.parse(put.exclusive),
        idle=IdSet.parse(put.idle),
        claimed=IdSet.parse(put.claimed),
        mems=IdSet.parse(put.mems),
        cpu_class=put.cpu_class,
        unconfined=put.unconfined,
        group=put.group,
        why=(*map(_format_1_reason, put.why), *map(_reason, put.reasons)),
        warnings=(*map(_format_1_reason, put.unmet), *map(_reason, put.warnings)),
    )
    return CpuAllocation(container, placement)
