import re
import tempfile

from tests.support.cli import closeknit


def test_the_demo_fits_a_screen_and_leaves_nothing(tmp_path, monkeypatch):
    deep = tmp_path / ("longer-than-a-socket-address" * 4)
    deep.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    result = closeknit("demo")
    assert result.exit_code == 0
    assert re.search(r"train .* 0 +card0-0 card1-0 +1-12,33-44", result.stdout)
    assert re.search(r"big .* TopologyAffinityError", result.stdout)
    assert "Fix: Move the pod infer off the node." in result.stdout
    assert len(result.stdout.splitlines()) <= 30
    assert list(deep.iterdir()) == []
