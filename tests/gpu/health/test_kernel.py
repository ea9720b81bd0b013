import errno
import os

import pytest

from closeknit.gpu.health import kernel

NULL = os.devnull


@pytest.mark.parametrize(
    ("driver", "request_code", "error", "expected"),
    [
        ("i915", 0x6458, None, False),
        ("i915", 0x6458, errno.EIO, True),
        ("i915", 0x6458, errno.EAGAIN, None),  # a reset is under way
        ("xe", 0xC0406400, None, False),
        ("xe", 0xC0406400, errno.ECANCELED, True),
        ("xe", 0xC0406400, errno.EIO, None),
    ],
)
def test_only_the_drivers_own_refusal_counts(monkeypatch, driver, request_code, error, expected):
    asked = []

    def ioctl(_, code, request):
        asked.append((code, request))
        if error:
            raise OSError(error, "")

    monkeypatch.setattr(kernel, "_DRM_MAJOR", os.major(os.stat(NULL).st_rdev))
    monkeypatch.setattr("fcntl.ioctl", ioctl)
    assert kernel.is_wedged(NULL, driver) is expected
    assert asked == [(request_code, bytes(64))]


def test_nothing_but_a_node_of_those_drivers_is_asked(monkeypatch, tmp_path):
    monkeypatch.setattr("fcntl.ioctl", None)
    (file := tmp_path / "renderD128").touch()
    for node, driver in ((NULL, "xe"), (file, "xe"), (tmp_path / "gone", "i915"), (NULL, "amdgpu")):
        assert kernel.is_wedged(str(node), driver) is None
