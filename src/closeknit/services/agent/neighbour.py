"""The CPU policy's say in the choice of GPUs, and its hold on the CPUs that go with them."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from closeknit.gpu.fractions.reconcile import is_alive
from closeknit.gpu.stock import Request, Stock
from closeknit.model.devices import Choice
from closeknit.model.pod import Container, Pod, Role
from closeknit.model.workload import Workload
from closeknit.placement import joint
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
        with _contained("GPUs are chosen without regard to the CPUs"):
            if books := self._books():
                user = _workload(books, request.pod, joint.final_user(request)) if request else None
                return joint.choose_gpus(books.ledger, stock, user, choice, choose)
        return choose(choice)

    def granted(self, stock: Stock, request: Request, ids: Sequence[str]) -> None:
        """An init container is not held for: it would count against those that come after it."""
        with _contained("No CPUs are held for a container"):
            if (books := self._books()) is None or request.container.role is Role.INIT:
                return
            workload = _workload(books, request.pod, request.container)
            asyncio.get_running_loop().call_later(_HOLD_SECONDS, self._expire, workload.id)
            gpus = filter(None, map(stock.gpu_of, ids))
            books.hold(joint.with_gpus(books.ledger.policy, workload, gpus))

    def pods_changed(self, pods: Mapping[str, Pod] | None) -> None:
        with _contained("CPUs may stay held for a pod that has ended"):
            if (books := self._current()) and pods is not None:
                holds = books.holds.values()
                books.release([hold.id for hold in holds if not is_alive(pods.get(hold.pod_uid))])

    def _expire(self, hold_id: str) -> None:
        if books := self._current():
            books.release([hold_id])


@contextmanager
def _contained(effect: str) -> Iterator[None]:
    """A failed Allocate is final for the pod, and the CPU policy's advice is not worth that."""
    try:
        yield
    except Exception:
        log.exception("%s, because of a fault in the CPU policy", effect)


def _workload(books: Books, pod: Pod, container: Container) -> Workload:
    """With the GPUs that it has been given of another resource."""
    workload = workloads_of_pod(books.ledger.policy, pod, container.name)[container.name]
    return books.holds.get(workload.id, workload)
