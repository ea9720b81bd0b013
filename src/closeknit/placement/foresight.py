"""Which device IDs a container will get, for those who stand in for both kubelet and plugin."""

from collections.abc import Sequence
from functools import partial

from closeknit.gpu.fractions.booking import check_distinct
from closeknit.gpu.fractions.choosing import choose, follow_orders
from closeknit.gpu.pools import pool_named
from closeknit.gpu.stock import Request, Stock
from closeknit.model.devices import Choice
from closeknit.model.gpu_claim import Claim
from closeknit.model.pod import Role
from closeknit.model.workload import Workload
from closeknit.placement import joint
from closeknit.placement.ledger import Ledger


def inherited_ids(claims: Sequence[Claim], request: Request) -> list[str]:
    """The kubelet hands on what the pod's init containers had."""
    pod, _, resource = request.key
    own = [one for one in claims if (one.key.pod_uid, one.key.resource) == (pod, resource)]
    reusable = {id_ for claim in own for id_ in claim.ids}
    reusable -= {id_ for claim in own if claim.role is not Role.INIT for id_ in claim.ids}
    return sorted(reusable)[: request.container.limits[resource]]


def granted_ids(
    stock: Stock,
    claims: Sequence[Claim],
    request: Request,
    choice: Choice,
    beside: tuple[Ledger, Workload] | None,
) -> list[str]:
    """With `beside`, the CPUs have a say, as in the agent. Raises NotGrantedError."""
    chooser = partial(choose, stock, claims, request)
    ids = follow_orders(stock, claims, request, choice)
    if ids is None and beside:
        ledger, user = beside
        ids = joint.choose_gpus(ledger, stock, user, choice, chooser)
    # The kubelet fills up a short answer.
    ids = list(dict.fromkeys([*(ids or chooser(choice)), *choice.available]))[: choice.size]
    if pool_named(request.resource, stock.settings).distinct:
        check_distinct(stock, ids, request.resource)
    return ids
