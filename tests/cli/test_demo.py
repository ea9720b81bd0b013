import re
import tempfile

from tests.support.cli import closeknit


def test_the_demo_fits_a_screen_and_leaves_nothing(tmp_path, monkeypatch):
    deep = tmp_path / ("longer-than-a-socket-address" * 4)
    deep.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    result = closeknit("demo")
    assert result.exit_code == 0
    assert re.search(r"train +2 +card0-0 card1-0 +0 ", result.stdout)
    assert re.search(r"too-big +3 +refused", result.stdout)
    assert len(result.stdout.splitlines()) <= 24
    assert list(deep.iterdir()) == []
