"""TPU support through torch_xla in SPMD mode: one program, with tensors sharded over the chips."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunesmith import extras

_CHIP_BYTES = 16 * 2**30  # the least that a TPU since v3 has; SPMD mode cannot ask


@cache
def _torch_xla() -> Any:
    library = extras.require("torch_xla", "torch_xla (it needs the same torch)", "--device xla")
    library.runtime.use_spmd()  # before any tensor is made there
    return library


@cache
def _spmd() -> Any:
    _torch_xla()
    return extras.require("torch_xla.distributed.spmd", "torch_xla", "--device xla")


@cache
def _mesh() -> Any:
    return _spmd().Mesh(np.arange(chips()), (chips(),), ("chips",))


def device() -> torch.device:
    """The XLA device, which stands for all chips."""
    xla_device: torch.device = _torch_xla().device()
    return xla_device


def chips() -> int:
    """The number of XLA devices over all hosts."""
    return int(_torch_xla().runtime.global_runtime_device_count())


def chip_bytes() -> int | None:
    """The memory assumed for one chip, or None if the chips are simulated on the CPU."""
    return None if _torch_xla().runtime.device_type() == "CPU" else _CHIP_BYTES


def divide(tensor: Tensor) -> Tensor:
    """Shard an XLA tensor along its first dimension, in place. Vectors stay replicated."""
    if tensor.device.type == "xla" and tensor.ndim > 1:
        _spmd().mark_sharding(tensor, _mesh(), ("chips", *[None] * (tensor.ndim - 1)))
    return tensor


def to_host(tensor: Tensor) -> Tensor:
    """Gather a tensor, sharded or not, into host memory.

    On one host the shards are copied directly, because `cpu()` compiles a program for every gather.
    """
    if tensor.device.type != "xla" or tensor.ndim < 2 or _torch_xla().runtime.process_count() > 1:
        return tensor.detach().cpu()
    if not _torch_xla()._XLAC._get_xla_sharding_spec(tensor):
        return tensor.detach().cpu()
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    for shard in _spmd().XLAShardedTensor(tensor).local_shards:
        whole[shard.indices if shard.indices is ... else tuple(shard.indices)] = shard.unpadded_data
    return whole


def settle(xla_device: torch.device) -> None:
    """Run the operations traced so far. XLA compiles once for each sequence of shapes."""
    if xla_device.type == "xla":
        _torch_xla().sync()


def recomputed(function: Any, hidden: Tensor, *others: Any) -> Any:
    """Call `function` with gradient checkpointing on XLA.

    With torch's own checkpoint, the compiler would merge the two passes and keep the activations.
    """
    checkpoint = extras.require("torch_xla.utils.checkpoint", "torch_xla", "--device xla")
    return checkpoint.checkpoint(
        function, hidden.requires_grad_(), *others, preserve_rng_state=False
    )
