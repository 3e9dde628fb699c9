"""A tokenizer in llama.cpp's terms.

llama.cpp has its own pre-tokenizers, which a file picks by name. The name is found from the
tokenizer's splitting rules, so a tokenizer that is new or was saved again is recognised too.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from tunesmith.data.chat.dialect import QUESTION
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import ExportError
from tunesmith.exporters.gguf.families import CONVERTER
from tunesmith.exporters.metadata import Metadata

_SPACE = "\u2581"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_words(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_WITH_MARKS = (
    rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)

# The steps of splitting, and whether a word that is a token skips the merges.
SPLITTERS = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_by_words(r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_by_words(r"\p{N}{1,3}"),), False): "smaug-bpe",
    ((_by_words(r"\p{N}"),), False): "qwen2",
    ((_by_case("", r"\p{N}"),), True): "tekken",
    ((_by_case(f"{_ENDINGS}?", r"\p{N}{1,3}"),), False): "gpt-4o",
    ((_by_case(f"{_ENDINGS}?", r"\p{N}{1,3}"),), True): "gpt-4o",
    ((_WITH_MARKS,), False): "qwen35",
}


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """A tokenizer as GGUF records it, and the ways in which llama.cpp will differ from it."""

    values: dict[str, Any]  # by their keys under `tokenizer.ggml`
    strips_after_marks: bool  # the tokenizer drops white space after a control token, as Phi-3's
    lacks_first_space: bool = False  # in text that does not start with a control token


def vocabulary_of(metadata: Metadata) -> Vocabulary:
    """Translate a BPE tokenizer, or raise if llama.cpp would split text differently."""
    tokenizer = metadata.chat.tokenizer
    spec = json.loads(tokenizer.to_json())
    model, steps = spec["model"], [*_steps(spec["normalizer"]), *_steps(spec["pre_tokenizer"])]
    if model["type"] != "BPE":
        raise ExportError(f"GGUF is not written for a {model['type']} tokenizer.", CONVERTER)
    merges = model["merges"]
    is_of_bytes = any(step["type"] == "ByteLevel" for step in steps)
    tokens, types = _tokens(model["vocab"], tokenizer, is_of_bytes)
    values: dict[str, Any] = {"tokens": tokens, "token_type": types, **_special_ids(metadata)}
    stop = tokenizer.added.get(metadata.stop_ids[0])
    strips = bool(stop and stop.rstrip and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= {*tokens})
    if is_of_bytes:
        name = SPLITTERS.get((tuple(_splitting(steps)), bool(model.get("ignore_merges"))))
        if name is None:
            raise ExportError("This tokenizer splits text in a way that is not known.", CONVERTER)
        joined = [" ".join(pair) for pair in merges] or [" ".join(tokens[-2:])]  # at least one
        return Vocabulary(values | {"model": "gpt2", "pre": name, "merges": joined}, strips)

    if sum(kind == TokenType.BYTE for kind in types) < 256:
        raise ExportError("This tokenizer has no token for some bytes.", CONVERTER)
    # llama.cpp joins the pair whose result scores highest, and BPE the one that is listed first.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    schemes = {step.get("prepend_scheme") or step["type"] for step in steps}
    # llama.cpp adds a space after every control token, or nowhere. Chats' prompts matter most.
    lacks = "first" in schemes and metadata.chats
    lacks = lacks and metadata.chat.prompt_ids([QUESTION])[0] in tokenizer.added
    adds_a_space = bool(schemes & {"Prepend", "always", "first"}) and not lacks
    values |= {"model": "llama", "pre": "default", "scores": scores}
    return Vocabulary(values | {"add_space_prefix": adds_a_space}, strips, lacks)


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or ():
            yield from _steps(inner)
    elif step:
        yield step


def _splitting(steps: list[dict[str, Any]]) -> Iterator[str]:
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            yield from ["gpt-2"] * step.get("use_regex", True)
        elif step["type"] == "Digits" and step["individual_digits"]:
            yield "digits"
        elif step["type"] == "Split" and "Regex" in step["pattern"]:
            yield step["pattern"]["Regex"]
        elif step["type"] != "NFC":  # llama.cpp skips NFC, which most text is in already
            yield step["type"]


def _tokens(
    vocabulary: dict[str, int], tokenizer: Tokenizer, is_of_bytes: bool
) -> tuple[list[str], list[int]]:
    """The tokens and their types, padded to the size of the embeddings as llama.cpp requires."""
    tokens = [f"[PAD{id_}]" for id_ in range(tokenizer.rows)]
    types = [TokenType.UNUSED] * tokenizer.rows
    for token, id_ in vocabulary.items():
        is_a_byte = not is_of_bytes and _BYTE.fullmatch(token)
        tokens[id_], types[id_] = token, TokenType.BYTE if is_a_byte else TokenType.NORMAL
    for id_, added in tokenizer.added.items():
        tokens[id_] = added.content
        if added.content in tokenizer.control:
            types[id_] = TokenType.CONTROL
        elif is_of_bytes or _SPACE not in added.content:  # Gemma's runs of spaces come by merging
            types[id_] = TokenType.USER_DEFINED
    return tokens, list(map(int, types))


def _special_ids(metadata: Metadata) -> dict[str, int]:
    tokenizer, stops = metadata.chat.tokenizer, metadata.stop_ids
    if metadata.chats and "eos_token" in metadata.chat.template:  # which must not change
        stops = list(dict.fromkeys([tokenizer.end_id, *stops]))
    values: dict[str, int] = dict(zip(("eos", "eot", "eom"), stops, strict=False))
    for key, name in {"bos": "bos", "unknown": "unk", "padding": "pad"}.items():
        if (id_ := tokenizer.control.get(tokenizer.named.get(f"{name}_token", ""))) is not None:
            values[key] = id_
    values.setdefault("bos", tokenizer.end_id)  # or llama.cpp would assume an id
    values = {f"{key}_token_id": id_ for key, id_ in values.items()}
    return values | {"add_bos_token": bool(tokenizer.start_ids), "add_eos_token": False}
