"""Reads each container's preferences from its pod's `resource-policy.nri.io` annotations."""

import re
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from functools import lru_cache
from itertools import islice
from typing import Any

from closeknit.cpupolicy import affinity_rules
from closeknit.cpupolicy.container import (
    NO_PREFERENCES,
    AffinityRule,
    HintKind,
    IrqRequest,
    PathRule,
    Preferences,
)
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.settings import Level, Priority
from closeknit.cpupolicy.stated_resources import stated_by_container
from closeknit.model import wording
from closeknit.model.errors import InputError
from closeknit.model.machine import MemoryKind
from closeknit.model.reason import Reason
from closeknit.model.runtime import (
    DOMAIN,
    MAX_NEAR_KEYS,
    MAX_POLICY_KEYS,
    NEAR_DOMAIN,
    STATED_RESOURCES,
)
from closeknit.parse.annotation_text import YamlReader, few, glob, short
from closeknit.parse.fields import Field, meant, shown, suggestion
from closeknit.parse.quantity import BOOLEANS, read_seconds
from closeknit.parse.schema import MAX_NAME_LENGTH

MAX_POLICY_TEXT = 32 << 10  # all of a pod's values together
MAX_YAML_BYTES = 4 << 10
MAX_PATHS = 32
MAX_GLOB_TEXT = 512  # of one annotation
MAX_IRQS = 64  # entries in one list
MAX_UNKNOWN = 8  # misspelt keys that get a warning
MAX_COLD_START = 3600

_MAX_PROBLEM = 980  # characters, since a problem quotes the annotation
_MAX_KEY = 317  # Kubernetes' own limit
_TOO_MANY = Preferences(
    ignored=(Why.ANNOTATIONS_TOO_LARGE(domain=DOMAIN, keys=MAX_POLICY_KEYS, size=MAX_POLICY_TEXT),)
)
_SUFFIX = f".{DOMAIN}"
_NEAR_DOMAIN = re.compile(NEAR_DOMAIN)
# Earlier manuals of the NRI policy, and its forerunner, had these domains.
_OLD_DOMAINS = ("resource-manager.nri.io", "cri-resource-manager.intel.com")
_AFFINITY = {f"{DOMAIN}/affinity": False, f"{DOMAIN}/anti-affinity": True}
_TYPES = (MemoryKind.DRAM, MemoryKind.PMEM, MemoryKind.HBM)
_MEMORY_WORDS = {kind.value: {kind} for kind in _TYPES} | {"mixed": set(_TYPES)}
_HINT_WORDS = {kind.value: {kind} for kind in HintKind} | {"all": set(HintKind), "none": set()}
_UNSUPPORTED = {"test.topologyhints": "made-up hints are"}
_PREFER_ISOLATED, _REQUIRE_ISOLATED = "prefer-isolated-cpus", "require-isolated-cpus"


class _Scope(IntEnum):
    BARE = 0
    POD = 1
    CONTAINER = 2


def read_preferences(annotations: Mapping[str, str], container: str) -> Preferences:
    """Return one container's preferences. A mistake goes into `ignored` or `errors`."""
    if not annotations:
        return NO_PREFERENCES
    ours = [key for key in annotations if DOMAIN in key]
    misplaced = _wrong_domains(annotations, container)
    if not (ours or misplaced) and STATED_RESOURCES not in annotations:
        return NO_PREFERENCES
    if len(ours) > MAX_POLICY_KEYS or sum(len(annotations[key]) for key in ours) > MAX_POLICY_TEXT:
        return _TOO_MANY
    effective, ignored = _effective(tuple(ours), container)
    ignored = [*ignored, *misplaced][:MAX_UNKNOWN]
    errors: list[Reason] = []
    values: dict[str, Any] = {}
    # Two annotations set isolation. The narrower scope comes later, and on a tie the requirement.
    for name in sorted(effective, key=lambda name: (effective[name][0], name)):
        scope, key = effective[name]
        if name in _UNSUPPORTED:
            ignored.append(_ignored(f"{key} is ignored: {_UNSUPPORTED[name]} not supported."))
            continue
        preference, read = _READERS[name]
        try:
            values[preference] = read(Field(annotations[key], key))
        except InputError as error:
            if name in ("cold-start", "irq-affinity"):
                errors.append(_refusing(error))
            else:
                ignored.append(_ignoring(error))
            continue
        if preference == "isolated_cpus":
            values["isolation_required"] = values[preference] and name == _REQUIRE_ISOLATED
        elif preference == "cpu_class":
            values["cpu_class_names_container"] = scope is _Scope.CONTAINER
        elif preference == "irqs":
            values["irqs_name_container"] = scope is _Scope.CONTAINER
    rules = _affinity(annotations, container, errors)
    ignored += _check_stated_resources(annotations)
    return Preferences(**values, affinity=rules, ignored=tuple(ignored), errors=tuple(errors))


def _effective(
    keys: tuple[str, ...], container: str
) -> tuple[dict[str, tuple[_Scope, str]], list[Reason]]:
    """Return the narrowest key of each annotation, and warnings about keys that mean nothing."""
    named, unknown = _sort_keys(keys)
    scopes = {"": _Scope.BARE, "/pod": _Scope.POD, f"/container.{container}": _Scope.CONTAINER}
    effective = {
        name: (scope, key)
        for ending, scope in scopes.items()
        for name, key in named.get(ending, {}).items()
    }
    wrong = sorted(key for ending in scopes for key in unknown.get(ending, ()))
    return effective, [_unknown(key) for key in wrong[:MAX_UNKNOWN]]


@lru_cache(maxsize=8)  # each container of the pod asks again
def _sort_keys(keys: tuple[str, ...]) -> tuple[dict[str, dict[str, str]], dict[str, list[str]]]:
    """Group keys by their scope suffix. Return the known keys by name, and a few unknown keys."""
    named: dict[str, dict[str, str]] = {}
    unknown: dict[str, list[str]] = {}
    for key in sorted(keys):
        name, suffix, ending = key.partition(_SUFFIX)
        for_one = ending.startswith("/container.")
        if suffix and name in _NAMES and (for_one or ending in ("", "/pod")):
            named.setdefault(ending, {})[name] = key
        elif key not in _AFFINITY and f".{key.partition('/')[0]}".endswith(_SUFFIX):
            unknown.setdefault(ending if for_one else "", []).append(key[:_MAX_KEY])
    return named, {ending: wrong[:MAX_UNKNOWN] for ending, wrong in unknown.items()}


@lru_cache(maxsize=8 * MAX_UNKNOWN)
def _unknown(key: str) -> Reason:
    prefix, _, rest = key.partition("/")
    name = rest.partition("/")[0] if prefix == DOMAIN else prefix.removesuffix(_SUFFIX)
    if right := meant(name, ("affinity", "anti-affinity")):
        fix = f" Write {DOMAIN}/{right}."
    elif name in _NAMES and prefix != DOMAIN:
        fix = " End it with /pod or /container.NAME."
    else:
        fix = f" Write {right}{_SUFFIX}." if (right := meant(name, _NAMES)) else ""
    return _ignored(f"{key} is ignored: it is not a known annotation.{fix}")


def _wrong_domains(keys: Iterable[str], container: str) -> list[Reason]:
    near = islice(filter(_NEAR_DOMAIN.search, keys), MAX_POLICY_KEYS)
    foreign = sorted(key for key in near if not f".{key.partition('/')[0]}".endswith(_SUFFIX))
    own = [key for key in foreign if key.partition("/container.")[2] in ("", container)]
    return [reason for key in own[:MAX_NEAR_KEYS] if (reason := _wrong_domain(key[:_MAX_KEY]))]


@lru_cache(maxsize=8 * MAX_NEAR_KEYS)
def _wrong_domain(key: str) -> Reason | None:
    """Warn of a key whose domain is misspelt or outdated. Other NRI plugins' keys get nothing."""
    prefix, slash, rest = key.partition("/")
    if name := next((name for name in _NAMES if prefix.startswith(f"{name}.")), None):
        fix = f"Write {name}{_SUFFIX}{slash}{rest}"
    elif f"{DOMAIN}/{rest}" in _AFFINITY:
        fix = f"Write {DOMAIN}/{rest}"
    elif meant(".".join(prefix.split(".")[-3:]), (DOMAIN, *_OLD_DOMAINS)):
        fix = f"Use {DOMAIN}"
    else:
        return None
    return _ignored(f"{key} is ignored: its domain is wrong. {fix}.")


def _ignored(problem: str) -> Reason:
    return Why.ANNOTATION_IGNORED(problem=wording.printable(problem)[:_MAX_PROBLEM])


def _ignoring(error: InputError) -> Reason:
    return _ignored(f"{error} It is ignored.")


def _refusing(error: InputError) -> Reason:
    return Why.BAD_ANNOTATION(problem=wording.printable(str(error))[:_MAX_PROBLEM].rstrip("."))


def _affinity(
    annotations: Mapping[str, str], container: str, errors: list[Reason]
) -> tuple[AffinityRule, ...]:
    rules: tuple[AffinityRule, ...] = ()
    for key, anti in _AFFINITY.items():
        if key in annotations:
            try:
                rules += affinity_rules.read_rules(Field(annotations[key], key), container, anti)
            except InputError as error:
                errors.append(_refusing(error))
    return rules


def _check_stated_resources(annotations: Mapping[str, str]) -> list[Reason]:
    try:
        stated_by_container(annotations)
    except InputError as error:
        return [_ignoring(error)]
    return []


# The values of the preferences.


def _boolean(field: Field) -> bool:
    if (value := BOOLEANS.get(field.text())) is None:
        raise field.error(f"cannot be {shown(field.text())}", "Write true or false")
    return value


def _exactly_true(field: Field) -> bool:
    return field.choice(("true", "false"), "") == "true"


def _word(field: Field, known: list[str]) -> str:
    return Field(short(field).lower(), field.where).choice(known, "")


def _priority(field: Field) -> Priority | None:
    word = _word(field, [*Priority, "default"])
    return None if word == "default" else Priority(word)


def _level(field: Field) -> Level:
    return Level(_word(field, [*Level]))


def _union(field: Field, meanings: Mapping[str, set[Any]]) -> frozenset[Any]:
    words = short(field).lower().split(",")
    for word in words:
        if word not in meanings:
            fix = "Remove the spaces" if word.strip() in meanings else suggestion(word, meanings)
            raise field.error(f"cannot hold {shown(word)}", fix)
    return frozenset(member for word in words for member in meanings[word])


def _memory_kinds(field: Field) -> frozenset[MemoryKind]:
    return _union(field, _MEMORY_WORDS)


def _hint_kinds(field: Field) -> frozenset[HintKind]:
    if (switch := BOOLEANS.get(field.text())) is not None:
        return frozenset(HintKind if switch else ())
    return _union(field, _HINT_WORDS)


def _class_name(field: Field) -> str:
    """The policy checks that the class exists. A truncated name is too long to match a class."""
    return wording.printable(field.text()[: MAX_NAME_LENGTH + 1])


def _cold_start(document: Field) -> float:
    document.allow_only(("duration",))
    seconds = read_seconds(document["duration"]) if document["duration"].given else 0
    if not 0 <= seconds <= MAX_COLD_START:
        raise document["duration"].error("is out of range", "Give 0 to 1h")
    return seconds


def _path_rule(document: Field) -> PathRule:
    document.allow_only(("type", "paths"))
    globs = document["type"].choice(("prefix", "glob"), "prefix") == "glob"
    paths = tuple(map(glob if globs else short, few(document["paths"], MAX_PATHS, "paths")))
    if globs and sum(map(len, paths)) > MAX_GLOB_TEXT:  # each character is tried all along a path
        problem = f"has more than {MAX_GLOB_TEXT} characters of globs"
        raise document["paths"].error(problem, "Use fewer or shorter ones")
    return PathRule(globs, paths)


def irq_entries(listed: Field) -> tuple[str, ...]:
    """Read numbers and globs. As in a description, several spaces count as one."""
    entries = few(listed, MAX_IRQS, "interrupts")
    for entry in entries:
        if not glob(entry).strip():
            raise entry.error("is empty", 'Give a number, or a glob such as "*eth0*"')
    return tuple(" ".join(glob(entry).split()) for entry in entries)


def _irq_request(document: Field) -> IrqRequest | None:
    document.allow_only(("claim", "mask", "mode"))
    mode = document["mode"].choice(("mask-first", "claim-first"), "mask-first")
    claim, mask = irq_entries(document["claim"]), irq_entries(document["mask"])
    return IrqRequest(claim, mask, mode == "claim-first") if claim or mask else None


_read_paths = YamlReader(_path_rule, MAX_YAML_BYTES)
# An annotation's name -> the field of Preferences that it sets, and its reader.
_READERS: dict[str, tuple[str, Callable[[Field], object]]] = {
    "prefer-shared-cpus": ("shared_cpus", _boolean),
    _PREFER_ISOLATED: ("isolated_cpus", _boolean),
    _REQUIRE_ISOLATED: ("isolated_cpus", _boolean),
    "prefer-reserved-cpus": ("reserved_cpus", _boolean),
    "prefer-cpu-priority": ("priority", _priority),
    "hide-hyperthreads": ("hide_hyperthreads", _boolean),
    "unlimited-burstable": ("unlimited_burstable", _level),
    "cpu.preserve": ("preserve_cpus", _exactly_true),
    "memory.preserve": ("preserve_memory", _exactly_true),
    "memory-type": ("memory_kinds", _memory_kinds),
    "cold-start": ("cold_start_seconds", YamlReader(_cold_start, MAX_YAML_BYTES)),
    "cpu-class": ("cpu_class", _class_name),
    "scheduling-class": ("scheduling_class", _class_name),
    "rdtclass": ("rdt_class", _class_name),
    "blockioclass": ("block_io_class", _class_name),
    "balloon.balloons": ("balloon_type", _class_name),
    "irq-affinity": ("irqs", YamlReader(_irq_request, MAX_YAML_BYTES)),
    "topologyhints": ("hint_kinds", _hint_kinds),
    "allow.topologyhints": ("allowed_hint_paths", _read_paths),
    "deny.topologyhints": ("denied_hint_paths", _read_paths),
    "strict.topologyhints": ("strict_hints", _boolean),
    "pick-resources-by-hints": ("pick_by_hints", _boolean),
}
_NAMES = dict.fromkeys((*_READERS, *_UNSUPPORTED))
