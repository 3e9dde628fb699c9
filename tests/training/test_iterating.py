"""Training an adapter further, and changing a run's length."""

import json
import shutil
from unittest.mock import Mock

import peft
import pytest
import torch

import tunesmith
from tests import tiny
from tunesmith import storage
from tunesmith.data.store import TokenStore
from tunesmith.distributed.launcher import InProcessLauncher
from tunesmith.errors import ConfigError, ModelError, RunError, TunesmithError
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.run_data import RunData
from tunesmith.training.trainer import Trainer


@pytest.fixture
def more(tmp_path):
    return tiny.write_rows(tmp_path / "more.jsonl", tiny.tickets(12))


def test_pefts_adapter_trains_on_as_it_would_in_peft(llama, tmp_path):
    config = peft.LoraConfig(
        r=2, lora_alpha=6, target_modules=["q_proj"], init_lora_weights="gaussian"
    )
    theirs = peft.get_peft_model(tiny.load_stock(llama), config)
    trained = [p for p in theirs.parameters() if p.requires_grad]
    for parameter in trained:
        torch.nn.init.normal_(parameter, std=0.1)
    theirs.save_pretrained(tmp_path / "peft")
    row = {"question": "Who wrote this song?", "answer": "The river"}
    options = {
        "max_steps": 3,
        "schedule": "constant",
        "warmup": 0,
        "max_grad_norm": 0,
        "samples": 0,
    }
    run = tunesmith.train(
        tmp_path / "peft", [row], output=tmp_path / "run", learning_rate=0.01, **options
    )

    (example,) = TokenStore(run.path / "tokens/train")[0]
    optimizer = torch.optim.AdamW(trained, 0.01, weight_decay=0)
    for _ in range(3):
        tiny.stock_loss(theirs, [example]).backward()
        optimizer.step()
        optimizer.zero_grad()
    ours = peft.PeftModel.from_pretrained(tiny.load_stock(llama), run.path / "adapter")
    torch.testing.assert_close(tiny.logits_of(ours), tiny.logits_of(theirs), atol=1e-3, rtol=1e-3)


def test_a_run_trains_on_with_its_prompt_and_tokens_and_needs_its_start_no_more(
    train, stopped, llama, more
):
    first = train("first", system="Be brief", add_tokens=["<fact>"], dora=True)
    options = tiny.STOPPABLE | {"model": first.path, "rows": more, "eval_data": more}
    second = train("second", **options)
    assert second.summary.eval_loss_before == pytest.approx(first.evaluate(more, samples=0).loss)
    configs = [
        json.loads((r.path / "adapter/adapter_config.json").read_text()) for r in (first, second)
    ]
    assert configs[0] == configs[1]
    assert configs[1]["base_model_name_or_path"] == str(llama)

    again = tunesmith.train(
        config=second.path / "config.yaml", output=second.path.with_name("again")
    )
    tiny.assert_same_run(second.path, again.path)
    folder = stopped(3, **options)
    shutil.rmtree(first.path)
    shutil.rmtree(folder / "checkpoints")
    tiny.assert_same_run(second.path, tunesmith.resume(folder).path)


def test_what_an_adapter_cannot_become_is_refused(train, more):
    first = train("first")
    with pytest.raises(ConfigError, match="has rank 4, which training it further cannot change"):
        train(model=first.path, rank=8)
    with pytest.raises(ModelError, match="tunesmith export"):
        train(model=first.path, method="full")
    with pytest.raises(RunError, match="would replace it"):
        train("first", model=first.path, rows=more, overwrite=True)


@pytest.mark.parametrize("schedule", ["cosine", "constant"])
def test_a_lengthened_run_keeps_its_past_and_is_repeated_by_its_config(train, told, schedule):
    run = train(epochs=1, schedule=schedule)
    before, weights = tiny.metrics_of(run.path), tiny.weights_of(run.path)
    longer = tunesmith.resume(run.path, epochs=3)
    after = tiny.metrics_of(run.path)
    assert (longer.summary.steps, after[:5]) == (15, before)
    assert max(row["learning_rate"] for row in after[5:]) == pytest.approx(0.01)
    assert "grows from 5 steps to 15" in told.text
    assert "15 steps" in (run.path / "report.html").read_text()

    earlier = run.path / "checkpoints/result-5"
    torch.testing.assert_close(tiny.load_file(earlier / "adapter_model.safetensors"), weights)
    again = tunesmith.train(config=run.path / "config.yaml", output=run.path.with_name("again"))
    torch.testing.assert_close(
        tiny.weights_of(again.path), tiny.weights_of(run.path), atol=0, rtol=0
    )
    assert tunesmith.resume(run.path, epochs=3).summary == longer.summary


def test_a_run_that_cannot_be_lengthened_is_left_whole(train):
    run = train(checkpoint_every=0)
    with pytest.raises(ConfigError, match="has taken 4 steps, and this would end it at 2"):
        tunesmith.resume(run.path, max_steps=2)
    with pytest.raises(RunError, match=r"no checkpoint.*\n.*tunesmith train"):
        tunesmith.resume(run.path, max_steps=8)
    assert tunesmith.resume(run.path).summary == run.summary


def contents(folder):
    return {name: (folder / name).read_bytes() for name in storage.files_under(folder)}


def test_a_refused_lengthening_changes_nothing(train, tmp_path, monkeypatch):
    (hook := tmp_path / "hook.py").write_text("def watch(record): pass")
    run = train(callbacks=f"{hook}:watch")
    before = contents(run.path)
    with pytest.raises(TunesmithError, match="memory"):
        tunesmith.resume(run.path, epochs=3, memory="1MiB")
    with pytest.raises(ConfigError, match="its own copy of the data"):
        tunesmith.resume(run.path, epochs=3, data=tiny.questions(3))
    with monkeypatch.context() as patch:
        patch.setattr(InProcessLauncher, "load", Mock(side_effect=ModelError("Damaged.", "Mend.")))
        with pytest.raises(ModelError, match="Damaged"):
            tunesmith.resume(run.path, epochs=3)
    hook.unlink()
    with pytest.raises(ConfigError, match="no such file"):
        tunesmith.resume(run.path, epochs=3)
    assert contents(run.path) == before


@pytest.mark.parametrize("steps", [7, 12])
def test_a_run_may_end_at_any_step_that_it_has_not_passed(stopped, tmp_path, steps):
    folder = stopped(7, max_steps=4000, warmup=2, eval_every=400)
    before = tiny.metrics_of(folder)
    with pytest.raises(ConfigError, match="--max-steps 7 or more"):
        tunesmith.resume(folder, max_steps=6)
    run = tunesmith.resume(folder, max_steps=steps)
    after = tiny.metrics_of(folder)
    assert (run.summary.steps, after[:7]) == (steps, before)
    assert steps == 7 or after[-1]["learning_rate"] < before[-1]["learning_rate"] / 5
    again = tunesmith.train(config=folder / "config.yaml", output=tmp_path / "again")
    torch.testing.assert_close(tiny.weights_of(again.path), tiny.weights_of(folder), atol=0, rtol=0)


def test_a_lengthening_that_never_began_can_be_taken_back(train, monkeypatch):
    run = train()
    weights = tiny.weights_of(run.path)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            tunesmith.resume(run.path, epochs=800)
    assert RunFolder(run.path).weights().name == "result-4"
    assert tunesmith.resume(run.path, max_steps=4).summary.steps == 4
    torch.testing.assert_close(tiny.weights_of(run.path), weights, atol=0, rtol=0)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_lengthening_leaves_the_runs_that_began_from_it_as_they_were(train, more, method):
    first = train("first", method=method)
    second = train("second", first.path, more, max_steps=2)
    loss = tunesmith.evaluate(second.path, more, samples=0).loss
    tunesmith.resume(first.path, max_steps=8)
    assert tunesmith.evaluate(second.path, more, samples=0).loss == loss
    again = tunesmith.train(config=second.path / "config.yaml", output=more.with_name("again"))
    torch.testing.assert_close(tiny.weights_of(again.path), tiny.weights_of(second.path))


def test_rows_that_an_earlier_run_trained_on_are_never_held_out(train):
    rows, options = tiny.questions(60), {"max_steps": 1, "eval_fraction": 0.5}
    first = train("first", rows=rows[:20], max_steps=1, eval_fraction=0)
    second = train("second", first.path, rows[20:40], max_steps=1, eval_fraction=0)
    third = RunFolder(train("third", second.path, rows, **options).path)
    held_out = RunData.of_run(third).split(third.read_settings())[1].numbers
    assert len(held_out) > 4
    assert held_out.min() >= 40
