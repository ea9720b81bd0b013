"""Tar archives entry by entry, sound or not."""

import tarfile

END = bytes(1024)


def entry(name, content=b"", **fields):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    for field, value in fields.items():
        setattr(member, field, value)
    return member.tobuf() + content + bytes(-len(content) % 512)
