"""The model in training: its trainable weights, their optimizer, and how both are saved."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from tunesmith.backends.world import SINGLE, World
from tunesmith.config import MemoryOptions
from tunesmith.exporters.metadata import Metadata
from tunesmith.models.adapters import lora
from tunesmith.models.adapters.reading import read_adapter
from tunesmith.models.build import build_skeleton, open_model
from tunesmith.models.layers import Dropout, adapter_disabled
from tunesmith.models.sources import Repository
from tunesmith.models.structure import bare_name, stored_buffers, vision_towers
from tunesmith.models.vision import tower_of
from tunesmith.models.weights import sharding
from tunesmith.models.weights.files import WeightFiles
from tunesmith.models.weights.placement import Placement
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.run_spec import RunSpec
from tunesmith.training.optimizer import Optimizer
from tunesmith.training.writers import Group, Rows, Writers


class TrainableModel:
    """A model with a LoRA adapter, or with all weights trainable. `place` loads the weights."""

    def __init__(self, spec: RunSpec, world: World, saved: Path | None = None) -> None:
        """A `saved` adapter decides what is adapted, whatever today's default is."""
        settings, is_full = spec.settings, spec.settings.model.method == "full"
        self._settings, self._world, self._saved = settings, world, saved
        self._backend = spec.compute.backend
        self._metadata = Metadata(spec.base, spec.chat, spec.is_a_chat_model, spec.prompting)
        adapter = spec.initial_adapter and lora.continued(spec.initial_adapter, spec.base, settings)
        if saved and not is_full:
            adapter = self._read_adapter(saved)
        self.placement = Placement(
            spec.base,
            spec.compute,
            learns=is_full,
            quantize=settings.model.quantize,
            quantize_experts=adapter is None or adapter.quantize_experts,
        )
        self.model: Any = self.placement.model
        if settings.model.train_vision:
            tower_of(self.model).join(self.model)
        self.dropout = Dropout(settings.lora.dropout, settings.run.seed)
        self.adapter: lora.Adapter | None = None
        if not is_full:
            adapter = adapter or lora.new_adapter(
                self.model, spec.base, settings, self.placement.read
            )
            self.adapter = adapter.attach(self.model, spec.compute, self.dropout)

    def place(self, options: MemoryOptions, full_pack: int) -> None:
        """Hold the weights and the optimizer's state where `options` want them."""
        self.placement.apply(options, full_pack)
        self.optimizer.place(options.offload_optimizer)
        self.optimizer.clear_gradients()

    @cached_property
    def optimizer(self) -> Optimizer:
        """The optimizer of the trainable weights, which exist once they have been placed."""
        trainable = {name: p for name, p in self._parameters().items() if p.requires_grad}
        towers = vision_towers(self.model).values()  # which a step with no image does not use
        occasional = {p for tower in towers for p in tower.parameters()}
        return Optimizer(trainable, self._settings, self._world, occasional)

    def state_bytes(self) -> int:
        """The bytes of weights and optimizer state that this worker holds."""
        weights = map(sharding.local, self._parameters().values())
        return sum(w.nbytes for w in weights if not w.is_meta) + self.optimizer.state_bytes()

    @contextmanager
    def as_at_the_start(self, folder: RunFolder) -> Iterator[None]:
        """Within the block, the model is the one that the run began with.

        A checkpoint's adapter is read with the model, and is undone here. Its full weights are read
        only by `restore`, which must come after this block.
        """
        if not (self._saved and self.adapter):
            yield
        elif not self._settings.model.initial_adapter:
            with adapter_disabled(self.model):
                yield
        else:
            self.restore(folder.initial_adapter)
            try:
                yield
            finally:
                self.restore(self._saved)

    def layers_without_gradient(self) -> list[str]:
        """The adapted layers that no backward pass has reached."""
        branches = self.adapter.branches.items() if self.adapter else ()
        updated = self.optimizer.updated
        return [
            name.removesuffix(".weight")
            for name, part in branches
            if updated and updated.isdisjoint(lora.tensors_of(part).values())
            if self.adapter and name not in self.adapter.on_vision  # a step may have no image
        ]

    def largest_sharded(self) -> int:
        """The bytes of the largest trainable weight that is sharded among the workers, or 0."""
        trainable = (p for p in self._parameters().values() if p.requires_grad)
        return max((p.numel() * p.itemsize for p in trainable if sharding.is_a_share(p)), default=0)

    def save(self, writers: Writers) -> None:
        """Write the weights in PEFT's format or in transformers', with the tokenizer."""
        folder = writers.main_folder
        if self.adapter:
            adapter = self.adapter.on_host()
            if folder:
                adapter.save(folder)
                self._metadata.write_for_adapter(folder)
            return
        as_stored = partial(revert_weight_conversion, self.model)
        writers.write("model", self._own_modules(), as_stored, self.placement.towers())
        if folder:
            config = json.loads(self.model.config.to_json_string())
            config["architectures"] = [type(self.model).__name__.removeprefix("FSDP")]
            self._metadata.write_for_model(folder, config, torch.float32)

    @torch.no_grad()
    def restore(self, folder: Path, through: World = SINGLE) -> None:
        """Read this worker's rows of the weights that `save` wrote.

        With `through`, only rank 0 needs the files, and it sends the others their rows.
        """
        read = self._reader(folder) if through.is_main else None
        parameters = _tensors_of(self.adapter) if self.adapter else self._parameters()
        for name, parameter in parameters.items():
            own = sharding.local(parameter)
            if read:
                for rank in range(1, through.size):
                    theirs = read(name, sharding.rows_of(parameter, rank))
                    through.exchange([(theirs.to(own.dtype), rank)], [])
                rows = read(name, sharding.rows_of(parameter))
            else:
                through.exchange([], [(rows := torch.empty(own.shape, dtype=own.dtype), 0)])
            own.copy_(rows)

    def _own_modules(self) -> Iterator[Group]:
        """This worker's rows of the weights, by module: transformers converts those together."""
        tensors, to_host = self._parameters() | stored_buffers(self.model), self._backend.to_host
        for _, names in groupby(tensors, key=lambda name: name.rpartition(".")[0]):
            yield {n: Rows(to_host(sharding.local(tensors[n])), tensors[n]) for n in names}

    def _reader(self, folder: Path) -> Callable[[str, slice], Tensor]:
        """A function that gives some rows of a saved parameter, by its name."""
        if self.adapter:
            tensors = _tensors_of(self._read_adapter(folder))
            return lambda name, _: tensors[name]  # an adapter is never sharded
        saved = open_model(Repository(str(folder), folder))
        files = WeightFiles(saved, build_skeleton(saved.config), known_finite=True)
        names = {bare_name(name): name for name in files.parts}  # it may be of the text-only class
        return lambda name, rows: files.read_rows(
            name if name in files else names[bare_name(name)], rows
        )

    def _read_adapter(self, folder: Path) -> lora.Adapter:
        files = read_adapter(Repository(str(folder), folder))
        return files.fitted(build_skeleton(self._metadata.base.config))

    def _parameters(self) -> dict[str, nn.Parameter]:
        sharding.put_away(self.model)
        return dict(self.model.named_parameters())


def _tensors_of(adapter: lora.Adapter) -> dict[str, Tensor]:
    branches = adapter.branches.items()
    return {f"{n}.{k}": x for n, part in branches for k, x in lora.tensors_of(part).items()}
