import pytest
import torch
from torch.nn import functional as F

from tests import tiny
from tunesmith.models.layers import fuse_norms
from tunesmith.ops.norm import rms_norm


@pytest.mark.parametrize("shape", [(1, 7, 16), (1, 5, 3, 16)])
def test_the_fused_norm_and_its_gradients_are_torchs(shape):
    torch.manual_seed(0)
    x, weight = torch.randn(shape, requires_grad=True), torch.randn(16, requires_grad=True)
    grad = torch.randn(shape)
    ours, theirs = rms_norm(x, weight, 0.01), F.rms_norm(x, (16,), weight, 0.01)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, weight), grad) for y in (ours, theirs)))


@pytest.mark.parametrize(("family", "fused"), [("llama", 5), ("qwen3", 9), ("gemma2", 0)])
def test_only_norms_with_that_formula_are_fused(family, fused):
    model = tiny.random_model(family)
    before = tiny.logits_of(model)
    fuse_norms(model)
    assert sum("forward" in vars(module) for module in model.modules()) == fused
    torch.testing.assert_close(tiny.logits_of(model), before)
