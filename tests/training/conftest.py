import pytest

from tunesmith.models.forward import probe


@pytest.fixture
def unproved(monkeypatch):
    """Leaves out the rehearsal, which has tests of its own and is slow in the interpreter."""
    monkeypatch.setattr(probe, "_compare", lambda *_: {})
    monkeypatch.setattr(probe.storage, "remembered", lambda kind, key, work: work())
