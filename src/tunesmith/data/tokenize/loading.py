"""Asking transformers about a model's tokenizer and config, without importing torch for it.

`AutoTokenizer` and `AutoConfig` import torch if it is installed, which takes seconds. So a process
that has not imported torch asks a helper process from which it is hidden, and caches the answer.
"""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import loky
import tokenizers

from tunesmith import extras, storage
from tunesmith.errors import ModelError, gist
from tunesmith.vision.families import FAMILIES

log = logging.getLogger(__name__)

SENTENCEPIECE = "tokenizer.model"
PROBE = "def f(x):\n\tif x:\n\n\n        return  12345 + 3.14\n\n1. 你好，世界 🙂\r\n"  # noqa: RUF001

_PROSE = "The \N{LATIN SMALL LIGATURE FI}rst of these sentences is in ordinary English."
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/=]+ \d+\r?\n")  # Llama 3's file has the same name
_OUTLINED = ("vocab_size", "max_position_embeddings", "eos_token_id", "tie_word_embeddings")


class Stock(NamedTuple):
    """What transformers' tokenizer says of itself."""

    converted: str  # its `tokenizer.json`, if the folder has none
    added_tokens: list[dict[str, Any]]
    special_tokens: dict[str, Any]
    chat_template: str | dict[str, str] | None
    max_length: int
    first_id: int  # of a plain text, to show whether BOS is added


class ConfigOutline(SimpleNamespace):
    """The few values of a transformers config that tokenising needs, under the same names."""

    def get_text_config(self, decoder: bool) -> Self:
        return self


def load_stock(folder: Path) -> Stock:
    """Describe transformers' tokenizer for a folder."""
    return Stock(*_answer(_describe_tokenizer, folder))


def load_outline(folder: Path) -> ConfigOutline | None:
    """The outline of a language model's config, or None if the whole config must be checked."""
    with suppress(Exception):  # `open_model` explains what is wrong
        if values := _answer(_describe_config, folder):
            return ConfigOutline(**values)
    return None


def load_backend(
    folder: Path, stock: Stock, rows: int, added: Sequence[str]
) -> tuple[tokenizers.Tokenizer, set[str]]:
    """Return the `tokenizers` tokenizer, and the added tokens left out for having no embedding."""
    file = folder / "tokenizer.json"
    source = file.read_text("utf-8") if file.exists() else stock.converted
    backend = tokenizers.Tokenizer.from_str(source)
    backend.no_padding()
    backend.no_truncation()
    declared = [tokenizers.AddedToken(**token) for token in stock.added_tokens]
    for tokens in (declared, [tokenizers.AddedToken(text, normalized=False) for text in added]):
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_tokens([token for token in tokens if token.content not in known])

    rowless = {t.content for id_, t in backend.get_added_tokens_decoder().items() if id_ >= rows}
    if rowless:
        log.info("Left out tokens that have no embedding: %s", " ".join(sorted(rowless)))
        spec = json.loads(backend.to_str())
        spec["added_tokens"] = [t for t in spec["added_tokens"] if t["content"] not in rowless]
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return backend, rowless


def chat_template(folder: Path, stock: Stock) -> str | None:
    """Return the model's chat template. Several named ones become one that chooses by `tools`."""
    found = stock.chat_template
    file = folder / "chat_template.json"  # where an older vision-language model keeps it
    if not found and file.is_file():
        found = json.loads(file.read_bytes()).get("chat_template")
    if not isinstance(found, dict):
        return found or None
    usual, for_tools = (found.get(name, "").removesuffix("\n") for name in ("default", "tool_use"))
    if usual and for_tools:
        return f"{{% if tools %}}\n{for_tools}{{% else %}}\n{usual}{{% endif %}}"
    return usual or for_tools or None


def _answer(ask: Callable[[Path], Any], folder: Path) -> Any:
    """Return `ask(folder)`, which must be a JSON value."""
    if "torch" not in sys.modules:
        with suppress(Exception):  # asked again below, where it succeeds or is explained
            files = filter(Path.is_file, sorted([*folder.iterdir(), *folder.glob("*/*.jinja")]))
            code = [storage.code_digest(), version("transformers"), ask.__name__]
            key = storage.digest(code, {file.name: storage.file_version(file) for file in files})
            storage.private_cache("stock")  # a template may hold a system prompt
            return storage.remembered("stock", key, lambda: _pool().submit(ask, folder).result())
    return ask(folder)


@cache
def _pool() -> Any:
    return loky.ProcessPoolExecutor(1, timeout=5, initializer=_hide_torch)


def _hide_torch() -> None:
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # such as that torch is missing
    sys.modules["torch"] = None  # type: ignore[assignment]


def _describe_tokenizer(folder: Path) -> Stock:
    stock = _load_stock(folder)
    return Stock(
        "" if (folder / "tokenizer.json").exists() else stock.backend_tokenizer.to_str(),
        [token.__getstate__() for _, token in sorted(stock.added_tokens_decoder.items())],
        stock.special_tokens_map,
        stock.chat_template,
        stock.model_max_length,
        stock.encode("a")[0],
    )


def _describe_config(folder: Path) -> dict[str, Any]:
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text, sees = config.get_text_config(decoder=True), bool(getattr(config, "vision_config", None))
    kinds = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *(FAMILIES if sees else ())}
    is_encoder = config.is_encoder_decoder or "Masked" in str(config.architectures)
    has_odd_pad = abs(getattr(text, "pad_token_id", None) or 0) >= text.vocab_size
    if is_encoder or has_odd_pad or config.model_type not in kinds:
        return {}
    values = {name: getattr(text, name, None) for name in _OUTLINED}
    return values | {"model_type": config.model_type, "vision_config": sees}


def _load_stock(folder: Path) -> Any:
    """Return transformers' tokenizer for a folder. It always has a `backend_tokenizer`."""
    file = folder / SENTENCEPIECE
    if (folder / "tokenizer.json").exists() or not file.is_file():
        return _load(folder, "AutoTokenizer")
    with file.open("rb") as opened:
        if _TIKTOKEN_LINE.fullmatch(opened.readline(100)):
            extras.require("tiktoken", "tiktoken", f"Reading {file}")
            return _load(folder, "AutoTokenizer")
    return _load_sentencepiece(file)


def _load_sentencepiece(file: Path) -> Any:
    """Return the first of transformers' conversions that gives SentencePiece's own ids.

    A model's tokenizer class assumes its family's settings: Llama's takes any file for BPE with no
    normalizer. The generic class reads the settings from the file.
    """
    import sentencepiece

    try:
        processor = sentencepiece.SentencePieceProcessor(model_file=str(file))
    except (RuntimeError, OSError):
        raise ModelError(
            f"{file} is damaged, or is not a SentencePiece model.",
            "Copy or download it again. In a clone, fetch it with `git lfs pull`.",
        ) from None
    probes = [PROBE, _PROSE]
    for class_name in ("AutoTokenizer", "TokenizersBackend"):
        stock = _load(file.parent, class_name)
        if stock(probes, add_special_tokens=False).input_ids == processor.encode(probes):
            return stock
    raise ModelError(
        f"{file}: transformers splits text differently from SentencePiece, so the model would "
        "get tokens that it was not trained on.",
        "Put the model's tokenizer.json in that folder, or try the newest transformers. To accept "
        "transformers' tokens, write one with `AutoTokenizer.from_pretrained(folder)"
        ".save_pretrained(folder)`.",
    )


def _load(folder: Path, class_name: str) -> Any:
    import transformers  # worker processes import this module, and must not pay for that

    try:
        stock = getattr(transformers, class_name).from_pretrained(folder, trust_remote_code=False)
        # With no files at all, transformers makes a tokenizer that has only special tokens.
        if stock.backend_tokenizer.get_vocab_size() > len(stock.added_tokens_decoder) + 1:
            return stock
        reason = "it has no vocabulary"
    except Exception as error:  # `tokenizers` raises the bare class
        reason = gist(error)
    raise ModelError(
        f"{folder}: the tokenizer cannot be loaded: {reason}.",
        "A model's folder needs its tokenizer_config.json, and its tokenizer.json, "
        "its tokenizer.model, or its vocab.json and merges.txt.",
    )
