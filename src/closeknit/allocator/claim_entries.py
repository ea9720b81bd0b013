"""Changes the node's list of claims, for both drivers. It leaves the CPU policy alone.

`state.py` imports `claims.py`, so these functions cannot stand there.
"""

from msgspec.structs import replace

from closeknit.allocator.claims import ClaimKey, PreparedClaim, RefusedClaim
from closeknit.allocator.state import NodeState


def with_claim(node: NodeState, claim: PreparedClaim) -> NodeState:
    return replace(node, claims={**node.claims, claim.key: claim})


def without_claim(node: NodeState, key: ClaimKey) -> NodeState:
    """Drop only the entry. Its driver releases whatever else the claim holds."""
    if key not in node.claims and key not in node.refused_claims:
        return node
    claims = {other: one for other, one in node.claims.items() if other != key}
    refused = {other: one for other, one in node.refused_claims.items() if other != key}
    return replace(node, claims=claims, refused_claims=refused)


def with_refusal(node: NodeState, claim: RefusedClaim) -> NodeState:
    return replace(node, refused_claims={**node.refused_claims, claim.key: claim})


def with_pods(node: NodeState, key: ClaimKey, pod_uids: tuple[str, ...]) -> NodeState:
    if (claim := node.claims[key]).pod_uids == pod_uids:
        return node
    return with_claim(node, replace(claim, pod_uids=pod_uids))
