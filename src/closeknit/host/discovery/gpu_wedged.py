"""Asks i915 and xe whether they have given a GPU up. They announce it only once, by a uevent."""

import errno
import fcntl
import os
from pathlib import Path

_DRM_VERSION = 0xC0406400
_I915_THROTTLE = 0x6458  # waits for the caller's own work, of which there is none
_REQUEST_BYTES = 64  # all zero, so that the driver has nowhere to copy to
_DRM_MAJOR = 226
# A request that does nothing on a GPU that is well, and its error on one that is wedged.
_QUESTIONS = {"i915": (_I915_THROTTLE, errno.EIO), "xe": (_DRM_VERSION, errno.ECANCELED)}


def is_wedged(node: Path, driver: str | None) -> bool | None:
    """None unless this is a real DRM node that we may open."""
    if driver not in _QUESTIONS:
        return None
    request, refusal = _QUESTIONS[driver]
    try:
        if not (node.is_char_device() and os.major(node.stat().st_rdev) == _DRM_MAJOR):
            return None
        descriptor = os.open(node, os.O_RDONLY)
    except OSError:
        return None
    try:
        fcntl.ioctl(descriptor, request, bytes(_REQUEST_BYTES))
    except OSError as error:
        return True if error.errno == refusal else None
    finally:
        os.close(descriptor)
    return False
