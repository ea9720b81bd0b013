"""The flags of a running kubelet that move its files or override its configuration."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from closeknit.formats.fields import Field
from closeknit.formats.kubelet.kubelet_config import MAP_KEYS, WHOLE_KEYS


class KubeletFlags(Struct, frozen=True, kw_only=True):
    config: str | None
    config_dir: str | None
    root_dir: str | None
    settings: Field  # shaped as a configuration file


def decode(arguments: Sequence[str], where: str) -> KubeletFlags:
    given: dict[str, list[str]] = {}
    for argument, following in pairwise([*arguments, ""]):
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            given.setdefault(name.replace("_", "-"), []).append(value if equals else following)
    last = {name: values[-1] for name, values in given.items()}
    settings: dict[str, object] = {
        key: last[flag] for flag, key in WHOLE_KEYS.items() if flag in last
    }
    # Each of these may be repeated, and adds to the earlier ones.
    settings |= {
        key: _pairs(",".join(given[flag])) for flag, key in MAP_KEYS.items() if flag in given
    }
    if "reserved-memory" in given:
        nodes = (part.partition(":") for part in ";".join(given["reserved-memory"]).split(";"))
        settings["reservedMemory"] = [
            {"numaNode": node.strip(), "limits": _pairs(limits)}
            for node, _, limits in nodes
            if node
        ]
    return KubeletFlags(
        config=last.get("config") or None,
        config_dir=last.get("config-dir") or None,
        root_dir=last.get("root-dir") or None,
        settings=Field(settings, where),
    )


def _pairs(text: str) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in text.split(",") if pair.strip())
    return {name.strip(): value.strip() for name, _, value in pairs}
