"""Opens whatever `--root` names: a folder, a snapshot archive or a sample machine."""

import os
from collections.abc import Mapping
from pathlib import Path

from closeknit.formats.stored import snapshot_manifest
from closeknit.host.files.folder import Folder
from closeknit.host.files.rationed import Rationed
from closeknit.host.files.tree import Tree
from closeknit.model import wording
from closeknit.model.errors import InputError
from closeknit.model.files import Files

SAMPLE_PREFIX = "sample:"
_CURE = "Give a folder that holds sys/, an archive from `closeknit snapshot`, or sample:NAME"


class Root:
    def __init__(self, name: str, moved: Mapping[str, Path] | None = None) -> None:
        """`moved` names parts of a folder that lie elsewhere, such as /sys at /host-sys."""
        self.name = name
        self._moved = moved
        self._tree = _load_tree(name)
        # Read at once, so that nothing goes on to misread a snapshot of a newer format.
        self.manifest = snapshot_manifest.decode(self.look().read(snapshot_manifest.PATH), name)

    @property
    def on_disk(self) -> bool:
        return self._tree is None

    def look(self) -> Files:
        """Return the node's files as they are now."""
        if self._tree:
            return Rationed(self._tree, self.name)
        return Folder(Path(self.name), self._moved)

    def locate(self, path: str) -> Path | None:
        """Return where a path of the node is for this process; None if the root is in memory."""
        return Folder(Path(self.name), self._moved).locate(path) if self.on_disk else None


def open_root(name: str) -> Root:
    """Like Root(), but insist that there is a node in it."""
    root = Root(name)
    if (files := root.look()).resolve("/sys") is None:
        inner = [os.path.join(name, top[1:]) for top in _tops(files, "")]
        cure = f"Give {wording.listing(inner[:3], 'or')}" if inner else _CURE
        raise InputError(name, "holds no sys/ folder", cure)
    return root


def _load_tree(name: str) -> Tree | None:
    # Imported here because the daemons need neither, and tarfile and lzma are not small.
    if name.startswith(SAMPLE_PREFIX):
        from closeknit.host.samples.catalog import build_sample

        return build_sample(name.removeprefix(SAMPLE_PREFIX))
    try:
        os.stat(name)
    except OSError as error:
        raise InputError(name, f"cannot be opened ({error.strerror})", _CURE) from error
    if Path(name).is_dir():
        return None
    from closeknit.host.files.archive import unpack

    return _without_wrappers(unpack(Path(name)), name)


def _without_wrappers(tree: Tree, name: str) -> Tree:
    """`tar cf node.tar /tmp/node` puts the whole root inside more folders."""
    files, folder = Rationed(tree, name), ""
    if _is_top(files, folder):
        return tree
    while not (tops := _tops(files, folder)):
        inner = [one for one in files.names(folder) if f"{folder}/{one}" in tree.folders]
        if len(inner) != 1:
            return tree
        folder += f"/{inner[0]}"
    if len(tops) > 1:
        raise InputError(name, f"holds {len(tops)} nodes", "Unpack it, and give one folder")
    return tree.below(tops[0])


def _tops(files: Files, folder: str) -> list[str]:
    inner = (f"{folder}/{name}" for name in files.names(folder))
    return [path for path in inner if not files.link(path) and _is_top(files, path)]


def _is_top(files: Files, folder: str) -> bool:
    return any(files.resolve(folder + sign) for sign in ("/sys", snapshot_manifest.PATH))
