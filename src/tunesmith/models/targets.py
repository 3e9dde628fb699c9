"""Resolving a command's TARGET: a model, with or without an adapter on top."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tunesmith.errors import ModelError
from tunesmith.hardware.devices import Compute
from tunesmith.models.adapters import lora, reading
from tunesmith.models.adapters.lora import Adapter
from tunesmith.models.build import build_skeleton
from tunesmith.models.layers import Dropout
from tunesmith.models.sources import ModelSource, Repository, find_repository, open_model
from tunesmith.models.weights.files import WeightSource
from tunesmith.models.weights.placement import Placement

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Target:
    """A base model, its adapter if any, and where its tokenizer is."""

    base: ModelSource
    adapter: Adapter | None
    tokenizer: Repository  # an adapter's own, if it has one, for it may hold another template
    added_tokens: tuple[str, ...] = ()  # that the tokenizer's files lack

    @property
    def quantize(self) -> str | None:
        return self.adapter.quantize if self.adapter else None

    @property
    def quantize_experts(self) -> bool:
        return bool(self.adapter and self.adapter.quantize_experts)

    @property
    def identity(self) -> list[object]:
        """A cache key made from the model, its revision and its adapter."""
        tensors = self.adapter.peft_tensors().values() if self.adapter else ()
        return [self.base.name, self.base.revision(), [float(x.sum()) for x in tensors]]

    def place(self, compute: Compute, weights: WeightSource | None = None) -> Placement:
        """Build the model for inference. Its base weights load when the placement is applied."""
        placement = Placement(
            self.base,
            compute,
            quantize=self.quantize,
            quantize_experts=self.quantize_experts,
            weights=weights,
        )
        if self.adapter:
            self.adapter.attach(placement.model, compute, Dropout())
        placement.model.requires_grad_(False)
        return placement


def find_target(name: str, revision: str | None = None) -> Target:
    """Open a model or an adapter, by its folder or its name on the Hub."""
    repository = find_repository(name, revision)
    if not reading.is_adapter(repository):
        return Target(open_model(repository), None, repository)

    saved = reading.read_adapter(repository)
    remedy = f"Set `base_model_name_or_path` in {repository.folder / lora.CONFIG}."
    if not (base_name := saved.config.get("base_model_name_or_path")):
        raise ModelError(f"{name}: the adapter does not name its base model.", remedy)
    try:
        base = open_model(find_repository(base_name, saved.config.get("revision")))
    except ModelError as error:
        raise ModelError(
            f"The base model of {name} cannot be opened. {error.problem}",
            f"{error.remedy} If it has moved: {remedy}",
        ) from None
    base = base.with_rows(saved.table_rows)
    adapter = saved.fitted(build_skeleton(base.config))
    if adapter.base_revision not in (None, base.revision()):
        log.warning(f"{base.name} has changed since {name} was trained on it.")
    return Target(
        base, adapter, repository if _has_tokenizer(repository.folder) else base.repository
    )


def _has_tokenizer(folder: Path) -> bool:
    """Whether a folder defines a tokenizer with no help from a model's config."""
    has_older = any((folder / name).exists() for name in ("tokenizer.model", "merges.txt"))
    is_configured = (folder / "tokenizer_config.json").exists()
    return (folder / "tokenizer.json").exists() or (has_older and is_configured)
