import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from closeknit.gpu import labels
from closeknit.gpu.labels import build_labels
from closeknit.gpu.settings import LabelSettings
from closeknit.host.discovery.gpus import read_gpus
from tests.support.gpus import gpus_of, layout, tree_of

GIB = 1 << 30
VALID = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


def labels_of(gpus, **settings):
    values = build_labels(gpus, LabelSettings(**settings)).values
    return {name.removeprefix("gpu.intel.com/"): value for name, value in values.items()}


def with_capabilities(text, cards=1):
    tree = tree_of(*(layout(card, tiles=2) for card in range(cards)))
    for card in range(cards):
        tree.add_file(f"/sys/kernel/debug/dri/{card}/i915_capabilities", text.encode())
    return tree


def test_two_two_tile_cards():
    cards = (
        layout(n, device=0x0BD5, pci_class=0x038000, tiles=2, lmem_gib=32, numa_node=n)
        for n in (0, 1)
    )
    assert labels_of(gpus_of(*cards), memory_reserved=GIB, pci_grouping_level=2) == {
        "cards": "card0.card1",
        "gpu-numbers": "0.1",
        "millicores": "2000",
        "tiles": "4",
        "memory.max": str(62 * GIB),  # the file already holds the sum over tiles
        "numa-gpu-map": "0-0_1-1",
        "pci-groups": "0_1",
        "device-id.0380-0bd5.present": "true",
        "device-id.0380-0bd5.count": "2",
        "product": "Max_1550",
        "device.count": "2",
        "family": "Max_Series",
        "intel.feature.node.kubernetes.io/gpu": "true",
    }


def test_the_hooks_labels():
    tree = with_capabilities("gen: 12\nplatform: DG1\n  platform: indented\n", cards=2)
    for card in (0, 1):
        for gt in (0, 1):
            directory = f"/sys/devices/{layout(card).path}/drm/card{card}/gt/gt{gt}"
            tree.add_attributes(directory, addr_range="0x0000000400000000")
    expected = {
        "memory.max": "68719476736",
        "platform_DG1.count": "2",
        "platform_DG1.tiles": "2",
        "platform_DG1.present": "true",
        "platform_gen": "12",
        "graphics_version": "12",
        "media_version": "12",
    }
    assert expected.items() <= labels_of(read_gpus(tree)).items()


def test_the_generation_comes_from_the_graphics_version():
    found = labels_of(read_gpus(with_capabilities("graphics version: 12.55\nmedia version: 13\n")))
    versions = [found[name] for name in ("platform_gen", "graphics_version", "media_version")]
    assert versions == ["12", "12.55", "13"]


def test_unknown_memory_is_never_zero():
    result = build_labels(gpus_of(layout(0)), LabelSettings())
    assert "gpu.intel.com/memory.max" not in result.values
    assert "memory of card0 is unknown" in result.caveats[0]


def test_the_override_stands_in_only_for_unknown_memory_and_is_not_reduced():
    gpus = gpus_of(layout(0), layout(1, lmem_gib=4), layout(2, lmem_gib=1))
    found = labels_of(gpus, memory_override=100, memory_reserved=2 * GIB)
    assert found["memory.max"] == str(100 + 2 * GIB)


def test_a_media_gt_is_not_a_tile():
    assert labels_of(gpus_of(layout(0, device=0x7D55, gts=2)))["tiles"] == "1"


def test_each_model_is_counted_on_its_own():
    found = labels_of(gpus_of(layout(0, device=0x9A49), layout(1), layout(2)))
    assert (found["device-id.0300-9a49.count"], found["device-id.0300-56a0.count"]) == ("1", "2")
    assert found["family"] == "A_Series"


def test_a_node_without_an_intel_gpu_has_no_label():
    assert labels_of(gpus_of(layout(0, vendor=0x1002, driver="amdgpu"))) == {}
    assert labels_of(()) == {}


def test_hidden_pfs_are_no_cards():
    assert labels_of(gpus_of(layout(0, vfs=1)))["tiles"] == "0"
    assert labels_of(gpus_of(layout(0, vfs=1), layout(1)))["cards"] == "card1"


@pytest.mark.parametrize(("level", "expected"), [(0, None), (1, "0.1"), (2, "0_1"), (9, None)])
def test_pci_groups(level, expected):
    cards = (layout(n, path=f"pci0000:00/0000:00:0{n + 3}.0/0000:0{n + 1}:00.0") for n in (0, 1))
    assert labels_of(gpus_of(*cards), pci_grouping_level=level).get("pci-groups") == expected


def test_long_lists_are_split_and_cards_ends_with_a_whole_name():
    found = labels_of(gpus_of(*map(layout, range(28))))
    assert found["gpu-numbers"] == "0.1.10.11.12.13.14.15.16.17.18.19.2.20.21.22.23.24.25.26.27.3.4"
    assert found["gpu-numbers2"] == "Z.5.6.7.8.9"
    assert found["cards"] == "card0.card1.card10.card11.card12.card13.card14.card15.card16"


@given(st.from_regex(r"[0-9]{1,3}([._-][0-9]{1,3}){0,120}", fullmatch=True))
def test_split_pieces_are_valid_and_join_up_again(value):
    first, *rest = pieces = list(labels.split("name", value).values())
    assert all(map(VALID.fullmatch, pieces))
    assert first + "".join(piece[1:] for piece in rest) == value


@given(st.text(max_size=90), st.text(max_size=90))
def test_no_debugfs_text_makes_an_invalid_label(platform, generation):
    tree = with_capabilities(f"platform: {platform * 3}\ngen: {generation * 3}\n")
    for name, value in build_labels(read_gpus(tree), LabelSettings()).values.items():
        assert VALID.fullmatch(name.partition("/")[2])
        assert VALID.fullmatch(value)
