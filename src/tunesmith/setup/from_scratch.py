"""Setting up a model to train from scratch: a folder with a config and a tokenizer."""

import json
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tunesmith import progress, storage
from tunesmith.config import DataOptions, Settings
from tunesmith.data import store
from tunesmith.data.formats.content import Code, Document, SkippedRowError
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers.json_files import parsed
from tunesmith.data.readers.records import Notice, Passage
from tunesmith.data.secrets.removal import without_secret_lines, without_secrets
from tunesmith.data.sources.source import Source
from tunesmith.data.tokenize.loading import SENTENCEPIECE
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import ConfigError, DataError
from tunesmith.models.build import changed_config, config_of, open_model
from tunesmith.models.sources import ModelSource, Repository, Target, find_repository
from tunesmith.ops.sequence import TokenSequence
from tunesmith.runs.folder import find_weights

log = logging.getLogger(__name__)

_ANY_SIZE = 2**31
_ROWS_IN_STEPS_OF = 64  # a GPU multiplies such tables much faster
_END = "<|endoftext|>"
_MOST_CHARACTERS = 2**28  # more hardly changes the merges, and counting their words takes memory


def new_target(asked: Settings, sources: list[Source]) -> Target:
    """A new model, after training its tokenizer on `sources` if it needs one."""
    values, folder = _architecture(asked, sources)
    own = None if asked.model.tokenizer or asked.model.vocab_size else folder
    tokenizer = Tokenizer(own or _other_tokenizer(asked, sources, values), _ANY_SIZE)
    rows = _embedding_rows(asked, tokenizer, values.get("vocab_size", 0) if own else 0)
    ids = {"bos_token_id": next(iter(tokenizer.start_ids), None), "eos_token_id": tokenizer.end_id}
    config = config_of(values)
    config.get_text_config(decoder=True).update({"vocab_size": rows, "pad_token_id": None, **ids})

    def write(folder: Path) -> None:
        config.save_pretrained(folder)
        tokenizer.save(folder, tokenizer.chat_template)

    key = storage.digest(config.to_dict(), tokenizer.fingerprint(), tokenizer.chat_template)
    folder = storage.cached_folder(storage.private_cache("architectures") / key, write)
    return open_target(folder, asked)


def open_target(folder: Path, asked: Settings) -> Target:
    """Open a new model's folder. Its weights will be initialised from the seed."""
    repository = Repository(asked.model.name or "the new model", folder)
    return Target(replace(open_model(repository), seed=asked.run.seed), None, repository)


def without_tokenizer(asked: Settings) -> ModelSource:
    """Enough of a new model to plan memory for, with no tokenizer trained."""
    model, values = asked.model, _architecture(asked, [])[0]
    if model.tokenizer and "vocab_size" not in (model.architecture or {}):
        return new_target(asked, []).base
    config = config_of(values)
    if model.vocab_size:
        config.get_text_config(decoder=True).vocab_size = model.vocab_size
    return ModelSource(Repository(model.name or "the new model", Path()), config, asked.run.seed)


def _architecture(asked: Settings, sources: list[Source]) -> tuple[dict[str, Any], Path | None]:
    """The config's values, and the folder of the model that they come from, if any."""
    model, values, folder = asked.model, asked.model.preset, None
    if values:  # a preset has as many positions as it is trained on
        lengths = (s.prepared.recipe.options["max_length"] for s in sources if s.prepared)
        length = asked.data.max_length or next(lengths, values["max_position_embeddings"])
        values = values | {"max_position_embeddings": length}
    elif model.name:
        repository = find_repository(find_weights(model.name), model.revision)
        values, folder = repository.read_json("config.json"), repository.folder
    return changed_config(values, model.architecture or {}), folder


def _other_tokenizer(asked: Settings, sources: list[Source], values: dict[str, Any]) -> Path:
    """The folder of the tokenizer that is named, or of prepared data's, or of a new one."""
    if name := asked.model.tokenizer:
        if name.endswith(("tokenizer.json", SENTENCEPIECE)):
            name = str(Path(name).absolute().parent)
        return find_repository(find_weights(name)).folder
    if prepared := next((source.prepared for source in sources if source.prepared), None):
        return prepared.folder / store.TOKENIZER
    size = asked.model.vocab_size or config_of(values).get_text_config().vocab_size
    columns = [asked[name] for name in ("prompt_column", "answer_column", "text_column", "subset")]
    key = storage.digest(size, columns, [source.fingerprint() for source in sources])
    train = partial(_train_tokenizer, sources, asked.reading, size)
    return storage.cached_folder(storage.private_cache("tokenizers") / key, train)


def _embedding_rows(asked: Settings, tokenizer: Tokenizer, inherited: int) -> int:
    """The embedding table's size: as configured, or as inherited, or the tokenizer's rounded up."""
    model = asked.model
    if model.vocab_size and tokenizer.size != model.vocab_size:
        log.warning(f"The tokenizer has {tokenizer.size:,} tokens, not {model.vocab_size:,}.")
    if not model.vocab_size and (rows := (model.architecture or {}).get("vocab_size")):
        if rows < tokenizer.size:
            raise ConfigError(
                f"architecture: vocab_size is {rows:,}, and the tokenizer has {tokenizer.size:,}.",
                "Leave it out, or leave the tokenizer out to have one of that size trained.",
            )
        return int(rows)
    rounded = math.ceil(tokenizer.size / _ROWS_IN_STEPS_OF) * _ROWS_IN_STEPS_OF
    return inherited if inherited >= tokenizer.size else rounded


def _train_tokenizer(sources: list[Source], options: DataOptions, size: int, folder: Path) -> None:
    """Train byte-level BPE into `folder`, with GPT-2's pre-tokenizer, which all runtimes know."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_sample(sources, options), trainer)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _sample(sources: list[Source], options: DataOptions) -> Iterator[str]:
    """Yield the first texts of each source, in proportion to its size."""
    total = sum(source.size for source in sources)
    with progress.task("Training a tokenizer", len(sources)) as task:
        for source in sources:
            room = _MOST_CHARACTERS * (source.size + 1) / (total + 1)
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
