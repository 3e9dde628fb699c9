"""One forward pass through a model's real weights, to see whether fp16 can hold its activations.

A model that was trained in bf16 may exceed fp16's range, as Gemma 3 does. No tiny copy shows that.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tunesmith import progress, storage
from tunesmith.backends import memory
from tunesmith.backends.devices import Compute
from tunesmith.config import MemoryOptions
from tunesmith.errors import FitError
from tunesmith.models.forward.base import Forward
from tunesmith.models.sources import ModelSource
from tunesmith.models.structure import decoder_layers
from tunesmith.models.weights.placement import Placement
from tunesmith.ops.pack import Pack

log = logging.getLogger(__name__)

_LIMIT = torch.finfo(torch.float16).max / 2  # other data, and training itself, need some room


def needs_fp32(
    base: ModelSource,
    compute: Compute,
    forward: Callable[[nn.Module, Compute], Forward],
    pack: Pack,
    learns: bool = False,
) -> bool:
    """Whether fp16 overflows on `pack`, or nearly does. If so, the user is told.

    It downloads the weights and streams them, so it needs memory for only two layers. If every
    weight `learns`, they are tried as they will then be held, in fp32 under autocast.
    """

    def measure() -> bool:
        try:
            return _overflows(base, compute, forward, pack, learns)
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            raise FitError(
                f"There is too little free memory on {compute.device.type} to try {base.name}.",
                "Close other programs, and run the command again.",
            ) from error
        finally:
            compute.backend.release()

    setting = (storage.code_digest(), compute.backend.fingerprint(), base.revision(), learns)
    found = storage.remembered("overflows", storage.digest(setting, pack.ids.tolist()), measure)
    if found:
        log.warning(
            f"{base.name} has activations too large for fp16, and this GPU has no bf16. "
            "It runs in fp32, which is slower and needs more memory."
        )
    return found


def _overflows(
    base: ModelSource,
    compute: Compute,
    forward: Callable[[nn.Module, Compute], Forward],
    pack: Pack,
    learns: bool,
) -> bool:
    placement = Placement(base, compute, learns=learns)
    run, layers = forward(placement.model, compute), decoder_layers(placement.model)
    with progress.hidden():
        placement.apply(MemoryOptions(stream_layers=len(layers)), len(pack.ids))
    sound: list[Tensor] = []
    with progress.task("Trying fp16", len(layers)) as task:

        def look(layer: nn.Module, inputs: Any, output: Any) -> None:
            hidden = output if isinstance(output, Tensor) else output[0]
            limit = _LIMIT if hidden.dtype == torch.float16 else torch.inf
            sound.append(hidden.abs().max() < limit)  # false for NaN too
            task.advance()

        for layer in layers:
            layer.register_forward_hook(look)
        logprobs, _ = run.scores(pack.to(compute.device))
    return not torch.stack([*sound, logprobs.isfinite().all()]).all()
