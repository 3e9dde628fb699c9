"""A model's tokenizer, exactly as its `tokenizer.json` defines it.

transformers rebuilds the splitting rules from the tokenizer's class, and can lose some: 5.27
drops SmolLM2's rule for digits. So transformers is asked only for the names of the special tokens
and for the chat template, and a Tokenizer can go to a worker process that has not imported it.
"""

import json
import re
import uuid
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from tunesmith import storage
from tunesmith.data.readers.documents import passages
from tunesmith.data.tokenize import loading
from tunesmith.errors import ModelError
from tunesmith.ops.sequence import starts_an_image

ESCAPE = "\ufdd0"  # a Unicode noncharacter; it makes the character after it plain text

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
# Fill-in-the-middle tokens: before the prefix, the suffix and the middle, and after it if not EOS.
_FILL_MARKS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<|endoftext|>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|endoftext|>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ""),  # noqa: RUF001
    ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),
)
_NO_PREFIX_SPACE = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}
_CACHED_CHARACTERS = 2**18  # of the chat turns whose ids are kept


class Tokenizer:
    """Encodes text in which control tokens are real, except those that `escape` has marked."""

    def __init__(self, folder: Path, rows: int, added: Sequence[str] = ()) -> None:
        """`rows` is the size of the model's embedding table, and `added` are tokens to add."""
        stock = loading.load_stock(folder)
        self._backend, self.rowless = loading.load_backend(folder, stock, rows, added)
        self._model_max_length = stock.max_length
        self.rows = rows
        self.size = int(max(self.vocabulary.values())) + 1
        if self.size > rows:
            raise ModelError(
                f"{folder}: the tokenizer has {self.size:,} tokens, and the model embeds {rows:,}.",
                "Put the tokenizer that the model was trained with in its folder.",
            )
        self.chat_template = loading.chat_template(folder, stock)
        self.variables: dict[str, object] = dict(stock.special_tokens)  # for the template
        self.named = {
            name: token
            for name, token in self.variables.items()
            if isinstance(token, str) and token not in self.rowless
        }
        if "eos_token" not in self.named:
            raise ModelError(
                f"{folder}: the model has no end token, so it could never learn to stop.",
                "Set `eos_token` in tokenizer_config.json to a token that has an embedding.",
            )
        self.end_id: int = self._backend.token_to_id(self.named["eos_token"])
        start = self._backend.token_to_id(self.named.get("bos_token", ""))
        adds_start = start in (self._backend.encode("a").ids[0], stock.first_id)
        self.start_ids: list[int] = [start] if adds_start else []

        self.added: dict[int, tokenizers.AddedToken] = self._backend.get_added_tokens_decoder()
        self.control: dict[str, int] = {}
        self._secret = uuid.uuid4().hex
        self._variants: dict[bool, tuple[tokenizers.Tokenizer, dict[int, int]]] = {}
        self._turn_start: re.Pattern[str] | None = None
        self._turns: dict[str, list[int]] = {}
        self._turn_characters = 0
        marks = self.fill_marks or ()
        self.treat_as_control(i for i, token in self.added.items() if token.special or i in marks)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_variants": {}, "_turns": {}}

    @property
    def vocabulary(self) -> dict[str, int]:
        """Each token's id."""
        return dict(self._backend.get_vocab())

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """Each added token's id."""
        return {token.content: id_ for id_, token in self.added.items()}

    @cached_property
    def fill_marks(self) -> list[int] | None:
        """The fill-in-the-middle ids for prefix, suffix, middle and end, if the model has them."""
        ids = self.added_ids
        for *marks, end in _FILL_MARKS:
            if all(mark in ids for mark in marks):
                return [*(ids[mark] for mark in marks), ids.get(end, self.end_id)]
        return None

    def treat_as_control(self, ids: Iterable[int]) -> None:
        """Make added tokens control tokens, so that a message which spells one stays plain text."""
        self.control |= {self.added[id_].content: id_ for id_ in ids}
        spelled = "|".join(map(re.escape, sorted(self.control, key=len, reverse=True))) or "(?!)"
        self._needs_escape = re.compile(f"{ESCAPE}|{spelled}")
        self._escaped_or_control = re.compile(f"{ESCAPE}(.)|({spelled})", re.DOTALL)
        self._variants.clear()

    def treat_as_markers(self, ids: Sequence[int]) -> None:
        """Name the control tokens that open and close a turn, at which `encode_chat` may split."""
        self.treat_as_control(ids)
        safe = {
            re.escape(token.content)
            for token in (self.added[id_] for id_ in ids)
            if not (token.lstrip or token.single_word or token.normalized)
            and not any(_can_overlap(other, token.content) for other in self.added_ids)
        }
        self._turn_start = re.compile(f"({'|'.join(safe)})") if safe else None

    def escape(self, content: str) -> str:
        """Mark each control token that `content` spells out, so that it encodes as plain text."""
        if not self._needs_escape.search(content):  # much faster than the lookahead
            return content
        return re.sub(f"(?={self._needs_escape.pattern})", ESCAPE, content)

    def encode(self, text: str, *, continuing: bool = False) -> list[int]:
        """Return the ids, with no BOS or EOS. Text `continuing` other text gets no prefix space."""
        ids = []
        for index, passage in enumerate(passages([text])):
            ids += self._encode_passage(passage, continuing or index > 0)
        return ids

    def encode_chat(self, text: str) -> list[int]:
        """Encode a rendered chat, reusing the ids of any turn seen before, such as a tool list.

        A tokenizer splits its input at added tokens first, so each turn can be encoded alone.
        """
        if self._turn_start is None or ESCAPE in text:
            return self.encode(text)
        if self._turn_characters > max(_CACHED_CHARACTERS, 4 * len(text)):
            self._turns, self._turn_characters = {}, 0
        first, *rest = self._turn_start.split(text)
        turns = [marker + body for marker, body in zip(rest[::2], rest[1::2], strict=True)]
        ids = []
        for turn in (first, *turns):
            if (cached := self._turns.get(turn)) is None:
                cached = self._turns[turn] = self.encode(turn)
                self._turn_characters += len(turn)
            ids += cached
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        if min(ids, default=0) < 0:  # an image's ids are negative
            return "".join(self.pieces(ids))
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each id's text. A character that spans several tokens stands at the last of them."""
        step = Detokenizer(self._backend, []).step
        return [step(id_) if id_ >= 0 else "<image>" * starts_an_image(id_) for id_ in ids]

    def detokenizer(self) -> "Detokenizer":
        """Return a decoder for tokens that continue other text, and so keep a leading space."""
        return Detokenizer(self._backend, self.encode("a"))

    def to_json(self) -> str:
        """Return the content of a `tokenizer.json` for this tokenizer."""
        return str(self._backend.to_str())

    @cached_property
    def identity(self) -> str:
        """A hash of the tokenizer's behaviour, the same whichever library saved or loaded it."""
        vocabulary = sorted(self.vocabulary.items())
        return storage.digest(vocabulary, self.encode(loading.PROBE), self.start_ids, self.end_id)

    def fingerprint(self) -> str:
        """Return a cache key that changes with any detail of the tokenizer."""
        return storage.digest(self.to_json(), self.named, self.start_ids)

    def save(self, folder: Path, chat_template: str | None) -> None:
        """Save under the generic class, which transformers 4 and 5 both load unchanged."""
        config: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": self._model_max_length,
            "add_bos_token": bool(self.start_ids),
            **dict.fromkeys(_NAMED_TOKENS),
            **self.named,
        }
        if chat_template is not None:
            config["chat_template"] = chat_template  # Ollama looks for it only here
            (folder / "chat_template.jinja").write_bytes(chat_template.encode())
        (folder / "tokenizer.json").write_bytes(self.to_json().encode())
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")

    def _encode_passage(self, text: str, continuing: bool) -> list[int]:
        continuing = continuing and self._adds_prefix_space
        if not continuing and ESCAPE not in text:
            return _ids(self._backend, text)
        if continuing not in self._variants:
            self._variants[continuing] = self._variant(continuing)
        variant, real_ids = self._variants[continuing]
        text = self._escaped_or_control.sub(lambda m: m[1] or self._alias(m[2]), text)
        return [real_ids.get(id_, id_) for id_ in _ids(variant, text)]

    def _alias(self, control: str) -> str:
        return f"<{self._secret}{self.control[control]}>"

    @cached_property
    def _adds_prefix_space(self) -> bool:
        steps = filter(None, (self._backend.normalizer, self._backend.pre_tokenizer))
        specs = [json.loads(step.__getstate__()) for step in steps]
        return bool(specs != _without_prefix_space(specs))

    def _variant(self, continuing: bool) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy that knows control tokens only by unguessable aliases, and each one's real id."""
        spec = json.loads(self.to_json())
        if continuing:
            for step in ("normalizer", "pre_tokenizer"):
                spec[step] = _without_prefix_space(spec[step])
        for token in spec["added_tokens"]:
            token["special"] = token["content"] in self.control
        variant = tokenizers.Tokenizer.from_str(json.dumps(spec))
        variant.encode_special_tokens = True  # as plain text
        aliases = {self._alias(content): id_ for content, id_ in self.control.items()}
        variant.add_tokens([_respelled(self.added[id_], alias) for alias, id_ in aliases.items()])
        return variant, {variant.token_to_id(alias): id_ for alias, id_ in aliases.items()}


class Detokenizer:
    """Decodes one token at a time: a `DecodeStream` that also takes invalid UTF-8."""

    def __init__(self, backend: tokenizers.Tokenizer, context: list[int]) -> None:
        """`context` is decoded in front and not returned, so that a leading space is kept."""
        self._backend, self._context = backend, context
        self._stream = DecodeStream(context)
        self._pending: list[int] = []

    def step(self, id_: int) -> str:
        """Return the text that this token completes, which may be none."""
        self._pending.append(id_)
        try:
            text: str | None = self._stream.step(self._backend, id_)
        except Exception:  # `tokenizers` raises the bare class on a stray byte
            return self.flush()
        if text is not None:
            self._pending = []
        return text or ""

    def flush(self) -> str:
        """Return the bytes that never made a character, as U+FFFD, and start afresh."""
        before, text = self._backend.decode_batch(
            [self._context, self._context + self._pending], skip_special_tokens=False
        )
        self._stream, self._pending = DecodeStream(self._context), []
        return str(text[len(before) :])


def _ids(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    # Only the batch call can leave out the offsets, which nothing here needs.
    (encoding,) = backend.encode_batch_fast([text], add_special_tokens=False)
    return list(encoding.ids)


def _respelled(token: tokenizers.AddedToken, content: str) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
    )


def _can_overlap(other: str, marker: str) -> bool:
    """Whether the added token `other` could cover the place where `marker` starts."""
    ends = (other[start:] for start in range(len(other)) if other[start] == marker[0])
    return other != marker and any(
        end.startswith(marker) or (marker.startswith(end) and end != other) for end in ends
    )


def _without_prefix_space(spec: Any) -> Any:
    """A copy of a normalizer's or pre-tokenizer's JSON that puts no space before the text."""
    if isinstance(spec, dict):
        return {key: _NO_PREFIX_SPACE.get(key, _without_prefix_space(spec[key])) for key in spec}
    return list(map(_without_prefix_space, spec)) if isinstance(spec, list) else spec
