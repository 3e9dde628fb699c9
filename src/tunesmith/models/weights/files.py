"""Reading a model's parameters from its files, and explaining why the two do not match."""

import copy
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tunesmith.errors import ModelError, first_few
from tunesmith.models import structure
from tunesmith.models.build import upgrade_for
from tunesmith.models.sources import ModelSource
from tunesmith.models.weights.stored import StoredTensor, faulty_tensors, list_tensors, not_finite
from tunesmith.ops.quantized import EncodedMatrix

_STACKING = ("MergeModulelist", 0)  # transformers' step that stacks the experts' matrices
_BLOCK_ROWS = 4096

# What torch.compile, DDP, FSDP and gradient checkpointing add to the names in a state dict.
_WRAPPERS = re.compile(
    r"^((_orig_mod|module)\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
# Constants that older releases of transformers saved, and that the model now computes.
OLD_BUFFERS = r"\.(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$"
_MTP_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_USE_ITS_CONFIG = "Use the config.json that was saved with these weights, or save the model again."


class WeightSource(ABC):
    """Where a model's parameters come from."""

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def stored_dtype(self, name: str) -> torch.dtype: ...

    @abstractmethod
    def read(self, name: str) -> Tensor: ...

    def warm(self, name: str) -> None:  # noqa: B027
        """Prefetch a parameter that will be read soon."""

    def is_quantized(self, name: str) -> bool:
        """Whether `encoded` can give the parameter in the quantised form in which it is stored."""
        return False

    def encoded(self, name: str, device: torch.device) -> list[EncodedMatrix]:
        """A copy on `device` of a quantised matrix, or of each expert's in a stack."""
        raise KeyError(name)


class HeldWeights(WeightSource):
    """Tensors in memory. With `read_once` each is let go when read, so none is ever held twice."""

    def __init__(self, tensors: dict[str, Tensor], read_once: bool = False) -> None:
        self._dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        self._tensors, self._read_once = tensors, read_once

    def __contains__(self, name: str) -> bool:
        return name in self._dtypes

    def stored_dtype(self, name: str) -> torch.dtype:
        return self._dtypes[name]

    def read(self, name: str) -> Tensor:
        return self._tensors.pop(name) if self._read_once else self._tensors[name]


class WeightFiles(WeightSource):
    """A model's stored weights, renamed as in transformers. They must fit it and be finite."""

    def __init__(self, source: ModelSource, skeleton: Any, *, known_finite: bool = False) -> None:
        """Unless the weights are `known_finite`, they are all read once, to check that."""
        self._skeleton = skeleton
        transforms = get_model_conversion_mapping(skeleton)
        renamings = [step for step in transforms if isinstance(step, WeightRenaming)]
        converters = [step for step in transforms if isinstance(step, WeightConverter)]
        self._converters: dict[str | None, Any] = {
            key: step for step in converters for key in step.source_patterns
        }
        state, prefix = skeleton.state_dict(), skeleton.base_model_prefix
        tables, paths = structure.table_names(skeleton), source.weight_files()

        self.tensors: list[StoredTensor] = []
        for tensor in _decoded_tensors(paths, source):
            name, pattern = rename_source_key(tensor.key, renamings, converters, prefix, state)
            if name not in state and tensor.key in state:
                name, pattern = tensor.key, None
            if source.new_ids is not None and name.rpartition(".")[0] in tables:
                tensor = _with_new_rows(tensor, len(state[name]), source.new_ids)
            self.tensors.append(replace(tensor, parameter=name, pattern=pattern))

        groups = defaultdict(list)
        for tensor in sorted(self.tensors, key=lambda tensor: dot_natural_key(tensor.key)):
            if tensor.parameter in state:
                groups[tensor.parameter].append(tensor)
        self.parts: dict[str, list[StoredTensor]] = {}  # the tensors that make up each parameter
        for group in groups.values():
            for name, shaped in self._assemble(group, _shape_only).items():
                self.parts[name] = group
                if name in state and shaped.shape != state[name].shape:
                    raise _misshapen(source.name, skeleton, name, tuple(shaped.shape))

        unused = [tensor.parameter for tensor in self.tensors if tensor.parameter not in state]
        tied = structure.tied_names(skeleton)
        missing = [names[0] for names in tied if not self.parts.keys() & names]
        _check_names(source, skeleton, missing, unused)
        scanned = [] if known_finite else paths
        faulty = {unwrapped(key) for path in scanned for key in faulty_tensors(path)}
        used = [tensor for tensor in self.tensors if tensor.parameter in state]
        if faulty := faulty & {part.key for tensor in used for part in tensor.raw or [tensor]}:
            raise not_finite(source.name, min(faulty))

    def __contains__(self, name: str) -> bool:
        return name in self.parts

    def stored_dtype(self, name: str) -> torch.dtype:
        return self.parts[name][0].dtype

    def warm(self, name: str) -> None:
        for part in self.parts[name]:
            part.warm()

    def read(self, name: str) -> Tensor:
        """A parameter in its stored dtype. It may be a view of the file."""
        return self._assemble(self.parts[name], StoredTensor.mapped)[name]

    def read_rows(self, name: str, rows: slice) -> Tensor:
        """Some rows of a parameter. Of a stack of experts, the others' matrices are not read."""
        if experts := self.by_expert(name)[rows]:
            return self._assemble(list(chain(*experts)), StoredTensor.mapped)[name]
        whole = self.read(name)
        return whole[rows] if whole.ndim else whole

    def is_quantized(self, name: str) -> bool:
        is_whole = self.parts[name][0].pattern is None or bool(self.by_expert(name))
        return is_whole and all(part.is_quantized for part in self.parts[name])

    def encoded(self, name: str, device: torch.device) -> list[EncodedMatrix]:
        def run(tensor: StoredTensor) -> tuple[Any, list[Tensor]]:
            return tensor.decode, [raw.mapped().to(device, copy=True) for raw in tensor.raw]

        if experts := self.by_expert(name):
            return [EncodedMatrix(list(map(run, pieces))) for pieces in experts]
        (tensor,) = self.parts[name]
        decode, raw = run(tensor)
        matrices = zip(*raw, strict=True) if len(tensor.shape) == 3 else [raw]
        return [EncodedMatrix([(decode, own)]) for own in matrices]

    def by_expert(self, name: str) -> list[list[StoredTensor]]:
        """If a stack is stored as matrices: for each expert, the matrices that make up its rows."""
        group = self.parts[name]
        if not (converter := self._converters.get(group[0].pattern)):
            return []
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps not in ([_STACKING], [_STACKING, ("Concatenate", 1)]):
            return []
        patterns = converter.source_patterns
        pieces = [[tensor for tensor in group if tensor.pattern == one] for one in patterns]
        return list(map(list, zip(*filter(None, pieces), strict=True)))

    def is_transposed(self, name: str) -> bool | None:
        """Whether a parameter's last two dimensions are swapped on disk. None if more differs."""
        first, *others = self.parts[name]
        if first.pattern is None:
            return False
        loaded = self._assemble([first, *others], _shape_only)[name]
        steps = [type(step).__name__ for step in self._converters[first.pattern].operations]
        if others or steps != ["Transpose"]:
            return None
        if first.shape[-1] != first.shape[-2]:
            return tuple(loaded.shape) != first.shape
        return not self.read(name)[0].equal(first.mapped()[0])

    def _assemble(
        self, group: list[StoredTensor], get: Callable[[StoredTensor], Tensor]
    ) -> dict[str, Tensor]:
        """The parameters that transformers makes of a group of stored tensors, by name."""
        first, model = group[0], self._skeleton
        if first.pattern is None:
            return {first.parameter: get(first)}
        converter = copy.deepcopy(self._converters[first.pattern])
        for tensor in group:
            converter.add_tensor(first.parameter, tensor.key, tensor.pattern, get(tensor))
        made = converter.convert(first.parameter, model=model, config=model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}


def unwrapped(key: str) -> str:
    """A tensor's name as it would be had the model been unwrapped before it was saved."""
    return _WRAPPERS.sub("", key)


def _shape_only(tensor: StoredTensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _decoded_tensors(paths: list[Path], source: ModelSource) -> list[StoredTensor]:
    """The files' tensors. Of one that is in two shards, the later counts, as in transformers."""
    by_key = {unwrapped(tensor.key): tensor for path in paths for tensor in list_tensors(path)}
    by_key = {key: replace(tensor, key=key) for key, tensor in by_key.items()}
    tensors = list(by_key.values())
    if source.quantization:
        tensors = source.quantization.decoded(by_key, source.stored_dtype or torch.bfloat16)
    for tensor in tensors:
        if tensor.dtype == torch.float8_e4m3fn:
            problem = f"{tensor.file}: {tensor.key} is quantised to FP8, and has no known scale."
            raise ModelError(problem, "Use the model's 16-bit original.")
    return sorted(tensors, key=lambda tensor: (tensor.file, tensor.offset))


def _with_new_rows(table: StoredTensor, rows: int, ids: tuple[int, ...]) -> StoredTensor:
    """A table grown to `rows`. The added rows, and those of `ids`, are the mean of all rows.

    From the mean, a new token hardly changes what the model predicts (Hewitt, 2021).
    """

    def decode(old: Tensor) -> Tensor:
        mean = sum(block.float().sum(0) for block in old.split(_BLOCK_ROWS)) / len(old)
        new = torch.as_tensor(mean).to(old.dtype)
        grown = torch.cat([old, new.expand(rows - len(old), *old.shape[1:])])
        grown[list(ids)] = new
        return grown

    return replace(table, shape=(rows, *table.shape[1:]), raw=(table,), decode=decode)


def _check_names(source: ModelSource, skeleton: Any, missing: list[str], unused: list[str]) -> None:
    """Raise if the files lack a parameter, or hold decoder weights that the model has no place for.

    Another head, an encoder, or a layer for multi-token prediction (MTP) changes no reply, so those
    get only a warning.
    """
    buffers = dict(skeleton.named_buffers())
    harmless = re.compile("|".join([OLD_BUFFERS, *skeleton._keys_to_ignore_on_load_unexpected]))
    unused = [name for name in unused if name not in buffers and not harmless.search(name)]
    if missing:
        raise _missing(source.name, skeleton, missing[0], unused)
    if not unused:
        return
    modules, layers = dict(skeleton.named_modules()), structure.decoder_layers(skeleton)
    stack = next(name for name in modules if modules[name] is layers[0]).removesuffix("0")
    further = max(getattr(source.text_config, name, None) or 0 for name in _MTP_LAYERS)
    mtp = tuple(f"{stack}{len(layers) + n}." for n in range(further))
    weights = [n for n in unused if n.endswith((".weight", ".bias")) and not n.startswith(mtp)]
    if left_out := [n for n in weights if n.startswith(stack) or n.rpartition(".")[0] in modules]:
        raise ModelError(
            f"{source.name}: config.json does not use {first_few(left_out)}, which its files hold, "
            "so it describes another model than the one that was saved.",
            "Use the config.json that was saved with these weights. To leave them out on purpose, "
            "load the model with transformers, and name the folder that `save_pretrained` writes.",
        )
    source.warn(f"{first_few(unused)} in its files are no part of the language model.")


def _misshapen(model: str, skeleton: Any, name: str, shape: tuple[int, ...]) -> ModelError:
    expected, remedy = tuple(skeleton.state_dict()[name].shape), _USE_ITS_CONFIG
    is_a_table = name.removesuffix(".weight") in structure.table_names(skeleton)
    if 0 in shape:
        remedy = "It was saved while sharded. Gather the weights, and save the model again."
    elif is_a_table and shape[1:] == expected[1:]:
        remedy = f"If tokens were added or removed, set vocab_size to {shape[0]} in config.json."
    return _mismatch(model, skeleton, f"{name} has the shape {shape}, not {expected}", remedy)


def _missing(model: str, skeleton: Any, name: str, unused: list[str]) -> ModelError:
    problem, remedy = f"{name} is missing", _USE_ITS_CONFIG
    if any(".lora_A." in other for other in unused):
        problem += ", and they hold LoRA weights that were never merged"
        remedy = "Save it again with PEFT's `save_pretrained`, or after `merge_and_unload`."
    elif skeleton.get_parameter(name) is skeleton.get_output_embeddings().weight:
        remedy = (
            "It was saved without a language-model head, as classifiers and embedding models "
            "are: name the causal language model that it came from. If its head is tied to "
            "its embeddings, set tie_word_embeddings to true in config.json."
        )
    elif unused:
        problem += f", and {unused[0]} is not a part of the model"
    return _mismatch(model, skeleton, problem, remedy)


def _mismatch(model: str, skeleton: Any, problem: str, remedy: str) -> ModelError:
    if upgrade := upgrade_for(skeleton.config.transformers_version):
        remedy = f"{remedy}\nOr its layout is new. {upgrade}"
    return ModelError(f"{model}: the weights do not fit config.json: {problem}.", remedy)
