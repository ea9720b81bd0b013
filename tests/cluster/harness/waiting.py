"""Waiting for the cluster, with a message that says what was seen instead."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class LabError(Exception):
    """The lab could not do what a test asked."""


def wait_for(
    what: str, look: Callable[[], T], wanted: Callable[[T], object] = bool, timeout: float = 30
) -> T:
    """Return the first thing seen that is wanted."""
    deadline = time.monotonic() + timeout
    while not wanted(seen := look()):
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout} s for {what}; last saw: {seen}")
        time.sleep(0.1)
    return seen
