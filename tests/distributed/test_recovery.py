"""One of several real workers runs out of memory, and the run ends as an undisturbed one does."""

import random

import pytest
import torch
import yaml

from tests import tiny
from tests.distributed import disturbed
from tunesmith.errors import FitError

OPTIONS = {"max_steps": 6, "eval_every": 3, "eval_fraction": 0.1, "batch_size": 16}
OPTIONS |= {"precision": "fp32"}
IN_A_PASS = ("tunesmith.training.step:TrainStep", "accumulate")
IN_AN_EVALUATION = ("tunesmith.objectives.base", "measure_loss")
IN_THE_SUM = ("tunesmith.backends.world:World", "all_reduce")


def test_workers_with_whole_weights_plan_again_without_stopping(train, tmp_path, monkeypatch):
    ooms = [(1, *IN_A_PASS, 2), (0, *IN_AN_EVALUATION, 2), (1, *IN_THE_SUM, 5)]
    disturbed.prepare(monkeypatch, faults := tmp_path / "faults", ooms)
    run = train(devices=2, shard=False, dropout=0.1, **OPTIONS)
    assert len(list(faults.glob("oom-*"))) == 3
    told = (run.path / "run.log").read_text()
    assert told.count("Out of memory. Going on") == 3
    assert "Resuming" not in told
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    assert f"up to {config['pack_tokens']:,} tokens" in told.rpartition("Out of memory")[2]
    assert config["devices"] == 2
    tiny.assert_close_runs(train("alone", dropout=0.1, **OPTIONS).path, run.path, 1e-4)


@pytest.mark.slow
def test_sharded_workers_start_again_from_files_that_two_of_three_wrote(
    train, tmp_path, monkeypatch
):
    """The answers are noise, so an early step is the best. The third worker has no expert."""
    draw = random.Random(0)
    rows = [{"prompt": f"Say {n}.", "completion": str(draw.randrange(10**8))} for n in range(32)]
    options = OPTIONS | {"max_steps": 24, "eval_every": 4, "eval_fraction": 0.5, "metric": "loss"}
    options |= {"method": "full", "checkpoint_every": 4, "keep_checkpoints": 9, "rows": rows}
    options |= {"model": tiny.save_model(tmp_path / "mixtral", "mixtral"), "schedule": "constant"}
    alone = train("alone", **options)
    disturbed.prepare(monkeypatch, faults := tmp_path / "faults", [(1, *IN_A_PASS, 14)], apart=[2])
    run = train(devices=3, shard=True, **options)

    told = (run.path / "run.log").read_text()
    assert told.index("Starting the workers again") < told.index("Resuming after step")
    assert run.summary.result_step == alone.summary.result_step < 24
    tiny.assert_close_runs(alone.path, run.path, 5e-3)
    best = run.path / f"checkpoints/step-{run.summary.result_step}"
    torch.testing.assert_close(tiny.weights_of(run.path), tiny.weights_of(best), rtol=0, atol=0)
    first, second = (sum(map(int, file.read_text().split())) for file in faults.glob("written-*"))
    assert min(first, second) > (first + second) / 4
    assert not list(run.path.rglob(".partial-*"))


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_pins_that_leave_workers_no_way_out_are_named(train, tmp_path, monkeypatch, shard):
    pins = {"recompute_layers": 0, "stream_layers": 0, "offload_activations": False}
    pins |= {"pack_tokens": 400, "shard": shard}
    disturbed.prepare(monkeypatch, tmp_path / "faults", [(1, *IN_A_PASS, 2)])
    with pytest.raises(FitError, match=r"fixed by .*--pack-tokens.*\n.*--memory"):
        train(devices=2, **OPTIONS | pins)
