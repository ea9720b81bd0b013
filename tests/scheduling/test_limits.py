"""No pod and no report takes much work, or spoils the answers about others."""

import gc
from itertools import count

import pytest
from msgspec.structs import replace

from bench.scheduler_cluster import GPU, STRICT, container, node_setup
from closeknit.admission.verdict import Verdict
from closeknit.model.errors import InputError
from closeknit.scheduling import node, shape
from closeknit.scheduling.fit import TOO_LARGE, UNCHECKED
from closeknit.scheduling.fleet import Fleet
from closeknit.scheduling.screen import Screen
from closeknit.services.scheduler.fleet import new_fleet
from tests.scheduling.test_fleet import KUBELETS, OURS, SMALL, add, pod, verdict

NO_SHORTCUT = pod("new", 1.5, {GPU: 1}, annotations=STRICT)  # on a node with the CPU policy
POLICY = node_setup(SMALL, policy=OURS)


def cluster(counted: int, modelled: int) -> tuple[Fleet, list[str]]:
    fleet, names = new_fleet(), []
    for prefix, setup, number in (("m", POLICY, modelled), ("c", KUBELETS, counted)):
        texts = add(fleet, "first", setup)
        for at in range(number):
            names.append(f"{prefix}{at}")
            fleet.set_report(names[-1], texts.setup, texts.usage_text)
    return fleet, names


def test_beside_enough_nodes_that_fit_the_full_models_see_a_growing_sample() -> None:
    fleet, names = cluster(100, 20)
    for checked in (16, 17, 18):
        passing, refused = fleet.filter(NO_SHORTCUT, names, 0)
        assert len(passing) == 100 + checked
        assert refused == dict.fromkeys(names[checked:20], UNCHECKED.reason)


def test_the_full_models_go_on_until_enough_nodes_fit() -> None:
    fleet, names = cluster(70, 35)
    assert list(fleet.filter(NO_SHORTCUT, names, 0)[1]) == names[30:35]
    assert {fit.verdict for fit in fleet.fits(NO_SHORTCUT, names, 0).values()} == {Verdict.ADMITTED}


@pytest.mark.parametrize(("cpus", "passing"), [(1, ["c0"]), (9, ["c1", "c2"])])
def test_nodes_left_for_lack_of_time_pass_only_if_no_certain_one_does(
    cpus: int, passing: list[str]
) -> None:
    (fleet, names), asked = cluster(3, 0), count()
    assert fleet.filter(pod("p", cpus), names, 0, lambda: next(asked) > 0)[0] == passing


def test_a_node_with_pods_to_replay_waits_for_the_others() -> None:
    (fleet, names), asked = cluster(3, 0), count()
    fleet.put_pod("c0", pod("x", 1), 0)
    assert fleet.filter(pod("p", 1), names, 0, lambda: next(asked) > 1)[0] == ["c1", "c2"]


def test_a_pod_of_a_thousand_containers_is_not_checked_and_hides_nothing() -> None:
    fleet = new_fleet()
    add(fleet, "a", KUBELETS, pod("x", 8))
    crowd = pod("crowd", 0, containers=tuple(container(f"c{n}", 1000) for n in range(1000)))
    assert fleet.fits(crowd, ["a"], 0) == {"a": TOO_LARGE}
    assert fleet.reserve(crowd, "a", 0) == {}
    assert [verdict(fleet, pod("p", cpus)) for cpus in (6, 7)] == ["admitted", "refused"]


def test_only_the_first_of_a_flood_of_unreported_pods_are_counted() -> None:
    fleet = new_fleet()
    add(fleet, "a", KUBELETS)
    for number in range(2000):
        fleet.put_pod("a", pod(str(number), 1), 0)
    assert [one.uid for one in fleet.unreported("a")] == [*map(str, range(node.MOST_UNREPORTED))]
    assert verdict(fleet, pod("p", 1)) is Verdict.REFUSED


def test_an_unreported_pod_that_the_models_choke_on_hides_nothing(monkeypatch) -> None:
    fleet = new_fleet()
    add(fleet, "a", KUBELETS, pod("x", 8))
    fleet.put_pod("a", pod("odd", 1), 0)
    monkeypatch.setattr(node, "arrive", lambda *_, **__: 1 / 0)
    assert verdict(fleet, pod("p", 7)) is Verdict.REFUSED


def test_a_reason_that_quotes_the_pod_is_short_and_printable() -> None:
    fleet = new_fleet()
    add(fleet, "a", POLICY)
    wish = {"cold-start.resource-policy.nri.io/pod": "\x1b[2J\n" * 500}
    (reason,) = fleet.filter(pod("p", 1, annotations=wish), ["a"], 0)[1].values()
    assert reason.isprintable()
    assert len(reason) <= 200


@pytest.mark.parametrize("newer", [0, 1])
def test_a_report_of_a_newer_format_is_not_read(newer: int) -> None:
    fleet = new_fleet()
    full = add(fleet, "a", KUBELETS, pod("x", 8))
    texts = [full.setup, full.usage_text]
    texts[newer] = "2" + texts[newer][1:]
    with pytest.raises(InputError, match="Upgrade closeknit"):
        fleet.set_report("a", *texts)
    assert verdict(fleet, pod("p", 7)) is Verdict.UNDECIDED


def test_a_machine_without_numa_nodes_does_not_stop_the_scoring() -> None:
    fleet = new_fleet()
    add(fleet, "a", replace(node_setup(SMALL), machine=replace(SMALL, numa_nodes=())))
    add(fleet, "b", KUBELETS)
    assert fleet.scores(pod("p", 1, {GPU: 1}), ["a", "b"], 0)["b"] == 10


def test_what_is_kept_of_shapes_is_bounded(monkeypatch) -> None:
    def screens() -> int:
        gc.collect()
        return sum(isinstance(one, Screen) for one in gc.get_objects())

    monkeypatch.setattr(shape, "_MOST_WEIGHT", 10)
    before, (fleet, names) = screens(), cluster(1, 1)
    for number in range(40):
        fleet.filter(replace(NO_SHORTCUT, namespace=f"n{number}"), names, 0)
    assert screens() - before == 12
