"""A model's tokenizer, exactly as its `tokenizer.json` defines it.

transformers rebuilds the splitting rules from the tokenizer's class, and can lose some: 5.27
drops SmolLM2's rule for digits. So it is asked only for the names of the special tokens and for
the chat template, and a Tokenizer can go to another process without it.
"""

import json
import logging
import re
import uuid
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers

from tunesmith import storage
from tunesmith.data.readers.cutting import passages
from tunesmith.data.tokenize.decoding import Detokenizer
from tunesmith.data.tokenize.loading import PROBE as PROBE
from tunesmith.data.tokenize.loading import load_stock
from tunesmith.data.tokenize.words import Words
from tunesmith.errors import ModelError
from tunesmith.ops.sequence import starts_an_image

log = logging.getLogger(__name__)

ESCAPE = "\ufdd0"  # a Unicode noncharacter; it makes the character after it plain text
_AN_IMAGE = "<image>"  # as which its tokens are shown
_TEMPLATE_NAMES = ("default", "tool_use")
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
# Fill-in-the-middle: before the prefix, the suffix and the middle, and what ends that if not eos.
_FILL_MARKS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<|endoftext|>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|endoftext|>"),
    (
        "<\uff5cfim\u2581begin\uff5c>",
        "<\uff5cfim\u2581hole\uff5c>",
        "<\uff5cfim\u2581end\uff5c>",
        "",
    ),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>", "\u2581<EOT>"),
)
_REMEMBERED = 2**18  # characters of chats whose ids are kept


class Tokenizer:
    """Encodes text in which control tokens are real, except those that `escape` has defused."""

    def __init__(self, folder: Path, rows: int, added: Sequence[str] = ()) -> None:
        """`rows` is the size of the model's embedding table, and `added` are tokens to add."""
        stock, self.rows = load_stock(folder), rows
        self.chat_template = _one_template(stock.chat_template or _processors_template(folder))
        self.variables: dict[str, object] = dict(stock.special_tokens_map)  # for the template
        self._model_max_length = stock.model_max_length
        file = folder / "tokenizer.json"
        source = file.read_text("utf-8") if file.exists() else stock.backend_tokenizer.to_str()
        backend = tokenizers.Tokenizer.from_str(source)
        backend.no_padding()
        backend.no_truncation()
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        declared = sorted(stock.added_tokens_decoder.items())
        backend.add_tokens([token for _, token in declared if token.content not in known])
        known |= {token.content for _, token in declared}
        backend.add_tokens(
            [tokenizers.AddedToken(t, normalized=False) for t in added if t not in known]
        )

        self.rowless = {
            t.content for i, t in backend.get_added_tokens_decoder().items() if i >= rows
        }
        self._backend = _without(backend, self.rowless)
        if self.size > rows:
            raise ModelError(
                f"{folder}: the tokenizer has {self.size:,} tokens, and the model embeds {rows:,}.",
                "Put the tokenizer that the model was trained with in its folder.",
            )
        self.named = {
            name: token
            for name, token in self.variables.items()
            if isinstance(token, str) and token not in self.rowless
        }
        if "eos_token" not in self.named:
            raise ModelError(
                f"{folder}: the model has no end token, so it could never learn to stop.",
                "Set `eos_token` in tokenizer_config.json to a token that it has a row for.",
            )
        self.end_id: int = self._backend.token_to_id(self.named["eos_token"])
        self.start_ids = self._find_start_ids(stock)
        self.added: dict[int, tokenizers.AddedToken] = self._backend.get_added_tokens_decoder()
        self.control: dict[str, int] = {}
        self._alias = uuid.uuid4().hex
        self._variants: dict[bool, tuple[tokenizers.Tokenizer, dict[int, int]]] = {}
        self._cuts: re.Pattern[str] | None = None
        self._known: dict[str, list[int]] = {}
        self._known_characters = 0
        self._treat_as_control(id_ for id_, token in self.added.items() if token.special)
        self._treat_as_control(id_ for id_ in self.fill_marks or () if id_ in self.added)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = vars(self) | {"_variants": {}, "_known": {}}
        return {name: value for name, value in state.items() if name != "_words"}

    @cached_property
    def size(self) -> int:
        """The vocabulary size: one more than the highest id."""
        return int(max(self._backend.get_vocab().values())) + 1

    @cached_property
    def fill_marks(self) -> list[int] | None:
        """The fill-in-the-middle ids for prefix, suffix, middle and end, if the model has them."""
        ids = {token.content: id_ for id_, token in self.added.items()}
        for *marks, end in _FILL_MARKS:
            if all(mark in ids for mark in marks):
                return [*(ids[mark] for mark in marks), ids.get(end, self.end_id)]
        return None

    def treat_as_markers(self, ids: Iterable[int]) -> None:
        """Make added tokens control tokens, so that a message which spells one is plain text."""
        markers = set(ids)
        self._treat_as_control(markers)
        spellings = [token.content for token in self.added.values()]
        cuts = [
            re.escape(token.content)
            for token in map(self.added.__getitem__, markers)
            if not (token.lstrip or token.single_word or token.normalized)
            and not any(_can_overlap(other, token.content) for other in spellings)
        ]
        self._cuts = re.compile(f"({'|'.join(cuts)})") if cuts else None

    def treat_as_control(self, token: str) -> None:
        """Make one added token a control token, such as the placeholder of an image."""
        if not (ids := [id_ for id_, added in self.added.items() if added.content == token]):
            raise ModelError(
                f"The tokenizer lacks {token}, which the model's processor writes.",
                "Use the tokenizer that the model was trained with.",
            )
        if token not in self.control:
            self._treat_as_control(ids)

    def escape(self, content: str) -> str:
        """Mark each control token that `content` spells out, so that it encodes as plain text."""
        if not self._needs_escape.search(content):
            return content
        return re.sub(f"(?={self._needs_escape.pattern})", ESCAPE, content)

    def encode(self, text: str, *, continuing: bool = False) -> list[int]:
        """Return the ids, with no BOS or EOS. Text `continuing` other text gets no prefix space."""
        ids = []
        for index, passage in enumerate(passages([text])):
            ids += self._words.encode(passage, continuing or index > 0)
        return ids

    def encode_chat(self, text: str) -> list[int]:
        """Encode a rendered chat, reusing the ids of any turn seen before, such as a tool list.

        A tokenizer splits its input at added tokens first, so what lies between them stands alone.
        """
        if self._cuts is None or ESCAPE in text:
            return self.encode(text)
        if self._known_characters > max(_REMEMBERED, 4 * len(text)):
            self._known, self._known_characters = {}, 0
        first, *rest = self._cuts.split(text)
        ids = []
        for part in (first, *map(str.__add__, rest[::2], rest[1::2])):
            if (known := self._known.get(part)) is None:
                known = self._known[part] = self.encode(part)
                self._known_characters += len(part)
            ids += known
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        if min(ids, default=0) < 0:
            return "".join(self.pieces(ids))
        text: str = self._backend.decode(list(ids), skip_special_tokens=False)
        return text

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each id's text. A character that spans several tokens stands at the last of them."""
        step = Detokenizer(self._backend).step
        return [step(id_) if id_ >= 0 else _AN_IMAGE * starts_an_image(id_) for id_ in ids]

    def detokenizer(self) -> Detokenizer:
        """Return a decoder for tokens that continue other text, and so keep a leading space."""
        return Detokenizer(self._backend, self._backend.encode("a", add_special_tokens=False).ids)

    def to_json(self) -> str:
        """Return the content of a `tokenizer.json` for this tokenizer."""
        return str(self._backend.to_str())

    @property
    def vocabulary(self) -> dict[str, int]:
        """Each token's id."""
        return dict(self._backend.get_vocab())

    def fingerprint(self) -> str:
        """Return a cache key that changes with any detail of the tokenizer."""
        return storage.digest(self._backend.to_str(), self.named, self.start_ids)

    @cached_property
    def identity(self) -> str:
        """A hash of the tokenizer's behaviour, the same whichever library saved or loaded it."""
        vocabulary = sorted(self.vocabulary.items())
        return storage.digest(vocabulary, self.encode(PROBE), self.start_ids, self.end_id)

    def save(self, folder: Path, chat_template: str | None) -> None:
        """Save under the generic class, which transformers 4 and 5 both load unchanged."""
        (folder / "tokenizer.json").write_bytes(self._backend.to_str().encode())
        config: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": self._model_max_length,
            "add_bos_token": bool(self.start_ids),
            **{name: self.named.get(name) for name in _NAMED_TOKENS},
            **self.named,
            **({} if chat_template is None else {"chat_template": chat_template}),  # for Ollama
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
        if chat_template is not None:
            (folder / "chat_template.jinja").write_bytes(chat_template.encode())

    def _treat_as_control(self, ids: Iterable[int]) -> None:
        self.control |= {self.added[id_].content: id_ for id_ in ids}
        spelled = "|".join(map(re.escape, sorted(self.control, key=len, reverse=True))) or "(?!)"
        self._needs_escape = re.compile(f"{ESCAPE}|{spelled}")
        self._escaped_or_control = re.compile(f"{ESCAPE}(.)|({spelled})", re.DOTALL)
        self._variants.clear()

    @cached_property
    def _words(self) -> Words:
        return Words(self._backend, self._encode_all)

    def _encode_all(self, texts: list[str], continuing: bool) -> list[list[int]]:
        continuing = continuing and self._adds_a_space
        if not continuing and ESCAPE not in "".join(texts):
            return _ids(self._backend, texts)
        variant, real_ids = self._variant(continuing)
        unescape = partial(self._escaped_or_control.sub, lambda m: m[1] or self._alias_of(m[2]))
        found = _ids(variant, list(map(unescape, texts)))
        return [[real_ids.get(id_, id_) for id_ in ids] for ids in found]

    @cached_property
    def _adds_a_space(self) -> bool:
        parts = (self._backend.normalizer, self._backend.pre_tokenizer)
        before, after = ([p and json.loads(p.__getstate__()) for p in parts] for _ in range(2))
        for step in after:
            _remove_leading_space(step)
        return before != after

    def _variant(self, continuing: bool) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy that knows control tokens only by unguessable aliases, and their real ids."""
        if continuing not in self._variants:
            spec = json.loads(self._backend.to_str())
            if continuing:
                for part in ("normalizer", "pre_tokenizer"):
                    _remove_leading_space(spec[part])
            for token in spec["added_tokens"]:
                token["special"] = token["content"] in self.control
            variant = tokenizers.Tokenizer.from_str(json.dumps(spec))
            variant.encode_special_tokens = True
            aliases = {self._alias_of(content): id_ for content, id_ in self.control.items()}
            variant.add_tokens(
                [
                    tokenizers.AddedToken(
                        alias, lstrip=real.lstrip, rstrip=real.rstrip, normalized=real.normalized
                    )
                    for alias, real in ((alias, self.added[id_]) for alias, id_ in aliases.items())
                ]
            )
            real_ids = {variant.token_to_id(alias): id_ for alias, id_ in aliases.items()}
            self._variants[continuing] = variant, real_ids
        return self._variants[continuing]

    def _alias_of(self, control: str) -> str:
        return f"<{self._alias}{self.control[control]}>"

    def _find_start_ids(self, stock: Any) -> list[int]:
        """The start token if the model puts one before its text, or nothing."""
        start = self._backend.token_to_id(self.named.get("bos_token", ""))
        firsts = (self._backend.encode("a").ids[0], stock.encode("a")[0])
        return [start] if start in firsts else []


def _ids(backend: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    return [found.ids for found in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _can_overlap(other: str, marker: str) -> bool:
    """Whether the token `other` could take the place where `marker` starts."""
    ends = (other[start:] for start in range(len(other)) if other[start] == marker[0])
    return other != marker and any(
        end.startswith(marker) or (marker.startswith(end) and end != other) for end in ends
    )


def _processors_template(folder: Path) -> Any:
    """The chat template that an older vision-language model keeps for its processor, if any."""
    file = folder / "chat_template.json"
    return json.loads(file.read_bytes()).get("chat_template") if file.is_file() else None


def _one_template(templates: str | dict[str, str] | None) -> str | None:
    """Join named templates into one that chooses by `tools`, as transformers does."""
    if not isinstance(templates, dict):
        return templates or None
    usual, for_tools = (templates.get(name, "").removesuffix("\n") for name in _TEMPLATE_NAMES)
    if usual and for_tools:
        return f"{{% if tools %}}\n{for_tools}{{% else %}}\n{usual}{{% endif %}}"
    return usual or for_tools or None


def _without(backend: tokenizers.Tokenizer, tokens: set[str]) -> tokenizers.Tokenizer:
    if not tokens:
        return backend
    log.info("Left out of the tokenizer, since the model has no row: %s", " ".join(sorted(tokens)))
    spec = json.loads(backend.to_str())
    spec["added_tokens"] = [t for t in spec["added_tokens"] if t["content"] not in tokens]
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _remove_leading_space(step: dict[str, Any] | None) -> None:
    if step is None:
        return
    off = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}
    step.update({key: value for key, value in off.items() if key in step})
    for inner in step.get("normalizers") or step.get("pretokenizers") or ():
        _remove_leading_space(inner)
