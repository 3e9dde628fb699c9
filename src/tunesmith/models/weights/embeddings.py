"""Finding untrained tokens: those whose embeddings a model never learned."""

from collections.abc import Sequence

import torch

from tunesmith import storage
from tunesmith.models.build import build_skeleton
from tunesmith.models.sources import ModelSource
from tunesmith.models.structure import has_tied_head, table_names
from tunesmith.models.weights.files import WeightFiles

# Distances, as shares of the rows' spread. Rows that were never a target all get the same
# gradient, and end in one spot: SmolLM2's <|im_end|> is 0.02 from its neighbours before
# instruction tuning and 0.16 to 0.20 after. A light tune may move it less than that, so a token
# that the model declares as its stop counts as untrained only if it looks freshly added.
_UNMOVED, _FRESH = 0.06, 0.005
_BLOCK_VALUES = 2**21


def unlearned(model: ModelSource, markers: Sequence[int], stop: int) -> list[int]:
    """The ids of untrained tokens among a chat template's `markers` and its `stop` token.

    A marker is untrained if its input embedding is near zero, and the stop token if its output
    embedding nearly equals another. Only a finished measurement is cached.
    """
    is_declared = stop in model.stop_ids
    asked = (model.name, model.cache_key(), list(markers), stop, is_declared, model.trained_ids)
    key = storage.digest(storage.code_digest(), *asked)
    return storage.remembered("rows", key, lambda: _measure(model, markers, stop, is_declared))


def _measure(model: ModelSource, markers: Sequence[int], stop: int, is_declared: bool) -> list[int]:
    skeleton = build_skeleton(model.config)
    files = WeightFiles(model, skeleton)
    names = [f"{name}.weight" for name in table_names(skeleton)]
    tables = [files.parts[name][0] for name in names if name in files]
    tables = [table.raw[0] if len(table.raw) == 1 else table for table in tables]  # no added rows
    inputs, outputs = tables[0], tables[0 if has_tied_head(skeleton) else 1]

    usual = next(inputs.blocks(_BLOCK_VALUES)).float().norm(dim=1).median()
    norms = {id_: inputs.rows(id_, 1).float().norm() for id_ in {*markers} - {*model.trained_ids}}
    found = {id_ for id_, norm in norms.items() if norm < _FRESH / 10 * usual}

    if stop in model.trained_ids:
        return sorted(found)
    row, count = outputs.rows(stop, 1).float(), outputs.shape[0]
    total, distances = torch.zeros_like(row), []
    for block in outputs.blocks(_BLOCK_VALUES):
        differences = block.float() - row
        total += differences.sum(0)
        distances.append(differences.norm(dim=1))
    to_others, to_mean = torch.cat(distances), (total / count).norm()
    spread = (to_others.square().mean() - to_mean**2).clamp(0).sqrt()
    to_others[stop] = to_mean  # where transformers puts a new row
    if to_others.min() < (_FRESH if is_declared else _UNMOVED) * spread:
        found.add(stop)
    return sorted(found)
