"""An API server for the plugin to watch, with pods as large as a real cluster's."""

import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tests.support.api_server import NODE, ApiServer, pod_manifest

_WATCH = ("watch", "pods")


def _pod(index: int) -> dict[str, Any]:
    limits = {"cpu": "500m", "memory": "1Gi"}
    return bulky_pod(index, limits, limits) | {"status": {"phase": "Running"}}


def bulky_pod(index: int, *limits: Mapping[str, object]) -> dict[str, Any]:
    """About 10 KiB, most of it of no use to the plugin."""
    annotations = {"kubectl.kubernetes.io/last-applied-configuration": "x" * 3000}
    pod: dict[str, Any] = pod_manifest(f"pod-{index}", *limits, annotations=annotations)
    for container in pod["spec"]["containers"]:
        container["env"] = [{"name": f"SETTING_{n}", "value": "v" * 30} for n in range(20)]
    pod["metadata"]["labels"] = {f"example.com/label-{n}": f"value-{index}" for n in range(6)}
    pod["metadata"]["managedFields"] = [{"fieldsV1": {f"f:field{n}": {} for n in range(250)}}]
    return pod


class FakeCluster:
    """Make it inside the fake node: it uses that one's loopback and /run."""

    def __init__(self, pods: int) -> None:
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        self._pods = pods
        self._api = ApiServer(Path("/run"), tls=True).__enter__()  # it ends with the process
        for index in range(pods):
            self._api.put_pod(_pod(index))
        self.environment = {"KUBECONFIG": self._api.kubeconfig, "NODE_NAME": NODE}

    def churn(self, timeout: float) -> None:
        """Three times over, replace every pod and then make the plugin list them all again."""
        for watches in (1, 2, 3):
            self._await_watch(watches, timeout)
            for index in range(self._pods):
                self._api.delete_pod(f"pod-{index}")
                self._api.put_pod(_pod(index))
                time.sleep(0.002)
            self._api.expire_versions()
        self._await_watch(4, timeout)

    def _await_watch(self, count: int, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._api.requests.count(_WATCH) < count:
            if time.monotonic() > deadline:
                sys.exit(f"the plugin did not watch the pods within {timeout} s")
            time.sleep(0.01)
