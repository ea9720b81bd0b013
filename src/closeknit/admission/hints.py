"""What one provider tells the Topology Manager about a request."""

from collections.abc import Iterator, Mapping
from itertools import combinations

from msgspec import Struct

from closeknit.admission.search.regions import Cover, Region, members
from closeknit.admission.verdict import Need


class SocketRule(Struct, frozen=True):
    """`align-by-socket` also prefers any mask that spans exactly `count` sockets."""

    count: int
    nodes: Mapping[int, int]  # socket -> the mask of its NUMA nodes

    def is_met_by(self, mask: int) -> bool:
        return sum(bool(mask & nodes) for nodes in self.nodes.values()) == self.count

    def regions(self, universe: int) -> Iterator[Region]:
        for chosen in combinations(self.nodes, self.count):
            allowed = universe
            for socket in self.nodes.keys() - chosen:
                allowed &= ~self.nodes[socket]
            entered = (dict.fromkeys(members(self.nodes[socket]), 1) for socket in chosen)
            yield Region(allowed, tuple(Cover(1, nodes) for nodes in entered))


class Hints(Struct, frozen=True, kw_only=True):
    """One list of hints. A provider with no opinion gives no `Hints` at all."""

    needs: tuple[Need, ...]  # memory has one for each type, and each is a list to the merge
    regions: tuple[Region, ...]  # none is empty; with none, the request cannot be placed
    ideal_width: int
    socket_rule: SocketRule | None = None
    # What would be listed but for an init container's leavings, or for memory groups.
    unbound: Region | None = None
    obstacle: str | None = None  # why nothing is listed

    def lists(self, mask: int) -> bool:
        return any(region.holds(mask) for region in self.regions)

    def prefers(self, mask: int) -> bool:
        by_socket = self.socket_rule is not None and self.socket_rule.is_met_by(mask)
        return self.lists(mask) and (mask.bit_count() == self.ideal_width or by_socket)

    def preferred_regions(self, width: int) -> Iterator[Region]:
        """Regions whose masks of this width are exactly the preferred ones."""
        for region in self.regions:
            if not region.required.bit_count() <= width <= region.universe.bit_count():
                continue
            if width == self.ideal_width:
                yield region
            elif self.socket_rule and width > self.ideal_width:
                yield from (region & span for span in self.socket_rule.regions(region.universe))


def non_empty(*regions: Region) -> tuple[Region, ...]:
    return tuple(region for region in regions if not region.is_empty)
