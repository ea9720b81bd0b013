"""`explain TYPE/NAME`, and manifests of pods that run already."""

import json

import pytest
from msgspec.structs import replace

from bench.scheduler_cluster import GPU, machine, node_setup
from bench.simulated_node import SimulatedNode
from closeknit.cli.complete_names import completions
from closeknit.cli.options.targets import targets_in
from closeknit.gpu.fractions.allocation import MILLICORES
from closeknit.kubelet.active_pods import Holding, ListedPod
from closeknit.kubelet.listed_state import with_unread_managers
from closeknit.kubelet.state import decode
from closeknit.model.errors import InputError
from closeknit.parse.fields import Field
from closeknit.parse.manifests import read_pod
from lab.fake_machine import Shape, generate
from tests.scheduler.test_cache import OURS, SINGLE
from tests.support import claims
from tests.support.cli import closeknit
from tests.support.fleet import REPORTS, Fleet, texts_of

SMALL = machine(1, 4, (0, 1))  # two NUMA nodes of 8 CPUs and one GPU each; 2 CPUs are reserved
KUBELETS, POLICY = node_setup(SMALL, SINGLE), node_setup(SMALL, policy=OURS)
FRACTIONS = node_setup(SMALL, fractions=True)
TAINT = {"key": "gpu", "value": "yes", "effect": "NoSchedule"}
REFUSED = {"phase": "Failed", "reason": "TopologyAffinityError", "message": "Pod was rejected: no"}
NO_NODE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "0/1"}


def pod(name, limits, status=None, owner=None, **spec):
    limits = {key: str(n) for key, n in {"memory": "256Mi", "cpu": 1, **limits}.items()}
    owners = (
        [{"apiVersion": owner["apiVersion"], "kind": owner["kind"], **owner["metadata"]}]
        if owner
        else []
    )
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "team", "uid": name, "ownerReferences": owners},
        "spec": {"containers": [{"name": "main", "resources": {"limits": limits}}], **spec},
        "status": status or {"phase": "Pending", "conditions": [NO_NODE]},
    }


def workload(api, kind, name, owner=None, **spec):
    return pod(name, {}, owner=owner) | {
        "apiVersion": api,
        "kind": kind,
        "spec": spec,
        "status": {},
    }


class Cluster(Fleet):
    def node(self, name, setup=KUBELETS, *running, labels=None, has_report=True, **spec):
        node = SimulatedNode(setup)
        for one in running:
            assert node.start(read_pod(Field(one, "pod")))
            one["spec"]["nodeName"], one["status"] = name, {"phase": "Running"}
            self.put("pods", one)
        node.names = {uid: f"team/{uid}" for uid in node.pods}
        self.add(name, texts_of(node) if has_report else None, agent=None)
        amounts = {"cpu": "14", "memory": "64Gi", "pods": "110", GPU: str(len(setup.devices[GPU]))}
        status = {"allocatable": amounts | {MILLICORES: "2000"}}
        metadata = {"name": name, "labels": labels or {}}
        self.put("nodes", {"metadata": metadata, "spec": spec, "status": status})


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    with Cluster(tmp_path) as cluster:
        monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
        yield cluster


def explain(*arguments, **options):
    result = closeknit("explain", *arguments, **options)
    print(result.stdout, result.stderr)
    return result.exit_code, " ".join((result.stdout + result.stderr).split())


def finding(name):
    (subject,) = json.loads(closeknit("explain", name, "-o", "json").stdout)["objects"]
    return subject["pods"][0]


@pytest.mark.parametrize(
    ("words", "names"),
    [
        ("pod/a deploy/b", "pod/a deploy/b"),
        ("sts a b.c", "sts/a sts/b.c"),
        ("pytorchjobs.kubeflow.org/a", "pytorchjobs.kubeflow.org/a"),
        *((file, "") for file in ("pod/x", "pod/y.yaml", "dir/typo", "a.yaml b", "-", "pod x")),
    ],
)
def test_what_exists_or_looks_like_a_file_is_one(words, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dir").mkdir()
    if words.startswith("pod"):
        (tmp_path / "pod").mkdir()
        (tmp_path / "pod/x").touch()
    assert " ".join(map(str, targets_in(words.split()))) == names


@pytest.mark.parametrize("words", ["pod/a b.yaml", "deploy"])
def test_half_a_name_is_an_error(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError):
        targets_in(words.split())


def test_a_pending_pod_gets_each_kind_of_nodes_cause_and_fix(cluster):
    zone = {"zone": "a"}
    for name in ("split-1", "split-2"):
        cluster.node(name, KUBELETS, *(pod(name + x, {"cpu": 4}) for x in "xy"), labels=zone)
    cluster.node("full", KUBELETS, pod("hog", {"cpu": "9500m"}), labels=zone)
    cluster.node("tainted", labels=zone, taints=[TAINT])
    cluster.node("cordoned", labels=zone, unschedulable=True)
    cluster.node("far", labels={"zone": "b"})
    cluster.put("pods", pod("p", {"cpu": 5}, nodeSelector=zone))
    fixes = {" ".join(one["names"]): " ".join(one["fixes"]) for one in finding("po/p")["nodes"]}
    assert fixes.pop("split-1 split-2").startswith("Ask for cpu: 4 instead of 5.")
    assert fixes == {
        "full": "Request at most cpu: 4500m in total. Move the pod team/hog off the node.",
        "tainted": "Tolerate {key: gpu, operator: Exists}.",
        "cordoned": "Run `kubectl uncordon cordoned`.",
        "far": "Drop zone from the pod's nodeSelector, or label the node zone=a.",
    }
    status, text = explain("pod", "p")
    assert (status, "fits on 0 of 6 nodes" in text, "free on node 1" in text) == (1, True, True)


def test_a_pending_pods_claims_are_explained(cluster):
    cluster.node("a")
    cluster.put("deviceclasses", claims.device_class())
    cluster.put("resourceslices", claims.resource_slice(claims.device("d0")))
    cluster.put("resourceclaims", wanted := claims.claim(claims.request(count=2), name="two"))
    wanted["metadata"]["namespace"] = "team"
    cluster.put("pods", pod("p", {}, resourceClaims=[{"name": "c", "resourceClaimName": "two"}]))
    status, text = explain("pod/p", "--kubernetes=1.35")
    assert (status, "fits on 0 of 1 node" in text, "needs 2 devices" in text) == (1, True, True)


def test_affinity_and_tolerations_count(cluster):
    cluster.node("a", labels={"gpus": "8"}, taints=[TAINT])
    cluster.node("b", labels={"gpus": "2"})
    term = {"matchExpressions": [{"key": "gpus", "operator": "Gt", "values": ["4"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    spec = {"affinity": {"nodeAffinity": required}, "tolerations": [{"operator": "Exists"}]}
    cluster.put("pods", pod("p", {}, **spec))
    status, text = explain("pod/p")
    assert status == 1
    for said in ("a: fits", "requires gpus Gt [4]", "The scheduler's verdict stands"):
        assert said in text


@pytest.mark.parametrize(
    ("spec", "node", "forbidden", "said"),
    [
        ({"volumes": [{"persistentVolumeClaim": {}}]}, {}, "", "Not checked: the pod's volumes"),
        ({}, {"has_report": False}, "", "has no report"),
        ({}, {}, "nodes", "Not checked: the node's taints"),
        ({}, {}, "pods", "Not checked: other pods' requests"),
        ({}, {}, REPORTS, f"Allow the verb list on {REPORTS}"),
    ],
)
def test_a_node_fits_only_if_everything_was_checked(cluster, spec, node, forbidden, said):
    cluster.node("a", **node)
    cluster.put("pods", pod("p", {}, **spec))
    cluster.forbidden.add(forbidden)
    text = explain("pod/p")[1]
    assert "fits on 0 of 1 node and may fit on 1" in text
    assert said in text


def test_a_failed_pod_has_the_real_refusal_and_its_cause(cluster):
    cluster.node("a")
    cluster.put("pods", pod("p", {"cpu": 9}, REFUSED, nodeName="a"))
    cluster.put("pods", pod("q", {"cpu": 2}, REFUSED, nodeName="a"))
    status, text = explain("pod/p")
    assert (status, "Status: TopologyAffinityError: Pod was rejected: no" in text) == (1, True)
    assert "Fix: Ask for cpu: 8 instead of 9." in text
    assert "The node has room for it now" in explain("pod/q")[1]


def test_without_a_report_a_failed_pod_costs_one_command_on_its_node(cluster):
    cluster.add("a")
    amounts = {"cpu": "64", "memory": "64Gi", "pods": "110", GPU: "4"}
    cluster.put("nodes", {"metadata": {"name": "a"}, "status": {"allocatable": amounts}})
    cluster.result = 0, closeknit("snapshot", "-", "--root=sample:server").stdout_bytes, b""
    cluster.put("pods", pod("p", {GPU: 3}, REFUSED, nodeName="a"))
    cluster.put("pods", pod("q", {}, {"phase": "Running"}, nodeName="a"))
    status, text = explain("pod/p")
    assert (status, f"Ask for {GPU}: 2 instead of 3" in text) == (1, True)
    assert [words[2] for words in cluster.commands] == ["snapshot"]
    cluster.commands.clear()
    explain("pod/p", "pod/q")
    assert sorted(words[2] for words in cluster.commands) == ["snapshot", "status"]


def test_a_refusal_for_the_nodes_totals_has_only_that_cause(cluster):
    cluster.node("a", POLICY, pod("hog", {"cpu": 12}))
    cluster.put("pods", pod("p", {"cpu": 4}, REFUSED | {"reason": "OutOfcpu"}, nodeName="a"))
    fixes = ["Request at most cpu: 2 in total.", "Move the pod team/hog off the node."]
    assert finding("pod/p")["fixes"] == fixes


def test_the_agents_own_refusal_is_not_tried_again_without_a_report(cluster):
    cluster.node("a", POLICY, has_report=False)
    waiting = {"reason": "CreateContainerError", "message": "closeknit cannot place team/p/main"}
    status = {"phase": "Pending", "containerStatuses": [{"state": {"waiting": waiting}}]}
    cluster.put("pods", pod("p", {}, status, nodeName="a"))
    status, text = explain("pod/p")
    assert (status, "closeknit's agent has refused it" in text) == (1, True)


def test_an_event_tells_a_stuck_pod_from_one_that_starts(cluster):
    cluster.node("a")
    cluster.put("pods", pod("p", {}, {"phase": "Pending"}, nodeName="a"))
    cluster.put("events", {"metadata": {"name": "1"}, "reason": "FailedScheduling"})
    assert (explain("pod/p")[0], finding("pod/p")["state"]) == (3, "starting")
    cluster.put("events", {"metadata": {"name": "2"}, "reason": "FailedMount", "message": "\x1b"})
    status, text = explain("pod/p")
    assert (status, "stuck on a Event: FailedMount: \\x1b Why: A volume" in text) == (1, True)


@pytest.mark.parametrize(
    ("setup", "by", "against"), [(KUBELETS, "kubelet", None), (POLICY, "CPU policy", "kernel")]
)
def test_a_running_pod_shows_what_it_has(cluster, setup, by, against):
    cluster.node("a", setup, pod("p", {"cpu": 4, GPU: 1}))
    (one,) = finding("pod/p")["running"]["containers"]
    assert (len(one["cpus"]), one["pinned_by"], one["verified_against"]) == (4, by, against)
    assert [(d["numa_nodes"], d["locality"]) for d in one["devices"]] == [
        (one["cpu_numa"], "local")
    ]
    assert explain("pod/p")[0] == 0


@pytest.mark.parametrize(("year", "status", "state"), [(2020, 1, "stuck"), (9000, 0, "running")])
def test_a_deleted_pod_is_stuck_once_its_grace_period_is_over(cluster, year, status, state):
    ending = pod("p", {"cpu": 4})
    ending["metadata"] |= {"deletionTimestamp": f"{year}-01-01T00:00:00Z", "finalizers": ["a.io/b"]}
    ending["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimName": "c"}] * status
    cluster.node("a", KUBELETS, ending)
    code, text = explain("pod/p")
    assert (code, f"p: {state} on a" in text) == (status, True)
    assert {"finalizer a.io/b" in text, "drivers of its claims" in text} == {bool(status)}


def test_what_cannot_be_seen_of_a_running_pod_is_not_certain(cluster):
    cluster.node("a", POLICY, pod("p", {"cpu": 4}), has_report=False)
    cluster.node("b", POLICY)
    cluster.put("pods", pod("q", {}, {"phase": "Running"}, nodeName="b"))
    for name, said in (("p", "reporter.enabled"), ("q", "no record of the container main")):
        status, text = explain(f"pod/{name}")
        assert (status, said in text) == (3, True)


def test_a_workload_has_the_pods_that_it_owns_at_any_depth(cluster):
    job = workload("kubeflow.org/v1", "PyTorchJob", "train")
    inner = workload("apps/v1", "StatefulSet", "inner", job)
    cluster.put("pytorchjobs", job)
    cluster.put("statefulsets", inner)
    cluster.node("a", KUBELETS, pod("one", {GPU: 1}, owner=inner))
    for name, owner in (("two", job), ("three", inner), ("stranger", None)):
        cluster.put("pods", pod(name, {"cpu": 9}, owner=owner))
    status, text = explain("pytorchjob/train")
    assert (status, "pytorchjob/train: 2 pending, 1 running" in text) == (1, True)
    assert (text.count("Fix: Ask"), "stranger" in text) == (1, False)
    assert "1 pending, 1 running" in explain("statefulsets.v1.apps", "inner")[1]
    assert "Write pytorchjob." in explain("pytorchjbo/train")[1]
    assert "nor a PyTorchJob in the namespace other" in explain("pytorchjob/x", "-n", "other")[1]
    assert completions(["explain", "-n", "team"], "sts/i").words == ("sts/inner",)


def test_a_workload_without_pods_is_tried_by_its_template(cluster):
    cluster.node("a", taints=[TAINT])
    template = {"spec": pod("p", {"cpu": 4})["spec"]}
    cluster.put(
        "deployments", workload("apps/v1", "Deployment", "d", replicas=0, template=template)
    )
    status, text = explain("deploy/d")
    assert (status, "scaled to 0" in text, "Tolerate" in text) == (1, True, True)
    assert "3 of 4 replicas fit" in explain("deploy/d", "--node=a", "--replicas=4")[1]


def as_written(document):
    metadata = {"name": document["metadata"]["name"], "namespace": "team"}
    return json.dumps({"kind": "Pod", "metadata": metadata, "spec": document["spec"]})


@pytest.mark.parametrize("setup", [KUBELETS, POLICY])
def test_a_manifest_does_not_compete_with_its_own_pod(cluster, setup):
    cluster.node("a", setup, own := pod("p", {"cpu": 8, GPU: 1}), pod("q", {GPU: 1}))
    for where in ("--node=a", "--all-nodes"):
        status, text = explain("-", where, stdin=as_written(own))
        assert (status, "p: already running" in text) == (0, True)
    status, text = explain("-", "--node=a", stdin=as_written(pod("p", {"cpu": 6, GPU: 1})))
    assert (status, "p: admitted" in text, "with other requests" in text) == (0, True, True)
    assert explain("-", "--node=a", "--replicas=1", stdin=as_written(own))[0] == 1


def test_a_root_knows_its_pods_by_name_but_not_a_workload_of_that_name(tmp_path):
    generate(root := tmp_path / "node", Shape(nodes=1, cores_per_node=4))
    (root / "var/log/pods/team_p_uid").mkdir(parents=True)
    (kubelet := root / "var/lib/kubelet").mkdir(parents=True)
    (kubelet / "config.yaml").write_text("cpuManagerPolicy: static\nreservedSystemCPUs: '0'")
    state = {"policyName": "static", "defaultCpuSet": "0,7", "entries": {"uid": {"main": "1-6"}}}
    (kubelet / "cpu_manager_state").write_text(json.dumps(state))
    own = pod("p", {"cpu": 6})
    status, text = explain("-", "--root", root, stdin=as_written(own))
    assert (status, "already running here" in text, "1-6 exclusive" in text) == (0, True, True)
    nameless = as_written(own).replace(', "namespace": "team"', "")
    assert [explain("-", "--root", root, *n, stdin=nameless)[0] for n in ([], ["-nteam"])] == [1, 0]
    assert explain("-", "--root", root, "--policy=restricted", stdin=as_written(own))[0] == 0
    job = workload("batch/v1", "Job", "p", template={"spec": own["spec"]})
    assert explain("-", "--root", root, stdin=json.dumps(job))[0] == 1


def test_pod_resources_stands_in_for_state_files_that_are_not_mounted():
    def listed(name, cpu):
        return ListedPod(name, frozenset(["c"]), frozenset([Holding("c", "cpu", cpu)]))

    unread = decode({}, {})
    state, names = with_unread_managers(unread, [listed("a/x", 1), listed("a/y", 2)], {"u": "a/x"})
    held = {names[owner.pod]: list(cpus) for owner, cpus in state.assignments.cpus.items()}
    assert (held, names["u"]) == ({"a/x": [1], "a/y": [2]}, "a/x")
    read = replace(unread, cpu_policy="static")
    assert with_unread_managers(read, [listed("a/x", 1)], {}) == (read, {})


@pytest.mark.parametrize("setup", [KUBELETS, POLICY])
def test_shared_dev_num_is_a_fix_only_where_others_have_the_shares(cluster, setup):
    cluster.node("a", setup, pod("x", {GPU: 1}), pod("y", {GPU: 1}))
    for count in (1, 3):
        text = explain("-", "--node=a", stdin=as_written(pod("p", {GPU: count})))[1]
        assert ("sharedDevNum from 1 to 2" in text) == (count == 1)


@pytest.mark.parametrize(
    ("setup", "held", "asked", "said"),
    [
        (
            FRACTIONS,
            {GPU: 1, MILLICORES: 600},
            {GPU: 1, MILLICORES: 700},
            ("(UnexpectedAdmissionError)", "free on card1", f"{MILLICORES}: 400 instead of 700"),
        ),
        (
            replace(POLICY, cpu_policy=replace(OURS, reserved=6000)),
            {"cpu": 3},
            {"cpu": 6},
            ("(CreateContainerError)", "free on node 1", "cpu: 4 instead of 6"),
        ),
    ],
)
def test_the_agents_refusal_has_a_table_and_fixes(cluster, setup, held, asked, said):
    cluster.node("a", setup, pod("x", held), pod("y", held))
    status, text = explain("-", "--node=a", stdin=as_written(pod("p", asked)))
    assert (status, "Warning" in text) == (1, False)
    for one in (*said, "Move the pod team/"):
        assert one in text
