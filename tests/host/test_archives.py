"""An archive comes from anyone: it is read whole and within limits, or refused."""

import gzip
import tarfile

import pytest

from closeknit import CloseknitError
from closeknit.host.files import archive
from closeknit.host.files.linked import MAX_FILE_BYTES
from tests.host.trees import tree_with

END = bytes(1024)


def entry(name, content=b"", **fields):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    for field, value in fields.items():
        setattr(member, field, value)
    return member.tobuf() + content + bytes(-len(content) % 512)


@pytest.fixture
def unpack(tmp_path):
    def from_bytes(content):
        (tmp_path / "node").write_bytes(content)
        return archive.unpack(tmp_path / "node")

    return from_bytes


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (entry("sys/../../x"), "leads out of the archive"),
        (entry("a/" * 70 + "x"), "more than 64 folders deep"),
        (entry("x" * 2000), "longer than 1024"),
        (entry("x", type=tarfile.SYMTYPE, linkname="y" * 2000), "longer than 1024"),
        (entry("x", bytes(MAX_FILE_BYTES + 1)), "larger than 16 MiB"),
    ],
    ids=["escape", "depth", "name", "link", "file"],
)
def test_limits_on_one_entry(unpack, content, problem):
    with pytest.raises(CloseknitError, match=problem):
        unpack(content + END)


def test_the_limit_on_entries(unpack, monkeypatch):
    monkeypatch.setattr(archive, "MAX_ENTRIES", 50)
    for names in (["x"] * 51, [f"{n}/a/b/c/d/e/f/g/h/x" for n in range(10)]):
        with pytest.raises(CloseknitError, match="more than 50 entries"):
            unpack(b"".join(map(entry, names)) + END)


@pytest.mark.parametrize("where", ["files", "header", "padding"])
def test_the_limit_on_unpacked_size(unpack, monkeypatch, where):
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 1 << 20)
    content = {
        "files": entry("x", bytes(600_000)) * 2,
        "header": entry("x", pax_headers={"comment": "x" * (2 << 20)}),
        "padding": entry("x") + bytes(2 << 20),
    }[where]
    with pytest.raises(CloseknitError, match="unpacks to more than 1 MiB"):
        unpack(gzip.compress(content + END))


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".tar.xz"])
def test_a_cut_archive_is_refused(unpack, suffix):
    whole = archive.packer_for(suffix)(tree_with())
    assert unpack(whole).text("/sys/devices/system/cpu/online") == "0-7"
    lengths = range(512, 8192, 256) if suffix == ".tar" else (len(whole) // 2, len(whole) - 1)
    for length in (0, 10, *lengths):
        with pytest.raises(CloseknitError, match="is not a whole"):
            unpack(whole[:length])


@pytest.mark.parametrize(("suffix", "at"), [(".tar", 520), (".tar.gz", -6), (".tar.xz", 300)])
def test_a_damaged_archive_is_refused(unpack, suffix, at):
    content = bytearray(archive.packer_for(suffix)(tree_with()))
    content[at] ^= 0x55
    with pytest.raises(CloseknitError, match="is not a whole"):
        unpack(content)


def test_hard_links_devices_and_absolute_names(unpack):
    tree = unpack(
        entry("/sys/a", b"1")
        + entry("sys/b", type=tarfile.LNKTYPE, linkname="./sys/a")
        + entry("dev/dri/card0", type=tarfile.CHRTYPE, devmajor=226)
        + END
    )
    assert (tree.read("/sys/b"), tree.read("/dev/dri/card0")) == (b"1", b"")
