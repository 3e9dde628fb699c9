"""Reading a model's safetensors files one parameter at a time."""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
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

from tunesmith.models.sources import ModelSource, summarize
from tunesmith.models.structure import table_names
from tunesmith.models.weights import encodings, finite, keys
from tunesmith.models.weights.stored import StoredTensor, list_tensors
from tunesmith.ops.quantized import EncodedMatrix

_STACKING = ("MergeModulelist", 0)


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


class WeightFiles(WeightSource):
    """A model's stored weights, renamed as transformers does.

    Raises unless they fit `skeleton` and are finite.
    """

    def __init__(self, source: ModelSource, skeleton: Any) -> None:
        self._skeleton = skeleton
        transforms = get_model_conversion_mapping(skeleton)
        renamings = [step for step in transforms if isinstance(step, WeightRenaming)]
        converters = [step for step in transforms if isinstance(step, WeightConverter)]
        self._converters: dict[str | None, Any] = {
            key: step for step in converters for key in step.source_patterns
        }
        state = skeleton.state_dict()

        def rename(key: str) -> tuple[str, str | None]:
            prefix = skeleton.base_model_prefix
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            return (key, None) if name not in state and key in state else (name, pattern)

        paths = source.weight_files()
        stored = (tensor for path in paths for tensor in list_tensors(path))
        plain = (replace(tensor, key=keys.unwrapped(tensor.key)) for tensor in stored)
        # Of a tensor that is in two shards, transformers takes the later.
        self.tensors = []
        tables = table_names(skeleton) if source.new_ids is not None else ()
        for tensor in encodings.decoded({tensor.key: tensor for tensor in plain}, source):
            parameter, pattern = rename(tensor.key)
            if source.new_ids is not None and parameter.rpartition(".")[0] in tables:
                tensor = encodings.with_new_rows(tensor, len(state[parameter]), source.new_ids)
            self.tensors.append(replace(tensor, parameter=parameter, pattern=pattern))
        groups = defaultdict(list)
        for tensor in sorted(self.tensors, key=lambda tensor: dot_natural_key(tensor.key)):
            if tensor.parameter in state:
                groups[tensor.parameter].append(tensor)
        self.parts: dict[str, list[StoredTensor]] = {}
        misshapen = {}
        for group in groups.values():
            for name, shaped in self._assemble(group, _shape_only).items():
                self.parts[name] = group
                if name in state and shaped.shape != state[name].shape:
                    misshapen[name] = tuple(shaped.shape)
        missing = [names[0] for names in tied_names(skeleton) if not self.parts.keys() & names]
        others = (tensor.parameter for tensor in self.tensors if tensor.parameter not in state)
        unused = keys.worth_a_notice(others, skeleton)
        if misshapen or missing:
            raise keys.mismatch(source.name, skeleton, misshapen, missing, unused)
        if left_out := keys.of_the_decoder(unused, skeleton):
            raise keys.left_out(source.name, left_out)
        if unused:
            source.warn(f"{summarize(unused)} in its files are no part of the language model.")
        faulty = {keys.unwrapped(key) for path in paths for key in finite.faulty_tensors(path)}
        for tensor in self.tensors if faulty else ():
            found = faulty.intersection(part.key for part in tensor.raw or [tensor])
            if found and tensor.parameter in state:
                raise finite.refusal(source.name, min(found))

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
        """If a stack is stored as matrices: for each expert, those that make up its rows."""
        group = self.parts[name]
        if not (converter := self._converters.get(group[0].pattern)):
            return []
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if steps not in ([_STACKING], [_STACKING, ("Concatenate", 1)]):
            return []
        pieces = (
            [t for t in group if t.pattern == pattern] for pattern in converter.source_patterns
        )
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
        first = group[0]
        if first.pattern is None:
            return {first.parameter: get(first)}
        converter = copy.deepcopy(self._converters[first.pattern])
        for tensor in group:
            converter.add_tensor(first.parameter, tensor.key, tensor.pattern, get(tensor))
        made = converter.convert(
            first.parameter, model=self._skeleton, config=self._skeleton.config
        )
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}


def tied_names(model: Any) -> list[list[str]]:
    """Each parameter's names. Tied embeddings have two."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return list(names.values())


def _shape_only(tensor: StoredTensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
