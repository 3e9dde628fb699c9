"""Finding which fused blocks compute what a family's own modules do."""

from collections import defaultdict
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tunesmith.backends.devices import Compute
from tunesmith.backends.memory import CPU
from tunesmith.models.forward import blocks, tiny_config
from tunesmith.models.forward.packed import Fusion, PackedForward
from tunesmith.ops.pack import Pack

# With these alone, a formula that agrees with ours on random inputs agrees on all. One that clamps
# large values, or scales far positions by a logarithm, would pass a small trial and then differ.
_SMOOTH = {"add", "sub", "mul", "neg", "cat", "bmm", "_softmax"}
_SMOOTH |= {"clone", "_to_copy", "_unsafe_view"}


@torch.no_grad()
def matching_blocks(tiny: transformers.PreTrainedConfig) -> frozenset[str]:
    """The names of the blocks that leave a tiny model's results as they are, on the CPU in fp32."""
    model, pack = tiny_config.lively_model(tiny), Pack.of(tiny_config.sequences())
    operations = _own_operations(model, pack.ids[: pack.segments[0].own])
    modules = defaultdict(list)
    for block, module in blocks.candidates(model):
        modules[block].append(module)

    def scores(*names: str) -> torch.Tensor:
        forward = PackedForward(
            model, Compute(CPU, "fp32"), Fusion(frozenset(names), carries_state=False)
        )
        try:
            return forward.scores(pack)[0]
        finally:
            forward.release()

    def matches(block: str) -> bool:
        try:
            return torch.allclose(scores(block), expected, atol=1e-4)
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):  # other arguments
            return False

    expected = scores()
    smooth = [block for block in modules if all(operations[m] <= _SMOOTH for m in modules[block])]
    return frozenset(filter(matches, smooth))


def _own_operations(model: nn.Module, ids: torch.Tensor) -> dict[nn.Module, set[str]]:
    """The ATen operators, other than views, that each module calls itself in a stock pass."""
    operations: dict[nn.Module, set[str]] = defaultdict(set)
    running: list[nn.Module] = [model]

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not func.is_view:
                operations[running[-1]].add(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    def leave(*_: object) -> None:
        running.pop()

    hooks = [m.register_forward_pre_hook(lambda m, _: running.append(m)) for m in model.modules()]
    hooks += [module.register_forward_hook(leave) for module in model.modules()]
    with Recorder():  # type: ignore[no-untyped-call]
        model(input_ids=ids[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return operations
