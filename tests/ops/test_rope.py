import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tunesmith.ops.rowwise import rope, rotate


def test_rope_and_its_gradients_are_llamas():
    torch.manual_seed(0)
    leaves = [torch.randn(7, heads, 12, requires_grad=True) for heads in (4, 2)]
    angles, grads = torch.randn(7, 6).repeat(1, 2), [torch.randn_like(x) for x in leaves]
    cos, sin = 1.2 * angles.cos(), 1.2 * angles.sin()  # YaRN scales them
    ours, theirs = rope(rotate, *leaves, cos, sin), apply_rotary_pos_emb(*leaves, cos, sin)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grads) for y in (ours, theirs)))
