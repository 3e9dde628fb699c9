"""A run folder that is moved or deleted in mid-run never costs the trained weights."""

import shutil
import sys

import pytest
import torch

import tunesmith
from tests import tiny
from tunesmith.runs.metrics import Metrics
from tunesmith.training.optimizer import Optimizer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses such a move")

OPTIONS = {"max_steps": 6, "checkpoint_every": 2, "eval_fraction": 0.1, "samples": 1}


@pytest.fixture
def disturbed(train, monkeypatch):
    """A run in `outer/run`, to whose folder something happens after step 3."""

    def run(accident, **options):
        add = Metrics.add

        def add_then_disturb(self, row):
            add(self, row)
            if row["step"] == 3:
                accident()

        with monkeypatch.context() as patch:
            patch.setattr(Metrics, "add", add_then_disturb)
            return train("outer/run", **OPTIONS | options)

    return run


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [("outer/run", "outer/best", "outer/best"), ("outer", "kept", "kept/run")],
)
def test_a_run_follows_its_folder(train, disturbed, tmp_path, told, old, new, found):
    run = disturbed(lambda: (tmp_path / old).rename(tmp_path / new))
    assert run.path == (tmp_path / found).resolve()
    assert f"The run goes on in {run.path}" in told.text
    assert not (tmp_path / old).exists()
    assert (run.path / "report.html").exists()
    tiny.assert_same_run(train("usual", **OPTIONS).path, run.path)


def test_a_run_that_takes_the_old_name_is_left_alone(train, disturbed, tmp_path):
    def rename_and_reuse():
        (tmp_path / "outer/run").rename(tmp_path / "outer/first")
        train("outer/run", max_steps=1)

    assert disturbed(rename_and_reuse).path.name == "first"
    assert tunesmith.resume(tmp_path / "outer/run").summary.steps == 1


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_deleted_folder_is_made_again(train, disturbed, tmp_path, told, data, is_reused):
    def delete():
        shutil.rmtree(tmp_path / "outer")
        if is_reused:
            (tmp_path / "outer/run").mkdir(parents=True)
            (tmp_path / "outer/run/notes.txt").write_text("mine")

    run, usual = disturbed(delete), train("usual", **OPTIONS)
    assert f"The weights will be saved in {run.path}" in told.text
    assert (run.path != tmp_path / "outer/run") == is_reused
    torch.testing.assert_close(tiny.weights_of(run.path), tiny.weights_of(usual.path))
    assert tunesmith.evaluate(run.path, data) == usual.evaluate(data)


def test_a_move_in_the_middle_of_a_save_costs_nothing(train, tmp_path, monkeypatch):
    usual, save = train("usual", **OPTIONS), Optimizer.save

    def moving(self, folder):
        if (tmp_path / "run").exists():
            (tmp_path / "run").rename(tmp_path / "moved")
        save(self, folder)

    monkeypatch.setattr(Optimizer, "save", moving)
    tiny.assert_same_run(usual.path, train(**OPTIONS).path)
    assert not (tmp_path / "run").exists()


def test_a_resumed_run_from_scratch_follows_its_folder_too(train, tmp_path, monkeypatch):
    folder = train(from_scratch=True, max_length=32, **OPTIONS).path
    expected, add = tiny.weights_of(folder), Metrics.add
    for name in ("model", "checkpoints/step-6"):
        shutil.rmtree(folder / name)

    def add_then_move(self, row):
        add(self, row)
        if row["step"] == 5:
            folder.rename(tmp_path / "moved")

    monkeypatch.setattr(Metrics, "add", add_then_move)
    run = tunesmith.resume(folder)
    torch.testing.assert_close(tiny.weights_of(run.path), expected)
    assert run.generate("It runs", max_new_tokens=2) is not None
