"""The result of `inspect`: counts, warnings, and examples with their trained tokens marked."""

from dataclasses import dataclass, field
from itertools import groupby

from rich.console import Console, ConsoleOptions, RenderResult
from rich.jupyter import JupyterMixin
from rich.text import Text

from tunesmith.config import DataOptions
from tunesmith.data import validation
from tunesmith.data.store import TokenStore
from tunesmith.data.tally import Skipped
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.reports.terminal import printable

# Two shades of each, in turn, show where one token ends and the next begins.
_STYLES = {0: ("dim", "dim underline"), 1: ("black on green", "black on bright_green")}
_MOST_SKIPPED = 20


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
    """Rows read = used + skipped. Printed with rich, it shows the trained tokens in colour."""

    read: int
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
        for skipped in self.skipped[:_MOST_SKIPPED]:
            yield Text(printable(f"Skipped {skipped}"), "yellow")
        if len(self.skipped) > _MOST_SKIPPED:
            yield Text(f"and {len(self.skipped) - _MOST_SKIPPED:,} more, which --json lists.")
        yield Text(
            f"Rows: {self.read:,} read, {self.used:,} used, {self.cut:,} cut, "
            f"{len(self.skipped):,} skipped.\nTokens: {self.tokens:,} in all, "
            f"{self.trained_tokens:,} trained, {self.longest:,} in the longest sequence."
        )


def inspect_store(
    store: TokenStore, tokenizer: Tokenizer, limit: int, options: DataOptions | None = None
) -> Inspection:
    """A summary of a token store, with its first `limit` examples, or with all of them at 0."""
    total, shown = validation.total_of(store), range(min(limit or len(store), len(store)))
    return Inspection(
        read=total.read,
        used=total.used,
        cut=total.cut,
        skipped=store.skipped,
        duplicates=validation.duplicates(store),
        tokens=total.tokens,
        trained_tokens=total.trained_tokens,
        longest=int(store.lengths.max()),
        examples=[one for number in shown for one in inspect_example(store, tokenizer, number)],
        warnings=validation.warnings_of(store, options),
    )


def inspect_example(
    store: TokenStore, tokenizer: Tokenizer, number: int
) -> list[InspectedSequence]:
    """The sequences of one example, with the file and the row that it came from."""
    origin = store.examples[number]
    file, row = store.files[origin["file"]].name, int(origin["row"])
    inspected = []
    for sequence in store[number]:
        ids, trained = sequence.ids.tolist(), sequence.trained.astype(int).tolist()
        role = sequence.role.name.lower()
        inspected.append(InspectedSequence(file, row, ids, trained, tokenizer.pieces(ids), role))
    return inspected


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
