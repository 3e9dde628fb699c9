"""Dividing a model's weights among workers by rows, with FSDP2."""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tunesmith.backends.world import device_group

T = TypeVar("T")


def shard(
    model: Any, layers: Sequence[nn.Module], device: torch.device, gathered: torch.dtype | None
) -> None:
    """Shard the parameters that are still to be loaded. An adapter is small, and stays whole.

    The layers' matrices are all-gathered as `gathered`, to which autocast would round them anyway,
    and their gradients are summed in fp32. What autocast leaves in fp32 stays so: the embeddings,
    and the layers' vectors, which each worker holds whole.
    """
    mesh = DeviceMesh.from_group(device_group(device), device.type)
    whole = {parameter for parameter in model.parameters() if not parameter.is_meta}
    whole |= {p for layer in layers for p in layer.parameters() if p.ndim <= 1}
    policy = MixedPrecisionPolicy(gathered, gathered and torch.float32, cast_forward_inputs=False)
    for module in (*layers, model):
        sharded = fully_shard(
            module,
            mesh=mesh,
            mp_policy=MixedPrecisionPolicy() if module is model else policy,
            ignored_params=whole,
        )
        # The loss is already divided by the whole step's tokens, and gloo can only sum.
        sharded.set_gradient_divide_factor(1)
        sharded.set_force_sum_reduction_for_comms(True)
    # `generate` reads the signature to see what it may pass.
    model.forward = update_wrapper(partial(_forward_or_work, model.forward), model.forward)


def inside(model: Any, work: Callable[[], T]) -> T:
    """Do `work` within the root's forward pass, the only time that FSDP has the head whole."""
    result: T = model(work=work) if is_sharded(model) else work()
    return result


def put_away(model: Any) -> None:
    """Shard the root again. A forward pass with no backward pass leaves it whole."""
    if is_sharded(model):
        model.reshard()


def is_a_share(tensor: Tensor) -> bool:
    """Whether a tensor is sharded among the workers."""
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """This worker's shard of a tensor, as a view."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def rows_of(like: Tensor, rank: int | None = None) -> slice:
    """The rows that a worker, by default this one, holds of a tensor that is sharded as `like`."""
    if not isinstance(like, DTensor):
        return slice(None)
    count = -(-len(like) // like.device_mesh.size())
    first = count * (like.device_mesh.get_local_rank() if rank is None else rank)
    return slice(first, first + count)


def own_rows(whole: Tensor, like: Tensor) -> Tensor:
    """This worker's rows of `whole`, as a view, so that a mapped file's others are never read."""
    return whole[rows_of(like)] if isinstance(like, DTensor) else whole


def as_share(rows: Tensor, like: Tensor) -> Tensor:
    """This worker's rows as a tensor that is sharded in the same way as `like`."""
    if not isinstance(like, DTensor):
        return rows
    return DTensor.from_local(
        rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def is_sharded(model: object) -> bool:
    """Whether FSDP holds the model's weights."""
    return isinstance(model, FSDPModule)


def _forward_or_work(
    forward: Callable[..., Any], *args: Any, work: Callable[[], Any] | None = None, **kwargs: Any
) -> Any:
    return work() if work else forward(*args, **kwargs)
