"""The probe accepts what is right, and each fault that is planted makes it give way."""

from dataclasses import replace

import pytest
import torch
import transformers

from tests import tiny
from tunesmith.backends import base as backend
from tunesmith.backends.cuda.attention import Varlen
from tunesmith.backends.devices import Compute, choose_compute
from tunesmith.backends.memory import CPU
from tunesmith.errors import ConfigError
from tunesmith.models import layers
from tunesmith.models.forward import blocks, mixers, probe
from tunesmith.models.forward.base import PlainForward
from tunesmith.models.forward.packed import PackedForward
from tunesmith.models.forward.rehearsal import Recipe, Rehearsal, errors
from tunesmith.ops import linear
from tunesmith.ops.kv_cache import KVCache
from tunesmith.ops.quantized import Nf4

FP32, BF16 = Compute(CPU, "fp32"), Compute(CPU, "bf16")
LLAMA, LORA = tiny.config_of("llama"), Recipe(lora=True)


@pytest.mark.parametrize("recipe", [Recipe(), LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_is_accepted_at_its_real_size(family, recipe, monkeypatch):
    # Check each kernel, but skip timing it against torch, which takes long at these sizes in bf16.
    monkeypatch.setenv("TUNESMITH_KERNELS", "fused")
    choice = probe.prove(transformers.AutoConfig.for_model(family), BF16, recipe)  # and in fp32
    assert (choice.kind, choice.objection) == (PackedForward, None)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_rounding_alone_stays_far_inside_the_tolerance_for_a_hybrid(family):
    rehearsal = Rehearsal(probe._tiny(transformers.AutoConfig.for_model(family)), LORA, FP32)
    exact = rehearsal.stock("fp32")
    for weight in rehearsal._weights.values():
        weight.mul_(1 + torch.finfo().eps * torch.randn_like(weight))
    assert 0 < errors(rehearsal.stock("fp32"), exact)["gradients"] < probe._FP32_TOLERANCE / 3


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gpt2", "mixtral"])
def test_families_are_accepted_on_an_accelerator(family, accelerator):
    compute = choose_compute(accelerator, "auto", torch.bfloat16)
    assert probe.prove(tiny.config_of(family), compute, LORA).objection is None


@pytest.mark.parametrize(
    "recipe", [Recipe(), Recipe(True, dropout=True), Recipe(True, quantize="nf4")], ids=str
)
def test_each_recipe_is_accepted_on_an_accelerator(recipe, accelerator):
    compute = choose_compute(accelerator, "auto", torch.bfloat16)
    assert probe.prove(tiny.config_of("qwen3"), compute, recipe).objection is None


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("rwkv", {}),  # a recurrence with no convolution, by which mixers are found
        ("bloom", {}),  # ALiBi
        ("phimoe", {"sliding_window": 4096, "num_local_experts": 4}),  # a window only in the mask
    ],
)
def test_what_packing_would_change_is_refused(family, changes, told):
    config = tiny.config_of(family, **changes)
    assert probe.choose_forward(config, FP32, "auto", LORA).kind is PlainForward
    assert "takes the plain path" in told.text


def test_a_mixer_that_is_overlooked_is_seen_to_leak(monkeypatch):
    monkeypatch.setattr(mixers, "mixers_of", lambda _: [])
    objection = probe.prove(tiny.config_of("lfm2", **tiny.HYBRID), FP32, LORA).objection
    assert "gradients differ" in objection


def test_the_callers_random_state_is_left_alone():
    before = torch.get_rng_state()
    probe.prove(LLAMA, FP32, LORA)
    assert torch.equal(before, torch.get_rng_state())


def test_lora_gradients_that_are_a_tenth_off_only_in_bf16_are_seen(monkeypatch):
    scaled = linear._lora_gradients

    def too_large(matmul, factors, scale):
        return scaled(
            matmul, factors, scale * (1.1 if factors[0][0].dtype == torch.bfloat16 else 1)
        )

    monkeypatch.setattr(linear, "_lora_gradients", too_large)
    assert "in bf16, packed gradients differ" in probe.prove(LLAMA, BF16, LORA).objection


def test_a_dropout_mask_that_changes_when_a_layer_is_recomputed_is_seen(monkeypatch):
    checkpoint, recipe = backend.checkpoint, Recipe(lora=True, dropout=True)
    assert probe.prove(LLAMA, FP32, recipe).objection is None

    def forgetful(run, *arguments, **options):
        passes = []

        def run_again(*arguments):
            with monkeypatch.context() as patch:
                if passes:
                    patch.setattr(layers.Dropout, "key", lambda *_: 1)
                passes.append(None)
                return run(*arguments)

        return checkpoint(run_again, *arguments, **options)

    monkeypatch.setattr(backend, "checkpoint", forgetful)
    assert "gradients differ" in probe.prove(LLAMA, FP32, recipe).objection


def test_a_faulty_kv_cache_costs_only_batched_generation(monkeypatch, train, told, tmp_path):
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path / "cache"))
    sound = train("sound", samples=2, max_steps=1)
    monkeypatch.setenv("TUNESMITH_CACHE", str(tmp_path / "other"))
    attend = KVCache.attend
    monkeypatch.setattr(KVCache, "attend", lambda *arguments: attend(*arguments).roll(1, 1))
    run = train(samples=2, max_steps=1)
    assert "logits from the KV cache differ" in told.text
    assert run.summary.path == "tuned"
    assert (run.path / "answers.json").read_text() == (sound.path / "answers.json").read_text()


def test_nf4_that_is_wrong_on_the_device_is_refused(monkeypatch):
    dense = Nf4.dense
    monkeypatch.setattr(Nf4, "dense", lambda self: dense(self).flip(1))
    with pytest.raises(ConfigError, match="Leave --quantize out"):
        probe.prove(LLAMA, FP32, Recipe(lora=True, quantize="nf4"))
    assert probe.prove(LLAMA, FP32, LORA).objection is None


def test_blocks_that_fail_on_the_device_give_way_and_the_kernels_stay(cuda, monkeypatch):
    rope = blocks.rope

    def backwards_on_cuda(kernel, q, k, cos, sin):
        return rope(kernel, q, k, cos, -sin if q.is_cuda else sin)

    monkeypatch.setattr(blocks, "rope", backwards_on_cuda)
    choice = probe.prove(LLAMA, Compute(torch.device(cuda), "fp32"), LORA)
    assert (choice.kind, choice.fusion.blocks) == (PackedForward, set())
    assert choice.fusion.kernels.names["attention"] == "memory-efficient"
    assert "gradients differ" in choice.objection


def test_a_kernel_that_is_wrong_only_in_the_whole_step_gives_way(cuda, monkeypatch):
    call = Varlen.__call__

    def wrong_window(self, q, k, v, pack, spec):
        return call(self, q, k, v, pack, replace(spec, window=6) if spec.window == 5 else spec)

    monkeypatch.setattr(Varlen, "__call__", wrong_window)
    choice = probe.prove(tiny.config_of("mistral"), Compute(torch.device(cuda), "fp32"), LORA)
    assert (choice.kind, choice.fusion.kernels.names) == (PackedForward, {})
