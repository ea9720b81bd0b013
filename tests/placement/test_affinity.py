import pytest
from msgspec.structs import replace

from closeknit.model.wishes import AffinityRule, Expression, Operator, Wishes
from closeknit.placement import affinity, decide
from closeknit.placement.expressions import Selector
from tests.support.admission import machine
from tests.support.placement import admitted, empty_ledger, placement_of, workload

SMALL = machine(4, cores=2, per_socket=2, gib=4)
APP, BOTH = ("pod/labels/app",), ("pod/labels/app", "labels/tier")


def with_rules(*rules, name="new", **fields):
    return replace(workload(name, **fields), wishes=Wishes(affinity=rules))


def rule(key, operator, *values, weight=1):
    everyone = Expression((), Operator.ALWAYS_TRUE)
    return AffinityRule(everyone, Expression((key,), operator, values), weight)


def weights(ledger, newcomer):
    return {pool.name: n for pool, n in affinity.pull_on(ledger, newcomer).weights.items()}


@pytest.mark.parametrize(
    ("keys", "operator", "values", "names"),
    [
        (APP, "Equals", ["db"], "a"),
        (APP, "Equals", ["*"], "ab"),
        (APP, "NotEqual", ["db"], "bc"),
        (APP, "NotEqual", ["*"], "abc"),
        (APP, "In", ["web", "db"], "ab"),
        (APP, "NotIn", ["web", "db"], "c"),
        (APP, "Matches", ["w?*"], "b"),
        (APP, "MatchesNot", ["*"], "c"),
        (APP, "MatchesAny", ["w*", "[d]b"], "ab"),
        (APP, "MatchesNone", ["w*", "x"], "ac"),
        (APP, "Exists", [], "ab"),
        (APP, "NotExist", [], "c"),
        ((), "AlwaysTrue", [], "abc"),
        (BOTH, "In", ["db:", "web:front", ":"], "ab"),
        (BOTH, "NotExist", [], "c"),
        (("qosclass",), "Equals", ["Guaranteed"], "a"),
        (("tags/any",), "Exists", [], ""),
    ],
)
def test_expressions(keys, operator, values, names):
    ledger = admitted(
        empty_ledger(SMALL),
        workload("a", "G", 1, pod_labels={"app": "db"}),
        workload("b", pod_labels={"app": "web"}, labels={"tier": "front"}),
        workload("c"),
    )
    expression = Expression(keys, Operator(operator), tuple(values))
    found = Selector().select(expression, list(ledger.placed.values()))
    assert "".join(one.workload.name for one in found) == names


def test_a_rule_without_a_scope_sees_only_its_own_pod():
    ledger = admitted(empty_ledger(SMALL), workload("a", "G", 1, pod="p"), workload("b", "G", 1))
    own = AffinityRule(None, Expression((), Operator.ALWAYS_TRUE), 7)
    assert weights(ledger, with_rules(own, pod="p")) == {placement_of(ledger, "a").pool: 7}
    assert weights(decide.release(ledger, ["a"]), with_rules(own, pod="p")) == {}


def test_colocation_counts_the_pod_and_the_namespace():
    ledger = admitted(
        empty_ledger(SMALL, colocate_pods=True, colocate_namespaces=True),
        workload("a", pod="p", near=[SMALL.numa_nodes[1].cpus]),
        workload("b", near=[SMALL.numa_nodes[2].cpus]),
        workload("c", namespace="other"),
        workload("reserved", pod="p", says={"prefer-reserved-cpus/pod": "true"}),
    )
    newcomer = workload("new", pod="p")
    assert weights(ledger, newcomer) == {"NUMA node #1": 20, "NUMA node #2": 10}
    assert weights(decide.release(ledger, ["a"]), newcomer) == {"NUMA node #2": 10}


def test_a_rule_that_would_take_too_long_is_left_out_and_the_others_count():
    crowd = (workload(f"c{n}", pod="a" * 250 + str(n)) for n in range(250))
    ledger = admitted(empty_ledger(SMALL), workload("db", "G", 1), *crowd)
    slow = rule("pod/name", Operator.MATCHES_NOT, "*" + "a?" * 60 + "b*", weight=-1000)
    after = admitted(ledger, with_rules(slow, rule("pod/name", Operator.MATCHES, "d*")))
    assert placement_of(after, "new").pool == placement_of(after, "db").pool
    assert placement_of(after, "new").unmet == (
        "It was placed without 1 affinity rule that would take too long on this node. "
        "Use fewer rules, keys and globs.",
    )


def test_the_most_rules_allowed_fit_the_budget_on_a_full_node():
    crowd = (workload(f"c{n}", pod_labels={"app": f"shop-frontend-{n}"}) for n in range(250))
    rules = [rule(APP[0], Operator.MATCHES, f"shop-*-{n}") for n in range(34)]
    after = admitted(empty_ledger(SMALL), *crowd, with_rules(*rules))
    assert placement_of(after, "new").unmet == ()


def test_one_that_its_affinity_keeps_from_its_device_is_not_placed_again_at_each_release():
    ledger = admitted(empty_ledger(SMALL), workload("x"))
    ledger.amend("x", pool="root")
    drawn = with_rules(rule("name", Operator.EQUALS, "x"), near=[SMALL.numa_nodes[1].cpus])
    ledger = admitted(ledger, drawn, workload("passing"))
    assert placement_of(ledger, "new").pool == "root"
    assert decide.release(ledger, ["passing"]).placed["new"] is ledger.placed["new"]
