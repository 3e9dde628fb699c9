"""All that a writer is told about one export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tunesmith.config import ExportOptions
from tunesmith.export.agreement import Agreement
from tunesmith.export.metadata import Metadata
from tunesmith.models.targets import Target


@dataclass(frozen=True, slots=True)
class Origin:
    """The model that tuning started from."""

    name: str
    revision: str | None
    licence: str | None


@dataclass(frozen=True, slots=True)
class ExportJob:
    target: Target
    metadata: Metadata
    to: Path
    options: ExportOptions
    origin: Origin | None
    system: str | None  # as it was trained with
    prompts: list[list[int]]  # to check it on
    card: Callable[
        [Sequence[str], Sequence[Agreement]], str
    ]  # from the files' names and the checks

    @property
    def name(self) -> str:
        return self.to.resolve().name.removesuffix(".gguf")
