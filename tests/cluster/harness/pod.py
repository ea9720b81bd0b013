"""A pod in the lab."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tests.cluster.harness.waiting import LabError, wait_for

IMAGE = "lab.invalid/busybox:1"


def manifest(
    name: str, limits: Iterable[Mapping[str, object]], spec: Mapping[str, object]
) -> dict[str, Any]:
    """The containers are called c0, c1 and so on, and sleep."""
    containers = [
        {"name": f"c{index}", "image": IMAGE, "resources": {"limits": dict(amounts)}}
        for index, amounts in enumerate(limits)
    ]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {
            "containers": containers,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": False,
            **spec,
        },
    }


@dataclass(frozen=True)
class Pod:
    kubectl: Callable[..., str]
    name: str

    def get(self) -> Any:
        return json.loads(self.kubectl("get", "pod", self.name, "-o", "json"))

    def status(self) -> Any:
        return self.get()["status"]

    def wait(self, what: str, wanted: Callable[[Any], object]) -> Any:
        """Return the first status that is wanted."""
        return wait_for(f"{self.name} to be {what}", self.status, wanted)

    def wait_verdict(self) -> Any:
        """Return the status once the kubelet has started or refused the pod."""
        return self.wait("started or refused", lambda status: status["phase"] != "Pending")

    def wait_running(self) -> Self:
        if (status := self.wait_verdict())["phase"] != "Running":
            raise LabError(f"{self.name} does not run: {status}")
        return self

    def wait_unschedulable(self) -> str:
        """Return the scheduler's message."""

        def messages(status: Any) -> list[str]:
            conditions = status.get("conditions", ())
            return [c["message"] for c in conditions if c.get("reason") == "Unschedulable"]

        return messages(self.wait("unschedulable", messages))[0]

    def exec(self, *command: str, container: str = "c0") -> str:
        return self.kubectl("exec", self.name, "-c", container, "--", *command)

    def logs(self, container: str = "c0") -> str:
        return self.kubectl("logs", self.name, "-c", container)

    def delete(self) -> None:
        self.kubectl("delete", "pod", self.name, "--force", "--grace-period=0")
