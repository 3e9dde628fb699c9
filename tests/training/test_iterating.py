"""Training an adapter further, and lengthening a run."""

import json
import shutil

import peft
import pytest
import torch

import tunesmith
from tests import tiny
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError, ModelError, RunError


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
    with pytest.raises(ConfigError, match="4 steps long, and this would make it 2"):
        tunesmith.resume(run.path, max_steps=2)
    with pytest.raises(RunError, match=r"no checkpoint.*\n.*tunesmith train"):
        tunesmith.resume(run.path, max_steps=8)
    assert tunesmith.resume(run.path).summary == run.summary


def test_rows_that_an_earlier_run_trained_on_are_never_held_out(train):
    from tunesmith.runs.folder import RunFolder
    from tunesmith.setup.run_data import RunData

    rows, options = tiny.questions(60), {"max_steps": 1, "eval_fraction": 0.5}
    first = train("first", rows=rows[:20], max_steps=1, eval_fraction=0)
    second = train("second", first.path, rows[20:40], max_steps=1, eval_fraction=0)
    third = RunFolder(train("third", second.path, rows, **options).path)
    held_out = RunData.of_run(third).split(third.read_settings())[1].numbers
    assert len(held_out) > 4
    assert held_out.min() >= 40
