"""Real Helm, and the images that lab/images.sh builds."""

import functools
import json
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tests.cluster.harness.lab import Lab
from tests.cluster.harness.waiting import LabError, wait_for
from tests.support.shared import REPOSITORY

CHART = REPOSITORY / "deploy/chart"
NAMESPACE = "closeknit"
IMAGE = "lab.invalid/closeknit:1"
KUBE_SCHEDULER_IMAGE = "lab.invalid/kube-scheduler:1"


def run(*command: object, stdin: str = "") -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, cwd=REPOSITORY)
    if done.returncode:
        raise LabError(f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


@functools.cache
def helm() -> str:
    return run("lab/images.sh", "helm").strip()


@functools.cache
def image_folder() -> Path:
    return Path(run("lab/images.sh", "build").splitlines()[-1])


def import_images(lab: Lab) -> None:
    ctr = "ctr", "-n", "k8s.io", "images"
    if IMAGE not in lab.exec(*ctr, "list", "-q").split():
        for name in ("kube-scheduler", "closeknit"):
            lab.exec(*ctr, "import", image_folder() / f"{name}.tar")


class Release:
    """The chart in the lab, with a fake machine's sysfs for the host's."""

    def __init__(self, lab: Lab, root: Path) -> None:
        self._lab = lab
        self._for_lab = root.parent / "lab-values.json"
        scheduler = {"hostNetwork": True, "port": 8893, "kubeSchedulerImage": KUBE_SCHEDULER_IMAGE}
        values = {
            "image": dict(zip(("repository", "tag"), IMAGE.split(":"), strict=True)),
            "hostPaths": {"sys": str(root / "sys"), "nfdFeatures": str(root / "features.d")},
            "reporter": {"kubeletConfigDirs": [str(lab.logs.parent / "state")]},
            "agent": {"hostNetwork": True},
            "scheduler": scheduler,
        }
        self._for_lab.write_text(json.dumps(values))

    def _helm(self, *args: object, stdin: str = "") -> str:
        return self._lab.exec(helm(), "-n", NAMESPACE, *args, stdin=stdin)

    def apply(self, values: Mapping[str, Any]) -> None:
        """Install or upgrade."""
        how = "--install", "--create-namespace", "-f", self._for_lab, "-f", "-"
        self._helm("upgrade", "closeknit", CHART, *how, stdin=json.dumps(values))
        self.wait("daemonset/closeknit-agent")

    def clean_up(self) -> None:
        self._helm("upgrade", "closeknit", CHART, "--reuse-values", "--set", "cleanup=true")
        self.wait("daemonset/closeknit-agent")

    def uninstall(self) -> None:
        self._helm("uninstall", "closeknit", "--ignore-not-found")
        wait_for("the release's pods to go", lambda: not self.pods())

    def wait(self, workload: str) -> None:
        self.kubectl("rollout", "status", workload, "--timeout=45s")

    def kubectl(self, *args: object, stdin: str = "") -> str:
        return self._lab.kubectl("-n", NAMESPACE, *args, stdin=stdin)

    def pods(self, component: str = "") -> list[Any]:
        pods = self._lab.get("pods", "-n", NAMESPACE)["items"]
        return [one for one in pods if component in one["metadata"]["name"]]

    def logs(self) -> str:
        every = "-l", "app.kubernetes.io/name=closeknit", "--all-containers", "--ignore-errors"
        return self.kubectl("logs", *every, "--tail=-1", "--prefix")
