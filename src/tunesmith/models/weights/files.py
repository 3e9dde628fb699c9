"""Reading a model's safetensors files one parameter at a time."""

import copy
import json
import math
import mmap
import os
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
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

from tunesmith.errors import ModelError
from tunesmith.models.sources import ModelSource, open_tensors, summarize
from tunesmith.models.weights import keys

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
_DTYPES |= {"U8": torch.uint8, "BOOL": torch.bool}
_READ_BYTES = 2**23


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """Where a tensor is in a safetensors file, and which parameter it loads into."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    parameter: str
    pattern: str | None  # set if transformers joins or splits it on loading, as it does experts

    def cast(self, dtype: torch.dtype | None) -> torch.dtype:
        """Its dtype once the model's floating-point weights are cast to `dtype`."""
        return dtype if dtype and self.dtype.is_floating_point else self.dtype

    def size(self, dtype: torch.dtype | None = None) -> int:
        return math.prod(self.shape) * self.cast(dtype).itemsize

    def mapped(self) -> Tensor:
        """The tensor, memory-mapped. Its pages leave the process with the last reference to it."""
        if not self.size():
            return torch.empty(self.shape, dtype=self.dtype)
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.file.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(),
                lead + self.size(),
                access=mmap.ACCESS_COPY,
                offset=self.offset - lead,
            )
        return torch.frombuffer(pages, dtype=self.dtype, offset=lead).view(self.shape)

    def warm(self) -> None:
        """Prefetch it into the page cache, which does not count as this process's memory."""
        end = self.offset + self.size()
        with self.file.open("rb", buffering=0) as file, Path(os.devnull).open("wb") as nowhere:
            file.seek(self.offset)
            for start in range(self.offset, end, _READ_BYTES):
                size = min(_READ_BYTES, end - start)
                if sys.platform == "linux":
                    os.sendfile(nowhere.fileno(), file.fileno(), start, size)  # copies nothing
                else:
                    file.read(size)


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


class WeightFiles(WeightSource):
    """A model's stored weights, renamed as transformers does. Raises unless they fit `skeleton`."""

    def __init__(self, source: ModelSource, skeleton: Any) -> None:
        self._skeleton = skeleton
        transforms = get_model_conversion_mapping(skeleton)
        renamings = [step for step in transforms if isinstance(step, WeightRenaming)]
        converters = [step for step in transforms if isinstance(step, WeightConverter)]
        self._converters = {key: step for step in converters for key in step.source_patterns}
        state = skeleton.state_dict()

        def rename(key: str) -> tuple[str, str | None]:
            key, prefix = keys.unwrapped(key), skeleton.base_model_prefix
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            return (key, None) if name not in state and key in state else (name, pattern)

        stored = (tensor for path in source.weight_files() for tensor in _list(path, rename))
        plain = (replace(tensor, key=keys.unwrapped(tensor.key)) for tensor in stored)
        # Of a tensor that is in two shards, transformers takes the later.
        self.tensors = list({tensor.key: tensor for tensor in plain}.values())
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
        if unused:
            source.warn(
                f"the model that config.json describes does not use {summarize(unused)}, which "
                "its files hold. If it should, correct config.json."
            )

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


def mapped_tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of a safetensors file, memory-mapped, with its key."""
    with open_tensors(path):  # raises if it is damaged
        stored = _list(path, lambda key: (key, None))
    return ((tensor.key, tensor.mapped()) for tensor in stored)


def _list(path: Path, rename: Callable[[str], tuple[str, str | None]]) -> list[StoredTensor]:
    """The tensors in a header that safetensors has checked, with the offsets that it hides."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = []
    for key, entry in header.items():
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise ModelError(f"{path}: {key} is quantised.", "Use the model's 16-bit original.")
        offset = 8 + length + entry["data_offsets"][0]
        tensors.append(StoredTensor(path, key, tuple(entry["shape"]), dtype, offset, *rename(key)))
    return sorted(tensors, key=lambda tensor: tensor.offset)


def _shape_only(tensor: StoredTensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
