"""A pytest plug-in: only the real engine's tests get the hub, and this machine's cache of it."""

import tempfile
from pathlib import Path

import pytest

from tests.support.hub import running_hub, use_hub


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Not a fixture, because it must also hold for those that a whole module shares."""
    if any(marker.name.endswith("_engine") for marker in item.iter_markers()):
        return (yield)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="hub-") as home:
        use_hub(patch, Path(home))
        return (yield)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as running:
        use_hub(monkeypatch, tmp_path / "hub-home", running.url)
        yield running
