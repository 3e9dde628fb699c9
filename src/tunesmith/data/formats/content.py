"""The content of a row: a Conversation or a Document, or the reason why it is skipped."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from tunesmith.vision.pictures import Picture

IMAGE = "\ufdd1"  # a Unicode noncharacter, which marks an image's place in a message

Json = dict[str, Any]


class Task(StrEnum):
    """What a row is meant to teach. Token stores keep these names."""

    SFT = "sft"
    CLASSIFICATION = "classification"
    DOCUMENTS = "documents"
    PREFERENCE = "preference"
    LABELLED = "labelled"
    PROMPTS = "prompts"
    IMAGES = "images"
    AUDIO = "audio"
    VIDEO = "video"


@dataclass(frozen=True, slots=True)
class Call:
    """A call of a tool."""

    name: str
    arguments: Json
    id: str | None = None

    def as_json(self) -> Json:
        """The call as transformers and TRL have it."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True, slots=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    is_answer: bool = False  # an assistant turn to learn, rather than one that is context
    reasoning: str | None = None
    calls: tuple[Call, ...] = ()
    replies_to: Call | None = None  # for the role `tool`
    # One for each IMAGE in `content`: its path or URL, and once it has been read, the picture.
    images: tuple[str | Picture, ...] = ()


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Json, ...] = ()  # each as {"type": "function", "function": {"name": ...}}
    chat_template_kwargs: Json = field(default_factory=dict)  # such as `enable_thinking`
    may_be_prefilled: bool = True  # if not, a last answer is whole, and another turn follows it

    @property
    def is_prefilled(self) -> bool:
        """Whether, as a prompt, it ends with the start of the reply."""
        last = self.messages[-1]
        return self.may_be_prefilled and last.role == "assistant" and not last.calls

    @property
    def images(self) -> list[str | Picture]:
        """The images of all its messages, in order."""
        return [image for message in self.messages for image in message.images]

    def rewritten(self, rewrite: Callable[[str], str]) -> "Conversation":
        """A copy with `rewrite` applied to every text that its author supplied."""
        parts = [self.messages, self.tools, self.chat_template_kwargs, self.may_be_prefilled]
        return Conversation(*_rewritten(parts, rewrite))


@dataclass(frozen=True, slots=True)
class Document:
    text: str
    # For text that is trained only in part: each piece of it, and whether that piece is trained.
    segments: tuple[tuple[str, bool], ...] = ()


@dataclass(frozen=True, slots=True)
class Code:
    path: str  # within its tree
    text: str


@dataclass(frozen=True, slots=True)
class Judged:
    """Answers that someone has judged: both of a preference pair, or one that is good or bad."""

    chosen: Conversation | None
    rejected: Conversation | None


@dataclass(frozen=True, slots=True)
class Prompt:
    """A chat that awaits its answer, with what a reward function may ask for."""

    chat: Conversation
    answer: str | None  # the right one, if the row has it
    columns: Json  # the row as its author wrote it
    is_text: bool  # the prompt was a string, and not a list of messages
    calls: tuple[Call, ...] = ()  # those that the right answer makes


Content = Conversation | Document


@dataclass(slots=True)
class Notes:
    """How a row that is trained was read, and what the user should be told about it."""

    unused: dict[str, bool] = field(default_factory=dict)  # field: whether it could carry meaning
    flaws: dict[str, str] = field(default_factory=dict)  # key of `tally.FLAWS`: a detail
    prompt_fields: list[str] = field(default_factory=list)  # the fields that went into its prompt
    chat: Conversation | None = None  # as it was rendered, unless the row is an anchor
    length: int = 0  # the tokens that its longest chat needs
    is_labelled: bool = False  # as a good answer


class SkippedRowError(Exception):
    """A row gives nothing to train on. `task` is set if the row is meant for another one."""

    def __init__(self, reason: str, remedy: str = "", task: Task | None = None) -> None:
        super().__init__(reason)
        self.remedy = remedy
        self.task = task


class IncompleteRowError(SkippedRowError):
    """A row holds a part of an example, such as a question without its answer."""


class BrokenRowError(SkippedRowError):
    """A row is not what its author meant to write, or holds what the template cannot render."""


class MisreadRowError(BrokenRowError):
    """A row is in a known format, but has a field that could give it another meaning."""


class UnknownFormatError(BrokenRowError):
    """Nothing says which of a row's fields to train on."""


def _rewritten(value: Any, rewrite: Callable[[str], str]) -> Any:
    match value:
        case str():
            return rewrite(value)
        case Message():
            text, thought = rewrite(value.content), value.reasoning and rewrite(value.reasoning)
            calls = value.calls and _rewritten(value.calls, rewrite)
            call = value.replies_to and _rewritten(value.replies_to, rewrite)
            return Message(value.role, text, value.is_answer, thought, calls, call, value.images)
        case Call():
            return Call(*_rewritten([value.name, value.arguments, value.id], rewrite))
        case dict():
            return {rewrite(key): _rewritten(item, rewrite) for key, item in value.items()}
        case list() | tuple():
            return type(value)(_rewritten(item, rewrite) for item in value)
    return value
