"""The pass from settings to a RunSpec: what it does once, and what it does before any download."""

from unittest.mock import Mock

import pytest

import tunesmith
from tunesmith.config import Settings
from tunesmith.errors import FitError
from tunesmith.models.sources import ModelSource
from tunesmith.setup import paths, resolve


@pytest.fixture
def downloads(monkeypatch):
    """Makes a local model stand for one on the Hub. Lists the requests for its weights."""
    requests, stock = [], ModelSource.weight_files
    monkeypatch.setattr(ModelSource, "is_downloaded", property(lambda _: bool(requests)))
    monkeypatch.setattr(ModelSource, "weight_files", lambda self: requests.append(1) or stock(self))
    return requests


def test_neither_a_plan_nor_a_run_that_cannot_fit_downloads_weights(train, llama, data, downloads):
    tunesmith.plan(llama, data, device="cpu")
    with pytest.raises(FitError):
        train(memory="2MiB")
    assert not downloads


def test_an_overflow_plans_again_but_opens_and_reads_only_once(train, monkeypatch, told):
    monkeypatch.setattr(resolve, "_overflows_fp16", lambda spec: True)
    monkeypatch.setattr(resolve, "open_start", opened := Mock(wraps=resolve.open_start))
    monkeypatch.setattr(resolve, "plan_run", planned := Mock(wraps=resolve.plan_run))
    train(max_steps=1, decay=0.5)
    assert (opened.call_count, planned.call_count) == (1, 2)
    assert told.text.count("22 read") == 1
    assert told.text.count("--decay has no effect") == 1


def test_only_the_parts_of_options_that_are_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("own.py", "piqa", "exact_match"):
        (tmp_path / name).touch()
    given = {"model": "org/model", "tasks": ["piqa", "piqa=piqa"]}
    asked = Settings.parse(given | {"reward": ["exact_match", "own.py:score"]})
    assert paths.named(asked) == ["org/model", "own.py", "piqa"]
    portable, here = paths.portable(asked), tmp_path.resolve()
    assert portable.model.name == "org/model"
    assert portable.evaluation.tasks == ["piqa", f"piqa={here / 'piqa'}"]
    assert portable.objective.reward == ["exact_match", f"{here / 'own.py'}:score"]
