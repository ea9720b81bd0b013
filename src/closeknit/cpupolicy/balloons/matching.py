"""Decides a container's balloon type, and its group within the type."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

from closeknit.cpupolicy import permissions
from closeknit.cpupolicy.container import Container
from closeknit.cpupolicy.expressions import holds, joined_values
from closeknit.cpupolicy.layout import CpuLayout
from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.settings import (
    DEFAULT_TYPE,
    RESERVED_TYPE,
    BalloonSettings,
    BalloonType,
    Expression,
    covers,
)
from closeknit.model import wording
from closeknit.model.reason import Reason

_MOST_NAMED = 12


class Match(NamedTuple):
    type: str | None  # None for a container that is left alone
    why: Reason
    ignored: Reason | None = None  # why its annotation has no effect


def match(layout: CpuLayout, balloons: BalloonSettings, container: Container) -> Match:
    if permissions.is_preserved(layout, container):
        return Match(None, Why.PRESERVED())
    if balloons.preserve and _first_true(balloons.preserve, container):
        return Match(None, Why.PRESERVED_BY_RULE())
    ruled = _by_rules(layout, balloons, container)
    if (name := container.preferences.balloon_type) in (None, ruled.type):
        return ruled
    if (named := next((one for one in balloons.types if one.name == name), None)) is None:
        known = wording.listing(one.name for one in balloons.types[:_MOST_NAMED])
        return ruled._replace(ignored=Why.UNKNOWN_TYPE(name=name or "", known=known))
    if key := _denying_key(layout, balloons, named, container.namespace):
        return ruled._replace(ignored=permissions.not_listed(key, container.namespace))
    return Match(name, Why.TYPE_NAMED(type=named.name))


def _by_rules(layout: CpuLayout, balloons: BalloonSettings, container: Container) -> Match:
    namespace = container.namespace
    # Upstream's plugin runs in kube-system. Ours must not use up a balloon that is meant for work.
    if container.is_own and permissions.may_use_reserved(layout, namespace):
        return Match(RESERVED_TYPE, Why.TYPE_OF_OWN())
    for one in balloons.types:
        if one.namespaces and covers(one.namespaces, namespace):
            return Match(one.name, Why.TYPE_BY_NAMESPACE(type=one.name, namespace=namespace))
        if one.expressions and (true := _first_true(one.expressions, container)):
            keys = true.keys or ("any container",)
            return Match(one.name, Why.TYPE_BY_EXPRESSION(type=one.name, keys=keys))
    return Match(DEFAULT_TYPE, Why.TYPE_DEFAULT())


def _first_true(expressions: Iterable[Expression], container: Container) -> Expression | None:
    for one in expressions:
        if holds(one, container):
            return one
    return None


def _denying_key(
    layout: CpuLayout, balloons: BalloonSettings, named: BalloonType, namespace: str
) -> str | None:
    """An annotation must not be a way around `allowedNamespaces`, not even through components."""
    if named.name == RESERVED_TYPE and not permissions.may_use_reserved(layout, namespace):
        return "reservedCPUs"
    if named.prefers_isolated and not permissions.may_use_isolated(layout, namespace):
        return "isolatedCPUs"
    if named.cpu_class and not permissions.may_use_cpu_class(layout, namespace, named.cpu_class):
        return f"cpuClasses.{named.cpu_class}"
    if named.steers_interrupts and not permissions.may_steer_interrupts(layout, namespace):
        return "interrupts"
    parts = (one for one in balloons.types if one.name in named.components)
    keys = (_denying_key(layout, balloons, part, namespace) for part in parts)
    return next(filter(None, keys), None)


def group_text(type_: BalloonType, container: Container) -> str:
    """Return what `groupBy` gives for a container, or nothing if it lacks one of the keys."""
    pieces = [
        piece if isinstance(piece, str) else joined_values(piece, [container])[0]
        for piece in type_.group_by
    ]
    return "" if None in pieces else "".join(filter(None, pieces))


def group_of(type_: BalloonType, container: Container) -> str:
    """Return a checksum, since text that a pod's author wrote stays out of the node's report."""
    text = type_.group_by and group_text(type_, container)
    return f"{zlib.crc32(ascii(text).encode()):x}" if text else ""
