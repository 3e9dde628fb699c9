"""The dataset formats that are recognised by the names of their fields, in order of precedence."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tunesmith.data.formats import layouts, messages, metadata, tasks
from tunesmith.data.formats.content import Document, Notes, Task
from tunesmith.data.formats.fields import Fields, fields_of, first_of, flag_of, is_blank, unpacked
from tunesmith.data.formats.layouts import BESIDE_CHAT, BESIDE_PAIR


@dataclass(frozen=True)
class RowFormat:
    keys: tuple[str, ...]
    optional: tuple[str, ...]
    build: Callable[[Fields, Notes], layouts.Chats | Document]
    is_pair: bool = False  # of a prompt and an answer; a row with two of these is ambiguous
    task: Task = Task.SFT
    fits: Callable[[Fields], bool] | None = None  # for names that other data uses too

    @cached_property
    def name(self) -> str:
        return "/".join(self.keys)

    def matches(self, fields: Fields) -> bool:
        return all(key in fields for key in self.keys) and (not self.fits or self.fits(fields))

    def uses(self, key: str, value: object) -> bool:
        """Whether a field that is not blank goes into the row's content."""
        return key in self.keys or (key in self.optional and layouts.enters_prompt(key, value))


def chat(key: str) -> RowFormat:
    return RowFormat((key,), BESIDE_CHAT, partial(layouts.chat, key))


def pair(prompt: str, answer: str) -> RowFormat:
    layout = layouts.classification if answer in LABELS else layouts.exchange
    build, optional = partial(layouts.usual, layout, prompt, answer), layouts.prompt_parts(prompt)
    return RowFormat((prompt, answer), (*BESIDE_PAIR, *optional), build, is_pair=True)


def continued(key: str, answer: str) -> RowFormat:
    """A chat that ends with the user's turn, and the field that answers it."""
    return replace(pair(key, answer), fits=partial(_awaits_answer, key))


def whole_chat(key: str) -> RowFormat:
    """A column that the user named as the answer, and that holds its prompt's turns too."""
    return replace(chat(key), is_pair=True, fits=partial(_holds_chat, key))


def caption(key: str) -> RowFormat:
    """The answer to an image that comes with no question, such as its caption or its label."""
    build = partial(layouts.classification if key in LABELS else layouts.exchange, (), key)
    return RowFormat((key,), BESIDE_PAIR, build, is_pair=True, fits=_is_an_image_alone)


def document(key: str) -> RowFormat:
    return RowFormat((key,), (), partial(layouts.document, key), task=Task.DOCUMENTS)


def _holds_chat(key: str, fields: Fields) -> bool:
    value = unpacked(fields[key])
    are_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    # MT-Bench's `turns` are all questions, and `contents` may be a document's paragraphs.
    take_turns = are_texts and key in ("dialog", "dialogue", "data") and "text" not in fields
    return take_turns or messages.holds_chat(value)


def _is_an_image_alone(fields: Fields) -> bool:
    is_asked = any(
        not is_blank(fields.get(k)) for k in (*messages.PROMPT_KEYS, *messages.CHAT_KEYS)
    )
    return not is_asked and any(found.task is Task.IMAGES for found in tasks.media_in(fields))


def _is_transcript(key: str, fields: Fields) -> bool:
    text = fields[key]
    return isinstance(text, str) and text.startswith("\n\nHuman:") and "\n\nAssistant:" in text


def _awaits_answer(key: str, fields: Fields) -> bool:
    """Whether a chat ends with the user's turn, so that its answer must be in another field."""
    turns = unpacked(fields[key])
    last = turns[-1] if isinstance(turns, list) and turns else None
    return isinstance(last, Mapping) and first_of(fields_of(last), "role", "from") in _ASKERS


def _lists(key: str, inner: str, fields: Fields) -> bool:
    """Whether the field `key` lists objects that have the field `inner`."""
    items = unpacked(fields[key])
    first = items[0] if isinstance(items, list) and items else None
    return isinstance(first, Mapping) and inner in first


def _are_segments(fields: Fields) -> bool:
    if not (_lists("segments", "label", fields) and _lists("segments", "text", fields)):
        return False
    return flag_of(unpacked(fields["segments"])[0]["label"]) is not None


def _is_class(label: str, fields: Fields) -> bool:
    """Whether a field holds the class to predict, rather than token ids or a document's filing."""
    if label in FILING_LABELS:
        others = [key for key in fields if key != label and not metadata.is_id(key)]
        return len({*others} - {"split"}) == 1
    return "input_ids" not in fields


_ASKERS = ("user", "human")
FILING_LABELS = ("category", "class")  # a corpus has these too, beside titles, URLs and dates
LABEL_NAMES = ("label_text", "label_name", "text_label")  # these spell out a numbered `label`
LABELS = (
    *(*LABEL_NAMES, "label", "labels", "intent", "sentiment", "emotion"),
    *("class_label", "class_name", "classification", *FILING_LABELS),
)
CLASSIFIED = ("text", "sentence", "utterance", "review", "tweet", *messages.PROMPT_KEYS)

TEXT = document("text")
COMMON = (
    *map(chat, ("messages", "conversations", "conversation")),
    RowFormat(("instruction", "instances"), BESIDE_PAIR, layouts.instances),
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
    TEXT,  # last, since many datasets keep a rendered copy under that name beside the real fields
)
ANSWERS = tuple(dict.fromkeys(format_.keys[1] for format_ in COMMON if format_.is_pair))

# A chat that lacks its last answer, beside a field that has it. These come before the chat alone.
CONTINUED = tuple(
    continued(key, answer)
    for key in messages.CHAT_KEYS
    for answer in ("completion", "response", "output")
)
RARE_CHATS = tuple(
    replace(chat(key), fits=partial(_holds_chat, key))
    for key in ("contents", "dialog", "dialogue", "chat", "turns", "interactions", "data")
)
TRANSCRIPTS = tuple(
    replace(chat(key), fits=partial(_is_transcript, key)) for key in ("text", "transcript")
)
# These are tried on a row that has no common format, or only `text`.
OTHERS = (
    *RARE_CHATS,
    RowFormat(
        ("paragraphs",), BESIDE_CHAT, layouts.squad, fits=partial(_lists, "paragraphs", "qas")
    ),
    RowFormat(("context", "qas"), BESIDE_CHAT, layouts.squad),
    RowFormat(
        ("context", "question", "answers"),
        (*BESIDE_CHAT, "is_impossible", "plausible_answers"),
        layouts.squad,
    ),
    RowFormat(("segments",), (), layouts.segments, task=Task.DOCUMENTS, fits=_are_segments),
    pair("prompt", "answer"),
    pair("input_text", "output_text"),
    pair("text_input", "output"),
    pair("input", "target"),
    pair("inputs", "targets"),
    pair("human", "assistant"),
    *(
        replace(pair(text, label), task=Task.CLASSIFICATION, fits=partial(_is_class, label))
        for text in CLASSIFIED
        for label in LABELS
    ),
    pair("text", "target"),
    *TRANSCRIPTS,
)
CAPTIONS = tuple(map(caption, ("text", "caption", *ANSWERS, "ground_truth", *LABELS)))
CLASSIFICATIONS = {format_.name for format_ in OTHERS if format_.task is Task.CLASSIFICATION}
# The sets of names that make a table's header, or that make an object a row and not a wrapper.
HEADERS = (
    *(format_.keys for format_ in (*COMMON, *OTHERS) if not format_.fits),
    ("contents",),
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
)
