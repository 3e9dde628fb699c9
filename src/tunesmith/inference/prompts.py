"""A caller's prompt, which is text or a list of messages, as a Conversation; and its Reply."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from tunesmith import storage
from tunesmith.config import ReplyOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.images import ImageReader
from tunesmith.data.chat.parsing import Parsed
from tunesmith.data.formats import media, messages
from tunesmith.data.formats.content import BrokenRowError, Conversation, Json
from tunesmith.data.formats.tools import link_replies, read_template_kwargs, read_tools
from tunesmith.data.prompting import Prompting
from tunesmith.data.readers.records import LimitError, as_json
from tunesmith.data.sources.reach import Reach
from tunesmith.errors import DataError

OnText = Callable[[str], object]


class Reply(str):
    """A model's reply, as text. `stopped` says whether the model ended its own turn.

    The text is as the model wrote it. Its parts are `content`, `reasoning` and `tool_calls`.
    """

    stopped: bool
    ids: tuple[int, ...]  # as they were drawn, with the stop token
    probability: float | None  # of a reply that was kept to some labels
    _parsed: Parsed

    def __new__(
        cls,
        text: str,
        stopped: bool = False,
        ids: Sequence[int] = (),
        probability: float | None = None,
        parsed: Parsed | None = None,
    ) -> Self:
        reply = super().__new__(cls, text)
        reply.stopped, reply.ids, reply.probability = stopped, tuple(ids), probability
        reply._parsed = parsed or Parsed(str(text))
        return reply

    @property
    def text(self) -> str:
        return str(self)

    @property
    def content(self) -> str:
        return self._parsed.content

    @property
    def reasoning(self) -> str:
        return self._parsed.reasoning

    @property
    def tool_calls(self) -> list[Json]:
        return [call.as_json() for call in self._parsed.calls]

    @property
    def said(self) -> str:
        """The text without the reasoning."""
        return self._parsed.said

    @property
    def message(self) -> Json:
        """The reply as a turn of a chat."""
        parts = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        turn = {"role": "assistant", "content": self.content}
        return turn | {name: part for name, part in parts.items() if part}


def conversation(
    prompt: object,
    trained: Prompting,
    tools: object = None,
    shown: object = (),
    chat_template_kwargs: object = None,
    reasoning_effort: str | None = None,
) -> Conversation:
    """A question or a list of messages as a chat, completed as the model's were in training.

    `tools` of None stands for those of training, and `shown` are the images for the prompt's
    `<image>` marks, or else for its first question. The template gets `chat_template_kwargs`, with
    `reasoning_effort` as one more.
    """
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        turns = link_replies(messages.read_turns(as_json(given), "prompt"))
        turns = media.placed(turns, media.sources_of(as_json(shown), "images"))
        listed = None if tools is None else read_tools(as_json(tools), "tools")
        arguments = read_template_kwargs(as_json(chat_template_kwargs), reasoning_effort)
        return trained.completed(turns, listed, arguments)
    except (BrokenRowError, LimitError) as error:
        raise DataError(
            f"The prompt cannot be used: {error}.",
            "Give text, or a list of messages that each have `role` and `content`.",
        ) from None


def with_pictures(
    asked: Conversation, chat: ChatFormat, folder: Reach | Path | None, may_fetch: bool = False
) -> Conversation:
    """The chat with its images read. Paths count from `folder`; without one, none is read."""
    if not asked.images:
        return asked
    if not chat.processor:
        raise DataError("The prompt has an image, and this model reads none.", "Leave it out.")
    try:
        return ImageReader(chat.processor, folder, may_fetch).with_pictures(asked)
    except BrokenRowError as error:
        problem = f"The prompt cannot be used: {error}."
        raise DataError(problem, error.remedy or "Name another image.") from None


def are_prompts(items: Sequence[object]) -> bool:
    """Whether a list holds whole prompts, and not the messages of one."""
    return all(isinstance(item, str | list | tuple) for item in items)


def continues_text(chat: ChatFormat, options: ReplyOptions) -> bool:
    """Whether a prompt that is text is continued as it is, without the chat template."""
    return options.raw or (chat.is_plain and not options.system)


def for_row(options: ReplyOptions, number: int) -> ReplyOptions:
    """The options with a seed for row `number`, so that equal prompts get different draws.

    The first row keeps the seed, and so gets the reply that it would get alone.
    """
    if options.seed is None or number == 0:
        return options
    return options.model_copy(update={"seed": int(storage.digest(options.seed, number)[:15], 16)})
