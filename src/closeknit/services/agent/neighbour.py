"""The CPU policy's say in the choice of GPUs, and its hold on the CPUs that go with them."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence

from closeknit.gpu.fractions.reconcile import is_alive
from closeknit.gpu.stock import Request, Stock
from closeknit.model.devices import Choice
from closeknit.model.pod import Container, Pod, Role
from closeknit.model.workload import NotPlacedError, Workload
from closeknit.placement import decide, joint
from closeknit.services.cpu_policy.books import Books
from closeknit.services.cpu_policy.workloads import workloads_of_pod

log = logging.getLogger(__name__)

_HOLD_SECONDS = 300.0  # an image has to be pulled first


class CpuNeighbour:
    def __init__(self, books: Callable[[], Books | None]) -> None:
        self._current = books

    def _books(self) -> Books | None:
        """None while the policy is off, or does not know yet what runs."""
        books = self._current()
        return (
            books
            if books and books.remembered is None and books.ledger.policy.settings.pin_cpu
            else None
        )

    def choose(
        self, stock: Stock, request: Request | None, choice: Choice, choose: joint.Chooser
    ) -> list[str]:
        if (books := self._books()) is None:
            return choose(choice)
        workload = _workload(books, request.pod, joint.final_user(request)) if request else None
        return joint.choose_gpus(books.ledger, stock, workload, choice, choose)

    def granted(self, stock: Stock, request: Request, ids: Sequence[str]) -> None:
        """An init container is not held for: it would count against those that come after it."""
        if (books := self._books()) is None or request.container.role is Role.INIT:
            return
        workload = _workload(books, request.pod, request.container)
        if books.ledger.earlier_instance(workload) not in (None, workload.id):
            return  # it has a real container already
        workload = joint.with_gpus(
            books.ledger.policy, workload, filter(None, map(stock.gpu_of, ids))
        )
        try:
            books.commit(decide.admit(books.ledger, workload))
        except NotPlacedError as error:
            log.debug("No CPUs are held for %s: %s", workload.title, error)
        else:
            asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._release, [workload.id])

    def pods_changed(self, pods: Mapping[str, Pod] | None) -> None:
        if (books := self._books()) and pods is not None:
            holds = (
                placed.workload
                for placed in books.ledger.placed.values()
                if placed.workload.is_hold
            )
            self._release([hold.id for hold in holds if not is_alive(pods.get(hold.pod_uid))])

    def _release(self, hold_ids: list[str]) -> None:
        if books := self._books():
            books.commit(decide.release(books.ledger, hold_ids))


def _workload(books: Books, pod: Pod, container: Container) -> Workload:
    """With the GPUs that it has been given of another resource."""
    workload = workloads_of_pod(books.ledger.policy, pod)[container.name]
    held = books.ledger.placed.get(workload.id)
    return held.workload if held else workload
