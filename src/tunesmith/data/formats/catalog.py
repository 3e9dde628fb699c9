"""The table of row formats. A row is in the first format whose fields it has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from tunesmith.data.formats import layouts, media, metadata
from tunesmith.data.formats.content import Document, Notes, Task
from tunesmith.data.formats.fields import Fields, fields_of, first_of, flag_of, is_blank, unpacked
from tunesmith.data.formats.layouts import BESIDE_CHAT, BESIDE_PAIR, FILING_LABELS, LABELS, Keys
from tunesmith.data.formats.messages import CHAT_KEYS, PROMPT_KEYS, holds_chat

Check = Callable[[Keys, Fields], bool]


@dataclass(frozen=True)
class RowFormat:
    """One shape of row."""

    keys: Keys  # the fields that such a row has, with any answer last
    layout: Callable[[Keys, Fields, Notes], layouts.Chats | Document]
    optional: Keys = BESIDE_CHAT  # the other fields that the layout reads
    fits: Check | None = None  # a check of the values, where other data has the same keys
    is_pair: bool = False  # of a prompt and an answer; a row with two of these is ambiguous
    task: Task = Task.SFT

    @cached_property
    def name(self) -> str:
        return "/".join(self.keys)

    def matches(self, fields: Fields) -> bool:
        has_keys = all(key in fields for key in self.keys)
        return has_keys and (self.fits is None or self.fits(self.keys, fields))

    def uses(self, key: str, value: object) -> bool:
        """Whether a field that is not blank goes into the row's content."""
        return key in self.keys or (key in self.optional and layouts.enters_prompt(key, value))


def pair(prompt: str, answer: str, fits: Check | None = None, task: Task = Task.SFT) -> RowFormat:
    optional = (*BESIDE_PAIR, *layouts.prompt_parts(prompt))
    return RowFormat((prompt, answer), layouts.pair, optional, fits, is_pair=True, task=task)


def named_pair(*keys: str, fits: Check | None = None) -> RowFormat:
    return RowFormat(keys, layouts.named_pair, BESIDE_PAIR, fits, is_pair=True)


def document(key: str) -> RowFormat:
    return RowFormat((key,), layouts.document, optional=(), task=Task.DOCUMENTS)


def is_chat(keys: Keys, fields: Fields) -> bool:
    value = unpacked(fields[keys[0]])
    are_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    # MT-Bench's `turns` are all questions, and `contents` may be a document's paragraphs.
    take_turns = are_texts and keys[0] in ("dialog", "dialogue", "data") and "text" not in fields
    return take_turns or holds_chat(value)


def is_lone_image(keys: Keys, fields: Fields) -> bool:
    """Whether a row has an image and no question, so that its text is a caption or a label."""
    has_prompt = not is_blank(first_of(fields, *PROMPT_KEYS, *CHAT_KEYS))
    return not has_prompt and bool(media.image_keys(fields))


def awaits_answer(keys: Keys, fields: Fields) -> bool:
    """Whether a chat ends with the user's turn, so that its answer must be in another field."""
    last = fields_of(_listed_object(fields[keys[0]], -1))
    return first_of(last, "role", "from") in ("user", "human")


def _is_transcript(keys: Keys, fields: Fields) -> bool:
    text = fields[keys[0]]
    return isinstance(text, str) and text.startswith("\n\nHuman:") and "\n\nAssistant:" in text


def _is_squad_article(keys: Keys, fields: Fields) -> bool:
    return "qas" in _listed_object(fields["paragraphs"], 0)


def _are_segments(keys: Keys, fields: Fields) -> bool:
    first = _listed_object(fields["segments"], 0)
    return "text" in first and flag_of(first.get("label")) is not None


def _is_class(keys: Keys, fields: Fields) -> bool:
    """Whether a label is the class to predict, rather than token ids or a document's filing."""
    if keys[-1] in FILING_LABELS:
        return {key for key in fields if not metadata.is_id(key)} <= {*keys, "split"}
    return "input_ids" not in fields


def _listed_object(value: object, index: int) -> Mapping[str, object]:
    """The object at that place in a list, or an empty one."""
    items = unpacked(value)
    item = items[index] if isinstance(items, list) and items else None
    return item if isinstance(item, Mapping) else {}


CLASSIFIED = ("text", "sentence", "utterance", "review", "tweet", *PROMPT_KEYS)
TEXT = document("text")
# A chat that lacks its last answer, beside a field that has it. These come before the chat alone.
CONTINUED = [
    pair(key, answer, awaits_answer)
    for key in CHAT_KEYS
    for answer in ("completion", "response", "output")
]
COMMON = [
    RowFormat(("messages",), layouts.chat),
    RowFormat(("conversations",), layouts.chat),
    RowFormat(("conversation",), layouts.chat),
    RowFormat(("instruction", "instances"), layouts.instances, BESIDE_PAIR),
    pair("instruction", "output"),
    pair("instruction", "response"),
    pair("prompt", "completion"),
    pair("prompt", "response"),
    pair("question", "answer"),
    pair("question", "response"),
    pair("query", "response"),
    pair("problem", "solution"),
    pair("input", "output"),
    pair("user", "assistant"),
]
RARE_CHATS = [
    RowFormat((key,), layouts.chat, fits=is_chat)
    for key in ("contents", "dialog", "dialogue", "chat", "turns", "interactions", "data")
]
TRANSCRIPTS = [RowFormat((k,), layouts.chat, fits=_is_transcript) for k in ("text", "transcript")]
_BESIDE_SQUAD = (*BESIDE_CHAT, "is_impossible", "plausible_answers")
# These are tried on a row that has no common format. TEXT comes last of all, since many datasets
# keep a rendered copy under that name beside the real fields.
OTHERS = [
    *RARE_CHATS,
    RowFormat(("paragraphs",), layouts.squad, fits=_is_squad_article),
    RowFormat(("context", "qas"), layouts.squad),
    RowFormat(("context", "question", "answers"), layouts.squad, _BESIDE_SQUAD),
    RowFormat(("segments",), layouts.segments, (), _are_segments, task=Task.DOCUMENTS),
    pair("prompt", "answer"),
    pair("input_text", "output_text"),
    pair("text_input", "output"),
    pair("input", "target"),
    pair("inputs", "targets"),
    pair("human", "assistant"),
    *(pair(text, label, _is_class, Task.CLASSIFICATION) for text in CLASSIFIED for label in LABELS),
    pair("text", "target"),
    *TRANSCRIPTS,
    TEXT,
]
ANSWERS = tuple(dict.fromkeys(format_.keys[1] for format_ in COMMON if format_.is_pair))
# These are tried only for a model that reads images.
CAPTIONS = [
    named_pair(key, fits=is_lone_image)
    for key in ("text", "caption", *ANSWERS, "ground_truth", *LABELS)
]
# The sets of names that make a table's header, or that make an object a row and not a wrapper.
HEADERS = [
    *(format_.keys for format_ in (*COMMON, *OTHERS) if not format_.fits),
    ("contents",),
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
]
