"""The top of a node's file system: a directory on disk, or a tree in memory."""

from collections.abc import Mapping
from pathlib import Path

from closeknit.host import snapshot_manifest
from closeknit.host.files.directory import Directory
from closeknit.host.files.tree import BoundedTree, Tree
from closeknit.model.files import Files


class Root:
    def __init__(
        self, name: str, moved: Mapping[str, Path] | None = None, tree: Tree | None = None
    ) -> None:
        """`moved` names parts of a directory that lie elsewhere, such as /sys at /host-sys."""
        self.name = name
        self._moved = moved
        self._tree = tree
        # Read the manifest now, so that a snapshot of a newer format is refused before any use.
        self.manifest = snapshot_manifest.decode(self.files().read(snapshot_manifest.PATH), name)

    @property
    def on_disk(self) -> bool:
        return self._tree is None

    def files(self) -> Files:
        """Return a fresh view of the node's files. A view caches paths, so do not keep it."""
        if self._tree:
            return BoundedTree(self._tree, self.name)
        return Directory(Path(self.name), self._moved)

    def locate(self, path: str) -> Path | None:
        """Return where a path of the node is for this process; None if the root is in memory."""
        return Path(text) if (text := self.locate_as_text(path)) else None

    def locate_as_text(self, path: str) -> str | None:
        """Use this in a poll. pathlib interns each name anew, which grows Python's string table."""
        if not self.on_disk:
            return None
        return Directory(Path(self.name), self._moved).locate_as_text(path)
