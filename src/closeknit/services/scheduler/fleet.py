"""Gives the scheduler's decisions the formats and the clock that they may not import."""

import gc
import time

from closeknit.formats.annotations.gpu_binding import write_orders
from closeknit.formats.annotations.gpu_orders import make_request
from closeknit.formats.reports.node_report import decode_setup, decode_usage
from closeknit.scheduling.fleet import Fleet
from closeknit.scheduling.kind import Formats
from closeknit.services.cpu_policy.workloads import workloads_of_pod

FORMATS = Formats(
    decode_setup=decode_setup,
    decode_usage=decode_usage,
    workloads_of=workloads_of_pod,
    make_request=make_request,
    write_orders=lambda pod, claims, stock: write_orders(pod, claims, stock, time.time_ns()),
)


def new_fleet() -> Fleet:
    return Fleet(FORMATS)


def calm_the_collector() -> None:
    """For when the fleet is loaded. A full collection holds up a call, and finds little."""
    gc.freeze()
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 100)  # ten times as seldom as usual
