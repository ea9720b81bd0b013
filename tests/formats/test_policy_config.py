import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from closeknit.formats.config import cpu_classes, policy_config
from closeknit.formats.config.policy_config import decode_policy
from closeknit.model.cpu_class import CpuClass, PctPriority, Symbol
from closeknit.model.errors import InputError
from closeknit.model.idset import IdSet
from closeknit.model.pod import Qos
from closeknit.model.policy import CpuChoice, Level, PolicySettings, Priority, SchedulingClass

RESOURCE = """\
apiVersion: config.nri/v1alpha1
kind: TopologyAwarePolicy
metadata: {name: default, generation: 3, annotations: {a: b}}
spec:
  reservedResources: {cpu: 750m, memory: 1Gi}
  agent: {nodeResourceTopology: true}
  controllableInterrupts: ["*"]
  control: {rdt: {enable: false, usePodQoSAsDefaultClass: false, options: {l2: {optional: true}}}}
  log: {source: true, klog: {skip_headers: true}}
  instrumentation:
    {prometheusExport: false, reportPeriod: 60s, samplingRatePerMillion: 0,
     metrics: {enabled: [policy, buildinfo]}}
status: {nodes: {a: {status: Success}}}
"""
LISTED = "apiVersion: v1\nkind: List\nitems:\n- " + RESOURCE.replace("\n", "\n  ")


def read(**spec):
    document = {"cpuPolicy": {"reservedResources": {"cpu": "750m"}, **spec}}
    return decode_policy(json.dumps(document).encode(), "p.yaml")


def with_classes(*classes):
    named = [{"name": name, **fields} for name, fields in zip("abc", classes, strict=False)]
    return {"cpuClasses": named, "sharedPoolCPUClass": "a"}


@pytest.mark.parametrize(
    "text",
    [
        RESOURCE,
        LISTED,
        f"kind: DaemonSet\nspec: {{}}\n---\n{RESOURCE}",
        "gpu: {anything: 1}\ncpuPolicy: {reservedResources: {cpu: 0.75}, pinCPU: null}",
    ],
)
def test_each_shape_gives_the_api_servers_defaults(text):
    assert decode_policy(text.encode(), "p") == (PolicySettings(reserved=750), [])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "holds no configuration"),
        ("gpu: {}", "has no cpuPolicy"),
        ("cpupolicy: {}", "Write cpuPolicy"),
        ("pinCPU: true", "Indent it under cpuPolicy"),
        ("config: {pinCPU: true}", "Helm values"),
        ("kind: BalloonsPolicy\nspec: {}", "'BalloonsPolicy'"),
        (f"{RESOURCE}---\n{RESOURCE}", "holds 2 TopologyAwarePolicy objects"),
    ],
)
def test_the_wrong_file(text, said):
    with pytest.raises(InputError, match=said):
        decode_policy(text.encode(), "p")


def test_every_setting():
    settings, warnings = read(
        reservedResources={"cpu": "cpuset:2, 4-5"},
        availableResources={"cpu": "exclude-cpuset:0"},
        **dict.fromkeys(("pinCPU", "pinMemory", "preferIsolatedCPUs"), False),
        **dict.fromkeys(("preferSharedCPUs", "fullCoresOnly"), True),
        **dict.fromkeys(("colocatePods", "colocateNamespaces"), True),
        reservedPoolNamespaces=["infra-[^x]*"],
        defaultCPUPriority="low",
        unlimitedBurstable="l3cache",
        schedulingClasses=[{"name": "rt", "policy": "rr", "priority": 9, "flags": ["reclaim"]}],
        namespaceSchedulingClasses={"audio": "rt"},
        podQoSSchedulingClasses={"besteffort": "rt"},
        agent={"podResourceAPI": True},
        instrumentation={"httpEndpoint": ":8891"},
    )
    assert not warnings
    assert settings == PolicySettings(
        reserved=CpuChoice(IdSet.of([2, 4, 5])),
        available=CpuChoice(IdSet.of([0]), excluded=True),
        pin_cpu=False,
        pin_memory=False,
        prefer_isolated=False,
        prefer_shared=True,
        full_cores_only=True,
        colocate_pods=True,
        colocate_namespaces=True,
        reserved_namespaces=("infra-[!x]*",),
        default_priority=Priority.LOW,
        unlimited_burstable=Level.L3,
        scheduling_classes={
            "rt": SchedulingClass(name="rt", policy="rr", priority=9, flags=("reclaim",))
        },
        namespace_scheduling={"audio": "rt"},
        qos_scheduling={Qos.BEST_EFFORT: "rt"},
        pod_resource_api=True,
        http_endpoint=":8891",
    )


def test_all_that_is_unsupported_shares_one_warning():
    _, [warning] = read(
        control={"rdt": {"enable": True}, "blockio": {"enable": 1}, "cpu": {"classes": {"a": {}}}},
        controllableInterrupts=["eth*"],
        instrumentation={"metricsExporter": "otlp-http", "tracingCollector": "otlp-grpc"},
    )
    for part in ("RDT", "block I/O", "control.cpu.classes", "IRQ", "OTLP", "not supported"):
        assert part in warning


def test_cpu_classes():
    fast = {
        "minFreq": "Base",
        "maxFreq": "turbo",
        "freqGovernor": "performance",
        "energyPerformancePreference": 0,
        "disabledCstates": ["C6"],
        "uncoreMaxFreq": "2G",
        "turboPriority": 3,
        "pctPriority": "high",
        "pctMinFreq": "3GHz",
        "publishExtendedResource": True,
    }
    found = read(**with_classes({"energyPerformancePreference": "power"}, fast))[0].classes
    assert (found.shared, found.reserved, found.default_exclusive) == ("a", "a", None)
    assert found.classes["a"] == CpuClass(name="a", energy_preference="power")
    assert found.classes["b"] == CpuClass(
        name="b",
        min_freq=Symbol.BASE,
        max_freq=Symbol.TURBO,
        governor="performance",
        energy_preference="0",
        disabled_cstates=frozenset({"C6"}),
        uncore_max_freq=2_000_000,
        turbo_priority=3,
        pct_priority=PctPriority.HIGH,
        pct_min_freq=3_000_000,
        publish=True,
    )


def test_the_spellings_of_the_proposal():
    classes = [{"name": "a"}, {"name": "b"}]
    found = read(cpuClasses=classes, sharedCPUClass="a", reservedCPUClass="b")[0].classes
    assert (found.shared, found.reserved) == ("a", "b")


def test_an_assignment_without_classes_is_only_a_warning():
    settings, [warning] = read(sharedPoolCPUClass="a")
    assert settings.classes is None
    assert "no effect" in warning


@pytest.mark.parametrize(
    ("text", "khz"),
    [("1.2GHz", 1_200_000), (" 800 mhz", 800_000), (3500000, 3_500_000), (".5k", 1), (0, None)],
)
def test_frequencies(text, khz):
    assert read(**with_classes({"maxFreq": text}))[0].classes.classes["a"].max_freq == khz


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"pinCPUs": True}, "cpuPolicy.pinCPUs: is not a known key. Write pinCPU"),
        ({"log": {"sorce": True}}, "Write source"),
        ({"reservedResources": None}, "reservedResources.cpu: is missing"),
        ({"reservedResources": {"CPU": 1}}, "Write cpu"),
        ({"reservedResources": {"cpu": 0}}, "more than 0"),
        ({"reservedResources": {"cpu": "0-3"}}, "cpuset:0-1"),
        ({"reservedResources": {"cpu": "cpuset:"}}, "names no CPU"),
        ({"reservedResources": {"cpu": "cpuset:3-1"}}, "must ascend"),
        ({"availableResources": {"cpu": "4"}}, "Name the CPUs"),
        ({"unlimitedBurstable": "socket"}, "Choose system, package"),
        ({"instrumentation": {"httpEndpoint": 8891}}, "HOST:PORT"),
        ({"instrumentation": {"reportPeriod": 60}}, "not a duration"),
        ({"schedulingClasses": [{"name": "a", "nice": 20}]}, "-20 to 19"),
        ({"namespaceSchedulingClasses": {"a": "b"}}, "Define it in schedulingClasses"),
        ({"podQoSSchedulingClasses": {"Guarantied": "b"}}, "Write Guaranteed"),
        ({"cpuClasses": [{"name": "a"}]}, "sharedPoolCPUClass: is required"),
        ({"cpuClasses": [{}]}, "name: is missing"),
        (with_classes({}, {"name": "a"}), "defined twice"),
        (with_classes({}, {}) | {"sharedCPUClass": "b"}, "same setting"),
        (with_classes({}) | {"defaultExclusiveCPUClass": "x"}, "not one of the cpuClasses"),
        (with_classes({"minFreq": "2G", "maxFreq": "1G"}), "above maxFreq"),
        (with_classes({"uncoreMinFreq": "turbo", "uncoreMaxFreq": "min"}), "above uncoreMax"),
        (with_classes({"minFreq": "0.1"}), "below 1 kHz"),
        (with_classes({"minFreq": 2_400_000_000}), "above 100 GHz"),
        (with_classes({"minFreq": "2,4GHz"}), "not a frequency"),
        (with_classes({"freqGovernor": "a\nb"}), "as it is in sysfs"),
        (with_classes({"energyPerformancePreference": 256}), "0 to 255"),
        (with_classes({"energyPerformancePreference": "balance-power"}), "Write balance_power"),
        (with_classes({"pctMaxFreq": "1G"}), "needs pctPriority"),
        (with_classes({"publishExtendedResource": True}), "needs pctPriority or sstClosID"),
        (with_classes({"pctPriority": "low", "sstClosID": 0}), "cannot be combined"),
        (with_classes({"pctPriority": "low"}, {"sstClosID": 0}), "cannot be mixed"),
        (with_classes({"pctPriority": "low"}, {"pctPriority": "low"}), "one class of each"),
        (with_classes({"pctPriority": "low", "minFreq": "2G", "pctMaxFreq": "1G"}), "above pct"),
    ],
)
def test_mistakes(spec, said):
    with pytest.raises(InputError, match=said):
        read(**spec)


KEYS = st.sampled_from([*policy_config.KEYS, *cpu_classes._CLASS_KEYS, "cpu", "rdt"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@given(st.sampled_from(policy_config.KEYS), st.sampled_from(cpu_classes._CLASS_KEYS), VALUES)
def test_any_value_is_read_or_refused(key, class_key, value):
    for spec in ({key: value}, with_classes({class_key: value})):
        try:
            read(**spec)
        except InputError as error:
            assert error.where.startswith("p.yaml: cpuPolicy")  # noqa: PT017
