"""The model in training: which of its weights learn, and how those are saved and restored."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tunesmith.config import RunSettings
from tunesmith.export.metadata import Metadata
from tunesmith.hardware.devices import Compute
from tunesmith.models.adapters import lora
from tunesmith.models.layers import Dropout
from tunesmith.models.sources import Repository, open_model
from tunesmith.models.weights import sharding
from tunesmith.models.weights.files import WeightFiles
from tunesmith.models.weights.placement import Placement
from tunesmith.models.weights.writing import as_stored, write_tensors


@dataclass(frozen=True, slots=True)
class TrainableModel:
    placement: Placement
    adapter: lora.Adapter | None
    dropout: Dropout
    metadata: Metadata

    @property
    def model(self) -> Any:
        return self.placement.model

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.all_parameters().items() if p.requires_grad}

    def save(self, folder: Path | None) -> None:
        """In PEFT's format or in transformers', with the tokenizer.

        A worker that does not lead has no `folder`, and only hands in its rows.
        """
        if folder:
            folder.mkdir(exist_ok=True)
        if self.adapter:
            adapter = self.adapter.on_host()
            if folder:
                adapter.save(folder)
                self.metadata.write_for_adapter(folder)
            return
        write_tensors(folder, "model", as_stored(self.model, self.all_parameters()))
        if folder:
            config = json.loads(self.model.config.to_json_string())
            config["architectures"] = [type(self.model).__name__.removeprefix("FSDP")]
            self.metadata.write_for_model(folder, config, torch.float32)

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        saved = Repository(str(folder), folder)
        if self.adapter:
            branches = lora.read_adapter(saved).branches
            for name, live in self.adapter.branches.items():
                live.a.copy_(branches[name].a)
                live.b.copy_(branches[name].b)
        else:
            files = WeightFiles(open_model(saved), self.model)
            for name, parameter in self.all_parameters().items():
                sharding.local(parameter).copy_(sharding.own_rows(files.read(name), parameter))

    def all_parameters(self) -> dict[str, nn.Parameter]:
        sharding.put_away(self.model)
        return dict(self.model.named_parameters())


def new_trainable(settings: RunSettings, metadata: Metadata, compute: Compute) -> TrainableModel:
    """Its base weights come when its placement is applied."""
    base, dropout = metadata.base, Dropout(settings.dropout, settings.seed)
    full = settings.method == "full"
    placement = Placement(base, compute, learns=full, quantize=settings.quantize)
    if full:
        return TrainableModel(placement, None, dropout, metadata)
    adapter = lora.new_adapter(placement.model, base, settings)
    return TrainableModel(
        placement, adapter.attach(placement.model, compute, dropout), dropout, metadata
    )
