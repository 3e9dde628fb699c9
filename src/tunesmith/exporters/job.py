"""The description of one export that every writer takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tunesmith.config import ExportOptions
from tunesmith.exporters.agreement import Agreement
from tunesmith.exporters.metadata import Metadata
from tunesmith.models.targets import Target


@dataclass(frozen=True, slots=True)
class Origin:
    """The base model that fine-tuning started from."""

    name: str
    revision: str | None
    licence: str | None


class CardWriter(Protocol):
    """Writes the model card, once the files and their checks are known."""

    def __call__(
        self, files: Sequence[str], checks: Sequence[Agreement], engines: Sequence[str] = ()
    ) -> str: ...


@dataclass(frozen=True, slots=True)
class ExportJob:
    """What to export, where to, and how to check it."""

    target: Target
    metadata: Metadata
    to: Path
    options: ExportOptions
    origin: Origin | None
    prompts: list[list[int]]  # token ids, to check the export on
    with_images: list[list[int]]  # the prefixes of an example that has some, if there is one
    card: CardWriter
    verdict: str | None = None  # the status that the run was given

    @property
    def name(self) -> str:
        return self.to.resolve().name.removesuffix(".gguf")
