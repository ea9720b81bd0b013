"""`nodes`, and the commands that take --node."""

import json
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from bench.scheduler_cluster import machine, ways_to_run
from bench.simulated_node import SimulatedNode
from closeknit.cli import common, nodes
from closeknit.demo.demo import manifest
from closeknit.parse.fields import Field
from closeknit.parse.manifests import read_pod
from closeknit.report.node_report import OVERVIEW, SETUP, USAGE
from closeknit.report.overview_wire import Part, Problem
from closeknit.samples.catalog import build_sample
from tests.support.cli import closeknit
from tests.support.fleet import FINE, REPORTS, Fleet, texts_of

SETUPS = ways_to_run(machine(1, 8, (0, 0, 1, 1)))
OURS = next(one for one in SETUPS if one.cpu_policy)
STATIC = next(one for one in SETUPS if one.kubelet.static_cpus)
BEST_EFFORT = replace(STATIC, kubelet=replace(STATIC.kubelet, policy=OURS.kubelet.policy))
SICK = replace(
    FINE,
    parts=(Part("GPU plugin", "is fine", True), Part("CPU policy", "waits", False)),
    problems=(Problem("runtime_not_connected", "error", "CPU policy", None, None, "waits", None),),
)


def node_with(setup, **requests_by_pod):
    node = SimulatedNode(setup)
    for name, requests in requests_by_pod.items():
        assert node.start(replace(read_pod(Field(manifest(name, requests), name)), uid=name))
    return node


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    with Fleet(tmp_path) as fleet:
        monkeypatch.setenv("KUBECONFIG", str(fleet.kubeconfig))
        yield fleet


def rows(*options):
    result = closeknit("nodes", "-o", "json", *options)
    return result.exit_code, {one["name"]: one for one in json.loads(result.stdout)["nodes"]}


def free(row):
    return [(one["free_gpus"], one["free_cpus"], one["stranded_gpus"]) for one in row["numa_nodes"]]


def test_free_and_stranded_gpus_under_either_manager(fleet):
    for name, setup in (("ours", OURS), ("static", STATIC)):
        fleet.add(name, texts_of(node_with(setup, full={"cpu": 16, "i915": 1})))
    status, found = rows()
    assert (status, found["ours"]["remote_pods"]) == (0, [])
    for row in found.values():
        assert (row["health"], free(row)[1], free(row)[0][0::2]) == ("fine", (1, 0, 1), (2, 0))
    assert "GPUs: 6 of 8 free, 2 of them stranded" in closeknit("nodes").stdout


@pytest.mark.parametrize("setup", [OURS, BEST_EFFORT], ids=["ours", "static"])
def test_a_pod_that_is_wider_than_its_gpus_node_is_remote(fleet, setup):
    fleet.add("a", texts_of(node_with(setup, wide={"cpu": 20, "i915": 1})))
    (pod,) = rows()[1]["a"]["remote_pods"]
    assert "wide" in pod


def test_a_report_of_the_last_release_gives_the_same_amounts(fleet):
    texts = texts_of(node_with(OURS, one={"cpu": 4, "i915": 1}))
    fleet.add("new", texts)
    fleet.add("old", {key: texts[key] for key in (SETUP, USAGE)})
    status, found = rows()
    assert (status, found["old"]["health"], free(found["old"])) == (
        3,
        "unknown",
        free(found["new"]),
    )


@pytest.mark.parametrize(
    ("given", "health", "cause"),
    [
        ({"health": SICK, "agent": ("0/1", "Running")}, "error", "CPU policy: waits"),
        ({"agent": ("0/1", "CrashLoopBackOff")}, "error", "CrashLoopBackOff"),
        ({"agent": ("0/1", "Running")}, "error", "not ready"),
        ({"state": "NotReady,SchedulingDisabled"}, "error", "the node is NotReady"),
        ({"texts": {OVERVIEW: "1:AAAA"}}, "unknown", "is damaged"),
        ({"texts": None}, "unknown", "publishes no report"),
        ({"texts": None, "agent": None}, "no-agent", ""),
        ({"agent": None, "state": "Ready,SchedulingDisabled"}, "fine", ""),
    ],
)
def test_health(fleet, given, health, cause):
    given = dict(given)
    fleet.add("a", **{"texts": texts_of(node_with(OURS), given.pop("health", FINE))} | given)
    status, found = rows()
    assert (found["a"]["health"], cause in (found["a"]["cause"] or "")) == (health, True)
    assert status == {"fine": 0, "error": 1}.get(health, 3)


def test_a_large_cluster_fits_one_screen_and_shows_progress(fleet, monkeypatch):
    texts = texts_of(node_with(OURS))
    for number in range(700):
        fleet.add(f"n{number:03}", texts, agent=("0/1", "Error") if number > 600 else None)
    monkeypatch.setattr(nodes, "PATIENCE_SECONDS", 0.01)
    fleet.before_page = lambda: time.sleep(0.05)
    result = closeknit("nodes")
    lines = result.stdout.splitlines()
    assert (len(lines) <= 40, lines[1].split()[:2]) == (True, ["n601", "error"])
    assert "n601 and 98 more: the agent's pod is Error" in result.stdout
    assert "Reading the nodes' reports" in result.stderr
    assert len(closeknit("nodes", "--all").stdout.splitlines()) > 700


def test_status_and_topology_need_only_the_report(fleet):
    fleet.add("a", texts_of(node_with(OURS, train={"cpu": 4, "i915": 1})))
    fleet.forbidden = {"pods", "nodes", "namespaces"}
    result = closeknit("status", "--node", "a")
    assert (result.exit_code, "default/train" in result.stdout) == (0, True)
    assert "Verified: against the kernel." in result.stdout
    assert "2 NUMA nodes" in closeknit("topology", "--node", "a").stdout
    assert (rows()[1]["a"]["health"], fleet.commands) == ("fine", [])


def test_the_report_of_a_dead_agent_is_not_called_fine(fleet):
    fleet.add("a", texts_of(node_with(OURS)), agent=("0/1", "OOMKilled"))
    result = closeknit("status", "--node", "a")
    assert (result.exit_code, "out of date: the agent's pod is OOMKilled" in result.stdout) == (
        1,
        True,
    )


@pytest.mark.parametrize("command", ["status", "topology", "doctor"])
def test_without_a_report_the_agents_pod_answers(fleet, command):
    fleet.add("a")
    fleet.add("b")
    fleet.forbidden, fleet.result = {REPORTS}, (1, b"one\n\x1b[2Jtwo\n", b"a note\n")
    result = closeknit(command, "--node", "b", "-o", "json")
    assert fleet.commands == [("system/agent-b", "closeknit", command, "--output=json")]
    assert (result.stderr, result.exit_code) == ("a note\n", 1)
    assert result.stdout == "one\n\\x1b[2Jtwo\n"


def test_a_snapshot_through_standard_output(fleet, tmp_path):
    fleet.add("a")
    fleet.result = 0, closeknit("snapshot", "-", "--root", "sample:server").stdout_bytes, b""
    file = tmp_path / "a.tar.xz"
    assert closeknit("snapshot", file, "--node", "a").exit_code == 0
    direct = closeknit("topology", "--root", "sample:server").stdout
    assert closeknit("topology", "--root", file).stdout == direct
    before = file.read_bytes()
    for fleet.result in ((2, b"", b"Error: no\n"), (0, b"\x1f\x8bcut", b""), (None, b"", b"")):
        assert closeknit("snapshot", file, "--node", "a").exit_code == 2
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "forbidden", "said"),
    [
        ("--node=far", "", "the cluster has no node 'far'"),
        ("--node=bare", "", "no pod of closeknit's agent is on bare"),
        ("--node=sick", "", "is ImagePullBackOff. See `kubectl describe pod -n system agent-sick`"),
        ("--node=twice", "", "namespaces system and tenant. Choose one with -n"),
        ("--node=twice", "pods", "Give the agent's namespace with -n"),
        ("--node=twice -n system", "pods/exec", "get and create on pods/exec in namespace system"),
        ("--node=twice --context=dev", "", "has no context 'dev'"),
        ("--node=twice --config=a.yaml", "", "--config cannot be used with --node"),
        ("--node=", "", "--node needs a name"),
        ("--context=it", "", "--context needs --node"),
    ],
)
def test_what_stands_in_the_way_is_named(fleet, arguments, forbidden, said):
    fleet.add("bare", agent=None)
    fleet.add("sick", agent=("0/1", "ImagePullBackOff"))
    fleet.add("twice")
    fleet.add("twice", namespace="tenant")
    fleet.forbidden = {forbidden}
    result = closeknit("doctor", *arguments.split())
    assert (result.exit_code, said in result.stderr, fleet.commands) == (2, True, [])


def test_in_the_agents_pod_its_arguments_are_the_defaults(tmp_path, monkeypatch):
    build_sample("server").write_to(root := tmp_path / "host")
    (config := tmp_path / "agent.yaml").write_text("gpu: {}")
    record = {"format": 1, "namespace": "system", "name": "default"}
    spec = {"reservedResources": {"cpu": "cpuset:999"}}
    (tmp_path / "last-policy.json").write_text(json.dumps(record | {"spec": spec}))
    words = f"--root={root}", "--config", config, f"--state-dir={tmp_path}", "--report"
    arguments = "\n".join(map(str, (*words, "--config-namespace=system")))
    monkeypatch.setenv(common.AGENT_ARGUMENTS, arguments)
    assert "Sample server" in closeknit("topology").stdout
    assert "Sample server" not in closeknit("topology", "--root=sample:laptop").stdout
    for command in ("doctor", "plan"):
        assert "TopologyAwarePolicy system/default" in closeknit(command).output
    spec = {"reservedResources": {"cpu": 1}, "log": {"debug": ["policy"]}}
    (tmp_path / "last-policy.json").write_text(json.dumps(record | {"spec": spec}))
    for command in ("doctor", "plan"):
        assert "system/default: log.debug has no effect" in closeknit(command).stderr


# It stands in for macOS and Windows, which lack these or have them only in part.
ELSEWHERE = """
import os, socket, sys
from contextlib import suppress
import asyncio, subprocess, shutil, tarfile, tempfile, pathlib
for name in ("asyncinotify", "fcntl", "grp", "pwd", "resource", "termios"):
    sys.modules[name] = None
for name in ("sched_getaffinity", "getxattr", "O_PATH", "O_TMPFILE", "memfd_create", "eventfd"):
    delattr(os, name)
for name in ("AF_NETLINK", "SO_PEERCRED", "SO_PEERSEC"):
    delattr(socket, name)
from closeknit.cli.main import main
for line in sys.argv[1:]:
    with suppress(SystemExit):
        main(line.split())
"""


def test_a_laptops_commands_import_nothing_that_only_linux_has(fleet, tmp_path):
    fleet.add("a", texts_of(node_with(OURS)))
    (pod := tmp_path / "pod.json").write_text(
        json.dumps(manifest("p", {"cpu": 2}) | {"kind": "Pod"})
    )
    (config := tmp_path / "agent.yaml").write_text("cpuPolicy: {pinCPU: true}")
    file = tmp_path / "a.tar"
    fleet.put("pods", manifest("p", {"cpu": 2}))
    commands = [
        *("nodes", "status --node a", "topology --node a", "doctor --node a"),
        *(f"explain {pod} --node a", "explain pod/p"),
        f"snapshot {file} --root sample:server",
        *(f"{one} --root {file}" for one in ("topology", "doctor", "labels", f"explain {pod}")),
        f"plan {pod} --config {config} --root {file}",
        "completion bash",
    ]
    done = subprocess.run([sys.executable, "-c", ELSEWHERE, *commands], capture_output=True)
    assert (done.returncode, b"Error" in done.stderr) == (0, False), done.stderr.decode()


def test_ready_waits_for_every_agent_and_names_the_nodes_of_the_others(fleet):
    def ready(wanted, created, updated, count, generation=1):
        status = {"observedGeneration": 1, "numberReady": count, "updatedNumberScheduled": updated}
        status |= {"desiredNumberScheduled": wanted, "currentNumberScheduled": created}
        fleet.daemon_set = {"metadata": {"generation": generation}, "status": status}
        result = closeknit("ready", "system/agent", "--timeout=0")
        return result.exit_code, result.stdout.splitlines()

    fleet.add("a")
    assert ready(1, 1, 1, 1) == (0, ["Ready: 1 of 1 agent. Up to date: 1."])
    assert ready(1, 1, 1, 1, generation=2) == (1, ["Ready: 1 of 1 agent. Up to date: 0."])
    status, (line,) = ready(0, 0, 0, 0)
    assert (status, line.partition(".")[0]) == (1, "No node has an agent")
    fleet.add("b", agent=("0/1", "Running"))
    fleet.add("c", agent=("0/1", "ImagePullBackOff"))
    fleet.agents.append(("system", ["agent-of-another-release", "0/1", "Running", "d"]))
    assert ready(4, 3, 3, 1) == (
        1,
        [
            "Ready: 1 of 4 agents. Up to date: 3.",
            "b: the agent is not ready. See `closeknit status --node b`.",
            "c: the agent's pod is ImagePullBackOff. See `kubectl describe pod -n system agent-c`.",
            "Some nodes have no pod. See `kubectl describe daemonset -n system agent`.",
        ],
    )
    assert closeknit("ready", "system/typo").exit_code == 2
