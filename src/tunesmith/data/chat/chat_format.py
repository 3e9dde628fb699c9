"""Applying a chat template: the token ids of a prompt, of its answer, and of the stop token.

Templates need no generation tags. A prompt is what the template writes for the turns before an
answer, exactly as in use; the answer is what it adds to that.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial

from tunesmith.data.chat import pictures, rendering, templates, verify
from tunesmith.data.chat.dialect import (
    ANSWER,
    CALL,
    QUESTION,
    REPLY,
    THOUGHT,
    TOOLS,
    Dialect,
    find_dialect,
)
from tunesmith.data.chat.rendering import UncarriedError
from tunesmith.data.formats.content import IMAGE, BrokenRowError, Conversation, Json, Message
from tunesmith.data.tokenize.tokenizer import ESCAPE, Tokenizer
from tunesmith.errors import ModelError
from tunesmith.vision.pictures import Picture
from tunesmith.vision.processor import Processor

_TURN_MARKER = re.compile(r"(?!</?think>)[<\[].+[>\]]")
_OPENS_REASONING = re.compile(r"<think>(\s*)\Z")


@dataclass(frozen=True, slots=True)
class History:
    """Messages that are ready to render. A slice keeps the call ids that the whole chat gave it."""

    messages: tuple[Message, ...]  # escaped
    turns: list[Json]  # the same, in the template's dialect
    tools: tuple[Json, ...] = ()

    def __getitem__(self, span: slice) -> "History":
        return History(self.messages[span], self.turns[span], self.tools)

    def __add__(self, later: "History") -> "History":
        return History(self.messages + later.messages, self.turns + later.turns, self.tools)


class ChatFormat:
    """A tokenizer and a chat template. What the template supports is found by rendering probes."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        declared_stops: Sequence[int] = (),
        source: str | None = None,
        day: date | None = None,
        processor: Processor | None = None,
    ) -> None:
        """`declared_stops` are the ids that the model's own configs end generation on.

        `processor` is that of a model which reads images.
        """
        self.tokenizer, self.processor = tokenizer, processor
        self.declared_stops = list(dict.fromkeys([*declared_stops, tokenizer.end_id]))
        self.source = source or templates.choose_template(None, tokenizer)
        self.day = day or date.today()
        # The model is not yet one for chats, and nobody has chosen a template for it.
        self.is_plain = tokenizer.chat_template is None and self.source == templates.PLAIN

    def on(self, day: date) -> "ChatFormat":
        """Return a copy whose template sees `day` as today's date."""
        return ChatFormat(self.tokenizer, self.declared_stops, self.source, day, self.processor)

    def with_template(self, source: str, max_image_size: int | None = None) -> "ChatFormat":
        """Return a copy with this template, and with any cap on the size of images."""
        processor = self.processor and self.processor.capped(max_image_size)
        return ChatFormat(self.tokenizer, self.declared_stops, source, None, processor)

    @property
    def writes_date(self) -> bool:
        return "strftime_now" in self.source

    @cached_property
    def template(self) -> str:
        """The template's source, with the BOS token in front if the model needs one added."""
        try:
            turns = self._dialect.turns([QUESTION, ANSWER])
            sample = self._run(self.source, turns, None, False)
            if QUESTION.content not in sample:
                raise UncarriedError("leaves the question out")
        except UncarriedError as error:
            problem = f"A plain question and answer cannot be written: {error}."
            raise ModelError(problem, error.remedy) from None
        if rowless := [token for token in self.tokenizer.rowless if token in sample]:
            raise ModelError(
                f"The chat template writes {rowless[0]}, which the model has no embedding for.",
                "Use --chat-template plain, or the tokenizer that the model was trained with.",
            )
        ids, added = self.tokenizer.encode(sample), self.tokenizer.added
        # Some tokenizers do not mark the tokens that open and close a turn as special.
        self.tokenizer.treat_as_markers(
            id_ for id_ in ids if id_ in added and _TURN_MARKER.fullmatch(added[id_].content)
        )
        start = self.tokenizer.start_ids
        return templates.START * bool(start and ids[:1] != start) + self.source

    @cached_property
    def stop_id(self) -> int:
        """The token that ends an answer."""
        thought = self._after(QUESTION, THOUGHT).partition(str(THOUGHT.reasoning))[2]
        within = self._marks(thought.partition(ANSWER.content)[0])  # these end only a part of it
        closing = [id_ for id_ in self._marks_after(ANSWER.content, ANSWER) if id_ not in within]
        going_on = self._marks_after(ANSWER.content, ANSWER, QUESTION)
        # Some templates close no turn, and stop on the marker that opens the next one.
        declared = [id_ for id_ in going_on[: len(closing) or 1] if id_ in self.declared_stops]
        declared = [id_ for id_ in declared if id_ in closing or not closing]
        return [*declared, *closing, self.tokenizer.end_id][0]

    @cached_property
    def call_stop_id(self) -> int:
        """The token that ends a turn with calls. Some templates have one of its own."""
        ending = self._marks_after("Value5", CALL)
        if not self._dialect.carries_tools or self.stop_id in ending:
            return self.stop_id
        replying = self._marks_after("Value5", CALL, REPLY)[: len(ending) + 1]
        declared = [id_ for id_ in ending + replying if id_ in self.declared_stops]
        last = [id_ for id_ in ending[-1:] if "/" not in self.tokenizer.decode([id_])]
        return [*declared, *last, self.stop_id][0]

    @property
    def stop_ids(self) -> list[int]:
        """Every token on which generation should end."""
        return list(dict.fromkeys([self.stop_id, *self.declared_stops, self.call_stop_id]))

    @property
    def marker_ids(self) -> list[int]:
        """The control tokens that every chat has."""
        return sorted({*self._marks(self._render([QUESTION, ANSWER])), self.stop_id})

    def prompt_ids(self, history: Sequence[Message], tools: Sequence[Json] = ()) -> list[int]:
        return self._with_images(
            self.tokenizer.encode_chat(self.prompt_text(history, tools)), history
        )

    def prompt_text(self, history: Sequence[Message], tools: Sequence[Json] = ()) -> str:
        return self._checked_prompt(self.history(Conversation(tuple(history), tuple(tools))))

    def history(self, conversation: Conversation) -> History:
        """Return a chat ready to render, with any control token that it spells made plain text."""
        self.template  # noqa: B018 (it decides which tokens are escaped)
        if (images := conversation.images) and not all(isinstance(i, Picture) for i in images):
            raise BrokenRowError("it has an image, and only text can be given here")
        dialect = self._image_dialect if images else self._dialect
        chat = conversation.rewritten(self.tokenizer.escape)
        return History(chat.messages, dialect.turns(chat.messages), chat.tools)

    def turn_of(self, message: Message) -> Json:
        """A message as the template takes it."""
        return self._dialect.turns([message])[0]

    @cached_property
    def spaces_answers(self) -> bool:
        """Whether the template leaves the space before an answer for the model to write."""
        return self._after(QUESTION, ANSWER).startswith(f"{self._after(QUESTION)} ")

    @cached_property
    def filler(self) -> History:
        """A made-up question and answer, to stand for the earlier part of a long chat."""
        return self.history(Conversation((QUESTION, ANSWER)))

    def looks_rendered(self, text: str) -> bool:
        """Whether a document is really a chat that has been through this template."""
        return len(self._signs) > 1 and all(sign in text for sign in self._signs)

    def loses_reasoning(self, history: History) -> bool:
        """Whether the prompt leaves out the reasoning of a message that is only context."""
        context = [m.reasoning for m in history.messages if m.reasoning and not m.is_answer]
        if not context:
            return False
        return not all(map(verify.Rendered(self._checked_prompt(history)).has_text, context))

    def encode_answer(self, chat: History) -> tuple[list[int], list[int]]:
        """Return the ids of the prompt for the last message, and its own with their stop token."""
        answer, tools = chat.messages[-1], chat.tools
        if answer.calls and not self._dialect.carries_tools:
            raise UncarriedError("cannot carry tool calls")
        if answer.reasoning and self._dialect.reasoning == "off":
            remedy = "Switch it on with --chat-template thinking, or use --chat-template builtin."
            raise UncarriedError("has reasoning switched off", remedy)
        prompt = self._checked_prompt(chat[:-1])
        whole = self._rendered(chat, is_a_prompt=False)
        text = whole[len(prompt) :]
        if not (
            whole.startswith(prompt) and verify.Rendered(text).has_text(answer.reasoning or "")
        ):
            text = self._pieced_together(prompt, answer, tools)
        verify.check_answer(answer, text)

        prompt_ids = self.tokenizer.encode_chat(prompt)
        joined = self.tokenizer.encode_chat(prompt + text)
        ids = joined[len(prompt_ids) :]
        # A token may span the join, or the prompt's last may swallow the answer's first spaces.
        swallowed = answer.content[:1].isspace() and self._takes_spaces(prompt_ids[-1])
        if swallowed or joined[: len(prompt_ids)] != prompt_ids:
            ids = self.tokenizer.encode(text, continuing=True)
        stop = self.call_stop_id if answer.calls else self.stop_id
        if stop in ids:
            ids = ids[: len(ids) - 1 - ids[::-1].index(stop)]
        return self._with_images(prompt_ids, chat.messages), [*ids, stop]

    def _checked_prompt(self, history: History) -> str:
        prompt = self._rendered(history, is_a_prompt=True)
        verify.check_prompt(history.messages, history.tools, prompt)
        return prompt

    def _rendered(self, history: History, is_a_prompt: bool) -> str:
        text = self._run(self.template, history.turns, list(history.tools) or None, is_a_prompt)
        if not (self.processor and (shown := pictures.pictures_of(history.messages))):
            return text
        pieces = re.split(f"(?<!{ESCAPE}){re.escape(self.processor.placeholder)}", text)
        return pictures.with_text_around(pieces, shown, self.processor)

    def _with_images(self, ids: list[int], messages: Sequence[Message]) -> list[int]:
        if not (self.processor and (shown := pictures.pictures_of(messages))):
            return ids
        placeholder = self.tokenizer.control[self.processor.placeholder]
        return pictures.with_image_ids(ids, placeholder, shown, self.processor)

    @cached_property
    def _image_dialect(self) -> Dialect:
        """The dialect for a chat with images. A template for text gets the placeholder as text."""
        assert self.processor
        placeholder, dialect = self.processor.placeholder, self._dialect
        self.tokenizer.treat_as_control(placeholder)
        with suppress(UncarriedError):
            turns = dialect.turns([Message("user", IMAGE + QUESTION.content, images=("",))])
            if placeholder in self._run(self.template, turns, None, True):
                return dialect
        return replace(dialect, image=placeholder)

    def _pieced_together(self, prompt: str, answer: Message, tools: Sequence[Json]) -> str:
        """Return an answer's text where the finished chat does not start with its own prompt.

        Such a template may rewrite the history once an answer follows, strip all reasoning, or
        open or close a block of reasoning only in the prompt.
        """
        opener, opened = self._after(QUESTION), _OPENS_REASONING.search(prompt[-64:])
        alone = self._after(QUESTION, answer, tools=tools, strict=True)
        is_alike = bool(opened) == bool(_OPENS_REASONING.search(opener))
        if is_alike and alone.startswith(opener) and (answer.reasoning or "") in alone:
            return alone[len(opener) :]

        head = self._after(QUESTION, ANSWER).partition(ANSWER.content)[0]
        body = self._after(QUESTION, replace(answer, reasoning=None), tools=tools, strict=True)
        if not body.startswith(head.rstrip()):
            raise UncarriedError("writes this answer otherwise than its prompt expects")
        body = body[len(head if body.startswith(head) else head.rstrip()) :]
        if opened:
            closing = "\n</think>\n\n" if opened[1] else "</think>"
            return (answer.reasoning or "") + closing + body
        if answer.reasoning and self._dialect.reasoning == "inline":
            return f"<think>\n{answer.reasoning}\n</think>\n\n{body}"
        return body

    @cached_property
    def _dialect(self) -> Dialect:
        return find_dialect(partial(self._run, self.source))

    @cached_property
    def _signs(self) -> set[str]:
        if self.is_plain:
            return set()
        header = self._after(QUESTION, ANSWER).partition(ANSWER.content)[0]
        return {header.strip(), self.tokenizer.decode([self.stop_id])}

    def _takes_spaces(self, id_: int) -> bool:
        return id_ in self.tokenizer.added and bool(self.tokenizer.added[id_].rstrip)

    def _marks_after(self, words: str, *messages: Message) -> list[int]:
        tools = TOOLS if messages[0].calls else []
        return self._marks(self._after(QUESTION, *messages, tools=tools).partition(words)[2])

    def _marks(self, text: str) -> list[int]:
        marks = {*self.tokenizer.control.values(), *self.declared_stops}
        return [id_ for id_ in self.tokenizer.encode(text, continuing=True) if id_ in marks]

    def _after(self, *messages: Message, tools: Sequence[Json] = (), strict: bool = False) -> str:
        """Return the text after the first message. Unless `strict`, a template error gives ""."""
        try:
            text = self._render(messages, tools, prompt=messages[-1].role != "assistant")
        except UncarriedError:
            if strict:
                raise
            return ""
        return text.partition(messages[0].content)[2]

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Json] = (), *, prompt: bool = False
    ) -> str:
        return self._run(self.template, self._dialect.turns(messages), list(tools) or None, prompt)

    def _run(self, source: str, turns: list[Json], tools: list[Json] | None, prompt: bool) -> str:
        return rendering.render(source, self.tokenizer.variables, self.day, turns, tools, prompt)
