"""How strongly the containers that are already placed draw a new one to each pool."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from closeknit.model import wording
from closeknit.model.workload import Placed, Workload
from closeknit.placement.expressions import Selector, TooCostlyError
from closeknit.placement.ledger import TENANT_KINDS, Ledger
from closeknit.placement.pools import Pool

_COLOCATION_WEIGHT = 10
_FADE = 0.75  # for each step in the tree


class Pull(NamedTuple):
    weights: Mapping[Pool, int]
    unmet: tuple[str, ...] = ()

    def scores(self, pool: Pool) -> tuple[float, float]:
        """The pull of the pools that overlap this one; then, to break ties, of all the others."""
        overlapping = apart = 0.0
        for other, weight in self.weights.items():
            pull = weight * _FADE ** pool.steps_to(other)
            if other.cpus & pool.cpus:
                overlapping += pull
            else:
                apart += pull
        return round(overlapping, 6), round(apart, 6)


def pull_on(ledger: Ledger, workload: Workload) -> Pull:
    """By the container's own rules, or without any by the configuration's colocation."""
    if workload.wishes.affinity:
        return _by_rules(ledger, workload)
    settings, weights = ledger.policy.settings, Counter[Pool]()
    for placed in _tenants(ledger.of_pod(workload.pod_uid)) if settings.colocate_pods else ():
        weights[ledger.pool_of(placed)] += _COLOCATION_WEIGHT
    for pool in ledger.policy.pools if settings.colocate_namespaces else ():
        if count := ledger.tenants_from(workload.namespace, pool):
            weights[pool] += count * _COLOCATION_WEIGHT
    return Pull(weights)


def _by_rules(ledger: Ledger, workload: Workload) -> Pull:
    rules, selector = workload.wishes.affinity, Selector()
    own = _tenants(ledger.of_pod(workload.pod_uid))
    everyone = _tenants(ledger.placed.values()) if any(rule.scope for rule in rules) else []
    weights, skipped = Counter[Pool](), 0
    for rule in rules:
        try:
            scope = selector.select(rule.scope, everyone) if rule.scope else own
            pools = Counter([one.placement.pool for one in selector.select(rule.match, scope)])
        except TooCostlyError:
            skipped += 1
            continue
        for name, count in pools.items():
            weights[ledger.policy.pool_named[name]] += count * rule.weight
    if not skipped:
        return Pull(weights)
    note = (
        f"It was placed without {wording.count(skipped, 'affinity rule')} that would take too long "
        "on this node. Use fewer rules, keys and globs."
    )
    return Pull(weights, (note,))


def _tenants(among: Iterable[Placed]) -> list[Placed]:
    return [placed for placed in among if placed.placement.sharing in TENANT_KINDS]
