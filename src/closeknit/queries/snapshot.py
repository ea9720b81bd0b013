"""Packs one node into an archive that reads as the node itself does."""

from pathlib import Path

from closeknit.formats import snapshot_manifest, versioned
from closeknit.host.atomic import replace_file
from closeknit.host.discovery.gpus import read_gpus
from closeknit.host.discovery.machine import discover_gpus
from closeknit.host.files.archive import packer_for
from closeknit.host.files.tree import Tree
from closeknit.host.root import Root, open_root
from closeknit.host.snapshot import copy_hardware
from closeknit.model.errors import InputError

_CURE = "Name a file in a folder that exists and that you may write to"


def take_snapshot(root: str, file: Path) -> int:
    """Write the whole archive or nothing, and return its size."""
    pack = packer_for(str(file))
    content = pack(copy_node(open_root(root)))
    try:
        replace_file(file, content)
    except OSError as error:
        raise InputError(str(file), f"cannot be written ({error.strerror})", _CURE) from error
    return len(content)


def copy_node(root: Root) -> Tree:
    tree = copy_hardware(root.look())
    unsized = {gpu.key for gpu in read_gpus(tree) if gpu.memory_bytes is None}
    memory = {
        gpu.key: gpu.memory_bytes
        for gpu in discover_gpus(root)
        if gpu.memory_bytes and gpu.key in unsized
    }
    manifest = snapshot_manifest.Manifest(gpu_memory_bytes=memory)
    tree.add_file(snapshot_manifest.PATH, versioned.encode(manifest))
    return tree
