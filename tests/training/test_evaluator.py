"""Keeping the best step, and stopping early. The model overfits answers that are only noise."""

import random

import pytest
import torch

import tunesmith
from tests import tiny
from tunesmith.evaluation.result import Evaluation, Span
from tunesmith.training.evaluator import is_proved_better

OVERFITS = {"max_steps": 48, "eval_every": 4, "eval_fraction": 0.5, "batch_size": 16}
OVERFITS |= {"learning_rate": 0.03, "rank": 16, "schedule": "constant", "metric": "loss"}


@pytest.fixture
def noise(tmp_path):
    draw = random.Random(0)
    rows = [
        {"prompt": f"Say {n}.", "completion": "".join(draw.choices("0123456789", k=8))}
        for n in range(32)
    ]
    return tiny.write_rows(tmp_path / "noise.jsonl", rows)


def held_out_losses(run):
    return {
        row["step"]: row["eval_loss"] for row in tiny.metrics_of(run.path) if "eval_loss" in row
    }


def assert_same_weights(first, second):
    torch.testing.assert_close(tiny.weights_of(first), tiny.weights_of(second), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_result_is_the_best_steps_weights_and_the_last_are_kept(train, noise, method):
    options = OVERFITS | {
        "rows": noise,
        "method": method,
        "checkpoint_every": 4,
        "keep_checkpoints": 99,
    }
    run, last = train(**options), train("last", keep="last", **options)
    losses, summary = held_out_losses(run), run.summary
    best = min(losses, key=losses.get)
    assert summary.result_step == summary.best_step == best < summary.steps
    assert summary.eval_loss_after == losses[best]
    assert f"step {best} of 48, the held-out rows scored worse" in " ".join(summary.verdict.reasons)
    assert_same_weights(run.path, run.path / f"checkpoints/step-{best}")
    assert_same_weights(last.path, run.path / "checkpoints/step-48")
    assert (last.summary.result_step, last.summary.best_step) == (48, best)
    assert "overfit" in last.summary.verdict.causes


def test_a_run_that_is_stopped_after_its_best_step_still_ends_with_it(train, stopped, noise):
    options = OVERFITS | {"rows": noise, "pack_tokens": 70, "patience": 5}
    whole = train(**options)
    assert whole.summary.stopped_early
    assert whole.summary.steps == whole.summary.best_step + 5 * 4 < 48
    folder = stopped(whole.summary.best_step + 6, **options)
    (folder / "checkpoints/best").rename(folder / "elsewhere")  # as on another machine
    assert tunesmith.resume(folder).summary.result_step == whole.summary.best_step
    tiny.assert_same_run(whole.path, folder)


def test_sharded_workers_go_back_to_the_best_step_together(train, noise):
    options = OVERFITS | {"rows": noise, "method": "full", "max_steps": 24}
    run = train(devices=2, shard=True, checkpoint_every=4, keep_checkpoints=9, **options)
    assert run.summary.result_step < 24
    assert_same_weights(run.path, run.path / f"checkpoints/step-{run.summary.result_step}")


def measured(losses, exact=None):
    spans = {str(n): Span(loss, 1, bool(exact and exact[n])) for n, loss in enumerate(losses)}
    result = Evaluation.of_spans(spans, len(spans))
    return result.with_scores({"exact_match": exact}) if exact else result


def test_only_a_sound_set_that_shows_a_real_loss_counts():
    assert is_proved_better(measured([1] * 12), measured([2] * 12))
    assert not is_proved_better(measured([1] * 9), measured([2] * 9))
    assert not is_proved_better(measured([1] * 12), measured([0, 2.1] * 6))
    right, one_wrong = [True] * 12, [False] + [True] * 11
    assert not is_proved_better(measured([1] * 12, right), measured([2] * 12, one_wrong))
    assert is_proved_better(measured([2] * 12, right), measured([1] * 12, [False] * 12))
