import json
import subprocess
import sys

import pytest

import closeknit as package
from closeknit.samples.catalog import build_sample
from tests.support.cli import closeknit, closeknit_json
from tests.support.shared import REPOSITORY

JOB, TRANSCODER = (REPOSITORY / f"examples/{name}.yaml" for name in ("gpu-job", "transcoder"))
SERVER = ("--root", "sample:server")
I915 = "gpu.intel.com/i915"


def manifest(*limits, name="p"):
    containers = [{"name": f"c{n}", "resources": {"limits": one}} for n, one in enumerate(limits)]
    return json.dumps(
        {"kind": "Pod", "metadata": {"name": name}, "spec": {"containers": containers}}
    )


def test_the_readme_and_the_manual_show_real_output():
    result = closeknit("explain", JOB, *SERVER)
    assert result.exit_code == 1
    assert result.stdout in (REPOSITORY / "README.md").read_text()
    replicas = closeknit("explain", TRANSCODER, *SERVER, "--replicas", 5)
    assert replicas.stdout in (REPOSITORY / "docs/explain.md").read_text()


def test_the_promised_json():
    (pod,) = closeknit_json("explain", TRANSCODER, *SERVER)["pods"]
    assert (pod["name"], pod["verdict"], pod["reason"], pod["message"]) == (
        "transcoder",
        "admitted",
        None,
        None,
    )
    assert pod["containers"] == [
        {
            "name": "ffmpeg",
            "hint": {"numa": [0], "preferred": True},
            "cpus": [*range(1, 9), *range(33, 41)],
            "memory_numa": [0],
            "devices": {I915: {"count": 1, "certain": [], "candidates": ["card0-0", "card1-0"]}},
            "varies": False,
        }
    ]


def test_replicas():
    document = closeknit_json("explain", TRANSCODER, *SERVER, "--replicas", 900)
    assert document["replicas"] == [{"name": "transcoder", "asked": 900, "fit": 3}]
    assert document["pods"][-1]["name"] == "transcoder-900"


@pytest.mark.parametrize("policy", ["none", "single-numa-node"])
def test_a_resource_that_is_used_up_has_none_free(policy, tmp_path):
    (pod := tmp_path / "pod.yaml").write_text(
        "{apiVersion: v1, kind: Pod, metadata: {name: p}, spec: {containers: "
        "[{name: c, image: i, resources: {limits: {gpu.intel.com/i915: 1}}}]}}"
    )
    document = closeknit_json("explain", pod, *SERVER, "--replicas", 5, "--policy", policy)
    assert "the whole node has none free" in str(document["pods"][-1]["why"])


@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        ("--policy restricted", 1, "only equal widths"),
        ("--policy best-effort --scope pod", 0, "scope pod"),
        ("--policy restricted --cpu-manager none --memory-manager None", 0, "nodes 0 and 1"),
        ("--policy none --reserved-cpus 0-15,32-47", 0, "16-19,48-51"),
        ("--policy none --cpu-options distribute-cpus-across-cores", 0, " 1-8 "),
        ("--cpu-options align-by-socket", 2, "single-numa-node cannot align by socket"),
        ("--cpu-options fast", 2, "Choose from full-pcpus-only"),
        ("--reserved-cpus 900", 2, "900 are not online"),
        ("--reserved-cpus x", 2, "Write a list"),
        ("--replicas 1001", 2, "at most 1000"),
    ],
)
def test_what_if(options, status, expected):
    result = closeknit("explain", JOB, *SERVER, *options.split())
    assert result.exit_code == status
    assert expected in " ".join(result.output.split())


def test_standard_input_with_other_kinds():
    service = "kind: Service\nmetadata: {name: web}\n"
    result = closeknit("explain", "-", *SERVER, stdin=f"{service}---\n{TRANSCODER.read_text()}")
    assert (result.exit_code, "Service" in result.stderr, "Service" in result.stdout) == (
        0,
        True,
        False,
    )
    nothing = closeknit("explain", "-", *SERVER, stdin=service)
    assert nothing.exit_code == 2
    assert "standard input: holds no pod" in nothing.stderr


def test_a_missing_file():
    result = closeknit("explain", "absent.yaml", *SERVER)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "absent.yaml: cannot be read" in result.stderr


def test_sometimes_is_status_3(tmp_path):
    build_sample("server").write_to(tmp_path)
    homes = {"a": [0], "b": [0, 1], "c": [1]}
    (tmp_path / "devices.json").write_text(
        json.dumps({I915: [{"id": id_, "numa": numa} for id_, numa in homes.items()]})
    )
    result = closeknit("explain", "-", "--root", tmp_path, stdin=manifest({I915: 1}, {I915: 2}))
    assert result.exit_code == 3
    assert "sometimes refused" in result.stdout
    assert "c1 (varies)" in result.stdout


def test_what_numa_admission_does_not_look_at_gets_a_warning():
    text = manifest({"example.com/fpga": 1})
    warnings = " ".join(closeknit_json("explain", "-", *SERVER, stdin=text)["pods"][0]["warnings"])
    assert "No device plugin here offers example.com/fpga" in warnings


def test_a_pod_that_is_too_large_for_the_node_is_refused():
    result = closeknit("explain", "-", *SERVER, stdin=manifest({"cpu": "100"}))
    assert result.exit_code == 1
    assert "refused (OutOfcpu)" in result.stdout


def test_huge_pages_that_the_kernel_has_given_away_get_a_warning(tmp_path):
    build_sample("server").write_to(tmp_path)
    pages = tmp_path / "sys/devices/system/node/node0/hugepages/hugepages-2048kB/free_hugepages"
    pages.write_text("256\n")
    text = manifest({"cpu": 2, "memory": "1Gi", "hugepages-2Mi": "1Gi"})
    (warning,) = closeknit_json("explain", "-", "--root", tmp_path, stdin=text)["pods"][0][
        "warnings"
    ]
    assert "1 GiB of 2Mi huge pages on node 0, but the kernel has only 512 MiB free" in warning


def test_the_table_shows_devices_that_have_no_numa_node(tmp_path):
    build_sample("server").write_to(tmp_path)
    (tmp_path / "devices.json").write_text(json.dumps({I915: [{"id": "a", "numa": None}]}))
    result = closeknit("explain", "-", "--root", tmp_path, stdin=manifest({I915: 1}))
    assert "free on no node 1" in (said := " ".join(result.stdout.split()))
    assert "have no NUMA node" in said


def test_the_python_api():
    (prediction,) = package.explain(JOB.read_text(), "sample:server")
    assert isinstance(prediction, package.PodPrediction)
    assert prediction.reason == "TopologyAffinityError"


def test_it_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "closeknit", "explain", JOB, *SERVER]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    assert "closeknit.admission.predict" in imports
    assert not [name for name in ("rich", "grpclib", "asyncio") if f" {name}\n" in imports]


def test_a_fix_counts_the_devices_that_name_no_numa_node():
    laptop = ("--root", "sample:laptop")
    (pod,) = closeknit_json("explain", "-", *laptop, stdin=manifest({I915: 3}))["pods"]
    assert pod["fixes"] == [f"Ask for {I915}: 1 instead of 3."]


def test_no_fix_is_offered_that_would_end_in_another_refusal():
    (pod,) = closeknit_json("explain", JOB, "--root", "sample:laptop")["pods"]
    assert pod["why"][-1].startswith("Besides, the pod requests")
    assert pod["fixes"] == []


def test_half_a_core_is_fixed_by_turning_full_cores_off():
    pod, option = manifest({"cpu": 3, "memory": "1Gi"}), "full-pcpus-only"
    result = closeknit("explain", "-", *SERVER, "--cpu-options", option, stdin=pod)
    assert f"Fix: Turn off the CPU manager's option {option}." in result.stdout


def test_a_choice_among_gpu_uuids_fits_in_a_row():
    pod = manifest({"cpu": 2, "nvidia.com/gpu": 1})
    result = closeknit("explain", "-", "--root", "sample:gpu-server", stdin=pod)
    assert "1 of GPU-5a3b1e00-0000-4000-8000-000000000000, ...\n" in result.stdout
