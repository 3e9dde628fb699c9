import json
import math

import peft
import pytest
import torch
import transformers
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.optimizer import register_optimizer_step_post_hook

import tunesmith
from tests import tiny
from tunesmith.errors import ConfigError, TrainingError
from tunesmith.training.step import TrainStep

METHODS = ["lora", "full"]


@pytest.mark.parametrize("method", METHODS)
def test_a_run_equals_a_plain_pytorch_loop_over_the_stock_model(train, llama, data, method):
    options = {"shuffle": False, "eval_fraction": 0, "schedule": "linear", "warmup": 0}
    run = train(method=method, epochs=1, weight_decay=0.1, max_grad_norm=0.5, **options)
    model = tiny.load_stock(llama)
    if method == "lora":
        start = train("start", max_steps=1, learning_rate=1e-30)
        model = peft.PeftModel.from_pretrained(model, start.path / "adapter", is_trainable=True)
    weights = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in weights]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 6)
    examples = tunesmith.inspect(llama, data, limit=0).examples

    rows = tiny.metrics_of(run.path)
    for row, first in zip(rows, range(0, 22, 4), strict=True):  # the last step has two examples
        loss = tiny.stock_loss(model, examples[first : first + 4])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, 0.5)
        expected = (loss.item(), norm.item(), schedule.get_last_lr()[0])
        assert (row["loss"], row["grad_norm"], row["learning_rate"]) == pytest.approx(
            expected, rel=1e-3
        )
        assert row["tokens"] == sum(len(e.ids) for e in examples[first : first + 4])
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    if method == "lora":
        ours = peft.PeftModel.from_pretrained(tiny.load_stock(llama), run.path / "adapter")
    else:
        ours = tiny.load_stock(run.path / "model")
    torch.testing.assert_close(tiny.logits_of(ours), tiny.logits_of(model), atol=5e-3, rtol=0)


def test_the_seed_and_dropout_do_change_the_result(train):
    runs = [train("a"), train("b", seed=1), train("c", dropout=0.2)]
    assert len({run.summary.eval_loss_after for run in runs}) == 3


@pytest.mark.parametrize("recomputed", [0, 2])
def test_every_weight_that_should_train_does(train, llama, recomputed):
    base = tiny.load_stock(llama).state_dict()
    full = tiny.weights_of(train("full", method="full", recompute_layers=recomputed).path)
    assert all(not torch.equal(weight, base[name]) for name, weight in full.items())

    options = {"target_modules": "q_proj,down_proj", "recompute_layers": recomputed}
    start = tiny.weights_of(train("start", learning_rate=1e-30, **options).path)
    run = train(**options)
    assert all(
        (w - start[name]).abs().max() > 1e-4 for name, w in tiny.weights_of(run.path).items()
    )
    merged = tiny.load_stock(run.export(run.path.parent / "merged")).state_dict()
    changed = {name for name in base if not torch.equal(merged[name], base[name])}
    assert changed == {name for name in base if "q_proj" in name or "down_proj" in name}


def test_a_target_that_matches_nothing_is_an_error(train):
    with pytest.raises(ConfigError, match=r"'qproj' matches no .*\nDid you mean 'q_proj'"):
        train(target_modules=["v_proj", "qproj"])


def test_a_model_that_cannot_be_packed_takes_the_plain_path_and_says_so(
    train, tmp_path, told, data
):
    model = tiny.save_model(tmp_path / "alibi", "bloom")
    run = train(model=model, batch_size=22, eval_fraction=0)
    assert run.summary.path == "plain"
    assert "takes the plain path" in told.text
    examples = tunesmith.inspect(model, data, limit=0).examples
    expected = tiny.stock_loss(tiny.load_stock(model), examples).item()
    assert tiny.metrics_of(run.path)[0]["loss"] == pytest.approx(expected, rel=1e-5)


def poison(monkeypatch, steps):
    accumulate = TrainStep.accumulate

    def poisoned(self, pack, batch, loss_of):
        loss = accumulate(self, pack, batch, loss_of)
        if batch.step in steps:
            next(p for p in self.forward.model.parameters() if p.requires_grad).grad[0, 0] = (
                math.nan
            )
        return loss

    monkeypatch.setattr(TrainStep, "accumulate", poisoned)


def test_a_nan_step_changes_neither_weights_nor_optimizer(train, monkeypatch):
    options = {"schedule": "constant", "warmup": 0, "shuffle": False, "eval_fraction": 0}
    rows = tiny.questions(12)
    clean = train("clean", rows=rows[:4] + rows[8:], epochs=1, **options)
    poison(monkeypatch, {2})
    run = train(rows=rows, epochs=1, **options)
    torch.testing.assert_close(
        tiny.weights_of(run.path), tiny.weights_of(clean.path), rtol=0, atol=0
    )
    assert run.summary.skipped_steps == 1
    assert tiny.metrics_of(run.path)[1].items() >= {"skipped": True, "grad_norm": None}.items()
    assert "Step 2 was skipped" in (run.path / "run.log").read_text()


@pytest.mark.parametrize(
    ("steps", "first_bad", "kept"), [(20, 4, ["step-2", "step-3"]), (2, 1, [])]
)
def test_repeated_nans_end_the_run_and_keep_the_last_good_checkpoint(
    train, monkeypatch, tmp_path, steps, first_bad, kept
):
    poison(monkeypatch, range(first_bad, 99))
    with pytest.raises(TrainingError, match="lower --learning-rate"):
        train(max_steps=steps, checkpoint_every=1)
    assert sorted(path.name for path in tmp_path.glob("run/checkpoints/*")) == kept
    assert not (tmp_path / "run" / "adapter").exists()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(train, precision, method):
    exact, half = train("exact", method=method), train(method=method, precision=precision)
    for a, b in zip(tiny.metrics_of(exact.path), tiny.metrics_of(half.path), strict=True):
        assert b["loss"] == pytest.approx(a["loss"], rel=0.02)
        assert b["grad_norm"] == pytest.approx(a["grad_norm"], rel=0.2)
    assert half.summary.eval_loss_after != exact.summary.eval_loss_after
    assert {weight.dtype for weight in tiny.weights_of(half.path).values()} == {torch.float32}


def test_fp16_finds_its_loss_scale_without_losing_a_step(train, monkeypatch):
    monkeypatch.setattr("tunesmith.training.trainer.FIRST_FP16_SCALE", 2.0**30)
    run = train(precision="fp16")
    assert run.summary.skipped_steps == 0
    assert 1 < tiny.metrics_of(run.path)[0]["loss_scale"] < 2**24


def test_a_model_that_overflows_fp16_names_a_precision_that_works(train, tmp_path):
    model = tiny.random_model("llama")
    model.model.layers[0].mlp.up_proj.weight.data *= 1e3
    model.model.layers[0].mlp.down_proj.weight.data *= 1e3
    model.save_pretrained(tiny.save_tokenizer(tmp_path / "loud"))
    with pytest.raises(TrainingError, match="--precision bf16"):
        train("overflows", model=tmp_path / "loud", precision="fp16")
    assert json.loads((tmp_path / "overflows" / "before.jsonl").read_text())["eval_loss"] is None
    assert train("again", model=tmp_path / "loud", precision="bf16").summary.skipped_steps == 0


def test_updates_too_small_for_bf16_still_add_up(train, tmp_path):
    model = tiny.save_model(tmp_path / "bf16", dtype=torch.bfloat16)
    options = {"learning_rate": 1e-5, "schedule": "constant", "warmup": 0, "max_steps": 30}
    run = train(model=model, rows=tiny.questions(2), method="full", precision="bf16", **options)
    moved = (tiny.weights_of(run.path)["model.norm.weight"] - 1).abs()
    assert moved.median() == pytest.approx(30 * 1e-5, rel=0.1)


@pytest.mark.parametrize("method", METHODS)
def test_an_accelerator_matches_the_cpu(train, accelerator, method):
    cpu = train("cpu", method=method)
    run = train(method=method, device=accelerator, precision="fp32")
    tiny.assert_close_runs(cpu.path, run.path, tolerance=1e-2)
    assert run.generate("Who?", max_new_tokens=3) == cpu.generate("Who?", max_new_tokens=3)


def test_the_run_folder_records_the_run(train, llama):
    run = train(max_steps=6, eval_every=2, eval_fraction=0.2, checkpoint_every=2)
    rows = tiny.metrics_of(run.path)
    assert [row["step"] for row in rows if "eval_loss" in row] == [2, 4, 6]
    summary = json.loads((run.path / "summary.json").read_text())
    assert summary["tokens"] == sum(row["tokens"] for row in rows)
    assert summary["eval_loss_after"] == rows[-1]["eval_loss"] != summary["eval_loss_before"]
    assert sorted(path.name for path in run.path.glob("checkpoints/*")) == ["step-4", "step-6"]
    assert "22 read, 22 used" in (run.path / "run.log").read_text()

    config = yaml.safe_load((run.path / "config.yaml").read_text())
    assert (config["format"], config["model"], config["precision"]) == (1, str(llama), "fp32")
    assert "auto" not in (config["matmul"], config["device"])
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [e.value for e in events.Scalars("train/loss")] == pytest.approx(
        [r["loss"] for r in rows]
    )
    assert [e.step for e in events.Scalars("eval/loss")] == [0, 2, 4, 6]


def test_a_run_s_config_repeats_it_and_flags_beat_it(train, tmp_path):
    first = train(dropout=0.1, seed=5)
    config = first.path / "config.yaml"
    tiny.assert_same_run(first.path, tunesmith.train(config=config, output=tmp_path / "b").path)
    assert tunesmith.train(config=config, output=tmp_path / "c", epochs=1).summary.steps == 5


def test_three_rows_with_no_options_still_train(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = tunesmith.train(llama, tiny.questions(3))
    assert (run.path.parent.name, run.summary.eval_loss_after) == ("runs", None)
    losses = [row["loss"] for row in tiny.metrics_of(run.path)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_an_end_token_that_is_also_the_pad_token_is_trained(train, tmp_path, path):
    model = tiny.save_model(tmp_path / "model")
    # Set afterwards: a new model would start the pad token's row at zero.
    config = transformers.AutoConfig.from_pretrained(model, pad_token_id=3, eos_token_id=3)
    config.save_pretrained(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(model)
    answers = ["4", "It runs to the sea. " * 4]
    prompt = tokenizer.encode("<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\n")
    meant = [tiny.sequence([*prompt, *tokenizer.encode(a), 3], len(prompt)) for a in answers]

    rows = [{"question": "Who?", "answer": answer} for answer in answers]
    run = train(model=model, rows=rows, max_steps=1, eval_fraction=0, path=path)
    (step,) = tiny.metrics_of(run.path)
    assert step["trained_tokens"] == sum(sequence.trained.sum() for sequence in meant)
    loss = tiny.stock_loss(tiny.load_stock(model), meant)
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_the_precision_that_was_chosen_is_printed(train, told):
    train(max_steps=1, precision="auto")
    assert "on cpu, in fp32 precision" in told.text


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_the_optimizer_updates_only_contiguous_tensors(train, tmp_path, family, method):
    """On MPS, some versions of torch silently drop an update to any other."""
    seen = []

    def note(optimizer, *_):
        for weight in (p for group in optimizer.param_groups for p in group["params"]):
            seen.extend([weight, weight.grad, *optimizer.state[weight].values()])

    with register_optimizer_step_post_hook(note):
        train(model=tiny.save_model(tmp_path / family, family), method=method, max_steps=1)
    assert {tensor.is_contiguous() for tensor in seen} == {True}
