"""Whole runs on a GPU, real or simulated: training, offloading, resuming, generating, exporting."""

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import tunesmith
from tests import tiny
from tests.objectives import peers
from tests.tiny import STOPPABLE
from tunesmith.backends.cuda import offloading
from tunesmith.training.optimizer import Optimizer

BRIEF = {"max_steps": 2, "batch_size": 2, "eval_fraction": 0}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("bf16"), dtype=torch.bfloat16)


def precision_of(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())["precision"]


def test_a_run_is_stopped_resumed_sampled_and_exported(
    train, stopped, llama, accelerator, tmp_path, told
):
    options = {"max_steps": 4, "batch_size": 2, "dropout": 0.1, "pack_tokens": 200}
    options["learning_rate"] = 1e-3
    cpu = train("cpu", **STOPPABLE | options, precision="fp32")
    run = tunesmith.resume(stopped(2, device=accelerator, **options), device=accelerator)

    assert run.summary.path == "tuned"
    assert "runs without" not in told.text
    assert "kernel is not used" not in told.text
    losses = [[row["loss"] for row in tiny.metrics_of(r.path)] for r in (run, cpu)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)

    replies = [run.generate("Who?", max_new_tokens=3, temperature=1, seed=1) for _ in range(2)]
    assert replies[0] == replies[1]
    tuned = peft.PeftModel.from_pretrained(
        tiny.load_stock(llama), run.path / "adapter", torch_device="cpu"
    )
    exported = tiny.load_stock(run.export(tmp_path / "exported", dtype="fp32"))
    torch.testing.assert_close(tiny.logits_of(exported), tiny.logits_of(tuned), atol=1e-4, rtol=0)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_offloaded_optimizer_state_stays_off_the_gpu_and_resumes(
    train, stopped, cuda, unproved, monkeypatch, optimizer
):
    options = BRIEF | {"max_steps": 3, "method": "full", "optimizer": optimizer, "device": cuda}
    usual, step, on_gpu = train("usual", **STOPPABLE | options), Optimizer.step, []

    def watched(self, *arguments):
        step(self, *arguments)
        for state in self._adamw.state.values():
            on_gpu.append(state.keys() - {"step", "qmap1", "qmap2"})

    monkeypatch.setattr(Optimizer, "step", watched)
    monkeypatch.setattr(offloading, "GROUP_WEIGHTS", 4000)
    run = tunesmith.resume(stopped(1, offload_optimizer=True, **options))
    assert on_gpu
    assert not any(on_gpu)
    tiny.assert_close_runs(usual.path, run.path, tolerance=1e-2)


def with_large_activations(model):
    """As in Gemma 3, the residual stream passes fp16's limit of 65,504, which bf16 can hold."""
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= 3e4
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


def test_a_model_that_overflows_fp16_runs_in_fp32(train, cuda, unproved, tmp_path, told):
    if torch.cuda.get_device_capability() >= (8, 0):
        pytest.skip("this GPU has bf16")
    assert precision_of(train("sound", device=cuda, **BRIEF)) == "fp16"
    model = with_large_activations(tiny.save_model(tmp_path / "large", dtype=torch.bfloat16))
    assert not tiny.logits_of(tiny.load_stock(model, dtype=torch.float16)).isfinite().all()

    run = train(model=model, device=cuda, **BRIEF)
    assert precision_of(run) == "fp32"
    assert "too large for fp16" in told.text
    tiny.assert_close_runs(train("cpu", model, precision="fp32", **BRIEF).path, run.path, 1e-2)
    replies = [tunesmith.generate(model, "Who?", max_new_tokens=3, device=d) for d in (cuda, "cpu")]
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    "objective",
    ["grpo", *(pytest.param(one, marks=pytest.mark.slow) for one in ("dpo", "kto", "distill"))],
)
def test_each_objective_takes_the_step_that_it_takes_on_a_cpu(
    train, llama, accelerator, unproved, tmp_path, objective
):
    rows, options = {
        "dpo": (peers.pairs, {"pack_tokens": 30}),
        "kto": (peers.labelled, {}),
        "distill": (tiny.questions, {"teacher": tiny.save_model(tmp_path / "teacher", "qwen2")}),
        "grpo": (peers.prompts, {"reward": peers.letters, "generations": 2, "max_new_tokens": 2}),
    }[objective]
    options |= BRIEF | {"rows": rows(2), "max_steps": 1, "precision": "fp32"}
    runs = (train(device, device=device, **options) for device in ("cpu", accelerator))
    on_cpu, on_device = (tiny.metrics_of(run.path)[0] for run in runs)
    assert on_device == pytest.approx(on_cpu, rel=0.01, abs=1e-4)
