"""Resolving a command's TARGET: a model, with or without an adapter on top."""

from dataclasses import dataclass, replace
from pathlib import Path

from tunesmith.backends.devices import Compute
from tunesmith.errors import ModelError
from tunesmith.models import bases
from tunesmith.models.adapters import lora, reading
from tunesmith.models.adapters.lora import Adapter
from tunesmith.models.build import build_skeleton
from tunesmith.models.layers import Dropout
from tunesmith.models.sources import LOCAL, ModelSource, Repository, find_repository, open_model
from tunesmith.models.weights.files import WeightSource
from tunesmith.models.weights.placement import Placement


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
        return [self.base.name, self.base.cache_key(), [float(x.sum()) for x in tensors]]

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
    if revision and revision.startswith(LOCAL):
        return find_base(name, revision, None)
    repository = find_repository(name, revision)
    if not reading.is_adapter(repository):
        return Target(open_model(repository), None, repository)

    saved = reading.read_adapter(repository)
    base = _base_of(saved, repository.folder).with_rows(saved.table_rows)
    adapter = saved.fitted(build_skeleton(base.config))
    adapter = replace(adapter, config=adapter.config | {"base_model_name_or_path": base.name})
    return Target(
        base, adapter, repository if _has_tokenizer(repository.folder) else base.repository
    )


def find_base(name: str, revision: str | None, record: Path | None) -> Target:
    """The whole model that the file `record` names, as it was then, wherever it is now."""
    if not (revision and revision.startswith(LOCAL)):
        return find_target(name, revision)
    try:
        base = bases.locate(name, None, [revision], record)
    except ModelError as error:
        remedy = "To train on it as it is now, delete `revision` from the config."
        raise ModelError(
            f"The base model that a run began from was not found. {error.problem}",
            f"{error.remedy} "
            + (f"If you have a copy, name it in {record}." if record else remedy),
        ) from None
    return Target(base, None, base.repository)


def _base_of(saved: reading.SavedAdapter, folder: Path) -> ModelSource:
    setting = f"`base_model_name_or_path` in {folder / lora.CONFIG}"
    if not (name := saved.config.get("base_model_name_or_path")):
        raise ModelError(
            f"{saved.name}: the adapter does not name its base model.", f"Set {setting}."
        )
    revision, of_files = saved.notes.get("base_revision"), saved.notes.get("base_hash")
    revisions = [revision, of_files or revision] if revision else []
    try:
        return bases.locate(name, saved.config.get("revision"), revisions, folder)
    except ModelError as error:
        remedy = f"{error.remedy} If it has moved, or you have a copy, set {setting}."
        if revisions:
            remedy += (
                " To use the adapter on another model all the same, also set base_revision to "
                f"null in {lora.NOTES} there."
            )
        problem = f"The base model that {saved.name} was trained on cannot be opened."
        raise ModelError(f"{problem} {error.problem}", remedy) from None


def _has_tokenizer(folder: Path) -> bool:
    """Whether a folder defines a tokenizer with no help from a model's config."""
    has_older = any((folder / name).exists() for name in ("tokenizer.model", "merges.txt"))
    is_configured = (folder / "tokenizer_config.json").exists()
    return (folder / "tokenizer.json").exists() or (has_older and is_configured)
