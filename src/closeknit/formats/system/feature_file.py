"""Labels as Node Feature Discovery reads them, from a hook or from a feature file."""

from collections.abc import Mapping


def encode(labels: Mapping[str, str]) -> str:
    return "".join(f"{name}={value}\n" for name, value in labels.items())
