"""Expressions that select containers, in affinity rules and in balloon types."""

import re
from collections.abc import Sequence
from fnmatch import translate
from functools import lru_cache
from operator import attrgetter
from string import punctuation

from closeknit.cpupolicy.container import Container
from closeknit.cpupolicy.settings import Expression, Operator
from closeknit.model import wording
from closeknit.parse.annotation_text import few, glob, short
from closeknit.parse.fields import Field, meant, shown

MAX_VALUES = 64  # of one expression
MAX_GLOBS = 8
MAX_JOINED_KEYS = 8

_STEPS = 200_000  # for all rules of one container
_STEPS_TO_COMPILE = 60  # each character of a glob
_STEPS_TO_MATCH = 3
_COMPARISONS_IN_A_STEP = 32

_NEGATIVE = {
    Operator.NOT_EQUAL,
    Operator.NOT_IN,
    Operator.MATCHES_NOT,
    Operator.MATCHES_NONE,
    Operator.NOT_EXIST,
}
_GLOBBING = {Operator.MATCHES, Operator.MATCHES_NOT, Operator.MATCHES_ANY, Operator.MATCHES_NONE}
_CONTAINER_KEYS = {"name": "name", "namespace": "namespace", "qosclass": "qos", "id": "id"}
_POD_KEYS = _CONTAINER_KEYS | {"name": "pod_name", "id": "pod_id", "uid": "pod_uid"}
_ONE_VALUE = (Operator.EQUALS, Operator.NOT_EQUAL, Operator.MATCHES, Operator.MATCHES_NOT)
_NO_VALUE = (Operator.EXISTS, Operator.NOT_EXIST, Operator.ALWAYS_TRUE)
_OWN_KEYS = ("name", "namespace", "qosclass", "id")
_KEYS = (*_OWN_KEYS, *(f"pod/{key}" for key in (*_OWN_KEYS, "uid")))
_MAP_KEY = re.compile(r"(labels|tags|pod/labels)/.+")
_SEPARATORS = frozenset(punctuation) - {"/", "."}


def read_expression(field: Field) -> Expression:
    field.allow_only(("key", "operator", "values"))
    operator = Operator(field["operator"].choice([*Operator], ""))
    most, read = (MAX_GLOBS, glob) if operator in _GLOBBING else (MAX_VALUES, short)
    values = tuple(read(value) for value in few(field["values"], most, "values"))
    if (operator in _ONE_VALUE and len(values) != 1) or (operator in _NO_VALUE and values):
        fix = f"Give {operator} {'exactly one' if operator in _ONE_VALUE else 'none'}"
        raise field["values"].error(f"has {wording.count(len(values), 'value')}", fix)
    if operator is Operator.ALWAYS_TRUE:
        return Expression((), operator)
    keys, separator = read_keys(field["key"])
    return Expression(keys, operator, values, separator)


def read_keys(field: Field) -> tuple[tuple[str, ...], str]:
    """Return a key, or the parts of a joint key, and what joins their values."""
    keys, separator = _split(short(field))
    if len(keys) > MAX_JOINED_KEYS:
        raise field.error(f"joins more than {MAX_JOINED_KEYS} keys", "Use fewer")
    return tuple(_key(key, field) for key in keys), separator


def _split(key: str) -> tuple[list[str], str]:
    if not key.startswith(":"):
        return [key], ":"
    if len(key) > 3 and _SEPARATORS.issuperset(key[1:3]):
        return key[3:].split(key[1]), key[2]
    return key[1:].split(":"), ":"


def _key(key: str, field: Field) -> str:
    key = key.lstrip("/")
    if key not in _KEYS and not _MAP_KEY.fullmatch(key):
        right = meant(key, _KEYS)
        known = wording.listing((*_KEYS, "labels/NAME", "pod/labels/NAME"), "or")
        fix = f"Write {right}" if right else f"Choose {known}"
        raise field.error(f"cannot be {shown(key)}" if key else "is missing", fix)
    return key


class TooCostlyError(Exception):
    """The expression needs more steps than the budget has left."""


class Selector:
    def __init__(self) -> None:
        self._steps = _STEPS

    def select(self, expression: Expression, among: Sequence[Container]) -> Sequence[Container]:
        if expression.operator is Operator.ALWAYS_TRUE or not among:
            return among
        self._spend(len(among) * (len(expression.keys) + 1))
        values = joined_values(expression, among)
        found = self.found(expression, {value for value in values if value is not None})
        wanted = expression.operator not in _NEGATIVE
        return [one for one, value in zip(among, values, strict=True) if (value in found) is wanted]

    def found(self, expression: Expression, values: set[str]) -> set[str]:
        """Return the values that the expression names. A negative operator rejects those."""
        operator, listed = expression.operator, expression.values
        if operator in _GLOBBING:
            return {value for glob in listed for value in self._matching(glob, values)}
        is_wildcard = operator not in _NEGATIVE and "*" in listed
        if is_wildcard or operator in (Operator.EXISTS, Operator.NOT_EXIST):
            return values
        return values.intersection(listed)

    def _matching(self, glob: str, values: set[str]) -> list[str]:
        """What follows a star may be tried at each position of a value."""
        comparisons = sum(map(len, values)) * (1 + len(glob.partition("*")[2]))
        self._spend(
            len(glob) * _STEPS_TO_COMPILE
            + len(values) * _STEPS_TO_MATCH
            + comparisons // _COMPARISONS_IN_A_STEP
        )
        # fnmatchcase would keep tens of thousands of pods' globs.
        return list(filter(re.compile(translate(glob)).match, values))

    def _spend(self, steps: int) -> None:
        if steps > self._steps:
            raise TooCostlyError
        self._steps -= steps


def holds(expression: Expression, container: Container) -> bool:
    """Judge one container by an expression of the configuration."""
    if expression.operator is Operator.ALWAYS_TRUE:
        return True
    return _accepts(expression, joined_values(expression, (container,))[0])


@lru_cache(maxsize=256)
def _accepts(expression: Expression, value: str | None) -> bool:
    is_found = value is not None and bool(Selector().found(expression, {value}))
    return is_found is (expression.operator not in _NEGATIVE)


def joined_values(expression: Expression, among: Sequence[Container]) -> Sequence[str | None]:
    """Return each container's joined values, or None if it has none of the keys."""
    columns = [_values(key, among) for key in expression.keys]
    if len(columns) == 1:
        return columns[0]
    join = expression.separator.join
    return [
        None if parts.count(None) == len(parts) else join([part or "" for part in parts])
        for parts in zip(*columns, strict=True)
    ]


def _values(key: str, among: Sequence[Container]) -> Sequence[str | None]:
    of_pod, key = key.startswith("pod/"), key.removeprefix("pod/")
    if key.startswith("labels/"):
        name = key.removeprefix("labels/")
        labels = attrgetter("pod_labels" if of_pod else "labels")
        return [labels(one).get(name) for one in among]
    if attribute := (_POD_KEYS if of_pod else _CONTAINER_KEYS).get(key):
        return list(map(attrgetter(attribute), among))
    return [None] * len(among)
