import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from closeknit.cpupolicy import annotations
from closeknit.cpupolicy.annotations import read_preferences
from closeknit.cpupolicy.container import (
    AffinityRule,
    Expression,
    HintKind,
    Operator,
    PathRule,
    Preferences,
    Resources,
)
from closeknit.cpupolicy.settings import Level, Priority
from closeknit.cpupolicy.stated_resources import read_stated_resources
from closeknit.model.machine import MemoryKind
from closeknit.model.runtime import DOMAIN

AFFINITY, ANTI = f"{DOMAIN}/affinity", f"{DOMAIN}/anti-affinity"
STATED = "noderesource.dev/resources"


def preferences(short_keys, container="a"):
    """`name/scope` stands for `name.DOMAIN/scope`."""
    parts = {key.partition("/"): value for key, value in short_keys.items()}
    full = {f"{name}.{DOMAIN}{slash}{scope}": v for (name, slash, scope), v in parts.items()}
    return read_preferences(full, container)


def rule(**match):
    return json.dumps({"a": [{"match": {"key": "name", "operator": "In", **match}}]})


def test_other_annotations_mean_nothing():
    assert read_preferences({"a": "b", f"{DOMAIN}.example.com/x": "y"}, "a") == Preferences()


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("prefer-shared-cpus", "F", {"shared_cpus": False}),
        ("prefer-isolated-cpus", "1", {"isolated_cpus": True}),
        ("require-isolated-cpus", "true", {"isolated_cpus": True, "isolation_required": True}),
        ("require-isolated-cpus", "false", {"isolated_cpus": False}),
        ("prefer-reserved-cpus", "TRUE", {"reserved_cpus": True}),
        ("prefer-cpu-priority", "none", {"priority": Priority.NONE}),
        ("prefer-cpu-priority", "default", {}),
        ("hide-hyperthreads", "t", {"hide_hyperthreads": True}),
        ("unlimited-burstable", "numa", {"unlimited_burstable": Level.NUMA}),
        ("cpu.preserve", "true", {"preserve_cpus": True}),
        ("memory.preserve", "true", {"preserve_memory": True}),
        ("memory-type", "HBM,dram", {"memory_kinds": {MemoryKind.HBM, MemoryKind.DRAM}}),
        ("memory-type", "mixed", {"memory_kinds": {"dram", "pmem", "hbm"}}),
        ("cold-start", "duration: 1m30s", {"cold_start_seconds": 90}),
        ("cold-start", '{"duration": "500ms"}', {"cold_start_seconds": 0.5}),
        ("cpu-class", "", {"cpu_class": ""}),
        ("scheduling-class", "rt", {"scheduling_class": "rt"}),
        ("topologyhints", "false", {"hint_kinds": frozenset()}),
        ("topologyhints", "none,mounts", {"hint_kinds": {HintKind.MOUNT}}),
        ("deny.topologyhints", "paths: [/]", {"denied_hint_paths": PathRule(False, ("/",))}),
        (
            "allow.topologyhints",
            "{type: glob, paths: [/*]}",
            {"allowed_hint_paths": PathRule(True, ("/*",))},
        ),
        ("strict.topologyhints", "true", {"strict_hints": True}),
        ("pick-resources-by-hints", "true", {"pick_by_hints": True}),
    ],
)
def test_each_annotation(name, value, expected):
    assert (
        preferences({name: value}) == preferences({f"{name}/pod": value}) == Preferences(**expected)
    )


def test_the_narrowest_scope_wins():
    given = {"cpu-class/container.a": "own", "cpu-class/pod": "pod", "cpu-class": "bare"}
    assert preferences(given) == Preferences(cpu_class="own", cpu_class_names_container=True)
    assert preferences(given, "ab") == Preferences(cpu_class="pod")


def test_a_misspelt_key_is_reported_only_to_the_container_that_it_names():
    given = {"cpu-clas/container.a": "x"}
    assert [len(preferences(given, name).ignored) for name in "ab"] == [1, 0]


def test_a_bad_value_still_hides_a_wider_one():
    found = preferences({"prefer-shared-cpus/pod": "yes", "prefer-shared-cpus": "true"})
    assert found.shared_cpus is None


@pytest.mark.parametrize(
    ("prefer", "require", "required"),
    [("/pod", "/pod", True), ("/container.a", "/pod", False), ("", "/pod", True)],
)
def test_preferred_against_required_isolation(prefer, require, required):
    found = preferences(
        {f"require-isolated-cpus{require}": "1", f"prefer-isolated-cpus{prefer}": "0"}
    )
    assert (found.isolated_cpus, found.isolation_required) == (required, required)


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("hide-hyperthreads", "yes\x1b[2J", r"'yes\x1b[2J'"),
        ("cpu.preserve", "True", "Write true"),
        ("memory-type", "dram, pmem", "Remove the spaces"),
        ("deny.topologyhints", "paths: [" + "a," * 33 + "]", "more than 32 paths"),
        ("deny.topologyhints", "#" * 5000, "larger than 4 KiB"),
        (
            "deny.topologyhints",
            "{type: glob, paths: [&g /" + "?" * 99 + ",*g" * 5 + "]}",
            "of globs",
        ),
        ("deny.topologyhints", "{type: glob, paths: ['[a-\ufffd]']}", "beyond ASCII"),
        ("test.topologyhints", "x", "not supported"),
        ("test.topologyhints", "{}", "not supported"),
        ("prefer-shared-cpu", "true", f"Write prefer-shared-cpus.{DOMAIN}"),
        ("memory-type/a", "dram", "/container.NAME"),
        ("affinity/pod", "a: [b]", f"Write {AFFINITY}"),
    ],
)
def test_what_is_ignored_is_said(key, value, said):
    found = preferences({key: value})
    assert found == Preferences(ignored=found.ignored[:1])
    assert said in str(found.ignored[0])


@pytest.mark.parametrize("value", ["duration: 61m", "duration: -1s", "duration: 5", "60s", "{"])
def test_a_bad_cold_start_fails_the_container(value):
    assert len(preferences({"cold-start": value}).errors) == 1


@pytest.mark.parametrize(
    ("count", "size", "followed"),
    [(512, 1, True), (513, 1, False), (8, 4096, True), (9, 4096, False)],
)
def test_all_of_a_pods_annotations_together_have_limits(count, size, followed):
    given = {f"cpu-class/container.c{n}": "x" * size for n in range(count)}
    found = preferences(given, "c0")
    assert (bool(found.cpu_class), len(found.ignored)) == (followed, not followed)


def test_the_short_form_of_affinity_is_symmetric():
    def near(weight, *names):
        return AffinityRule(None, Expression(("name",), Operator.IN, names), weight)

    given = {AFFINITY: "a: [b, c]\nb: [a]", ANTI: "d: [b]"}
    assert read_preferences(given, "a").affinity == (near(1, "b", "c"),)
    assert read_preferences(given, "b").affinity == (near(1, "a"), near(-1, "d"))
    assert read_preferences(given, "e") == Preferences()


def test_the_full_form_is_one_way():
    text = """
    a:
      - scope: {operator: AlwaysTrue}
        match: {key: pod/labels/example.com/db, operator: Equals, values: [true]}
        weight: 5000
    """
    match = Expression(("pod/labels/example.com/db",), Operator.EQUALS, ("true",))
    scope = Expression((), Operator.ALWAYS_TRUE)
    assert read_preferences({ANTI: text}, "a").affinity == (AffinityRule(scope, match, -1000),)
    assert read_preferences({ANTI: text}, "b") == Preferences()


@pytest.mark.parametrize(("key", "separator"), [(":pod/name:name", ":"), (":,=pod/name,name", "=")])
def test_joint_keys(key, separator):
    [found] = read_preferences({AFFINITY: rule(key=key)}, "a").affinity
    assert (found.match.keys, found.match.separator) == (("pod/name", "name"), separator)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a: b", "should be a list"),
        ("z: [{weight: 1}]", "match: is missing"),
        (rule(operator="Equal"), "Write Equals"),
        (rule(operator="Equals"), "exactly one"),
        (rule(operator="Exists", values=["x"]), "has 1 value"),
        (rule(key="pod/nmae"), "Write pod/name"),
        (rule(values=["x"] * 65), "more than 64 values"),
        (rule(operator="Matches", values=["*" * 129]), "longer than 128"),
        (rule(key=":name" * 9), "more than 8 keys"),
        (
            "a: [&r {scope: &e {key: id, operator: In, values: ["
            + ("x," * 64 + "]}, match: *e}" + ",*r" * 8 + "]"),
            "more than 1024 values",
        ),
        ("a: [&r {match: {operator: AlwaysTrue}}" + ", *r" * 16 + "]", "more than 16 rules"),
        ("a: &l [" + "x," * 60 + "]\n" + "".join(f"b{n}: *l\n" for n in range(9)), "than 256"),
        ("[" * 8000, "nested"),
        ("a: [b]" + " " * 9000, "larger than 8 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_affinity_fails_the_container(text, said):
    for _ in ("parsed", "remembered"):
        [error] = read_preferences({AFFINITY: text}, "a").errors
        assert said in str(error)


def test_stated_resources():
    own = {"requests": {"cpu": "900m"}, "limits": {"cpu": 2, "memory": "1k", "hugepages-2Ki": 4096}}
    given = {STATED: json.dumps({"containers": {"a": own}, "initContainers": {"i": {}}})}
    assert read_stated_resources(given, "a") == Resources(
        cpu=900, cpu_limit=2000, memory=1000, memory_limit=1000, huge_pages={2048: 4096}
    )
    assert read_stated_resources(given, "i") == Resources()
    assert read_stated_resources(given, "b") is read_stated_resources({}, "a") is None


@pytest.mark.parametrize("limits", ["cpu: -1", "cpu: 1E", "hugepages-0: 1", "hugepages-x: 1", "["])
def test_badly_stated_resources_are_ignored(limits):
    given = {STATED: f"containers: {{a: {{limits: {{{limits}}}}}}}"}
    assert read_stated_resources(given, "a") is None
    assert len(read_preferences(given, "a").ignored) == 1


WORDS = """a scope match weight key operator values In Matches name :name:id :,; type glob paths
duration 1s containers limits cpu hugepages-2Mi true 0 -1"""
WORD = st.sampled_from(WORDS.split()) | st.text(max_size=4)
TREES = st.recursive(
    WORD | st.none() | st.booleans() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORD, inner, max_size=3),
    max_leaves=10,
)
SIGNS = st.sampled_from([*"[]{},\n\t\0'\"\ud800", ": ", "- ", "? ", "&x ", "*x", "<<: ", "!!int "])
TEXTS = (
    TREES.map(json.dumps)
    | st.lists(WORD | SIGNS).map("".join)
    | st.builds(rule, key=TREES, values=TREES)
)


@given(TEXTS, st.text())
def test_no_text_raises_or_reaches_a_terminal_raw(text, odd):
    keys = [f"{name}.{DOMAIN}" for name in (*annotations._NAMES, odd)]
    given = dict.fromkeys([*keys, AFFINITY, ANTI, STATED, f"{DOMAIN}/{odd}"], text)
    found = read_preferences(given, "a")
    read_stated_resources(given, "a")
    assert all(str(said).isprintable() for said in (*found.ignored, *found.errors, found.cpu_class))


@pytest.mark.parametrize(
    ("key", "fix"),
    [
        ("resource-manager.nri.io/anti-affinity", f"Write {ANTI}."),
        ("cri-resource-manager.intel.com/affinity", f"Write {AFFINITY}."),
        ("resource-policy.nri.io.com/affinity", f"Write {AFFINITY}."),
        ("cpu.preserve.resource-policy.nri.com/pod", f"Write cpu.preserve.{DOMAIN}/pod."),
        ("memory-type.nri.io/container.a", f"Write memory-type.{DOMAIN}/container.a."),
        ("shared.resources-policy.nri.io/pod", f"Use {DOMAIN}."),
    ],
)
def test_a_key_with_a_wrong_domain_gets_the_right_one(key, fix):
    (reason,) = read_preferences({key: "true"}, "a").ignored
    assert str(reason).endswith(f"{key} is ignored: its domain is wrong. {fix}")


@pytest.mark.parametrize(
    "key",
    [
        "devices.nri.io/container.a",
        "class.memory-qos.nri.io",
        "ulimits.nri.containerd.io/container.a",
        "helm.sh/resource-policy",
        "memory-type.resource-manager.nri.io/container.other",
    ],
)
def test_keys_that_are_for_others_get_no_warning(key):
    assert read_preferences({key: "true"}, "a") == Preferences()
