import signal

import pytest

from tests.tiny import STOPPABLE
from tunesmith.errors import Interrupted
from tunesmith.models.forward import probe
from tunesmith.runs.metrics import Metrics


@pytest.fixture
def stopped(train, monkeypatch, tmp_path):
    """A run that got a signal just after `step`."""

    def run(step, number=signal.SIGINT, **options):
        add = Metrics.add

        def add_then_signal(self, row):
            add(self, row)
            if row["step"] == step:
                signal.raise_signal(number)

        with monkeypatch.context() as patch:
            patch.setattr(Metrics, "add", add_then_signal)
            with pytest.raises(
                Interrupted, match=rf"after step {step} of \d+.\n.*tunesmith resume"
            ):
                train("stopped", **STOPPABLE | options)
        return tmp_path / "stopped"

    return run


@pytest.fixture
def unproved(monkeypatch):
    """Leaves out the rehearsal, which has tests of its own and is slow in the interpreter."""
    monkeypatch.setattr(probe, "_compare", lambda *_: {})
    monkeypatch.setattr(probe.storage, "remembered", lambda kind, key, work: work())
