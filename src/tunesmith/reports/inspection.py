"""The result of `inspect`: counts, warnings and examples, for the terminal and as a page."""

import logging
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from rich.jupyter import JupyterMixin
from rich.text import Text

from tunesmith import storage
from tunesmith.config import DataOptions
from tunesmith.data import validation
from tunesmith.data.batching.ordering import places_in_step
from tunesmith.data.store import TokenStore
from tunesmith.data.tally import Skipped
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.models.sources import ModelSource
from tunesmith.reports import pages
from tunesmith.reports.terminal import printable

log = logging.getLogger(__name__)

# Two shades of each, in turn, show where one token ends and the next begins.
_STYLES = {0: ("dim", "dim underline"), 1: ("black on green", "black on bright_green")}
_SHOWN_SKIPPED = 20  # rows, in the terminal

# The page holds a sample, so that it is small for any dataset.
MOST_EXAMPLES, _MOST_TOKENS = 1000, 300_000
_FIRST_EXAMPLES = 10  # are always in the sample, since the user knows those rows
_PACK_EXAMPLES, _PACK_TOKENS = 8, 4096
_HISTOGRAM_BINS = 40


@dataclass(frozen=True, slots=True)
class InspectedSequence:
    """One tokenised sequence, with its loss mask and the row that it came from."""

    file: str
    row: int
    ids: list[int]
    trained: list[int]  # 1 where the model learns to predict the id
    pieces: list[str]  # each id's text; a character that spans tokens stands at the last
    role: str = "target"  # or `anchor`, `chosen`, `rejected` or `prompt`


@dataclass(frozen=True, slots=True)
class Inspection(JupyterMixin):
    """The data as training sees it. Printed with rich, it shows the trained tokens in colour."""

    read: int  # rows, each of which is used or skipped
    used: int
    cut: int
    skipped: list[Skipped]
    duplicates: int
    tokens: int
    trained_tokens: int
    longest: int
    examples: list[InspectedSequence]
    warnings: list[str] = field(default_factory=list)  # each was also logged

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        coloured = console.color_system is not None and not console.no_color
        for sequence in self.examples:
            counts = f"{len(sequence.ids):,} tokens, {sum(sequence.trained):,} trained"
            role = f", {sequence.role}" * (sequence.role != "target")
            yield Text(printable(f"{sequence.file}, row {sequence.row}{role}: {counts}"), "bold")
            yield _in_colour(sequence) if coloured else _in_brackets(sequence)
            yield Text()
        if self.examples:
            yield Text(f"Trained tokens are {'green' if coloured else 'in ⟦brackets⟧'}.")
        for skipped in self.skipped[:_SHOWN_SKIPPED]:
            yield Text(printable(f"Skipped {skipped}"), "yellow")
        if len(self.skipped) > _SHOWN_SKIPPED:
            yield Text(f"and {len(self.skipped) - _SHOWN_SKIPPED:,} more, which --json lists.")
        yield Text(
            f"Rows: {self.read:,} read, {self.used:,} used, {self.cut:,} cut, "
            f"{len(self.skipped):,} skipped.\nTokens: {self.tokens:,} in all, "
            f"{self.trained_tokens:,} trained, {self.longest:,} in the longest sequence."
        )


def inspect_store(
    store: TokenStore, tokenizer: Tokenizer, limit: int, options: DataOptions | None = None
) -> Inspection:
    """A summary of a token store, with its first `limit` examples, or with all of them at 0."""
    total, shown = store.total, range(min(limit or len(store), len(store)))
    return Inspection(
        read=total.read,
        used=total.used,
        cut=total.cut,
        skipped=store.skipped,
        duplicates=validation.duplicates(store),
        tokens=total.tokens,
        trained_tokens=total.trained_tokens,
        longest=int(store.lengths.max()),
        examples=[one for number in shown for one in _sequences_of(store, tokenizer, number)],
        warnings=validation.warnings_of(store, options),
    )


def write_page(
    path: Path, tokens: TokenStore, preprocessor: Preprocessor, model: ModelSource, allowed: int
) -> None:
    """Write the page of `inspect --html`, with no more than the `allowed` permissions."""
    from tunesmith.models.structure import largest

    numbers, tokenizer = _sample(tokens), preprocessor.chat.tokenizer
    thumbnails = pages.Thumbnails()
    sequences = [
        asdict(sequence) | {"example": number + 1, "images": thumbnails(sequence.ids)}
        for number in sorted(numbers)
        for sequence in _sequences_of(tokens, tokenizer, number)
    ]
    width = int(tokens.lengths.max()) // _HISTOGRAM_BINS + 1
    pages.write(
        path,
        "data",
        allowed,
        data={"sequences": sequences, "pack": _fullest_pack(tokens, numbers, tokenizer)},
        model=model.name,
        window=largest(model.text_config, "sliding_window"),
        max_length=preprocessor.max_length,
        tokens=tokens,
        total=tokens.total,
        warnings=validation.warnings_of(tokens, preprocessor.options),
        duplicates=validation.duplicates(tokens),
        sampled=len(numbers),
        bins=np.bincount((tokens.lengths - 1) // width).tolist(),
        bin_width=width,
    )
    log.info(f"Wrote {path} ({storage.format_bytes(path.stat().st_size)}).")


def _sequences_of(store: TokenStore, tokenizer: Tokenizer, number: int) -> list[InspectedSequence]:
    """The sequences of one example, with the file and the row that it came from."""
    origin = store.examples[number]
    file, row = store.files[origin["file"]].name, int(origin["row"])
    inspected = []
    for sequence in store[number]:
        ids, trained = sequence.ids.tolist(), sequence.trained.astype(int).tolist()
        role = sequence.role.name.lower()
        inspected.append(InspectedSequence(file, row, ids, trained, tokenizer.pieces(ids), role))
    return inspected


def _sample(tokens: TokenStore) -> list[int]:
    """The numbers of the page's examples: the first few, the longest, and then a random draw."""
    sizes, first = tokens.column("tokens"), range(min(_FIRST_EXAMPLES, len(tokens)))
    drawn = places_in_step(1, len(tokens), MOST_EXAMPLES, seed=0).tolist()
    numbers = list(dict.fromkeys([*first, int(sizes.argmax()), *drawn]))[:MOST_EXAMPLES]
    fitting = int(np.searchsorted(sizes[numbers].cumsum(), _MOST_TOKENS, "right"))
    return numbers[: max(1, fitting)]


def _fullest_pack(tokens: TokenStore, numbers: list[int], tokenizer: Tokenizer) -> dict[str, Any]:
    """The fullest pack that training would make of the first few examples, to draw its mask."""
    from tunesmith.data.batching.packing import Packer

    packs = Packer(_PACK_TOKENS).pack(tokens[number] for number in numbers[:_PACK_EXAMPLES])
    pack = max(packs, key=lambda pack: len(pack.segments))
    pieces: list[str] = []
    segments = []
    for segment, lineage in zip(pack.segments, pack.lineage.split(pack.lengths), strict=True):
        inherited = lineage[: segment.inherited].numpy()
        runs = np.split(inherited, np.flatnonzero(np.diff(inherited) != 1) + 1)
        spans = [[int(run[0]), len(run)] for run in runs if len(run)]
        segments.append({"start": len(pieces), "own": segment.own, "inherited": spans})
        pieces += tokenizer.pieces(pack.ids[lineage].tolist())[segment.inherited :]
    return {"pieces": pieces, "segments": segments, "counted": len(pack.lineage)}


def _in_colour(sequence: InspectedSequence) -> Text:
    text = Text()
    for index, (piece, trained) in enumerate(zip(sequence.pieces, sequence.trained, strict=True)):
        text.append(printable(piece).replace("\n", "↵\n"), _STYLES[trained][index % 2])
    return text


def _in_brackets(sequence: InspectedSequence) -> Text:
    text = Text()
    pairs = zip(sequence.pieces, sequence.trained, strict=True)
    for trained, run in groupby(pairs, key=lambda pair: pair[1]):
        words = printable("".join(piece for piece, _ in run))
        text.append(f"⟦{words}⟧" if trained else words)
    return text
