"""Fits text into label values: 63 characters, with a letter or digit at each end."""

import re
from collections.abc import Sequence

MAX_LENGTH = 63
_PUNCTUATION = "-_."
_CONTINUED = "Z"  # a piece may begin with punctuation, and a value may not


def split(name: str, value: str) -> dict[str, str]:
    """Continue a long value in `<name>2`, `<name>3`... Readers drop each `Z` and concatenate."""
    labels: dict[str, str] = {}
    while value:
        prefix, suffix = (_CONTINUED, len(labels) + 1) if labels else ("", "")
        piece = value[: MAX_LENGTH - len(prefix)].rstrip(_PUNCTUATION)
        labels[f"{name}{suffix}"] = prefix + piece
        value = value[len(piece) :] if piece else ""
    return labels


def whole_items(items: Sequence[str]) -> str:
    """Join as many as fit, and never half of one."""
    joined = ".".join(items)
    return joined if len(joined) <= MAX_LENGTH else joined[: MAX_LENGTH + 1].rpartition(".")[0]


def clean(text: str | None, room: int = 0) -> str:
    """Make a valid value of any text, leaving `room` for what will be put around it."""
    allowed = re.sub(r"[^A-Za-z0-9_.-]", "_", text or "")
    return allowed.strip(_PUNCTUATION)[: MAX_LENGTH - room].rstrip(_PUNCTUATION)
