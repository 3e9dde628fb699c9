"""The page that `inspect --html` writes. It shows a sample, so it is small for any dataset."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from tunesmith import storage
from tunesmith.data import validation
from tunesmith.data.batching.ordering import places_in_step
from tunesmith.data.batching.packing import Packer
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.models.sources import ModelSource
from tunesmith.models.structure import largest
from tunesmith.reports import pages
from tunesmith.reports.inspection import inspect_example

log = logging.getLogger(__name__)

MOST_EXAMPLES, MOST_TOKENS, MOST_SKIPPED = 1000, 300_000, 1000

_FIRST = 10  # examples that are always shown, since the user knows those rows
_PACK_EXAMPLES, _PACK_TOKENS = 8, 4096
_BINS = 40
_MOST_FILES = 200


def write(
    path: Path, tokens: TokenStore, preprocessor: Preprocessor, model: ModelSource, allowed: int
) -> None:
    """Write the page, with no more than the `allowed` permissions."""
    numbers, total = _sample(tokens), validation.total_of(tokens)
    thumbnails = pages.Thumbnails()
    sequences = [
        asdict(sequence) | {"example": number + 1, "images": thumbnails(sequence.ids)}
        for number in sorted(numbers)
        for sequence in inspect_example(tokens, preprocessor.chat.tokenizer, number)
    ]
    pages.write(
        path,
        "data",
        allowed,
        data={"sequences": sequences, "pack": _pack(tokens, numbers, preprocessor)},
        model=model.name,
        window=largest(model.text_config, "sliding_window") or None,
        max_length=preprocessor.max_length,
        total=total,
        files=tokens.files[:_MOST_FILES],
        file_count=len(tokens.files),
        warnings=validation.warnings_of(tokens, preprocessor.options)[:_MOST_FILES],
        duplicates=validation.duplicates(tokens),
        sampled=len(numbers),
        bins=_histogram(tokens),
        skipped=tokens.skipped[:MOST_SKIPPED],
    )
    log.info(f"Wrote {path} ({storage.format_bytes(path.stat().st_size)}).")


def _sample(tokens: TokenStore) -> list[int]:
    """The numbers of the examples to show: the first, the longest, and then a random draw."""
    sizes = tokens.column("tokens")
    drawn = places_in_step(1, len(tokens), MOST_EXAMPLES, seed=0).tolist()
    wanted = dict.fromkeys([*range(min(_FIRST, len(tokens))), int(sizes.argmax()), *drawn])
    numbers = list(wanted)[:MOST_EXAMPLES]
    return numbers[: max(1, int(np.searchsorted(sizes[numbers].cumsum(), MOST_TOKENS, "right")))]


def _histogram(tokens: TokenStore) -> list[dict[str, int]]:
    lengths = tokens.lengths
    width = int(lengths.max()) // _BINS + 1
    counts = np.bincount((lengths - 1) // width).tolist()
    return [
        {"low": i * width + 1, "high": (i + 1) * width, "count": n} for i, n in enumerate(counts)
    ]


def _pack(tokens: TokenStore, numbers: list[int], preprocessor: Preprocessor) -> dict[str, Any]:
    """The fullest pack that training would make of the first few examples, for drawing its mask."""
    packs = Packer(_PACK_TOKENS).pack(tokens[number] for number in numbers[:_PACK_EXAMPLES])
    pack = max(packs, key=lambda pack: len(pack.segments))
    pieces: list[str] = []
    segments = []
    for segment, lineage in zip(pack.segments, pack.lineage.split(pack.lengths), strict=True):
        start = len(pieces)
        with_prefix = preprocessor.chat.tokenizer.pieces(pack.ids[lineage].tolist())
        pieces += with_prefix[segment.inherited :]
        inherited = lineage[: segment.inherited].numpy()
        runs = np.split(inherited, np.flatnonzero(np.diff(inherited) != 1) + 1)
        spans = [[int(run[0]), len(run)] for run in runs if len(run)]
        segments.append({"start": start, "own": segment.own, "inherited": spans})
    return {"pieces": pieces, "segments": segments, "counted": len(pack.lineage)}
