"""A stock kube-scheduler with our extender, held against one without it."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml

from closeknit.model.dra import API, CPU_DRIVER, GPU_DRIVER
from closeknit.report.node_report import SETUP, decode_setup
from lab.fake_machine import Shape, generate
from tests.cluster.harness.claims import claiming_pod, cpu_request, gpu_request
from tests.cluster.harness.node import gpu
from tests.cluster.harness.numa import numa_kubelet
from tests.cluster.harness.pod import Pod, manifest
from tests.cluster.harness.waiting import wait_for
from tests.support.shared import REPOSITORY

CLOSEKNIT = Path(sys.executable).with_name("closeknit")
CRD = "deploy/chart/files/noderesourcetopologies.yaml"
NIC, I915, MILLICORES = "lab.invalid/nic", "gpu.intel.com/i915", "gpu.intel.com/millicores"
MANUAL = REPOSITORY / "docs/scheduler.md"
OURS = {"schedulerName": "closeknit"}


@pytest.fixture
def start_schedulers(lab, gates, tmp_path):
    """Runs kube-scheduler as the manual says. Returns a function that starts the extender anew."""
    lab.kubectl("apply", "-f", CRD)
    kubeconfig = lab.exec("sh", "-c", "echo $KUBECONFIG").strip()
    section = MANUAL.read_text().partition("## Running it yourself")[2]
    config = yaml.safe_load(section.split("```")[1].removeprefix("yaml"))
    config |= {"clientConnection": {"kubeconfig": kubeconfig}, "podMaxBackoffSeconds": 1}
    # An earlier test's kube-scheduler would hold the lease for another 15 seconds.
    lease = config["leaderElection"]["resourceName"]
    lab.kubectl("delete", "lease", lease, "--namespace=kube-system", "--ignore-not-found")
    (tmp_path / "scheduler.json").write_text(json.dumps(config))
    stock = ("kube-scheduler", "--secure-port=0", f"--config={tmp_path}/scheduler.json")
    stock += (f"--feature-gates={gates}",)

    def start_extender():
        daemon = lab.spawn("extender", CLOSEKNIT, "scheduler")
        daemon.wait_log("Serving /filter")
        return daemon

    lab.spawn("kube-scheduler", *stock)
    yield start_extender
    lab.kubectl("delete", "deployments,noderesourcetopologies,poddisruptionbudgets", "--all")
    lab.kubectl("delete", "priorityclass", "urgent", "--ignore-not-found")
    assert not any("Traceback" in daemon.log() for daemon in lab.daemons)


def start_agent(lab, spawn, directory, config):
    (directory / "agent.json").write_text(json.dumps(config))
    lab.kubectl("delete", "noderesourcetopologies", "--all")  # an earlier test's
    spawn(
        "agent",
        CLOSEKNIT,
        "agent",
        "--report",
        "--node-name=lab",
        f"--config={directory}/agent.json",
    )
    wait_for(
        "the report",
        lambda: lab.get("noderesourcetopologies"),
        lambda it: "closeknit/usage" in str(it),
    )


def guaranteed(cpus, **more):
    return {"cpu": cpus, "memory": "64Mi", **more}


def deploy(lab, name, limits, **spec):
    template = manifest(name, [limits], spec | {"restartPolicy": "Always"})
    labels = {"app": name}
    spec = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": template["spec"]},
    }
    document = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}}
    lab.kubectl("create", "-f", "-", stdin=json.dumps(document | {"spec": spec}))


def burst(lab, name, all_limits):
    pods = [manifest(f"{name}-{n}", [limits], OURS) for n, limits in enumerate(all_limits)]
    for pod in pods:
        pod["metadata"]["labels"] = {"app": name}
    lab.kubectl(
        "create", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": pods})
    )


def pods_of(lab, app):
    return lab.get("pods", "-l", f"app={app}")["items"]


def state(pod):
    status = pod["status"]
    reasons = [one.get("reason") for one in status.get("conditions", ())]
    if status.get("reason") or "Unschedulable" in reasons:
        return status.get("reason") or "Unschedulable"
    return status["phase"]


def settled(lab, app, count):
    def done(states):
        return states.total() == count and not states["Pending"]

    return wait_for(app, lambda: Counter(map(state, pods_of(lab, app))), done, 90)


def test_a_fragmented_node_gets_no_pod_that_it_would_refuse(lab, tmp_path, start_schedulers):
    generate(tmp_path / "machine", Shape(nodes=2, cores_per_node=8))
    options = {"policy": "single-numa-node", "cpu_manager": "static"}
    with numa_kubelet(lab, tmp_path / "machine", {NIC: ["0", "1", "1"]}, {}, **options):
        start_agent(lab, lab.spawn, tmp_path, {"gpu": {"enabled": False}})
        extender = start_schedulers()
        first, second = (lab.run_pod(guaranteed(10)) for _ in range(2))

        # 11 CPUs are free, and 6 on the better NUMA node.
        deploy(lab, "stock", guaranteed(8))
        wait_for(
            "failed pods",
            lambda: Counter(map(state, pods_of(lab, "stock"))),
            lambda states: states["TopologyAffinityError"] > 1,
        )
        lab.kubectl("delete", "deployment", "stock")
        lab.kubectl("delete", "pods", "-l", "app=stock", "--force", "--wait=false")

        deploy(lab, "ours", guaranteed(8), **OURS)
        assert settled(lab, "ours", 1) == {"Unschedulable": 1}
        waiting = Pod(lab.kubectl, pods_of(lab, "ours")[0]["metadata"]["name"])
        assert "8 exclusive CPUs" in waiting.wait_unschedulable()
        assert "8 exclusive CPUs" in lab.kubectl(
            "get", "events", "--field-selector=reason=FailedScheduling"
        )
        first.delete()
        waiting.wait_running()
        assert [state(pod) for pod in pods_of(lab, "ours")] == ["Running"]

        extender.stop()
        start_schedulers()
        lab.kubectl("delete", "deployment", "ours")
        waiting.kubectl("delete", "pods", "-l", "app=ours", "--force")
        second.delete()
        # The node's total has room for five of these, and its NUMA nodes for two each.
        burst(lab, "burst", [guaranteed(6, **{NIC: n % 2}) for n in range(30)])
        assert settled(lab, "burst", 30) == {"Running": 4, "Unschedulable": 26}


def test_fractions_are_scheduled_card_by_card(lab, node, tmp_path, start_schedulers):
    node.plug(gpu(0), gpu(1))
    start_agent(lab, node.spawn, tmp_path, {"gpu": {"sharedDevNum": 10, "resourceManager": True}})
    start_schedulers()
    wait_for(
        "millicores", lab.allocatable, lambda offered: offered.get(MILLICORES) and offered.get(I915)
    )
    burst(lab, "shares", [{I915: 1, MILLICORES: 600}] * 3)
    assert settled(lab, "shares", 3) == {"Running": 2, "Unschedulable": 1}
    cards = set()
    for pod in pods_of(lab, "shares"):
        metadata = pod["metadata"]
        if state(pod) == "Running":
            cards.add(card := metadata["annotations"]["gas-container-cards"])
            assert "closeknit/gpus" in metadata["annotations"]
            assert card in Pod(lab.kubectl, metadata["name"]).exec("ls", "/dev/dri").split()
        else:
            assert "600 millicores" in Pod(lab.kubectl, metadata["name"]).wait_unschedulable()
    assert cards == {"card0", "card1"}

    lab.label_gpus("disable-card1=true")
    lab.wait_allocatable({I915: 11, MILLICORES: 1600, "gpu.intel.com/tiles": 1})
    pair = manifest("pair", [{I915: 1, MILLICORES: 100}] * 2, OURS)
    pair["metadata"]["annotations"] = {"gas-deny": "card0", "gas-same-gpu": "c0,c1"}
    pod = lab.create_pod_from(pair)
    assert "within gas-deny and gas-same-gpu" in pod.wait_unschedulable()
    lab.label_gpus("disable-card1-")
    assert (
        pod.wait_running().get()["metadata"]["annotations"]["gas-container-cards"] == "card1|card1"
    )
    assert "card1" in pod.exec("ls", "/dev/dri", container="c1").split()


@pytest.mark.parametrize(
    ("each", "urgent", "evictions"),
    [(400, 700, 2), (340, 600, 1)],
    ids=["the totals refuse it", "only the extender refuses it"],
)
def test_an_urgent_pod_evicts_just_enough_from_one_card(
    lab, node, tmp_path, start_schedulers, each, urgent, evictions
):
    node.plug(gpu(0), gpu(1))
    start_agent(lab, node.spawn, tmp_path, {"gpu": {"sharedDevNum": 10, "resourceManager": True}})
    extender = start_schedulers()
    lab.kubectl("create", "priorityclass", "urgent", "--value=1000")
    wait_for(
        "millicores", lab.allocatable, lambda offered: offered.get(MILLICORES) and offered.get(I915)
    )
    # The victims take a while to go, and their replacements want the same room meanwhile.
    deploy(lab, "low", {I915: 1, MILLICORES: each}, terminationGracePeriodSeconds=2, **OURS)
    lab.kubectl("scale", "deployment", "low", "--replicas=4")
    assert settled(lab, "low", 4) == {"Running": 4}
    cards = {
        pod["metadata"]["name"]: pod["metadata"]["annotations"]["gas-container-cards"]
        for pod in pods_of(lab, "low")
    }
    assert Counter(cards.values()) == {"card0": 2, "card1": 2}

    # The newest pod would be the first to go, but a budget protects it.
    protected = max(pods_of(lab, "low"), key=lambda pod: pod["status"]["startTime"])
    protected = protected["metadata"]["name"]
    lab.kubectl("label", "pod", protected, "protected=yes")
    lab.kubectl("create", "pdb", "kept", "--selector=protected=yes", "--min-available=1")

    spec = OURS | {"priorityClassName": "urgent"}
    created = manifest("urgent", [{I915: 1, MILLICORES: urgent}], spec)
    lab.kubectl("create", "-f", "-", stdin=json.dumps(created))
    card = Pod(lab.kubectl, "urgent").wait_running().get()["metadata"]["annotations"]
    evicted = cards.keys() - [pod["metadata"]["name"] for pod in pods_of(lab, "low")]
    assert [cards[name] for name in evicted] == [card["gas-container-cards"]] * evictions
    assert protected not in evicted
    assert extender.log().count(" preempts ") == 1
    events = lab.get("events", "--field-selector=reason=Preempted")["items"]
    uid = Pod(lab.kubectl, "urgent").get()["metadata"]["uid"]
    assert {one["involvedObject"]["name"] for one in events if uid in one["message"]} == evicted


@pytest.mark.parametrize("gates", ["DRAConsumableCapacity=true"])
def test_plugin_pods_are_kept_off_what_claims_hold(lab, node, tmp_path, start_schedulers):
    def create(*items):
        listed = {"apiVersion": "v1", "kind": "List", "items": items}
        lab.kubectl("create", "-f", "-", stdin=json.dumps(listed))

    def device_class(name):
        selectors = [{"cel": {"expression": f'device.driver == "{name}"'}}]
        kind = {"apiVersion": API, "kind": "DeviceClass"}
        return kind | {"metadata": {"name": name}, "spec": {"selectors": selectors}}

    def reported():
        (report,) = lab.get("noderesourcetopologies")["items"]
        return decode_setup(report["metadata"]["annotations"][SETUP], "")

    node.plug(gpu(0), gpu(1))
    lab.restart_kubelet(sysfs=node.root)
    config = {
        "gpu": {"sharedDevNum": 4, "resourceManager": True},
        "cpuPolicy": {"pinCPU": True},
        "dra": {"gpu": True, "cpu": True, "shareableOn134": True},
    }
    start_schedulers()
    start_agent(lab, node.spawn, tmp_path, config)
    assert reported().dra_drivers == {GPU_DRIVER, CPU_DRIVER}
    create(device_class(GPU_DRIVER), device_class(CPU_DRIVER))
    create(*claiming_pod("holder", gpu_request(millicores=600), cpu_request(6), **OURS))
    holder = Pod(lab.kubectl, "holder").wait_running()
    create(*claiming_pod("second", gpu_request(millicores=600), **OURS))
    second = Pod(lab.kubectl, "second").wait_running()
    assert {
        one.exec("sh", "-c", "cd /dev/dri; ls -d card*").strip() for one in (holder, second)
    } == {"card0", "card1"}

    # The node's totals have room for all three, so only the extender can hold two of them back.
    wait_for("millicores", lab.allocatable, lambda seen: seen.get(MILLICORES) and seen.get(I915))
    create(
        manifest("fraction", [{I915: 1, MILLICORES: 500}], OURS),
        manifest("cpus", [guaranteed(10)], OURS),
        manifest("small", [{I915: 1, MILLICORES: 300}], OURS),
    )
    fraction, cpus, small = (Pod(lab.kubectl, name) for name in ("fraction", "cpus", "small"))
    assert "500 millicores" in fraction.wait_unschedulable()
    assert "10 exclusive CPUs" in cpus.wait_unschedulable()
    small.wait_running()

    # On the node itself, `plan` finds the claims in the agent's state.
    pods = [*claiming_pod("a", gpu_request(millicores=500)), manifest("b", [guaranteed(10)], {})]
    pods += claiming_pod("c", gpu_request(millicores=400))
    (tmp_path / "pods.json").write_text(json.dumps(pods))
    files = tmp_path / "pods.json", f"--config={tmp_path}/agent.json"
    planner = node.spawn("plan", CLOSEKNIT, "plan", *files)
    planner.wait_log("c: placed")
    assert planner.log().count(": not placed") == 2

    holder.delete()
    fraction.wait_running()
    cpus.wait_running()
    second.delete()
    lab.kubectl("delete", "deviceclasses,resourceclaimtemplates,resourceslices", "--all")
