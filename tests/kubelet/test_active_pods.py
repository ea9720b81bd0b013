from closeknit.kubelet.active_pods import Holding, ListedPod, match_pods
from closeknit.model.idset import IdSet
from closeknit.model.kubelet import Assignments, MemoryBlock, Owner

BLOCK = MemoryBlock(IdSet.of([0]), "memory", 1 << 30)


def listed(name, *holdings):
    return ListedPod(name, frozenset(["app"]), frozenset(Holding("app", *one) for one in holdings))


def cpus(container="app", **held):
    return Assignments(cpus={Owner(uid, container): IdSet.of([cpu]) for uid, cpu in held.items()})


def test_a_pod_is_known_by_what_it_holds():
    pods = [listed("n/idle"), listed("n/a", ("cpu", 2))]
    assert match_pods(cpus(gone=1, here=2), pods, {}, None) == {"here": "n/a"}


def test_a_pod_made_again_under_its_name_keeps_one_uid():
    names = {"old": "n/a", "new": "n/a"}
    assert match_pods(cpus(old=1, new=2), [listed("n/a", ("cpu", 2))], names, None) == {
        "new": "n/a"
    }
    assert match_pods(cpus(old=1), [listed("n/a")], names, None) == {}


def test_equal_memory_is_counted_once_for_each_listed_pod():
    held = Assignments(memory={Owner(uid, "app"): (BLOCK,) for uid in "abc"})
    pods = [listed(name, ("memory", BLOCK)) for name in ("n/x", "n/y")]
    assert len(match_pods(held, pods, {}, None)) == 2
    assert match_pods(held, pods, {}, {"b", "c"}).keys() == {"b", "c"}
    assert match_pods(held, pods, {"a": "n/done", "c": "n/x"}, None) == {"b": "n/y", "c": "n/x"}


def test_what_only_an_init_container_holds_stays_while_its_pod_may_be_active():
    held, pods = cpus("init", u=1), [listed("n/a")]
    assert match_pods(held, pods, {"u": "n/a"}, None) == {"u": "n/a"}
    assert match_pods(held, pods, {}, {"u"}) == {"u": None}
    assert match_pods(held, pods, {}, {"other"}) == {}
    assert match_pods(held, pods, {"u": "n/done"}, {"u"}) == {}
