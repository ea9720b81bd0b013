import logging

import pytest

from closeknit.cluster import retry
from closeknit.services.monitoring.logs import OncePerTopic
from tests.support.api_server import ApiServer


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_SECONDS", 0.005)
    monkeypatch.setattr(retry, "LONGEST_SECONDS", 0.02)
    with ApiServer(tmp_path) as api:
        yield api


@pytest.fixture
def warnings(caplog):
    """Return the warnings so far, as a daemon's log would show them."""
    caplog.set_level(logging.INFO, "closeknit")
    caplog.handler.addFilter(once := OncePerTopic())
    yield lambda: [one.message for one in caplog.records if one.levelno >= logging.WARNING]
    caplog.handler.removeFilter(once)
