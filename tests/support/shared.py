"""Public test data that lies beside the checkout. Tests that need it are skipped without it."""

import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
SHARED = Path(os.environ.get("CLOSEKNIT_SHARED", REPOSITORY.parent / "shared"))

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the shared test data")
