"""Opens whatever `--root` names: a folder, a snapshot archive or a sample machine."""

from collections.abc import Mapping
from pathlib import Path

from closeknit.formats.stored import snapshot_manifest
from closeknit.host.files.folder import Folder
from closeknit.host.files.tree import Tree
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
        return self._tree or Folder(Path(self.name), self._moved)

    def locate(self, path: str) -> Path | None:
        """Return where a path of the node is for this process; None if the root is in memory."""
        return Folder(Path(self.name), self._moved).locate(path) if self.on_disk else None


def open_root(name: str, moved: Mapping[str, Path] | None = None) -> Root:
    """Like Root(), but insist that there is a node in it."""
    root = Root(name, moved)
    if root.look().resolve("/sys") is None:
        raise InputError(name, "holds no sys/ folder", _CURE)
    return root


def _load_tree(name: str) -> Tree | None:
    # Imported here because the daemons need neither, and tarfile and lzma are not small.
    if name.startswith(SAMPLE_PREFIX):
        from closeknit.host.samples.catalog import build_sample

        return build_sample(name.removeprefix(SAMPLE_PREFIX))
    try:
        Path(name).stat()
    except OSError as error:
        raise InputError(name, f"cannot be opened ({error.strerror})", _CURE) from error
    if Path(name).is_dir():
        return None
    from closeknit.host.files.archive import unpack

    return _without_wrapper(unpack(Path(name)))


def _without_wrapper(tree: Tree) -> Tree:
    """`tar cf node.tar node/` puts the whole root inside one more folder."""
    if tree.resolve("/sys") is None:
        for wrapper in tree.names("/"):
            if tree.resolve(f"/{wrapper}/sys"):
                return tree.below(f"/{wrapper}")
    return tree
