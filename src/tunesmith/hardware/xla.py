"""torch_xla in SPMD mode: one program, whose tensors are divided among the chips."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunesmith import extras

_CHIP_BYTES = 16 * 2**30  # the least that a TPU since v3 has; SPMD mode cannot ask


@cache
def _library() -> Any:
    library = extras.require("torch_xla", "torch_xla (it needs the same torch)", "--device xla")
    library.runtime.use_spmd()  # before any tensor is made there
    return library


@cache
def _spmd() -> Any:
    _library()
    return extras.require("torch_xla.distributed.spmd", "torch_xla", "--device xla")


@cache
def _mesh() -> Any:
    return _spmd().Mesh(np.arange(chips()), (chips(),), ("chips",))


def device() -> torch.device:
    place: torch.device = _library().device()
    return place


def chips() -> int:
    """On all hosts."""
    return int(_library().runtime.global_runtime_device_count())


def chip_bytes() -> int | None:
    """None if the chips are simulated in the host's memory."""
    return None if _library().runtime.device_type() == "CPU" else _CHIP_BYTES


def divide(tensor: Tensor) -> Tensor:
    """By rows, in place. One that is small or has no rows stays whole on each chip."""
    if tensor.device.type == "xla" and tensor.ndim > 1:
        _spmd().mark_sharding(tensor, _mesh(), ("chips", *[None] * (tensor.ndim - 1)))
    return tensor


def to_host(tensor: Tensor) -> Tensor:
    """`cpu()` compiles a program each time that it gathers, and serves only across hosts."""
    if tensor.device.type != "xla" or tensor.ndim < 2 or _library().runtime.process_count() > 1:
        return tensor.detach().cpu()
    if not _library()._XLAC._get_xla_sharding_spec(tensor):
        return tensor.detach().cpu()
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    for shard in _spmd().XLAShardedTensor(tensor).local_shards:
        whole[shard.indices if shard.indices is ... else tuple(shard.indices)] = shard.unpadded_data
    return whole


def settle(place: torch.device) -> None:
    """Run what has been traced. A program is compiled once for each sequence of shapes."""
    if place.type == "xla":
        _library().sync()


def recomputed(function: Any, hidden: Tensor, *others: Any) -> Any:
    """XLA would see through torch's own checkpoint, and keep the activations after all."""
    checkpoint = extras.require("torch_xla.utils.checkpoint", "torch_xla", "--device xla")
    return checkpoint.checkpoint(
        function, hidden.requires_grad_(), *others, preserve_rng_state=False
    )
