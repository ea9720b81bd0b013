"""The scheduling classes in the CPU policy's configuration, and who gets them by default."""

from collections.abc import Collection

from closeknit.formats.config.class_names import by_name, optional_integer, reference
from closeknit.formats.fields import Field, suggestion
from closeknit.model.pod import Qos
from closeknit.model.policy import IO_CLASSES, SCHEDULER_FLAGS, SCHEDULER_POLICIES, SchedulingClass

_CLASSES, _BY_NAMESPACE, _BY_QOS = KEYS = (
    "schedulingClasses",
    "namespaceSchedulingClasses",
    "podQoSSchedulingClasses",
)
_CLASS_KEYS = (
    "name",
    "policy",
    "priority",
    "flags",
    "nice",
    "runtime",
    "deadline",
    "period",
    "ioClass",
    "ioPriority",
)
_MAX_TIME = (1 << 63) - 1
_QOS = {qos.lower(): qos for qos in Qos}


def read_classes(spec: Field) -> dict[str, SchedulingClass]:
    return {name: _read(name, one) for name, one in by_name(spec[_CLASSES], _CLASS_KEYS).items()}


def read_by_namespace(spec: Field, defined: Collection[str]) -> dict[str, str]:
    entries = spec[_BY_NAMESPACE].entries()
    return {namespace: reference(name, defined, _CLASSES) for namespace, name in entries.items()}


def read_by_qos(spec: Field, defined: Collection[str]) -> dict[Qos, str]:
    found: dict[Qos, str] = {}
    for key, name in spec[_BY_QOS].entries().items():
        if (qos := _QOS.get(key.lower())) is None:
            raise name.error("is not a QoS class", suggestion(key, [*Qos]))
        if qos in found:
            raise name.error(f"is the second entry for {qos}", "Remove one")
        found[qos] = reference(name, defined, _CLASSES)
    return found


def _read(name: str, field: Field) -> SchedulingClass:
    return SchedulingClass(
        name=name,
        policy=_optional_choice(field["policy"], SCHEDULER_POLICIES),
        priority=optional_integer(field["priority"], 0, 99),
        flags=tuple(flag.choice(SCHEDULER_FLAGS, "") for flag in field["flags"].elements()),
        nice=optional_integer(field["nice"], -20, 19),
        runtime=optional_integer(field["runtime"], 0, _MAX_TIME),
        deadline=optional_integer(field["deadline"], 0, _MAX_TIME),
        period=optional_integer(field["period"], 0, _MAX_TIME),
        io_class=_optional_choice(field["ioClass"], IO_CLASSES),
        io_priority=optional_integer(field["ioPriority"], 0, 7),
    )


def _optional_choice(field: Field, known: Collection[str]) -> str | None:
    return field.choice(known, "") if field.text() else None
