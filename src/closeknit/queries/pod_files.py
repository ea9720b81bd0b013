"""Reads the pods in the files that a user names."""

from collections.abc import Sequence
from pathlib import Path

from closeknit.formats.pods.manifests import decode_pods
from closeknit.host.user_files import read_user_file
from closeknit.model.errors import InputError
from closeknit.model.pod import Pod

MAX_PODS = 1000
_SUFFIXES = (".yaml", ".yml", ".json")


def read_pods(names: Sequence[str], notes: list[str]) -> list[Pod]:
    """A folder stands for the manifests in it, as with `kubectl apply -f`."""
    pods = []
    for name in names:
        for file in _manifests_in(name) if Path(name).is_dir() else [name]:
            found, skipped = decode_pods(read_user_file(file), _title(file))
            pods += found
            notes += skipped
    return require_pods(pods, ", ".join(map(_title, names)))


def _title(name: str) -> str:
    return "standard input" if name == "-" else name


def _manifests_in(folder: str) -> list[str]:
    return sorted(str(path) for path in Path(folder).glob("*") if path.suffix in _SUFFIXES)


def require_pods(pods: list[Pod], where: str) -> list[Pod]:
    if not pods:
        raise InputError(where, "holds no pod", "Give a Pod, or a workload such as a Deployment")
    return pods


def limit_pods(count: int) -> None:
    if count > MAX_PODS:
        raise InputError("The input", f"comes to {count} pods", f"Give at most {MAX_PODS}")
