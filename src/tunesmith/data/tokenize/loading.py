"""Loading a model's tokenizer files with transformers, which converts the older formats."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from tunesmith import extras
from tunesmith.errors import ModelError, gist

log = logging.getLogger(__name__)

SENTENCEPIECE = "tokenizer.model"
PROBE = "def f(x):\n\tif x:\n\n\n        return  12345 + 3.14\n\n1. 你好，世界 🙂\r\n"  # noqa: RUF001

_PROSE = "The \N{LATIN SMALL LIGATURE FI}rst of these sentences is in ordinary English."
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/=]+ \d+\r?\n")  # Llama 3's file has the same name


def load_stock(folder: Path) -> Any:
    """Return transformers' tokenizer for a folder. It always has a `backend_tokenizer`."""
    file = folder / SENTENCEPIECE
    if (folder / "tokenizer.json").exists() or not file.is_file():
        return _load(folder, "AutoTokenizer")
    with file.open("rb") as opened:
        if _TIKTOKEN_LINE.fullmatch(opened.readline(100)):
            extras.require("tiktoken", "tiktoken", f"Reading {file}")
            return _load(folder, "AutoTokenizer")
    return _load_sentencepiece(file)


def load_backend(
    folder: Path, stock: Any, rows: int, added: Sequence[str]
) -> tuple[tokenizers.Tokenizer, set[str]]:
    """Return the `tokenizers` tokenizer, and the added tokens left out for having no embedding."""
    file = folder / "tokenizer.json"
    source = file.read_text("utf-8") if file.exists() else stock.backend_tokenizer.to_str()
    backend = tokenizers.Tokenizer.from_str(source)
    backend.no_padding()
    backend.no_truncation()
    declared = [token for _, token in sorted(stock.added_tokens_decoder.items())]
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


def chat_template(folder: Path, stock: Any) -> str | None:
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
