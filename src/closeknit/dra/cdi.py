"""Keeps one driver's CDI specs: a file for each claim, and one for each kind that claims share.

Specs outlive the daemon, since the kubelet replays a claim's CDI names when a container restarts.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from closeknit.host.state_file import update_file
from closeknit.model.cdi import CdiDevice, encode_spec, spec_file_name

_WORD = re.compile(r"[\w./-]+")  # in JSON and in YAML
_Files = Mapping[str, Sequence[CdiDevice]]  # by name


class CdiFiles:
    """Every method raises OSError."""

    def __init__(self, directory: Path, driver: str, *, create: bool) -> None:
        self._directory, self._create = directory, create
        self._prefix = f"closeknit-{driver}-claim-"
        self._written: dict[str, Sequence[CdiDevice]] = {}

    def write(self, shared: Iterable[CdiDevice], claims: Mapping[str, Sequence[CdiDevice]]) -> None:
        """Make sure of these specs, whatever was written before. `claims` goes by UID."""
        self._write(self._files(shared, claims))

    def sync(self, shared: Iterable[CdiDevice], claims: Mapping[str, Sequence[CdiDevice]]) -> None:
        """Write the specs that have changed or were removed, and remove all others."""
        files, present = self._files(shared, claims), self._present()
        ours = {name for name in present if name.startswith(self._prefix)} | self._written.keys()
        self._remove(ours - files.keys())
        if unwritten := [one for name in files.keys() - present for one in files[name]]:
            self._remove(self._defining(unwritten, present - ours - files.keys()))
        self._write(
            {
                name: devices
                for name, devices in files.items()
                if name not in present or self._written.get(name) != devices
            }
        )

    def distrust(self) -> None:
        """Have the next `sync` compare every file's content."""
        self._written.clear()

    def remove_claims(self, uid: str = "") -> None:
        """Remove the specs of one claim, or of all."""
        start = f"{self._prefix}{uid}-" if uid else self._prefix
        self._remove([name for name in self._present() if name.startswith(start)])

    def _files(
        self, shared: Iterable[CdiDevice], claims: Mapping[str, Sequence[CdiDevice]]
    ) -> _Files:
        """A shared spec has the name that other drivers give it, and so replaces their leftover.

        The runtime would not resolve a device that two files define.
        """
        files: dict[str, list[CdiDevice]] = {}
        for one in shared:
            files.setdefault(spec_file_name(one.kind), []).append(one)
        for uid, devices in claims.items():
            for one in devices:
                files.setdefault(spec_file_name(f"{self._prefix}{uid}-{one.kind}"), []).append(one)
        return files

    def _present(self) -> set[str]:
        try:
            return set(os.listdir(self._directory))
        except FileNotFoundError:
            return set()

    def _defining(self, devices: Sequence[CdiDevice], names: Iterable[str]) -> list[str]:
        """Find the specs that a peer has left for claims which we have taken over."""
        found = []
        for name in names:
            with suppress(OSError):
                words = set(_WORD.findall((self._directory / name).read_text(errors="replace")))
                found += [name for one in devices if {one.kind, one.name} <= words][:1]
        return found

    def _write(self, files: _Files) -> None:
        if files and self._create:
            self._directory.mkdir(parents=True, exist_ok=True)
        for name, devices in files.items():
            update_file(f"{self._directory}/{name}", encode_spec(devices))
            self._written[name] = devices

    def _remove(self, names: Collection[str]) -> None:
        for name in names:
            self._written.pop(name, None)
            with suppress(FileNotFoundError):
                os.unlink(f"{self._directory}/{name}")
