"""The CPU policy's configuration: a TopologyAwarePolicy, or `cpuPolicy` in the agent's file.

Only what needs no machine is checked here.
"""

import re

from msgspec.structs import replace

from closeknit.formats.annotations.annotation_text import glob
from closeknit.formats.config import allowed_namespaces, cpu_classes, scheduling_classes
from closeknit.formats.config.config_sections import CPU_POLICY, KINDS, find_sections
from closeknit.formats.duration import read_seconds
from closeknit.formats.fields import Field, meant, shown
from closeknit.formats.quantity import parse_milli
from closeknit.model import wording
from closeknit.model.errors import InputError
from closeknit.model.idset import IdSet
from closeknit.model.policy import CpuChoice, Level, PolicySettings, Priority

KEYS = (
    "pinCPU",
    "pinMemory",
    "preferIsolatedCPUs",
    "preferSharedCPUs",
    "fullCoresOnly",
    "colocatePods",
    "colocateNamespaces",
    "reservedPoolNamespaces",
    allowed_namespaces.KEY,
    "availableResources",
    "reservedResources",
    "defaultCPUPriority",
    "unlimitedBurstable",
    *cpu_classes.KEYS,
    *scheduling_classes.KEYS,
    "controllableInterrupts",
    "agent",
    "log",
    "instrumentation",
    "control",
)
_INSTRUMENTATION_KEYS = (
    "httpEndpoint",
    "prometheusExport",
    "metricsExporter",
    "reportPeriod",
    "metrics",
    "tracingCollector",
    "samplingRatePerMillion",
    "logExporter",
    "logExportPeriod",
)
_OTLP = ("otlp-http", "otlp-grpc")
_CURE = f"Give a {KINDS[CPU_POLICY]}, or the agent's file with a cpuPolicy section"
_LIST_CURE = "Write a list of CPUs after the colon, such as cpuset:0-3,8"


def decode_policy(content: bytes, where: str) -> tuple[PolicySettings, list[str]]:
    """Return the settings and any warnings."""
    sections = find_sections(content, where, {CPU_POLICY: KEYS})
    if not sections:
        problem = "holds no configuration" if sections is None else f"has no {CPU_POLICY}"
        raise InputError(where, problem, _CURE)
    return read_spec(sections[CPU_POLICY])


def read_spec(field: Field) -> tuple[PolicySettings, list[str]]:
    """Read a resource's `spec` or the agent's `cpuPolicy`; return the settings and warnings."""
    field.allow_only(KEYS)
    field["agent"].allow_only(("nodeResourceTopology", "podResourceAPI"))
    field["agent"]["nodeResourceTopology"].flag()
    _check_log(field["log"])
    warnings = _unsupported(field)
    scheduling = scheduling_classes.read_classes(field)
    settings = PolicySettings(
        reserved=_reserved(_cpu_of(field["reservedResources"])),
        available=_available(_cpu_of(field["availableResources"])),
        pin_cpu=_on_unless_said(field["pinCPU"]),
        pin_memory=_on_unless_said(field["pinMemory"]),
        prefer_isolated=_on_unless_said(field["preferIsolatedCPUs"]),
        prefer_shared=field["preferSharedCPUs"].flag(),
        full_cores_only=field["fullCoresOnly"].flag(),
        colocate_pods=field["colocatePods"].flag(),
        colocate_namespaces=field["colocateNamespaces"].flag(),
        reserved_namespaces=tuple(map(glob, field["reservedPoolNamespaces"].elements())),
        default_priority=Priority(field["defaultCPUPriority"].choice([*Priority], Priority.NONE)),
        unlimited_burstable=Level(field["unlimitedBurstable"].choice([*Level], Level.PACKAGE)),
        scheduling_classes=scheduling,
        namespace_scheduling=scheduling_classes.read_by_namespace(field, scheduling),
        qos_scheduling=scheduling_classes.read_by_qos(field, scheduling),
        classes=cpu_classes.read_settings(field, warnings),
        pod_resource_api=field["agent"]["podResourceAPI"].flag(),
        http_endpoint=_endpoint(field["instrumentation"]["httpEndpoint"]),
    )
    allowed = allowed_namespaces.read_limits(field, settings, warnings)
    return replace(settings, allowed_namespaces=allowed), warnings


def _on_unless_said(field: Field) -> bool:
    return field.flag() or not field.given


def _texts(field: Field) -> tuple[str, ...]:
    return tuple(element.text() for element in field.elements())


def _cpu_of(resources: Field) -> Field:
    resources.refuse_slips("cpu")  # others, such as memory, are allowed and have no effect
    return resources["cpu"]


def _cpu_choice(field: Field) -> CpuChoice | None:
    prefix, colon, _ = field.text().strip().partition(":")
    if not colon:
        return None
    if prefix not in ("cpuset", "exclude-cpuset"):
        right = meant(prefix, ("cpuset", "exclude-cpuset")) or "cpuset or exclude-cpuset"
        raise field.error(f"cannot start with {shown(prefix)}", f"Write {right}")
    cpus = field.parsed(lambda text: IdSet.parse(text.partition(":")[2]), _LIST_CURE)
    if prefix == "cpuset" and not cpus:
        raise field.error("names no CPU", _LIST_CURE)
    return CpuChoice(cpus, excluded=prefix != "cpuset")


def _available(field: Field) -> CpuChoice | None:
    choice = _cpu_choice(field)
    if choice is None and field.text():
        cure = "Name the CPUs, as in cpuset:0-15 or exclude-cpuset:0-1"
        raise field.error(f"cannot be {shown(field.text())}", cure)
    return choice


def _reserved(field: Field) -> CpuChoice | int:
    cure = "Give an amount such as 750m, or CPUs such as cpuset:0-1"
    if not field.text():
        raise field.error("is missing", cure)
    if choice := _cpu_choice(field):
        return choice
    if (millicores := field.parsed(parse_milli, cure)) <= 0:
        raise field.error("must be more than 0", cure)
    return millicores


def _endpoint(field: Field) -> str | None:
    if not (text := field.text()):
        return None
    match = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]*):([0-9]{1,5})", text, re.ASCII)
    if not match or int(match[2]) > 65535:
        raise field.error(f"cannot be {shown(text)}", "Write HOST:PORT, or only a port as :8891")
    return text


def _check_log(log: Field) -> None:
    log.allow_only(("debug", "source", "klog"))
    _texts(log["debug"])
    log["source"].flag()
    log["klog"].entries()


def _unsupported(spec: Field) -> list[str]:
    """One warning for all that is switched on in vain."""
    found = _controls(spec["control"])
    interrupts = spec["controllableInterrupts"]
    if _texts(interrupts) not in ((), ("*",)):  # the API server fills in the star
        found.append("IRQ affinity (controllableInterrupts)")
    if exporters := _exporters(spec["instrumentation"]):
        found.append(f"OTLP export ({', '.join(exporters)})")
    if not found:
        return []
    verb = "is" if len(found) == 1 else "are"
    return [f"{spec.file}: {wording.listing(found)} {verb} not supported, and will have no effect."]


def _controls(control: Field) -> list[str]:
    control.allow_only(("rdt", "blockio", "cpu"))
    found = []
    for key, title, more in (
        ("rdt", "RDT", ("options", "partitions", "force")),
        ("blockio", "block I/O", ("classes", "force")),
    ):
        control[key].allow_only(("enable", "usePodQoSAsDefaultClass", *more))
        control[key]["usePodQoSAsDefaultClass"].flag()
        if control[key]["enable"].flag():
            found.append(f"{title} (control.{key})")
    control["cpu"].allow_only(("classes",))
    if control["cpu"]["classes"].entries():
        found.append("control.cpu.classes (use cpuClasses)")
    return found


def _exporters(field: Field) -> list[str]:
    field.allow_only(_INSTRUMENTATION_KEYS)
    field["prometheusExport"].flag()
    field["metrics"].allow_only(("enabled", "polled"))
    for globs in field["metrics"].entries().values():
        _texts(globs)
    for key in ("reportPeriod", "logExportPeriod"):
        if field[key].text():
            read_seconds(field[key])
    if field["samplingRatePerMillion"].given:
        field["samplingRatePerMillion"].integer(0, 1_000_000)
    otlp = field["metricsExporter"].choice(("prometheus", *_OTLP), "prometheus") in _OTLP
    on = ["metricsExporter"] if otlp else []
    on += [key for key in ("tracingCollector", "logExporter") if field[key].text()]
    return [f"instrumentation.{key}" for key in on]
