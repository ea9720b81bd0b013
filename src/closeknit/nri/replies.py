"""Encodes what the runtime is told: a new container's adjustment, and updates to the others."""

from closeknit.model.runtime import (
    IO_CLASSES,
    SCHEDULER_FLAGS,
    SCHEDULER_POLICIES,
    Adjustment,
    Pinning,
    SchedulingClass,
)
from closeknit.nri import wire
from closeknit.nri.api import Updates
from closeknit.nri.proto import nri_pb2 as pb

# Not rslave, for which NRI fails the container if the source is on a private mount.
_READ_ONLY = (b"bind", b"ro", b"rprivate")
_ID = pb.Update.CONTAINER_ID_FIELD_NUMBER


def _set_pinning(cpu: pb.Cpu, pinning: Pinning) -> None:
    cpu.cpus, cpu.mems = str(pinning.cpus or "").encode(), str(pinning.mems or "").encode()
    if pinning.shares is not None:
        cpu.shares.value = pinning.shares
    if pinning.quota is not None:
        cpu.quota.value = pinning.quota


def adjustment(wanted: Adjustment) -> pb.Adjustment:
    message = pb.Adjustment()
    _set_pinning(message.linux.resources.cpu, wanted.pinning)
    if mount := wanted.read_only_mount:
        message.mounts.add(
            destination=mount.destination.encode(),
            type=b"bind",
            source=mount.source.encode(errors="surrogateescape"),
            options=_READ_ONLY,
        )
    for name, value in wanted.env.items():
        message.env.add(key=name.encode(), value=value.encode())
    if wanted.rdt_class:
        message.linux.resources.rdt_class.value = wanted.rdt_class.encode()
    if wanted.block_io_class:
        message.linux.resources.blockio_class.value = wanted.block_io_class.encode()
    if wanted.scheduling:
        message.linux.MergeFrom(_scheduling(wanted.scheduling))
    return message


def updates(wanted: Updates, field: int, room: int, ignore_failure: bool) -> list[bytes]:
    """Encode as many updates as fit in `room` bytes, as entries of the repeated `field`.

    Protobuf messages can be joined as bytes. Thousands of containers share a few pinnings, so
    each pinning is encoded once, and put after each id.
    """
    tails: dict[Pinning, bytes] = {}
    entries = []
    for container_id, pinning in wanted.items():
        if (tail := tails.get(pinning)) is None:
            update = pb.Update(ignore_failure=ignore_failure)
            _set_pinning(update.linux.resources.cpu, pinning)
            tail = tails[pinning] = update.SerializeToString()
        entry = wire.field(field, wire.field(_ID, container_id.encode()) + tail)
        room -= len(entry)
        if room < 0:
            break
        entries.append(entry)
    return entries


def _scheduling(wanted: SchedulingClass) -> pb.LinuxAdjustment:
    scheduler = pb.Scheduler(
        policy=SCHEDULER_POLICIES.index(wanted.policy or "none"),
        nice=wanted.nice,
        priority=wanted.priority,
        flags=[SCHEDULER_FLAGS.index(flag) for flag in wanted.flags],
        runtime=wanted.runtime,
        deadline=wanted.deadline,
        period=wanted.period,
    )
    io = pb.IoPriority(
        io_class=IO_CLASSES.index(wanted.io_class or "none"), priority=wanted.io_priority
    )
    # Even an empty message would claim the setting, and conflict with a plugin that sets it.
    return pb.LinuxAdjustment(
        scheduler=scheduler if scheduler.ByteSize() else None,
        io_priority=io if io.ByteSize() else None,
    )
