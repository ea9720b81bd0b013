"""RDT and block I/O classes, which closeknit only names to the runtime."""

import pytest

from closeknit.cpupolicy.reasons import Why
from closeknit.cpupolicy.scheduling import control_class
from closeknit.model.runtime import Adjustment, Pinning
from closeknit.nri import replies
from tests.support.balloons import Node, read
from tests.support.placement import container

KINDS = pytest.mark.parametrize("kind", ["TopologyAwarePolicy", "BalloonsPolicy"])


@KINDS
@pytest.mark.parametrize(
    ("control", "asked", "expected"),
    [
        ({}, "gold", None),
        ({"usePodQoSAsDefaultClass": True}, None, None),
        ({"enable": True}, "gold", "gold"),
        ({"enable": True}, None, None),
        ({"enable": True, "usePodQoSAsDefaultClass": True}, None, "Burstable"),
        ({"enable": True, "usePodQoSAsDefaultClass": True}, "gold", "gold"),
    ],
)
def test_the_annotation_names_the_class_or_else_the_qos_does(kind, control, asked, expected):
    settings, warnings = read(kind, control={"rdt": control})
    one = container("a", "B", 1, says={"rdtclass/container.a": asked} if asked else {})
    assert control_class(settings.rdt, one.preferences.rdt_class, one) == expected
    assert (control_class(settings.block_io, "slow", one), warnings) == (None, [])


@KINDS
def test_an_annotation_whose_control_is_off_is_not_ignored_in_silence(kind):
    node = Node(kind=kind, control={"rdt": {"enable": True}})
    node.run("a", says={"rdtclass": "gold", "blockioclass": "slow"})
    [warning] = node.state.placed["a"].placement.warnings
    assert (warning.code, warning.values["key"]) == (Why.CONTROL_OFF, "blockio")


def test_the_classes_have_their_fields_on_the_wire():
    adjustment = replies.adjustment(Adjustment(Pinning(), rdt_class="r", block_io_class="b"))
    assert adjustment.linux.resources.SerializeToString().endswith(
        b"\x22\x03\n\x01b\x2a\x03\n\x01r"
    )
