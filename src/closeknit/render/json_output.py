"""The one way in which results become JSON."""

import msgspec

from closeknit.model.idset import IdSet


def to_json(document: object) -> str:
    return msgspec.json.format(msgspec.json.encode(document, enc_hook=_plain)).decode()


def _plain(value: object) -> list[int]:
    if isinstance(value, IdSet):
        return list(value)
    raise NotImplementedError(type(value))
