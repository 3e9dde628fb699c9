"""Finding untrained tokens: those whose embeddings a model never learned."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunesmith import storage
from tunesmith.models.sources import ModelSource, read_header

# Distances, as shares of the rows' spread. Rows that were never a target all get the same
# gradient, and end in one spot: SmolLM2's <|im_end|> is 0.02 from its neighbours before
# instruction tuning and 0.16 to 0.20 after. A light tune may move it less than that, so a token
# that the model declares as its stop counts as untrained only if it looks freshly added.
_UNMOVED, _FRESH = 0.06, 0.005
_BLOCK_VALUES = 2**21
_INPUTS = re.compile(r"(\D*\.)?(embed_tokens|embed_in|(word_)?embeddings|wte)\.weight")
_OUTPUTS = re.compile(r"(\D*\.)?(lm_head|embed_out)\.weight")
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}  # numpy has no bf16

Table = Callable[[], NDArray[Any]]  # mapped anew for each block, so that no pages stay in memory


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
    inputs, outputs = _tables_by_name(model) or _tables_by_skeleton(model)
    step = _BLOCK_VALUES // inputs().shape[1]
    usual = np.median(np.linalg.norm(_floats(inputs()[:step]), axis=1))
    frozen = {*markers} - {*model.trained_ids}
    found = {id_ for id_ in frozen if np.linalg.norm(_floats(inputs()[id_])) < _FRESH / 10 * usual}

    if stop in model.trained_ids:
        return sorted(found)
    row, count = _floats(outputs()[stop]), len(outputs())
    total, distances = np.zeros_like(row), []
    for start in range(0, count, step):
        differences = _floats(outputs()[start : start + step]) - row
        total += differences.sum(0)
        distances.append(np.linalg.norm(differences, axis=1))
    to_others, to_mean = np.concatenate(distances), np.linalg.norm(total / count)
    spread = np.sqrt(max(0, np.square(to_others).mean() - to_mean**2))
    to_others[stop] = to_mean  # where transformers puts a new row
    if to_others.min() < (_FRESH if is_declared else _UNMOVED) * spread:
        found.add(stop)
    return sorted(found)


def _tables_by_name(model: ModelSource) -> list[Table]:
    """The input and output embeddings, found without torch if they are stored in the usual way."""
    tables: dict[str, Table] = {}
    for path in model.weight_files():
        start, header = read_header(path)
        for key, entry in header.items():
            if dtype := _DTYPES.get(entry["dtype"]):
                offset = start + entry["data_offsets"][0]
                tables[key] = partial(np.memmap, path, dtype, "r", offset, tuple(entry["shape"]))
    head = _INPUTS if getattr(model.config, "tie_word_embeddings", False) else _OUTPUTS
    found = [list(filter(pattern.fullmatch, tables)) for pattern in (_INPUTS, head)]
    return [tables[keys[0]] for keys in found] if all(len(keys) == 1 for keys in found) else []


def _tables_by_skeleton(model: ModelSource) -> list[Table]:
    from tunesmith.models import build, structure
    from tunesmith.models.weights.files import WeightFiles

    stored = build.open_model(model.repository)  # with its whole config, and no added rows
    files = WeightFiles(stored, skeleton := build.build_skeleton(stored.config))
    names = [f"{name}.weight" for name in structure.table_names(skeleton)]
    tables = [files.read(name).float().numpy().view for name in names if name in files]
    return [tables[0], tables[0 if structure.has_tied_head(skeleton) else 1]]


def _floats(rows: NDArray[Any]) -> NDArray[np.float32]:
    is_bf16 = rows.dtype == np.uint16  # which is the upper half of an fp32
    return (rows.astype(np.uint32) << 16).view(np.float32) if is_bf16 else rows.astype(np.float32)
