"""Files that a user names on the command line."""

import sys

from closeknit.formats.documents import MAX_BYTES
from closeknit.model.errors import InputError


def read_user_file(name: str) -> bytes:
    """`-` is standard input. Pipes work too. A byte over the limit lets the decoder refuse it."""
    try:
        if name == "-":
            return sys.stdin.buffer.read(MAX_BYTES + 1)
        with open(name, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(name, f"cannot be read ({error.strerror})", "Check the path") from error
