"""Training a byte-level BPE tokenizer on the data."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tunesmith import progress
from tunesmith.config import DataOptions
from tunesmith.data.formats.content import Code, Document, SkippedRowError
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers.json_files import parsed
from tunesmith.data.readers.records import Notice, Passage
from tunesmith.data.secrets.removal import without_secret_lines, without_secrets
from tunesmith.data.sources.source import Source
from tunesmith.errors import DataError
from tunesmith.ops.sequence import TokenSequence

END = "<|endoftext|>"
MOST_CHARACTERS = 2**28  # more hardly changes the merges, and counting their words takes memory


def train_tokenizer(sources: list[Source], options: DataOptions, size: int, folder: Path) -> None:
    """Train a tokenizer into `folder`, with GPT-2's pre-tokenizer, which every runtime knows."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_sample(sources, options), trainer)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _sample(sources: list[Source], options: DataOptions) -> Iterator[str]:
    """Yield the first texts of each source, in proportion to its size."""
    total = sum(source.size for source in sources)
    with progress.task("Training a tokenizer", len(sources)) as task:
        for source in sources:
            room = MOST_CHARACTERS * (source.size + 1) / (total + 1)
            for text in _texts(source, options):
                yield text
                if (room := room - len(text)) < 0:
                    break
            task.advance()


def _texts(source: Source, options: DataOptions) -> Iterator[str]:
    shapes = RowFormats(options)
    for record in source.read(shapes.hints):
        if isinstance(record, Notice):
            continue
        if isinstance(record.value, TokenSequence):
            raise DataError(
                f"{source.name} holds ids, so no tokenizer can be trained on it.",
                "Name the one that it was made with, as --tokenizer gpt2.",
            )
        value = parsed(record.value)
        if isinstance(value, Code):
            yield value.text if options.keep_secrets else without_secret_lines(value)[0]
            continue
        value = value if options.keep_secrets else without_secrets(value)[0]
        if isinstance(value, Passage):
            yield value.text
            continue
        with suppress(SkippedRowError):  # the health check will report it
            for content in shapes.read(value)[1]:
                if isinstance(content, Document):
                    yield content.text
                else:
                    yield from (f"{m.reasoning or ''}{m.content}" for m in content.messages)
