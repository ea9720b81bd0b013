from pathlib import Path

import pytest

from closeknit.formats.stored import gpu_claims
from closeknit.formats.stored.versioned import NewerFormatError
from closeknit.model.errors import InputError
from closeknit.model.gpu_claim import Claim, ClaimKey, Share
from closeknit.model.pod import Role

FORMAT_1 = Path(__file__).parent / "fixtures/gpu-claims-format-1.json"
CLAIMS = [
    Claim(
        key=ClaimKey("6f1c0c0e-5d0b-4c59-9f6e-0a1b2c3d4e5f", "warm", "gpu.intel.com/i915"),
        pod="default/infer",
        role=Role.INIT,
        position=0,
        ids=("card0-3",),
        shares=(Share("0000:13:00.0", 500, 64 << 30, (1,)),),
        why=("It gets 500 millicores and 64 GiB, tile 1 of card0.",),
        confirmed=True,
    ),
    Claim(
        key=ClaimKey("0d9e8f7a-1b2c-4d3e-8f90-a1b2c3d4e5f6", "main", "example.com/big"),
        pod="video/encode",
        role=Role.APP,
        position=2,
        ids=("card2-0", "card3-0"),
        shares=(Share("0000:93:00.0"), Share("0000:94:00.0")),
        unmet=("Its annotation closeknit/gpus was not followed.",),
    ),
]


def test_format_1_always_opens():
    """Never rewrite the fixture: nodes have such files."""
    assert gpu_claims.decode(FORMAT_1.read_bytes(), "f") == CLAIMS


def test_what_is_written_is_read_back():
    assert gpu_claims.decode(gpu_claims.encode(CLAIMS), "f") == CLAIMS


def test_a_newer_format_is_told_from_damage():
    with pytest.raises(NewerFormatError, match="has format 2"):
        gpu_claims.decode(b'{"format": 2, "claims": {}}', "f")


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[]", b'{"format": 1}', b'{"format": 1, "claims": [{}]}']
)
def test_damage_names_the_cure(content):
    with pytest.raises(InputError, match=r"is damaged.*rebuilt from the kubelet's checkpoint"):
        gpu_claims.decode(content, "f")
