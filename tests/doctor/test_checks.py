"""Each finding, on a fake node. Every diagnosis is made again from a snapshot, and must agree."""

import asyncio
import errno
import json
import os
import re
import shutil
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from msgspec.structs import replace

from closeknit.agent.config import decode_agent_config
from closeknit.cpuclass import speed_select
from closeknit.cpuclass.writer import PowerWriter
from closeknit.cpupolicy import journal_format
from closeknit.cpupolicy.discovery import read_layout
from closeknit.demo.node import daemon
from closeknit.doctor import environment_format
from closeknit.doctor.checks.diagnose import CHECKS
from closeknit.doctor.probes import node as probe
from closeknit.host.discovery.machine import discover_machine
from closeknit.host.discovery.sysfs import CPU_DIR, PCI_DIR
from closeknit.model.idset import EMPTY, CpuSet
from closeknit.model.node_paths import (
    DEVICE_PLUGIN_DIR,
    KUBELET_CONFIG,
    KUBELET_DIR,
    LEVEL_ZERO_SOCKET,
    NRI_SOCKET,
    POLICY_STATE_DIR,
)
from closeknit.samples.catalog import SAMPLES, build_sample
from closeknit.samples.devices import NvidiaGpu
from closeknit.samples.roots import open_root
from tests.host.devices import on_bus, with_nvidia
from tests.host.trees import gpu, tree_with, without
from tests.support.cli import closeknit, closeknit_json
from tests.support.records import placed
from tests.support.shared import REPOSITORY

KUBELET_SOCKET = f"{DEVICE_PLUGIN_DIR}/kubelet.sock"
OUR_SOCKET = f"{DEVICE_PLUGIN_DIR}/gpu.intel.com-i915.sock"
CONTAINERD = "/etc/containerd/config.toml"
NRI_TABLE = '[plugins."io.containerd.nri.v1.nri"]\n'
MICROK8S = "/var/snap/microk8s/common/var/lib/kubelet"
POLICY = {"reservedResources": {"cpu": "cpuset:0"}}
CLASSES = POLICY | {
    "sharedPoolCPUClass": "calm",
    "cpuClasses": [
        {"name": "calm", "maxFreq": "base", "pctPriority": "low"},
        {"name": "fast", "maxFreq": "turbo", "disabledCstates": ["C6"], "pctPriority": "high"},
    ],
}


class Node:
    def __init__(self, directory, cleanup):
        self.root, self.snapshot, self.config = (
            directory / "n",
            directory / "n.tar",
            directory / "c.yaml",
        )
        self.cleanup = cleanup

    def build(self, tree=None):
        (tree or tree_with(gpu(lmem_gib=16))).write_to(self.root)
        return self

    def at(self, path):
        place = Path(f"{self.root}{path}")
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def write(self, path, text=""):
        self.at(path).write_text(text)

    def configure(self, **sections):
        self.config.write_text(json.dumps(sections))

    def serve(self, path):
        server = self.cleanup.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(self.at(path)))
        server.listen()
        return server

    def place(self):
        one = placed("a", exclusive="2,34")
        one = replace(one, placement=replace(one.placement, idle=EMPTY))
        self.at(f"{POLICY_STATE_DIR}/{journal_format.NAME}").write_bytes(
            journal_format.encode([one])
        )

    def report(self, *options, root=None):
        config = ("--config", self.config) if self.config.exists() else ()
        result = closeknit("doctor", "--root", root or self.root, "-o", "json", *config, *options)
        report = json.loads(result.stdout or pytest.fail(result.stderr))
        assert result.exit_code == any(one["severity"] == "problem" for one in report["findings"])
        assert {one["check"] for part in report.values() for one in part} == CHECKS.keys()
        if not (options or root):
            assert closeknit("snapshot", self.snapshot, "--root", self.root).exit_code == 0
            assert b"SECRET" not in self.snapshot.read_bytes()
            assert self.report(root=self.snapshot) == report
        return report

    def ids(self, *options):
        return [finding["id"] for finding in self.report(*options)["findings"]]

    def only(self, id_, severity="problem"):
        (finding,) = self.report()["findings"]
        assert (finding["id"], finding["severity"]) == (id_, severity)
        return f"{finding['cause']} {finding['cure']}"

    def said(self, part, check, *options):
        entries = (one for one in self.report(*options)[part] if one["check"] == check)
        return " ".join(one.get("detail") or one["why"] for one in entries)


@pytest.fixture
def bare():
    with tempfile.TemporaryDirectory() as directory, ExitStack() as cleanup:  # short, for sockets
        yield Node(Path(directory), cleanup)


@pytest.fixture
def node(bare):
    return bare.build()


@pytest.fixture
def server(bare):
    bare.build(build_sample("server")).write(KUBELET_CONFIG, "cpuManagerPolicy: none")
    bare.configure(cpuPolicy=CLASSES)
    return bare


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_healthy_sample_is_fine_and_says_what_it_could_not_check(sample):
    result = closeknit("doctor", "--root", f"sample:{sample}")
    assert result.exit_code == 0
    for text in ("Fine:", "Not checked:", "No problem found"):
        assert text in result.stdout
    assert closeknit_json("doctor", "--root", f"sample:{sample}")["findings"] == []


def test_report_13_an_upgrade_left_only_version_in_the_drm_directory(bare):
    bare.build(tree_with(gpu(card=None, driver=None))).write("/sys/class/drm/version", "drm 1.1.0")
    assert "0000:01:00.0" in bare.only("gpu-no-driver")
    text = closeknit("doctor", "--root", bare.root).stdout
    assert text.startswith("problem: gpu-no-driver\n  Cause: ")
    assert "\n  Fix:   Load i915 or xe" in text


def test_a_driver_that_made_no_card_and_survivability_mode(bare):
    bare.build(tree_with(gpu(card=None, driver="xe")))
    assert "dmesg" in bare.only("gpu-no-card")
    bare.write(f"{PCI_DIR}/0000:01:00.0/survivability_mode", "SECRET")
    assert "firmware" in bare.only("gpu-survivability-mode")


@pytest.mark.parametrize("gone", ["/dev/dri", "/dev/dri/renderD128"])
def test_missing_device_nodes(bare, gone):
    bare.build(without(tree_with(gpu(lmem_gib=16)), gone))
    assert "/dev/dri/renderD128 cannot be found" in bare.only("gpu-nodes-missing")


def test_a_gpu_with_only_its_render_node_is_offered_and_gets_a_warning(bare):
    bare.build(without(tree_with(gpu(lmem_gib=16)), "/dev/dri/card0"))
    assert "still offered as gpu.intel.com/i915" in bare.only("gpu-nodes-missing", "warning")


def test_report_14_the_scan_finds_nothing(bare):
    bare.build(tree_with(gpu(vendor=0x1A03, driver="ast")))
    assert "not an Intel GPU" in bare.only("gpu-none")
    bare.configure(cpuPolicy=POLICY)
    bare.only("gpu-none", "warning")


def test_other_vendors_gpus_are_fine_unless_the_configuration_expects_intels(bare):
    tree = tree_with()
    with_nvidia(tree, 0)
    assert "has 1 NVIDIA GPU." in bare.build(tree).said("fine", "gpus")
    assert bare.ids() == []
    bare.configure(cpuPolicy=POLICY)
    assert bare.ids() == []
    bare.configure(gpu={"sharedDevNum": 2})
    said = bare.only("gpu-none")
    assert ("enabled: false" in said, "is not offered" in said) == (True, False)


def test_other_vendors_gpus_without_a_driver_or_a_numa_node(bare):
    tree = tree_with(gpu(lmem_gib=16), sockets=2)
    with_nvidia(tree, 0, bus=2)
    NvidiaGpu(path=on_bus(3), minor=1, driver=None, numa_node=0).add_function(tree)
    unbound, lost = bare.build(tree).report()["findings"]
    assert (unbound["id"], "0000:03:00.0" in unbound["cause"]) == ("gpu-no-driver", True)
    assert (lost["id"], "for nvidia0," in lost["cause"]) == ("gpu-no-numa-node", True)


def test_every_gpu_is_kept_from_us(node):
    node.configure(gpu={"denyIDs": "0x56a0"})
    assert "deny list" in node.only("gpu-none-offered")


def test_report_15_lmem_total_bytes_is_missing(bare):
    bare.build(tree_with(gpu()))
    assert "GPU_MEMORY_OVERRIDE" in bare.only("gpu-memory-unknown", "warning")
    bare.configure(gpu={"resourceManager": True, "sharedDevNum": 2})
    bare.only("gpu-memory-unknown")


def test_a_pf_whose_vfs_are_all_in_vms(bare):
    pf = gpu(vfs=1)
    vf = gpu(path=f"{pf.path[:-1]}1", card=None, driver="vfio-pci", parent=pf.address)
    text = bare.build(tree_with(pf, vf)).only("gpu-pf-hidden")
    assert "virtual machines" in text
    assert f"{pf.address}/sriov_numvfs" in text


@pytest.mark.parametrize(
    "directory", ["/var/lib/k0s/kubelet", "/var/lib/rancher/k3s/agent/kubelet"]
)
def test_a_moved_directory_leaves_the_plugins_where_they_were(node, directory):
    node.serve(KUBELET_SOCKET)
    node.write(f"{directory}/cpu_manager_state", '{"policyName": "static"}')
    text = node.only("kubelet-dir-moved")
    assert f"--pod-resources-socket={directory}/pod-resources/kubelet.sock" in text
    assert f"Leave {DEVICE_PLUGIN_DIR} as it is" in text
    assert node.ids("--kubelet-dir", node.at(directory)) == []
    node.configure(gpu={"sharedDevNum": 2})
    node.only("kubelet-dir-moved", "warning")
    node.configure(cpuPolicy=POLICY)
    assert node.ids() == ["kubelet-dir-moved", "kubelet-cpu-manager"]


def test_the_running_kubelets_root_dir_counts(node):
    node.write("/proc/7/cmdline", "kubelet\0--root-dir=/data/kubelet\0--token=SECRET")
    assert "/data/kubelet/pod-resources" in node.only("kubelet-dir-moved")


def test_the_agents_pod_gets_a_report_though_it_cannot_see_the_kubelets_file(node):
    node.write("/proc/7/cmdline", f"kubelet\0--config={KUBELET_DIR}/config.yaml")
    socket = node.at(KUBELET_DIR) / "pod-resources/kubelet.sock"
    unchecked = node.report("--pod-resources-socket", socket)["not_checked"]
    (why,) = (one["why"] for one in unchecked if one["check"] == "kubelet-start")
    assert "reporter.enabled" in why


def test_report_14_microk8s_with_and_without_its_link(node):
    node.serve(f"{MICROK8S}/device-plugins/kubelet.sock")
    node.write(f"{MICROK8S}/pods/a/etc-hosts")
    plugins, rest = node.report()["findings"]
    assert (plugins["id"], rest["id"]) == ("device-plugin-dir-moved", "kubelet-dir-moved")
    assert f"--device-plugin-dir={MICROK8S}/device-plugins" in plugins["cure"]
    directory = node.at(MICROK8S)
    assert not node.ids(
        "--kubelet-dir", directory, "--device-plugin-dir", directory / "device-plugins"
    )
    node.at(KUBELET_DIR).symlink_to(MICROK8S)
    assert node.ids() == []
    assert MICROK8S in node.said("fine", "kubelet-folder")


def test_a_missing_kubelet_counts_only_where_the_root_is_no_copy(node):
    assert "may be a copy" in node.said("not_checked", "kubelet-folder")
    node.write("/proc/1/status")
    assert "is missing" in node.only("kubelet-unreachable")
    node.serve(KUBELET_SOCKET).close()
    assert "not served" in node.only("kubelet-unreachable")


def test_a_missing_kubelet_is_a_warning_for_the_cpu_policy_alone(node):
    node.write("/proc/1/status")
    node.configure(gpu={"enabled": False}, cpuPolicy=POLICY)
    found = {one["id"]: one["severity"] for one in node.report()["findings"]}
    assert found["kubelet-unreachable"] == "warning"


def avc(when=9000, comm="closeknit", target="unconfined_service_t", path=KUBELET_SOCKET, lax=0):
    return (
        f"type=AVC msg=audit({when}.120:77): avc:  denied  {{ connectto }} for  pid=5 "
        f'comm="{comm}" path="{path}" scontext=system_u:system_r:container_t:s0:c1,c2 '
        f"tcontext=system_u:system_r:{target}:s0 tclass=unix_stream_socket permissive={lax}\n"
    )


def enforce(node, log=None):
    node.write("/sys/fs/selinux/enforce", "1")
    node.write("/proc/stat", "cpu 1\nbtime 1000\n")
    node.write("/proc/uptime", "8100.5 1.0")
    if log is not None:
        node.write("/var/log/audit/audit.log", log)


def test_report_11_permission_denied_on_the_kubelets_socket(node, monkeypatch):
    def refuse(self, address):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    node.serve(KUBELET_SOCKET)
    node.at(KUBELET_SOCKET).chmod(0o666)
    enforce(node)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert "as root" in node.only("socket-denied")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert "container_device_plugin_t" in node.only("socket-denied")
    assert "enforcing" in node.said("not_checked", "selinux")


@pytest.mark.parametrize(
    ("line", "severity", "fix"),
    [
        (avc(), "problem", "container_device_plugin_t"),
        (avc(comm="intel_gpu_devic"), "problem", "k3s-selinux"),
        (avc(comm="python3", path=NRI_SOCKET), "problem", "NRI socket"),
        (avc(comm="ffmpeg", target="dri_device_t"), "problem", "container_use_devices"),
        (avc(path="/SECRET"), "problem", "ausearch"),
        (avc(when=2000), "warning", "over an hour ago"),
    ],
)
def test_report_11_in_the_audit_log(node, line, severity, fix):
    enforce(node, f"type=USER_CMD SECRET\n{line}{line}")
    assert fix in node.only("selinux-denial", severity)


def test_denials_that_do_not_concern_us(node):
    enforce(node, avc(when=5) + avc(lax=1) + avc(comm="nginx") + "avc:  denied  {\n")
    assert "no denial" in node.said("fine", "selinux")
    enforce(node, avc())
    node.write("/sys/fs/selinux/enforce", "0")
    assert node.ids() == []


def test_a_mislabelled_kubelet(node, monkeypatch):
    node.serve(KUBELET_SOCKET)
    enforce(node, "")
    monkeypatch.setattr(probe, "_peer_label", lambda client: "unconfined_service_t")
    assert "kubelet_exec_t" in node.only("selinux-kubelet-label", "warning")


def test_a_socket_that_nobody_may_write_to(node):
    node.serve(KUBELET_SOCKET)
    node.at(KUBELET_SOCKET).chmod(0o555)
    assert "mode 0555" in node.only("socket-mode" if os.geteuid() == 0 else "socket-denied")


@pytest.mark.parametrize(("limit", "most"), [("instances", 2), ("watches", 4)])
def test_report_12_too_many_open_files(node, limit, most):
    for pid, uid in ((7, 0), (8, 0), (9, 1000)):
        node.write(f"/proc/{pid}/status", f"Uid:\t{uid}\t{uid}\t{uid}\t{uid}\n")
        node.write(f"/proc/{pid}/fdinfo/3", "pos: 0\ninotify wd:1 ino:2\ninotify wd:2 ino:3\n")
        node.at(f"/proc/{pid}/fd/3").symlink_to("anon_inode:inotify")
    node.write("/proc/sys/fs/inotify/max_user_instances", "3")
    node.write("/proc/sys/fs/inotify/max_user_watches", "5")
    assert "2 of 3 instances" in node.said("fine", "inotify")
    node.write(f"/proc/sys/fs/inotify/max_user_{limit}", str(most))
    assert f"sysctl fs.inotify.max_user_{limit}=" in node.only("inotify-exhausted")


def test_another_plugin_on_our_socket_is_sent_nothing_and_a_stale_one_is_fine(node):
    node.serve(f"{DEVICE_PLUGIN_DIR}/nvidia-gpu.sock")
    stranger = node.serve(OUR_SOCKET)
    assert OUR_SOCKET in node.only("socket-taken")
    with stranger.accept()[0] as connection:
        assert connection.recv(1) == b""
    stranger.close()
    assert node.ids() == []
    assert "replaces it" in node.said("fine", "plugin-sockets")


async def test_our_own_plugin_is_recognized(node):
    ours = node.at(OUR_SOCKET)
    async with daemon("gpu-plugin", f"-root={node.root}", log=node.root / "log"):
        async with asyncio.timeout(60):
            while not ours.exists():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        await asyncio.sleep(0.05)
        assert "closeknit serves" in node.said("fine", "plugin-sockets")


def test_a_socket_with_a_long_path_is_reached(node):
    node.serve(KUBELET_SOCKET)
    node.root = node.root.rename(node.root.with_name("n" * 120))
    assert "The kubelet serves" in node.said("fine", "kubelet-folder")


def test_a_socket_outside_the_root_is_not_probed(node):
    node.configure(cpuPolicy=POLICY)
    outside = node.serve("/../nri.sock")
    assert "outside" in node.said("not_checked", "nri", "--nri-socket", outside.getsockname())
    outside.setblocking(False)
    with pytest.raises(BlockingIOError):
        outside.accept()


@pytest.mark.parametrize(
    ("file", "text", "id_", "words"),
    [
        (CONTAINERD, "version = 2\npassword = 'SECRET'", "nri-off", "containerd 1.7 is off"),
        (CONTAINERD, f"version = 3\n{NRI_TABLE}disable = true", "nri-off", "disable = false"),
        (CONTAINERD, "disabled_plugins = ['io.containerd.nri.v1.nri']", "nri-off", "switches"),
        (CONTAINERD, "version = 3", "nri-unreachable", "Restart containerd"),
        (CONTAINERD, "SECRET = [", "nri-unreachable", "could not be read"),
        ("/run/containerd/containerd.sock", "", "nri-off", "1.7"),
        ("/etc/crio/crio.conf.d/9", "[crio.nri]\nenable_nri = false", "nri-off", "enable_nri"),
        ("/var/lib/rancher/k3s/agent/etc/containerd/config.toml", "", "nri-off", "toml.tmpl"),
    ],
)
def test_nri_is_off(node, file, text, id_, words):
    node.write(file, text)
    node.write("/etc/passwd")
    assert node.ids() == []  # no CPU policy is wanted
    node.configure(cpuPolicy=POLICY)
    assert words in node.only(id_)
    node.serve(NRI_SOCKET)
    assert node.ids() == []


def test_an_import_moves_the_nri_socket_and_state_shows_that_a_policy_is_wanted(node):
    node.write(CONTAINERD, f"imports = ['conf.d/*.toml', 'config.toml']\n{NRI_TABLE}disable = true")
    node.write("/etc/containerd/conf.d/a.toml", f"{NRI_TABLE}disable = false\nsocket_path = '/n'")
    node.place()
    assert node.ids() == ["nri-unreachable", "nri-socket-moved"]
    node.serve("/n")
    assert "--nri-socket=/n" in node.only("nri-socket-moved", "warning")


def test_the_kubelets_managers_conflict_with_the_policy(bare):
    bare.build(build_sample("server")).configure(cpuPolicy=POLICY)
    expected = [f"kubelet-{name}-manager" for name in ("cpu", "memory", "topology")]
    assert bare.ids() == expected
    assert [one["id"] for one in bare.report(root="sample:server")["findings"]] == expected
    bare.write(KUBELET_CONFIG, "cpuManagerPolicy: SECRET")
    assert "cannot be read" in bare.said("not_checked", "kubelet-managers")


@pytest.mark.parametrize(("mode", "label"), [("observe", "enforce"), ("enforce", "observe")])
def test_the_nodes_label_outranks_the_configured_mode(bare, mode, label):
    bare.build(build_sample("server")).configure(cpuPolicy=POLICY | {"mode": mode})
    assert ("kubelet-cpu-manager" in bare.ids()) == (mode == "enforce")
    bare.write(f"{POLICY_STATE_DIR}/mode-label.json", json.dumps({"format": 1, "label": label}))
    assert ("kubelet-cpu-manager" in bare.ids()) == (label == "enforce")


def test_a_gpu_server_needs_the_topology_manager(bare):
    bare.build(build_sample("gpu-server")).configure(cpuPolicy=POLICY)
    bare.write(KUBELET_CONFIG, "topologyManagerPolicy: none")
    assert "closeknit/cpus" in bare.only("kubelet-topology-none", "warning")
    bare.write(KUBELET_CONFIG, "topologyManagerPolicy: best-effort")
    assert bare.ids() == []


def test_a_configuration_that_does_not_suit(node):
    node.configure(cpuPolicy={"reservedResources": {"cpu": "cpuset:900"}})
    assert "reservedResources.cpu" in node.only("config-unsuitable")
    node.configure(gpu={"pools": [{"name": "igpu", "match": {"kind": "integrated"}}]})
    assert "gpu.intel.com/igpu" in node.only("config-pool-empty", "warning")


def test_classes_without_their_drivers(node):
    node.configure(cpuPolicy=CLASSES)
    findings = node.report()["findings"]
    assert {one["id"] for one in findings} == {"class-ignored"}
    for driver in ("cpufreq", "cpuidle", "Speed Select"):
        assert any(driver in one["cause"] for one in findings)


@pytest.mark.parametrize(("file", "off"), [("intel_pstate/no_turbo", 1), ("cpufreq/boost", 0)])
def test_turbo_is_disabled(server, file, off):
    server.write(f"{CPU_DIR}/{file}", str(off))
    text = server.only("turbo-disabled")
    assert "in fast stay" in text
    assert f"Write {1 - off}" in text


def test_the_settings_are_read_against_the_placements(server):
    assert "--state-dir" in server.said("not_checked", "class-settings")
    server.place()
    before = server.at(speed_select.PATH).read_bytes()
    assert "C6/disable of the CPUs 2,34 should be 1, but is 0" in server.only("class-not-in-force")
    assert server.at(speed_select.PATH).read_bytes() == before

    root = open_root(str(server.root))
    settings = decode_agent_config(server.config.read_bytes(), "")[0].cpu_policy
    classes = read_layout(root, discover_machine(root), settings, "").classes
    wanted = classes.wanted(classes.members({"fast": CpuSet.of([2, 34]).bits}))
    assert not PowerWriter(root, classes.hardware, server.at(POLICY_STATE_DIR)).apply(wanted)
    assert server.ids() == []

    server.write(f"{CPU_DIR}/cpufreq/policy2/scaling_max_freq", "1000000")
    assert "CPUs 2 should be 3800000, but is 1000000" in server.only("class-not-in-force")
    moved = shutil.move(server.at(POLICY_STATE_DIR), server.root / "state")
    assert server.ids("--state-dir", moved) == ["class-not-in-force"]


@pytest.mark.parametrize("option", ["--root", "--config", "--state-dir", "--kubelet-dir"])
def test_a_path_that_was_given_must_work(node, option):
    result = closeknit("doctor", "--root", node.root, option, node.root / "missing")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "missing" in result.stderr


@pytest.mark.parametrize(("record", "problem"), [("{", "is damaged"), ('{"format": 2}', "Upgrade")])
def test_a_damaged_or_newer_record_is_bad_input(node, record, problem):
    node.write(environment_format.PATH, record)
    result = closeknit("doctor", "--root", node.root)
    assert result.exit_code == 2
    assert problem in result.stderr


def test_under_wsl_the_device_and_the_sidecar_are_looked_for_instead_of_a_gpu(bare):
    bare.build(tree_with()).write("/proc/sys/kernel/osrelease", "6.6.87.2-microsoft-standard-WSL2")
    assert "driver in Windows" in bare.only("wsl-no-device")
    bare.write("/dev/dxg")
    assert "may be a copy" in bare.said("not_checked", "gpus")
    bare.write("/proc/1/status")
    bare.serve(KUBELET_SOCKET)
    assert LEVEL_ZERO_SOCKET in bare.only("wsl-no-sidecar")
    bare.serve(LEVEL_ZERO_SOCKET)
    bare.write("/proc/sys/kernel/osrelease", "6.12.0-custom")
    assert bare.ids() == []
    assert "gpu-plugin -wsl" in bare.said("fine", "gpus")


def test_the_manual_lists_every_finding_and_check():
    source = "".join(
        p.read_text() for p in (REPOSITORY / "src/closeknit/doctor/checks").glob("*.py")
    )
    ids = set(re.findall(r'Finding\(\s*"([a-z-]+)"', source))
    assert {"gpu-none", "wsl-no-device", "class-ignored"} < ids
    documented = set(re.findall(r"`([a-z-]+)`", (REPOSITORY / "docs/doctor.md").read_text()))
    assert (ids | CHECKS.keys()) - documented == set()


def test_the_manual_shows_the_json_keys(bare):
    bare.build(tree_with(gpu(card=None, driver=None))).serve(KUBELET_SOCKET)
    report = bare.report()
    page = (REPOSITORY / "docs/doctor.md").read_text()
    shown = dict(re.findall(r'"(\w+)": \[\{(.*?)\}\]', page))
    assert {part: set(keys.split(", ")) for part, keys in shown.items()} == {
        part: set(entries[0]) for part, entries in report.items()
    }


def test_bound_vfs_without_device_nodes_need_no_binding(bare):
    pf = gpu(vfs=1, lmem_gib=16)
    tree = tree_with(pf, gpu(path=f"{pf.path[:-1]}1", card=1, parent=pf.address))
    bare.build(without(without(tree, "/dev/dri/card1"), "/dev/dri/renderD129"))
    said = " ".join(closeknit("doctor", "--root", bare.root).output.split())
    assert "Make the VFs' nodes appear in /dev/dri" in said
    assert "Bind" not in said
    assert "virtual machines" not in said
