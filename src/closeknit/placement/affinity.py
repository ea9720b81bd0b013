"""How strongly the containers that are already placed draw a new one to each pool."""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase

from closeknit.model.wishes import Expression, Operator
from closeknit.model.workload import Sharing, Workload
from closeknit.placement.ledger import Ledger
from closeknit.placement.pools import Pool

_COLOCATION_WEIGHT = 10
_FADE = 0.75  # for each step in the tree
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


def weights(ledger: Ledger, workload: Workload) -> Mapping[Pool, int]:
    """By the container's own rules, or without any by the configuration's colocation."""
    settings, rules = ledger.policy.settings, workload.wishes.affinity
    found: Counter[Pool] = Counter()
    if not (rules or settings.colocate_pods or settings.colocate_namespaces):
        return found
    for placed in ledger.placed.values():
        other = placed.workload
        if placed.placement.sharing in (Sharing.RESERVED, Sharing.PRESERVED):
            continue  # it is in no pool of its own choice
        same_pod = other.pod_uid == workload.pod_uid
        for rule in rules:
            if (_holds(rule.scope, other) if rule.scope else same_pod) and _holds(
                rule.match, other
            ):
                found[ledger.pool_of(placed)] += rule.weight
        if not rules:
            same_namespace = settings.colocate_namespaces and other.namespace == workload.namespace
            if ties := (settings.colocate_pods and same_pod) + same_namespace:
                found[ledger.pool_of(placed)] += ties * _COLOCATION_WEIGHT
    return found


def scores(pool: Pool, weights: Mapping[Pool, int]) -> tuple[float, float]:
    """The pull of the pools that overlap this one; then, to break ties, of all the others."""
    overlapping = apart = 0.0
    for other, weight in weights.items():
        pull = weight * _FADE ** pool.steps_to(other)
        if other.cpus & pool.cpus:
            overlapping += pull
        else:
            apart += pull
    return round(overlapping, 6), round(apart, 6)


def _holds(expression: Expression, workload: Workload) -> bool:
    operator, wanted = expression.operator, expression.values
    if operator is Operator.ALWAYS_TRUE:
        return True
    parts = [_value(key, workload) for key in expression.keys]
    value = expression.separator.join(part or "" for part in parts)
    if all(part is None for part in parts):
        found = False
    elif operator in (Operator.EXISTS, Operator.NOT_EXIST):
        found = True
    elif operator in _GLOBBING:
        found = any(fnmatchcase(value, glob) for glob in wanted)
    else:
        found = value in wanted or (operator not in _NEGATIVE and "*" in wanted)
    return found != (operator in _NEGATIVE)


def _value(key: str, workload: Workload) -> str | None:
    of_pod = key.startswith("pod/")
    key = key.removeprefix("pod/")
    if key.startswith("labels/"):
        return (workload.pod_labels if of_pod else workload.labels).get(key.removeprefix("labels/"))
    attribute = (_POD_KEYS if of_pod else _CONTAINER_KEYS).get(key)
    return str(getattr(workload, attribute)) if attribute else None
