import pytest
import torch
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tunesmith.ops.rowwise import NormKernel, NormSpec, rms_norm, rope, rotate


@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize("shape", [(1, 7, 16), (1, 5, 3, 16)])
def test_the_fused_norm_and_its_gradients_are_torchs(shape, has_residual, offset):
    torch.manual_seed(0)
    x, residual, weight = (torch.randn(size, requires_grad=True) for size in (shape, shape, 16))
    leaves, total = ([x, weight, residual], x + residual) if has_residual else ([x, weight], x * 1)
    spec, grads = NormSpec(0.01, offset), list(torch.randn(2, *shape))
    ours = rms_norm(NormKernel(), x, residual if has_residual else None, weight, spec)
    theirs = F.rms_norm(total, (16,), weight + offset, 0.01), total
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grads) for y in (ours, theirs)))


def test_rope_and_its_gradients_are_llamas():
    torch.manual_seed(0)
    leaves = [torch.randn(7, heads, 12, requires_grad=True) for heads in (4, 2)]
    angles, grads = torch.randn(7, 6).repeat(1, 2), [torch.randn_like(x) for x in leaves]
    cos, sin = 1.2 * angles.cos(), 1.2 * angles.sin()  # YaRN scales them
    ours, theirs = rope(rotate, *leaves, cos, sin), apply_rotary_pos_emb(*leaves, cos, sin)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grads) for y in (ours, theirs)))
