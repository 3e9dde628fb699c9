"""One live plan: wherever memory runs out, all later work follows it, and the user's pins stay."""

import pytest
import torch
import yaml

import tunesmith
from tests import tiny
from tunesmith.errors import FitError
from tunesmith.objectives import base
from tunesmith.training.step import TrainStep

OPTIONS = {"batch_size": 16, "eval_every": 2, "eval_fraction": 0.1, "precision": "fp32"}
# With these pinned, the pack size is all that is left to change.
PINS = {"recompute_layers": 0, "stream_layers": 0, "offload_activations": False}


def run_out_of_memory():
    torch.empty(2**60, dtype=torch.uint8)


def config_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def test_training_follows_the_plan_that_an_evaluation_has_tightened(train, monkeypatch):
    usual = train("usual", **OPTIONS | PINS)
    measure, accumulate, largest = base.measure_loss, TrainStep.accumulate, {}

    def failing_after_step_2(*arguments):
        if len(largest) == 2 and not failed:
            failed.append(True)
            run_out_of_memory()
        return measure(*arguments)

    def noting(self, pack, batch, loss_of):
        largest[batch.step] = max(largest.get(batch.step, 0), len(pack.ids))
        return accumulate(self, pack, batch, loss_of)

    failed = []
    monkeypatch.setattr(base, "measure_loss", failing_after_step_2)
    monkeypatch.setattr(TrainStep, "accumulate", noting)
    run = train(**OPTIONS | PINS)
    config = config_of(run.path)
    assert largest[3] <= config["pack_tokens"] < largest[1]
    assert config.items() >= PINS.items()
    tiny.assert_close_runs(usual.path, run.path)


def test_pins_that_stand_in_the_way_are_named_and_outlive_a_resume(train, tmp_path, monkeypatch):
    pins, accumulate = PINS | {"pack_tokens": 400}, TrainStep.accumulate

    def failing(self, pack, batch, loss_of):
        if batch.step == 3:
            run_out_of_memory()
        return accumulate(self, pack, batch, loss_of)

    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "accumulate", failing)
        with pytest.raises(FitError, match=r"fixed by .*--pack-tokens.*\n.*--memory"):
            train(checkpoint_every=2, **OPTIONS | pins)
        with pytest.raises(FitError, match="--pack-tokens"):
            tunesmith.resume(tmp_path / "run")
    assert config_of(tmp_path / "run").items() >= pins.items()
    run = tunesmith.resume(tmp_path / "run", memory="20GiB")
    assert config_of(run.path)["pack_tokens"] != 400
    tiny.assert_close_runs(train("usual", **OPTIONS).path, run.path)
