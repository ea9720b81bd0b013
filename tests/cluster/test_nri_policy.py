"""The CPU policy under a real kubelet, and containerd 1.7 (trixie) and 2.x (sid)."""

import json
import os
import signal
import sys
from functools import partial
from pathlib import Path

import grpc
import pytest

from closeknit.cpupolicy import journal_format
from closeknit.cri.proto import cri_pb2
from closeknit.host.files.tree import Tree
from closeknit.model.idset import CpuSet, NodeSet
from closeknit.nri.wire import field
from closeknit.samples.hardware import CpuLayout, PowerLayout, add_power
from tests.cluster.harness.node import gpu
from tests.cluster.harness.pod import manifest
from tests.cluster.harness.waiting import wait_for

CLOSEKNIT = Path(sys.executable).with_name("closeknit")
I915, NIC = "gpu.intel.com/i915", "lab.invalid/nic"
BEST_EFFORT = {}
INIT = "initContainerStatuses"
SYNCHRONIZED = "Synchronized with containerd"

# Two of this machine's real CPUs, so that every placement is known beforehand.
RESERVED, OTHER = (CpuSet.of([cpu]) for cpu in sorted(os.sched_getaffinity(0))[:2])
TWO_CPUS = {
    "availableResources": {"cpu": f"cpuset:{RESERVED | OTHER}"},
    "reservedResources": {"cpu": f"cpuset:{RESERVED}"},
}


@pytest.fixture(scope="module", params=["trixie", "sid"])
def suite(request):
    return request.param


@pytest.fixture
def start_policy(lab, tmp_path):
    """Start it on its default socket, and wait until it is synchronized."""

    def start(spec, spawn=lab.spawn):
        config = tmp_path / "policy.yaml"
        header = {"apiVersion": "config.nri/v1alpha1", "kind": "TopologyAwarePolicy"}
        config.write_text(json.dumps(header | {"spec": spec}))
        flags = ("--config-file", config, "--state-dir", tmp_path / "state")
        policy = spawn("nri-policy", CLOSEKNIT, "nri-policy", *flags)
        wait_for("Synchronize", policy.log, lambda log: SYNCHRONIZED in log or not policy.running)
        assert policy.running
        return policy

    return start


def guaranteed(cpu):
    return {"cpu": cpu, "memory": "64Mi"}


def cpus(pod):
    return CpuSet.parse(pod.exec("grep", "Cpus_allowed_list", "/proc/self/status").split()[1])


def resources_sh(pod):
    script = 'set -a; . /.nri-resource-policy/resources.sh; env | grep -E "_(CPUS|MEMS)="'
    return dict(line.split("=") for line in pod.exec("sh", "-c", script).split())


def wait_cpus(pod, wanted):
    wait_for(f"{pod.name} to run on {wanted}", lambda: cpus(pod), wanted.__eq__)


def resize(lab, pod, cpu):
    amounts = {"requests": guaranteed(cpu), "limits": guaranteed(cpu)}
    patch = json.dumps({"spec": {"containers": [{"name": "c0", "resources": amounts}]}})
    lab.kubectl("patch", "pod", pod.name, "--subresource=resize", "-p", patch)
    pod.wait("resized", lambda status: status["containerStatuses"][0]["resources"] == amounts)


def recorded(lab, pod, kind="containerStatuses"):
    """On a fake machine: the CPUs and memory nodes that runc was asked for."""
    container_id = pod.status()[kind][0]["containerID"].rpartition("/")[2]
    cpuset = json.loads(lab.exec("cat", f"/run/lab/cpusets/{container_id}.json"))
    return CpuSet.parse(cpuset["cpus"]), NodeSet.parse(cpuset["mems"])


@pytest.mark.timeout(300)
def test_a_container_that_containerd_has_lost_track_of_is_reported(lab, start_policy):
    policy, pod = start_policy(TWO_CPUS), lab.run_pod(BEST_EFFORT)
    container_id = pod.status()["containerStatuses"][0]["containerID"].rpartition("/")[2]
    kubelet = lab.outside("/run/kubelet.pid").read_text().strip()
    lab.exec("sh", "-c", f"kill -STOP {kubelet}")  # it would replace its newest instance
    try:
        # Without these pipes, containerd cannot load the task when it starts.
        lab.exec("rm", "-r", f"/run/containerd/io.containerd.grpc.v1.cri/containers/{container_id}")
        lab.restart_containerd()
        lost = f"default/{pod.name}/c0: The runtime has lost track"
        wait_for("the problem", policy.log, lambda log: lost in log, 60)
    finally:
        lab.exec("sh", "-c", f"kill -CONT {kubelet}")
    pod.delete()
    tasks = partial(lab.exec, "ctr", "-n", "k8s.io", "tasks", "list", "--quiet")
    wait_for("the end of the container", tasks, lambda ids: container_id not in ids, 60)


def call_cri(lab, method, request):
    socket = lab.outside("/run/containerd/containerd.sock")
    with grpc.insecure_channel(f"unix:{socket}") as channel:
        return channel.unary_unary(f"/runtime.v1.RuntimeService/{method}")(request, timeout=30)


def test_a_container_that_never_started_is_released_after_its_sandbox(lab, start_policy, tmp_path):
    def placed():
        journal = tmp_path / "state" / journal_format.NAME
        records = journal_format.decode(journal.read_bytes(), "")
        return {one.container.name for one in records.values()}

    policy, pod = start_policy(TWO_CPUS), lab.run_pod(BEST_EFFORT)
    status = pod.status()["containerStatuses"][0]
    listed = cri_pb2.ListResponse.FromString(call_cri(lab, "ListContainers", b"")).containers
    (pod_id,) = (one.pod_id for one in listed if status["containerID"].endswith(one.id))
    # A container's name, image and command, and its sandbox's name, by CRI's field numbers.
    sandbox, name = field(1, pod_id.encode()), field(1, field(1, b"never"))
    config = name + field(2, field(1, status["image"].encode())) + field(3, b"true")
    kubelet = lab.outside("/run/kubelet.pid").read_text().strip()
    lab.exec("sh", "-c", f"kill -STOP {kubelet}")  # as if it had ended between its two calls
    try:
        call_cri(lab, "CreateContainer", sandbox + field(2, config) + field(3, name))
        assert "never" in placed()
        policy.stop()
        call_cri(lab, "StopPodSandbox", sandbox)
        start_policy(TWO_CPUS)
        assert "never" in placed()
        wait_for("its release", placed, lambda names: "never" not in names, 60)
    finally:
        lab.exec("sh", "-c", f"kill -CONT {kubelet}")


def test_an_exclusive_cpu_outlasts_a_kill_and_a_containerd_restart(lab, start_policy):
    policy = start_policy(TWO_CPUS)
    # In this order, since the last shared CPU is never taken from a container that runs on it.
    owner = lab.run_pod(guaranteed("1"))
    shared = lab.run_pod(BEST_EFFORT)

    def check(*others):
        for pod in others:
            wait_cpus(pod, RESERVED)
        assert cpus(owner) == OTHER
        assert resources_sh(owner)["EXCLUSIVE_CPUS"] == str(OTHER)

    check(shared)
    assert "Read-only" in owner.exec("sh", "-c", "touch /.nri-resource-policy/x 2>&1 || :")

    policy.stop(signal.SIGKILL)
    meanwhile = lab.run_pod(BEST_EFFORT)
    assert cpus(meanwhile) & OTHER
    policy = start_policy(TWO_CPUS)
    check(shared, meanwhile)

    lab.restart_containerd()
    wait_for("a second Synchronize", policy.log, lambda log: log.count(SYNCHRONIZED) == 2)
    check(lab.run_pod(BEST_EFFORT), shared, meanwhile)

    container_id = owner.status()["containerStatuses"][0]["containerID"].rpartition("/")[2]
    owner.delete()
    tasks = partial(lab.exec, "ctr", "-n", "k8s.io", "tasks", "list", "--quiet")
    wait_for("the runtime to stop the owner", tasks, lambda ids: container_id not in ids, 150)
    wait_cpus(shared, OTHER)
    assert "Traceback" not in policy.log()
    assert policy.stop() == 0


def test_a_resize_takes_a_cpu_and_gives_it_back(lab, start_policy):
    start_policy(TWO_CPUS)
    pod = lab.run_pod(guaranteed("500m"))
    assert resources_sh(pod)["SHARED_CPUS"] == str(OTHER)
    resize(lab, pod, "1")
    wait_for("resources.sh", lambda: resources_sh(pod).get("EXCLUSIVE_CPUS") == str(OTHER))
    shared = lab.run_pod(BEST_EFFORT)
    assert (cpus(shared), cpus(pod)) == (RESERVED, OTHER)
    resize(lab, pod, "500m")
    assert (cpus(shared), cpus(pod)) == (OTHER, OTHER)
    wait_for("resources.sh", lambda: "EXCLUSIVE_CPUS" not in resources_sh(pod))


def test_a_refusal_shows_in_the_pods_status(lab, start_policy):
    def waiting(status):
        return status.get("containerStatuses", [{}])[0].get("state", {}).get("waiting", {})

    start_policy(TWO_CPUS)
    pod = lab.create_pod(guaranteed("2"))
    status = pod.wait("refused", lambda s: waiting(s).get("reason") == "CreateContainerError")
    assert f"default/{pod.name}/c0" in waiting(status)["message"]
    assert "2 exclusive CPUs" in waiting(status)["message"]
    pod.delete()
    assert cpus(lab.run_pod(guaranteed("1"))) == OTHER


def test_pods_run_on_their_devices_node(lab, node, start_plugin, start_policy, tmp_path):
    node.plug(gpu(0, numa_node=1), gpu(1, numa_node=1))
    lab.restart_kubelet(sysfs=node.root)
    start_plugin()
    # These have no device nodes: only the kubelet knows where they are.
    stub = (sys.executable, "-m", "tests.cluster.harness.stub_plugin")
    lab.spawn("stub", *stub, NIC, "--numa", "1", "1")
    spec = {"reservedResources": {"cpu": "750m"}}
    policy = start_policy(spec, node.spawn)
    lab.wait_allocatable({I915: 2, NIC: 2})
    near = CpuSet.parse((node.root / "sys/devices/system/node/node1/cpulist").read_text())
    # Without a hint, all but the first would go to the emptier node.
    for pod in [lab.create_pod(guaranteed("2") | {name: 1}) for name in (I915, I915, NIC)]:
        given, mems = recorded(lab, pod.wait_running())
        assert (len(given), given <= near, list(mems)) == (2, True, [1])

    # PodResources leaves an init container out. The policy restarts while this one runs.
    (init,) = manifest("", [guaranteed("2") | {NIC: 1}], {})["spec"]["containers"]
    pod = lab.create_pod(guaranteed("2"), initContainers=[init | {"name": "init"}])
    pod.wait("initializing", lambda s: s.get(INIT, [{}])[0].get("started"))
    given, mems = recorded(lab, pod, INIT)
    assert (len(given), given <= near, list(mems)) == (2, True, [1])
    policy.stop(signal.SIGKILL)
    (journal := tmp_path / "state" / journal_format.NAME).unlink()
    start_policy(spec, node.spawn)

    def records():
        placed = journal_format.decode(journal.read_bytes(), "") if journal.exists() else {}
        return [one for one in placed.values() if one.container.name == "init"]

    (record,) = wait_for("the init container's record", records)
    assert (record.placement.exclusive, len(record.container.hints)) == (given, 1)


def test_an_annotated_pods_cpus_change_class_and_change_back(lab, node, start_policy):
    def settings(cpu):
        directory = node.root / f"sys/devices/system/cpu/cpu{cpu}"
        names = ("cpufreq/scaling_min_freq", "cpufreq/scaling_max_freq", "cpuidle/state3/disable")
        return tuple(int((directory / name).read_text()) for name in names)

    def wait_fast(fast):
        wanted = [
            (2_900_000, 3_800_000, 1) if cpu in fast else (800_000, 2_000_000, 0)
            for cpu in range(16)
        ]
        wait_for(f"only {fast} to be fast", lambda: [*map(settings, range(16))], wanted.__eq__)

    add_power(tree := Tree(), CpuLayout(sockets=2, cores_per_node=4), PowerLayout())
    tree.write_to(node.root)
    lab.restart_kubelet(sysfs=node.root)
    classes = [
        {"name": "slow", "maxFreq": "2GHz"},
        {"name": "fast", "minFreq": "base", "maxFreq": "turbo", "disabledCstates": ["C6"]},
    ]
    spec = {"cpuClasses": classes, "sharedPoolCPUClass": "slow"}
    start_policy(spec | {"reservedResources": {"cpu": "750m"}}, node.spawn)
    wait_fast(CpuSet())

    document = manifest("fast", [guaranteed("2")], {})
    document["metadata"]["annotations"] = {"cpu-class.resource-policy.nri.io/pod": "fast"}
    pod = lab.create_pod_from(document).wait_running()
    given, _ = recorded(lab, pod)
    assert len(given) == 2
    wait_fast(given)

    pod.delete()
    wait_fast(CpuSet())


def test_an_exclusive_container_and_its_pod_run_without_a_quota(lab, start_policy):
    def quotas():
        uid = lab.get("pod", pod.name)["metadata"]["uid"]
        container_id = pod.status()["containerStatuses"][0]["containerID"].rpartition("/")[2]
        script = (
            f"cd /sys/fs/cgroup; cd cpu 2>/dev/null; cd kubepods/pod{uid}; "
            f"for one in {container_id} .; do cat $one/cpu.max $one/cpu.cfs_quota_us; done; :"
        )
        lines = lab.exec("sh", "-c", f"({script}) 2>/dev/null").splitlines()
        return [line.split()[0].replace("max", "-1") for line in lines]

    start_policy(TWO_CPUS)
    pod = lab.run_pod(guaranteed("1"))
    wait_for("no quota", quotas, ["-1", "-1"].__eq__)
    resize(lab, pod, "500m")
    wait_for("the new quota", quotas, ["50000", "50000"].__eq__)
    resize(lab, pod, "1")
    wait_for("no quota again", quotas, ["-1", "-1"].__eq__)


def test_a_reload_reaches_a_container_by_cri_while_a_pod_drains(lab, start_policy, tmp_path):
    policy = start_policy(TWO_CPUS)
    pod = lab.run_pod({"memory": "64Mi"})
    document = manifest("drain", [BEST_EFFORT], {})
    document["spec"]["terminationGracePeriodSeconds"] = 300
    document["spec"]["containers"][0]["command"] = ["sh", "-c", "trap '' TERM; sleep 20"]
    lab.create_pod_from(document).wait_running()
    lab.kubectl("delete", "pod", "drain", "--wait=false")
    config = tmp_path / "policy.yaml"
    spec = TWO_CPUS | {"reservedResources": {"cpu": f"cpuset:{OTHER}"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"spec": spec}))
    wait_cpus(pod, RESERVED)
    assert pod.status()["containerStatuses"][0]["resources"]["limits"] == {"memory": "64Mi"}
    assert "CRI socket" not in policy.log()
    assert policy.log().count(SYNCHRONIZED) == 1


def test_a_pods_own_amount_is_granted_once(lab, node, start_policy):
    lab.restart_kubelet(sysfs=node.root)
    start_policy({"reservedResources": {"cpu": "750m"}}, node.spawn)
    pod = lab.run_pod({}, {}, {}, resources={"limits": guaranteed("4")})
    ids = [one["containerID"].rpartition("/")[2] for one in pod.status()["containerStatuses"]]
    given = [json.loads(lab.exec("cat", f"/run/lab/cpusets/{id_}.json"))["cpus"] for id_ in ids]
    assert [len(CpuSet.parse(one)) for one in set(given)] == [4]


def test_the_runtime_puts_a_container_in_its_block_io_class(lab, start_policy, tmp_path):
    classes, config = tmp_path / "blockio.yaml", lab.logs.with_name("state") / "containerd.toml"
    classes.write_text(json.dumps({"Classes": {"BestEffort": []}}))
    usual = config.read_text()
    service = '[plugins."io.containerd.service.v1.tasks-service"]'
    config.write_text(f'{usual}{service}\nblockio_config_file = "{classes}"\n')
    try:
        lab.restart_containerd()
        control = {"blockio": {"enable": True, "usePodQoSAsDefaultClass": True}}
        start_policy(TWO_CPUS | {"control": control})
        container_id = lab.run_pod(BEST_EFFORT).status()["containerStatuses"][0]["containerID"]
        info = lab.exec(
            "ctr", "-n", "k8s.io", "containers", "info", container_id.rpartition("/")[2]
        )
        assert "blockIO" in json.loads(info)["Spec"]["linux"]["resources"]

        document = manifest("stray", [BEST_EFFORT], {})
        document["metadata"]["annotations"] = {"blockioclass.resource-policy.nri.io": "absent"}
        lab.create_pod_from(document).wait("the runtime's refusal", lambda s: "absent" in str(s))
    finally:
        config.write_text(usual)
        lab.restart_containerd()
