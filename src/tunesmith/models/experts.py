"""Running a mixture's experts one by one as linear layers, which can be adapted or quantised.

transformers holds a layer's experts as 3-D parameters, here called stacks. They stay where they
are, and the module keeps its own activation.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tunesmith.models.structure import stack_names
from tunesmith.ops.linear import Lora, Projection, linear
from tunesmith.ops.matmul import Matmul
from tunesmith.ops.quantized import Quantized


class Stack(nn.Module):
    """What is added to one stack: its quantised form, and a LoRA branch for each expert."""

    lora_a: nn.Parameter | None  # [experts, rank, inputs]
    lora_b: nn.Parameter | None  # [experts, outputs, rank]

    def __init__(self) -> None:
        super().__init__()
        self.quantized: Sequence[Quantized] | None = None  # if set, the stack has only a shape
        self.lora_a = self.lora_b = None
        self.scale, self.is_bypassed = 0.0, False

    def adapt(self, a: Tensor, b: Tensor, scale: float) -> None:
        self.lora_a, self.lora_b = (nn.Parameter(x.float().contiguous()) for x in (a, b))
        self.scale = scale


class Experts(nn.Module):
    """The forward pass of one module of experts. It is that module's child, `tunesmith`."""

    def __init__(self, module: Any, matmul: Matmul) -> None:
        super().__init__()
        self._names = stack_names(module)
        self._owner, self._matmul = [module], matmul  # in a list, or it would be a child
        self.stacks = nn.ModuleDict({name: Stack() for name in self._names})

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`hidden_states` are [tokens, width], and the router's choices [tokens, k]."""
        (module,), (tokens, k) = self._owner, top_k_index.shape
        chosen, order = top_k_index.flatten().sort(stable=True)
        counts = self.count(chosen)
        x = hidden_states.repeat_interleave(k, 0).index_select(0, order)
        x = self._project(self._names[0], x, counts)
        x = module._apply_gate(x) if module.has_gate else module.act_fn(x)
        x = self._project(self._names[1], x, counts)
        if getattr(module, "has_post_expert_norm", False):
            x = module._apply_post_expert_norm(x, chosen)
        x = x.index_select(0, order.argsort()).view(tokens, k, -1)
        weighted: Tensor = (x * top_k_weights[..., None]).sum(1)
        return weighted.to(hidden_states.dtype)

    def count(self, chosen: Tensor) -> list[int]:
        """The number of rows for each expert, up to the last that has any. It waits for a GPU."""
        return torch.bincount(chosen.cpu()).tolist()

    def _project(self, name: str, x: Tensor, counts: list[int]) -> Tensor:
        (module,), stack = self._owner, self.stacks[name]
        assert isinstance(stack, Stack)
        if stack.quantized:
            weights: Any = [_Widened(q, module.is_transposed) for q in stack.quantized]
        else:
            weights = getattr(module, name)
            weights = (weights.mT if module.is_transposed else weights).unbind()
        # Unbound once: to index for each expert would make a whole stack's gradient each time.
        others = [getattr(module, f"{name}_bias") if module.has_bias else None]
        others += [None, None] if stack.is_bypassed else [stack.lora_a, stack.lora_b]
        fields = [[None] * len(weights) if each is None else each.unbind() for each in others]
        outputs = [
            linear(rows, [Projection(*layer)], self._matmul, Lora(stack.scale))[0]
            for rows, *layer in zip(x.split(counts), weights, *fields, strict=False)
            if len(rows)
        ]
        return torch.cat(outputs)


def take_over(module: Any, matmul: Matmul) -> Experts:
    """Give a module of experts our forward pass, unless it has it."""
    if not hasattr(module, "tunesmith"):
        module.tunesmith = Experts(module, matmul)
        module.forward = module.tunesmith.forward
    experts: Experts = module.tunesmith
    return experts


def stack_of(model: nn.Module, name: str, matmul: Matmul) -> Stack:
    """The `Stack` for the 3-D parameter of that name."""
    module, _, own = name.rpartition(".")
    stack = take_over(model.get_submodule(module), matmul).stacks[own]
    assert isinstance(stack, Stack)
    return stack


class _Widened:
    """One expert's weight [outputs, inputs], made when it is called for."""

    def __init__(self, quantized: Quantized, is_transposed: bool) -> None:
        self._quantized, self._is_transposed = quantized, is_transposed

    def __call__(self) -> Tensor:
        weight = self._quantized.dense()
        return weight.T if self._is_transposed else weight
