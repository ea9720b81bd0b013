"""Whether the cards have room, for a pod in which one container asks for them."""

from collections.abc import Sequence

from closeknit.gpu.fractions.portions import Portion
from closeknit.gpu.pools import pool_named
from closeknit.gpu.stock import Request, Stock
from closeknit.scheduling import reasons
from closeknit.scheduling.digest import Card


class CardShortcut:
    def __init__(self, stock: Stock, request: Request) -> None:
        self.container = request.container.name
        self.resource = request.resource
        self.count = request.container.limits[request.resource]
        self.refusal = reasons.no_cards(stock, request)
        # Only the first portions carry the remainders.
        portions = stock.portions(request.container, request.resource)
        self._largest, self._smallest = portions[0], portions[-1]
        self._most = 1 if pool_named(request.resource, stock.settings).distinct else self.count

    def decide(self, cards: Sequence[Card], place: int | None) -> bool | None:
        """`place` is the NUMA node to which the kubelet confines the choice."""
        if self.takes(cards, place, self._largest) >= self.count:
            return True
        if self._smallest == self._largest:
            return False
        return False if self.takes(cards, place, self._smallest) < self.count else None

    def suits_all(self, cards: Sequence[Card]) -> bool:
        """Whether any of the free IDs would do."""
        return all(self.takes([card], None) >= min(card.free_ids, self.count) for card in cards)

    def takes(
        self, cards: Sequence[Card], place: int | None, portion: Portion | None = None
    ) -> int:
        """How many such portions the cards hold."""
        portion, total = self._largest if portion is None else portion, 0
        for card in cards:
            if card.free_ids and (place is None or card.place == place):
                room, times = card.room, min(card.free_ids, self._most)
                if portion.millicores:
                    times = min(times, room.millicores // portion.millicores)
                if portion.memory:
                    times = min(times, (room.memory or 0) // portion.memory)
                if portion.tiles:
                    times = min(times, len(room.tiles) // portion.tiles)
                total += max(times, 0)
        return total
