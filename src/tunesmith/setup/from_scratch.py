"""Setting up a model to train from scratch: a folder with a config and a tokenizer."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from tunesmith import storage
from tunesmith.config import Settings
from tunesmith.data import store
from tunesmith.data.sources.find import Source
from tunesmith.data.tokenize import bpe
from tunesmith.data.tokenize.loading import SENTENCEPIECE
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import ConfigError
from tunesmith.models import architectures
from tunesmith.models.architectures import SIZES
from tunesmith.models.sources import ModelSource, Repository, find_repository, open_model
from tunesmith.models.targets import Target
from tunesmith.runs.folder import find_weights

log = logging.getLogger(__name__)

_ANY_SIZE = 2**31
_ROWS_IN_STEPS_OF = 64  # a GPU multiplies such tables much faster


def is_asked(asked: Settings) -> bool:
    """Whether the settings call for a new model instead of pretrained weights."""
    return (
        asked.model.from_scratch or bool(named_size(asked)) or asked.model.architecture is not None
    )


def new_target(asked: Settings, sources: list[Source]) -> Target:
    """Return a new model, after training its tokenizer on `sources` if it needs one."""
    values, own = _architecture(asked, sources)
    tokenizer = Tokenizer(_tokenizer(asked, sources, values, own), _ANY_SIZE)
    rows = _rows(asked, values, tokenizer, is_its_own=_keeps_tokenizer(asked, own))
    ids = {"bos_token_id": next(iter(tokenizer.start_ids), None), "eos_token_id": tokenizer.end_id}
    config = architectures.config_of(values)
    config.get_text_config(decoder=True).update({"vocab_size": rows, "pad_token_id": None, **ids})

    def write(folder: Path) -> None:
        config.save_pretrained(folder)
        tokenizer.save(folder, tokenizer.chat_template)

    key = storage.digest(config.to_dict(), tokenizer.fingerprint(), tokenizer.chat_template)
    return open_target(_cached("architectures", key, write), asked)


def open_target(folder: Path, asked: Settings) -> Target:
    """Open a new model's folder. Its weights will be initialised from the seed."""
    repository = Repository(asked.model.name or "the new model", folder)
    return Target(replace(open_model(repository), seed=asked.run.seed), None, repository)


def without_tokenizer(asked: Settings) -> ModelSource:
    """Return enough of a new model to plan memory for, with no tokenizer trained."""
    values, _ = _architecture(asked, [])
    if asked.model.tokenizer and "vocab_size" not in (asked.model.architecture or {}):
        return new_target(asked, []).base
    config = architectures.config_of(values)
    if asked.model.vocab_size:
        config.get_text_config(decoder=True).vocab_size = asked.model.vocab_size
    return ModelSource(
        Repository(asked.model.name or "the new model", Path()), config, asked.run.seed
    )


def named_size(asked: Settings) -> dict[str, Any]:
    """Return the preset architecture that MODEL names, unless a model's folder has that name."""
    is_a_model = asked.model.name in SIZES and Path(str(asked.model.name), "config.json").exists()
    return {} if is_a_model else SIZES.get(asked.model.name or "", {})


def _architecture(asked: Settings, sources: list[Source]) -> tuple[dict[str, Any], Path | None]:
    """Return the config's values, and the folder of the model that they come from, if any."""
    if asked.model.tokenizer and asked.model.vocab_size:
        raise ConfigError(
            "tokenizer names one that exists, and vocab_size trains a new one.", "Leave one out."
        )
    base, own = named_size(asked), None
    if base:  # it has as many positions as it is trained on
        lengths = (s.prepared.recipe.options["max_length"] for s in sources if s.prepared)
        length = asked.data.max_length or next(lengths, base["max_position_embeddings"])
        base = base | {"max_position_embeddings": length}
    elif asked.model.name:
        repository = find_repository(find_weights(asked.model.name), asked.model.revision)
        base, own = repository.read_json("config.json"), repository.folder
    return architectures.changed(base, asked.model.architecture or {}), own


def _keeps_tokenizer(asked: Settings, own: Path | None) -> bool:
    return own is not None and not (asked.model.tokenizer or asked.model.vocab_size)


def _tokenizer(
    asked: Settings, sources: list[Source], values: dict[str, Any], own: Path | None
) -> Path:
    if asked.model.tokenizer:
        is_its_file = asked.model.tokenizer.endswith(("tokenizer.json", SENTENCEPIECE))
        name = (
            str(Path(asked.model.tokenizer).absolute().parent)
            if is_its_file
            else asked.model.tokenizer
        )
        return find_repository(find_weights(name)).folder
    if own and _keeps_tokenizer(asked, own):
        return own
    if prepared := next((source.prepared for source in sources if source.prepared), None):
        return prepared.folder / store.TOKENIZER
    size = asked.model.vocab_size or architectures.config_of(values).get_text_config().vocab_size
    columns = asked.data.model_dump(
        include={"prompt_column", "answer_column", "text_column", "subset"}
    )
    key = storage.digest(size, columns, [source.fingerprint() for source in sources])
    reading = asked.reading
    return _cached("tokenizers", key, lambda to: bpe.train_tokenizer(sources, reading, size, to))


def _rows(asked: Settings, values: dict[str, Any], tokenizer: Tokenizer, is_its_own: bool) -> int:
    spelled = (
        (asked.model.architecture or {}).get("vocab_size") if not asked.model.vocab_size else None
    )
    if spelled and spelled < tokenizer.size:
        raise ConfigError(
            f"architecture: vocab_size is {spelled:,}, and the tokenizer has {tokenizer.size:,}.",
            "Leave it out, or leave the tokenizer out to have one of that size trained.",
        )
    if asked.model.vocab_size and tokenizer.size != asked.model.vocab_size:
        log.warning(f"The tokenizer has {tokenizer.size:,} tokens, not {asked.model.vocab_size:,}.")
    inherited = values.get("vocab_size", 0) if is_its_own else 0
    rounded = -(-tokenizer.size // _ROWS_IN_STEPS_OF) * _ROWS_IN_STEPS_OF
    return int(spelled or (inherited if inherited >= tokenizer.size else rounded))


def _cached(kind: str, key: str, write: Callable[[Path], None]) -> Path:
    """Return a folder in the cache, which `write` fills unless it is there and undamaged."""
    folder = storage.private_cache(kind) / key
    record = folder.with_suffix(".checksum")
    with storage.explained(folder.parent, "or point TUNESMITH_CACHE at another folder"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not record.exists() or record.read_bytes() != _checksum(folder).encode():
                with storage.staged(folder) as partial:
                    write(partial)
                storage.write_text(record, _checksum(folder))
    return folder


def _checksum(folder: Path) -> str:
    names = storage.files_under(folder)
    return storage.digest({name: storage.checksum(folder / name) for name in names})
