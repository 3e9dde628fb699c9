"""Running an autograd node, without autograd's cost where no gradient is wanted."""

from typing import Any

import torch


class _Unrecorded:
    """The context of a forward pass that no backward pass will follow."""

    needs_input_grad = ()

    def save_for_backward(self, *tensors: object) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def run_node(node: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`node.apply(*arguments)`. That call alone would be a tenth of a small model's decoding."""
    if torch.is_grad_enabled():
        return node.apply(*arguments)
    return node.forward(_Unrecorded(), *arguments)
