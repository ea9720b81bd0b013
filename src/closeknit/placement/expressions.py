"""Finds the containers that an affinity's expression is true of, within a budget.

A pod's author chooses both the globs and the names that they are tried on, so without a budget one
pod could keep the runtime waiting for minutes. A step is about the cost of reading one label.
"""

import re
from collections.abc import Sequence
from fnmatch import translate
from operator import attrgetter

from closeknit.model.wishes import Expression, Operator
from closeknit.model.workload import Placed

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


class TooCostlyError(Exception):
    """What is left of the budget does not cover this expression."""


class Selector:
    def __init__(self) -> None:
        self._steps = _STEPS

    def select(self, expression: Expression, among: Sequence[Placed]) -> Sequence[Placed]:
        if expression.operator is Operator.ALWAYS_TRUE or not among:
            return among
        self._spend(len(among) * (len(expression.keys) + 1))
        values = _joined_values(expression, among)
        found = self._found(expression, {value for value in values if value is not None})
        wanted = expression.operator not in _NEGATIVE
        return [one for one, value in zip(among, values, strict=True) if (value in found) is wanted]

    def _found(self, expression: Expression, values: set[str]) -> set[str]:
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


def _joined_values(expression: Expression, among: Sequence[Placed]) -> Sequence[str | None]:
    """None for a container that has none of the keys."""
    columns = [_values(key, among) for key in expression.keys]
    if len(columns) == 1:
        return columns[0]
    join = expression.separator.join
    return [
        None if parts.count(None) == len(parts) else join([part or "" for part in parts])
        for parts in zip(*columns, strict=True)
    ]


def _values(key: str, among: Sequence[Placed]) -> Sequence[str | None]:
    of_pod, key = key.startswith("pod/"), key.removeprefix("pod/")
    if key.startswith("labels/"):
        name = key.removeprefix("labels/")
        labels = attrgetter("workload.pod_labels" if of_pod else "workload.labels")
        return [labels(one).get(name) for one in among]
    if attribute := (_POD_KEYS if of_pod else _CONTAINER_KEYS).get(key):
        return list(map(attrgetter(f"workload.{attribute}"), among))
    return [None] * len(among)
