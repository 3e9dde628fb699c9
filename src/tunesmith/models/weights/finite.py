"""Finding weights that are NaN or infinite, with which a model answers nonsense."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from tunesmith.errors import ModelError
from tunesmith.models.sources import scanned_once
from tunesmith.models.weights.stored import StoredTensor, list_tensors

_BLOCK_VALUES = 2**22  # that are mapped at a time


def is_finite(values: Tensor) -> bool:
    """Whether no value is NaN or infinite. Unlike `isfinite`, it makes no copy of its own size."""
    if not (values.is_floating_point() and values.numel()):
        return True
    if values.dtype.itemsize == 1:  # FP8 has no infinity, and is NaN if all its bits are set
        bits = 0x7F if values.dtype.is_signed else 0xFF
        return int((values.view(torch.uint8) & bits).max()) != bits
    return all(map(math.isfinite, values.aminmax()))


def faulty_tensors(file: Path) -> list[str]:
    """The names of a safetensors file's tensors that are not finite. A file is read only once."""
    return scanned_once("finite", _scan, file)


def refusal(model: str, tensor: str) -> ModelError:
    """The error for a model or an adapter that has such a tensor."""
    return ModelError(
        f"{model}: the tensor {tensor} holds NaN or infinite values.",
        "If its training diverged, use an earlier checkpoint. If it overflowed in fp16, use the "
        "original in bf16 or fp32. Otherwise the file is damaged: copy or download it again.",
    )


def _scan(file: Path) -> list[str]:
    return [tensor.key for tensor in list_tensors(file) if not _is_sound(tensor)]


def _is_sound(tensor: StoredTensor) -> bool:
    if not tensor.shape:  # a limit may be infinite on purpose, as in Gemma 4's encoders
        return not tensor.mapped().float().isnan()
    count, width = math.prod(tensor.shape), tensor.dtype.itemsize
    for start in range(0, count, _BLOCK_VALUES):
        shape = (min(_BLOCK_VALUES, count - start),)
        if not is_finite(
            replace(tensor, offset=tensor.offset + start * width, shape=shape).mapped()
        ):
            return False
    return True
