import sys
from unittest.mock import Mock

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests import tiny
from tunesmith.ops.quantized import Int8, Nf4, bitsandbytes


def error(ours, exact):
    return float((ours - exact).norm() / exact.norm())


@given(st.integers(1, 40), st.sampled_from([24, 64, 100, 192]), st.sampled_from([7, 48, 128]))
def test_both_directions_are_near_the_exact_product(rows, inputs, outputs):
    torch.manual_seed(0)
    x, weight, grad = (torch.randn(s) for s in [(rows, inputs), (outputs, inputs), (rows, outputs)])
    packed = Int8.of(weight)
    assert error(packed.forward(x, F.linear), x @ weight.T) < 0.03
    assert error(packed.backward(grad, F.linear), grad @ weight) < 0.03
    assert not packed.backward(torch.zeros_like(grad), F.linear).any()


def test_one_large_value_does_not_drown_its_row():
    """Without the rotation, a step of 300 / 127 would round most of the others to nothing."""
    torch.manual_seed(0)
    x, weight = torch.randn(16, 256), torch.randn(64, 256)
    x[:, 5], weight[:, 5] = 300, 0
    plain = (x / (300 / 127)).round() * (300 / 127) @ weight.T
    assert error(Int8.of(weight).forward(x, F.linear), x @ weight.T) < 0.5 * error(
        plain, x @ weight.T
    )


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_training_follows_the_exact_run_and_its_adapter_suits_the_plain_base(
    train, tmp_path, family, precision
):
    usual = {"model": tiny.save_model(tmp_path / family, family), "precision": precision}
    exact, rough = train("exact", **usual), train("rough", quantize="int8", **usual)
    losses = [[row["loss"] for row in tiny.metrics_of(run.path)] for run in (exact, rough)]
    assert losses[0] != losses[1]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    merged = tiny.load_stock(rough.export(tmp_path / "merged"))
    both = peft.PeftModel.from_pretrained(tiny.load_stock(usual["model"]), rough.path / "adapter")
    torch.testing.assert_close(tiny.logits_of(merged), tiny.logits_of(both), atol=1e-3, rtol=0)


def test_on_a_gpu_as_on_the_cpu(accelerator):
    if accelerator != "cuda":
        pytest.skip("only CUDA has an 8-bit matmul")
    x, weight = torch.randn(3, 64), torch.randn(48, 64)
    ours = Int8.of(weight.cuda()).forward(x.cuda(), F.linear).cpu()
    assert error(ours, x @ weight.T) < 0.03


def test_nf4_rounds_as_on_the_cpu_and_fetches_no_code(accelerator, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", hub := Mock(get_kernel=Mock(side_effect=OSError)))
    if backend := sys.modules.get("bitsandbytes.backends.mps.ops"):  # as at its first use
        monkeypatch.setattr(backend, "_kernel_load_failed", False)
    weight = torch.randn(16, 128, generator=torch.Generator().manual_seed(0))
    there = Nf4.of(weight.to(accelerator)).dense()
    torch.testing.assert_close(there.cpu(), Nf4.of(weight).dense())
    assert not hub.get_kernel.called
    assert sys.modules["kernels"] is hub


@pytest.mark.parametrize("shape", [(64, 128), (64, 96), (48, 32), (7, 10), (3, 5)])
def test_rounding_is_that_of_nf4_whatever_the_width(shape):
    torch.manual_seed(0)
    weight = torch.randn(shape)
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes compiles its fallback, slowly
        assert (Nf4.of(weight).dense() - weight).norm() < 0.12 * weight.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_nf4_on_a_cpu_is_bit_for_bit_that_of_bitsandbytes(dtype):
    weight = torch.randn(700, 192, generator=torch.Generator().manual_seed(0)).to(dtype)
    weight[3] = 0
    packed, state = bitsandbytes().functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    ours = Nf4.of(weight)
    assert ours.packed.equal(packed)
    assert ours.state == state
