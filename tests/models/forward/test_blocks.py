"""The fused blocks against stock transformers and PEFT, and the finding of who can take them."""

import peft
import pytest
import torch
import transformers

from tests import tiny
from tests.models.forward.test_paths import assert_same, packed_loss
from tunesmith.backends.devices import Compute
from tunesmith.backends.memory import CPU
from tunesmith.models.adapters.reading import read_adapter
from tunesmith.models.forward import tiny_config
from tunesmith.models.forward.blocks import BLOCKS
from tunesmith.models.forward.packed import Fusion, PackedForward
from tunesmith.models.forward.probe import matching_blocks
from tunesmith.models.layers import Dropout, adapter_disabled
from tunesmith.models.sources import Repository

FP32, ALL = Compute(CPU, "fp32"), Fusion(frozenset(BLOCKS))


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {}, "attention mlp residual"),
        ("mistral", {}, "attention mlp residual"),
        ("qwen2", {}, "attention mlp residual"),
        ("qwen3", {}, "attention mlp residual"),
        ("gemma3_text", {}, "attention mlp"),  # it has four norms in a layer
        ("gemma2", {}, "mlp"),  # and soft-capped attention
        ("granite", {"residual_multiplier": 0.5}, "attention mlp"),
        ("mixtral", {}, "attention residual"),
        ("cohere", {}, "mlp"),  # its RoPE pairs neighbours
        ("smollm3", {}, "mlp residual"),  # some layers have no RoPE
        ("olmo", {}, "attention mlp"),
        ("olmo", {"clip_qkv": 100.0}, "mlp"),  # which no small trial would reach
        ("ministral3", {}, "mlp residual"),  # it scales queries past 16,384 positions
        ("gpt2", {}, ""),
    ],
)
def test_a_family_gets_the_blocks_that_have_its_formula(family, changes, expected):
    config = transformers.AutoConfig.for_model(family, **changes)
    assert matching_blocks(tiny_config.shrink(config)) == set(expected.split())


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "mixtral"])
def test_full_training_has_the_stock_loss_and_gradients(family):
    stock, model = tiny.random_model(family), tiny.random_model(family)
    ours = packed_loss(PackedForward(model, FP32, ALL), tiny.sequences())
    theirs = tiny.stock_loss(stock, tiny.sequences())
    assert_same(ours, theirs, dict(model.named_parameters()), dict(stock.named_parameters()))


def adapted(folder, **options):
    """A tiny Qwen3 with the same adapter twice: ours, and PEFT's."""
    config = peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, **options)
    stock = peft.get_peft_model(tiny.random_model("qwen3"), config).eval()
    stock.save_pretrained(folder)
    model = tiny.random_model("qwen3").requires_grad_(False)
    read_adapter(Repository("adapter", folder)).fitted(model).attach(model, FP32, Dropout())
    return model, stock


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "v_proj", "down_proj"]},
        {"target_modules": "all-linear", "alpha_pattern": {"k_proj": 3}},
    ],
)
def test_lora_has_pefts_loss_and_gradients(options, tmp_path):
    model, stock = adapted(tmp_path, **options)
    theirs = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight").lower(): weight
        for name, weight in stock.named_parameters()
        if weight.requires_grad
    }
    assert_same(
        packed_loss(PackedForward(model, FP32, ALL), tiny.sequences()),
        tiny.stock_loss(stock, tiny.sequences()),
        {name: weight for name, weight in model.named_parameters() if weight.requires_grad},
        theirs,
    )


@torch.no_grad()
def test_the_cast_adapter_is_never_stale(tmp_path):
    model, stock = adapted(tmp_path, target_modules="all-linear")
    forward = PackedForward(model, FP32, ALL)

    def halve_the_adapter():
        for weight in (*model.parameters(), *stock.parameters()):
            if weight.requires_grad:
                weight.data.mul_(0.5)  # as bitsandbytes updates it, with no new version

    for _ in range(2):
        halve_the_adapter()
        ours, theirs = (
            packed_loss(forward, tiny.sequences()),
            tiny.stock_loss(stock, tiny.sequences()),
        )
        torch.testing.assert_close(ours, theirs)
    with adapter_disabled(model), stock.disable_adapter():
        ours, theirs = (
            packed_loss(forward, tiny.sequences()),
            tiny.stock_loss(stock, tiny.sequences()),
        )
        torch.testing.assert_close(ours, theirs)
    halve_the_adapter()
    forward.release()
    torch.testing.assert_close(tiny.logits_of(model), tiny.logits_of(stock), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "fused"), [("llama", 5), ("qwen3", 9), ("gemma2", 9), ("gpt2", 0)]
)
def test_only_rms_norms_are_fused_and_only_until_release(family, fused):
    model = tiny.random_model(family)
    forward = PackedForward(model, FP32)
    assert sum("forward" in vars(module) for module in model.modules()) == fused
    forward.release()
    assert not any("forward" in vars(module) for module in model.modules())
