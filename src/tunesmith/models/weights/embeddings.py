"""Finding untrained tokens: those whose embeddings a model never learned."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tunesmith import storage
from tunesmith.models.build import build_skeleton
from tunesmith.models.sources import ModelSource
from tunesmith.models.weights.files import WeightFiles, tied_names
from tunesmith.models.weights.stored import StoredTensor

# Distances, as shares of the rows' spread. Rows that were never a target all get the same
# gradient, and end in one spot: SmolLM2's <|im_end|> is 0.02 from its neighbours before
# instruction tuning and 0.16 to 0.20 after. A light tune may move it less than that, so a token
# that the model names as its stop is doubted only if it looks freshly added.
_UNMOVED, _FRESH = 0.06, 0.005
_BLOCK_VALUES = 2**21


def unlearned(model: ModelSource, markers: Sequence[int], stop: int) -> list[int]:
    """The ids of untrained tokens among a chat template's `markers` and its `stop` token.

    A marker is untrained if its input embedding is near zero, and the stop token if its output
    embedding cannot be told from another. Only a finished measurement is cached.
    """
    is_declared = stop in model.stop_ids
    asked = (model.name, model.cache_key(), list(markers), stop, is_declared, model.trained_ids)
    key = storage.digest(storage.code_digest(), *asked)
    return storage.remembered("rows", key, lambda: _measure(model, markers, stop, is_declared))


def _measure(model: ModelSource, markers: Sequence[int], stop: int, is_declared: bool) -> list[int]:
    skeleton: Any = build_skeleton(model.config)
    files, tables = WeightFiles(model, skeleton), []
    for layer in (skeleton.get_input_embeddings(), skeleton.get_output_embeddings()):
        names = next(
            n for n in tied_names(skeleton) if skeleton.get_parameter(n[0]) is layer.weight
        )
        table = next(files.parts[name][0] for name in names if name in files.parts)
        tables.append(table.raw[0] if len(table.raw) == 1 else table)  # without new tokens' rows
    inputs, outputs = tables

    usual = next(_blocks(inputs)).norm(dim=1).median()
    found = {
        id_
        for id_ in set(markers) - {*model.trained_ids}
        if _rows(inputs, id_, 1).norm() < _FRESH / 10 * usual
    }

    if stop in model.trained_ids:
        return sorted(found)
    row, count = _rows(outputs, stop, 1), outputs.shape[0]
    total, distances = torch.zeros_like(row), []
    for block in _blocks(outputs):
        total += (block := block - row).sum(0)
        distances.append(block.norm(dim=1))
    to_others, to_mean = torch.cat(distances), (total / count).norm()
    spread = (to_others.square().mean() - to_mean**2).clamp(0).sqrt()
    to_others[stop] = to_mean  # where transformers puts a new row
    if to_others.min() < (_FRESH if is_declared else _UNMOVED) * spread:
        found.add(stop)
    return sorted(found)


def _blocks(table: StoredTensor) -> Iterator[Tensor]:
    count, width = table.shape
    step = max(1, _BLOCK_VALUES // width)
    return (_rows(table, start, min(step, count - start)) for start in range(0, count, step))


def _rows(table: StoredTensor, start: int, count: int) -> Tensor:
    if table.decode:
        return table.mapped()[start : start + count].float()
    width = table.shape[1]
    offset = table.offset + start * width * table.dtype.itemsize
    return replace(table, offset=offset, shape=(count, width)).mapped().float()
