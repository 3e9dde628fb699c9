"""Applying a chat template: the token ids of a prompt, of its answer, and of the stop token.

Templates need no generation tags. A prompt is what the template writes for the turns before an
answer, exactly as at inference; the answer is what the template adds to that.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

from tunesmith.data.chat import rendering, templates, verify
from tunesmith.data.chat.calls import CallSyntax
from tunesmith.data.chat.dialect import ANSWER, CALL, QUESTION, REPLY, THOUGHT, TOOLS, ChatDialect
from tunesmith.data.chat.markers import INLINE
from tunesmith.data.chat.parsing import Parser
from tunesmith.data.chat.rendering import RenderError
from tunesmith.data.formats.content import IMAGE, BrokenRowError, Call, Conversation, Json, Message
from tunesmith.data.tokenize.tokenizer import ESCAPE, Tokenizer
from tunesmith.errors import ModelError
from tunesmith.vision.pictures import Picture
from tunesmith.vision.processor import Processor

_TURN_MARKER = re.compile(r"[<\[].+[>\]]")
_INLINE_TAGS = (INLINE.opening.strip(), INLINE.closing.strip())  # which a text may spell
_OPENS_REASONING = re.compile(rf"{_INLINE_TAGS[0]}(\s*)\Z")
_CUT = "\ufdd2"  # a Unicode noncharacter, which marks where an answer that has begun breaks off
# What a template is always given, and what would name another template.
_RESERVED = {
    *("messages", "tools", "documents", "add_generation_prompt", "chat_template"),
    *("bos_token", "eos_token", "strftime_now", "raise_exception", "namespace", "range"),
}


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
        processor: Processor | None = None,  # of a model that reads images
    ) -> None:
        """`declared_stops` are the ids that the model's own configs end generation on."""
        self.tokenizer, self.processor = tokenizer, processor
        self.declared_stops = list(dict.fromkeys([*declared_stops, tokenizer.end_id]))
        self.source = source or templates.choose_template(None, tokenizer)
        self.day = day or date.today()
        self.arguments: Json = {}  # a chat's own `chat_template_kwargs`
        self.writes_date = "strftime_now" in self.source
        # A base model, for which nobody has chosen a template.
        self.is_plain = tokenizer.chat_template is None and self.source == templates.PLAIN

    def on(self, day: date) -> "ChatFormat":
        """Return a copy whose template sees `day` as today's date."""
        return ChatFormat(self.tokenizer, self.declared_stops, self.source, day, self.processor)

    def with_template(self, source: str, max_image_size: int | None = None) -> "ChatFormat":
        """Return a copy with this template, and with any cap on the size of images."""
        processor = self.processor and self.processor.capped(max_image_size)
        return ChatFormat(self.tokenizer, self.declared_stops, source, None, processor)

    def of_chat(self, conversation: Conversation) -> "ChatFormat":
        """Return the format for one chat, whose template gets that chat's arguments."""
        if not conversation.chat_template_kwargs:
            return self
        for name in conversation.chat_template_kwargs:
            if name in _RESERVED or not name.isidentifier():
                problem = f"`chat_template_kwargs` cannot set `{name[:40]}`"
                raise BrokenRowError(problem, "Leave it out.")
        self.template, self.stop_ids  # noqa: B018 (they are the same whatever the arguments)
        chat = copy(self)
        chat.arguments = conversation.rewritten(self.tokenizer.escape).chat_template_kwargs
        for name in ("_dialect", "_image_dialect", "_answer_header", "spaces_answers"):
            vars(chat).pop(name, None)
        return chat

    @cached_property
    def parser(self) -> Parser:
        """The template's inverse, which reads its replies."""
        markers, prompt = self._dialect.markers, self._probe()
        own = markers or INLINE
        turn_start = prompt.partition(own.opening.strip())[0]
        if not own.header:
            turn_start = turn_start.partition(own.closing.strip())[0]

        def written(calls: Sequence[Call]) -> str:
            answer = Message("assistant", "", calls=tuple(calls))
            # A template may show calls in a chat's history, though it cannot train them.
            shown = self._probe(answer).removeprefix(turn_start)
            stop = self.tokenizer.decode([self.call_stop_id])
            text = self._trained_text(answer) or shown.partition(stop)[0]
            before, name, rest = text.partition(calls[0].name)
            return before.rpartition(own.closing.strip())[2] + name + rest

        around = self._trained_text(ANSWER).partition(ANSWER.content)[::2]
        beginning, ending = (one if _TURN_MARKER.fullmatch(one.strip()) else "" for one in around)
        syntax = CallSyntax.find(written)
        return Parser(
            self.tokenizer, markers, syntax, turn_start, "" if markers else beginning, ending
        )

    @cached_property
    def template(self) -> str:
        """The template's source, with the BOS token in front if the model needs one added."""
        try:
            sample = self._run(self.source, self._dialect.turns([QUESTION, ANSWER]), (), False)
            if QUESTION.content not in sample:
                raise RenderError("leaves the question out")
        except RenderError as error:
            problem = f"A plain question and answer cannot be written: {error}."
            raise ModelError(problem, error.remedy) from None
        if rowless := [token for token in self.tokenizer.rowless if token in sample]:
            raise ModelError(
                f"The chat template writes {rowless[0]}, which the model has no embedding for.",
                "Use --chat-template plain, or the tokenizer that the model was trained with.",
            )
        ids, added = self.tokenizer.encode(sample), self.tokenizer.added
        # Some tokenizers do not mark the tokens that open and close a turn as special.
        markers = [i for i in ids if i in added and _TURN_MARKER.fullmatch(added[i].content)]
        markers = [id_ for id_ in markers if added[id_].content not in _INLINE_TAGS]
        self.tokenizer.treat_as_markers(markers)
        start = self.tokenizer.start_ids
        return templates.START + self.source if start and ids[:1] != start else self.source

    @cached_property
    def stop_id(self) -> int:
        """The token that ends an answer."""
        reasoning = self._probe(THOUGHT).partition(str(THOUGHT.reasoning))[2]
        end_reasoning = self._marks(reasoning.partition(ANSWER.content)[0])
        closing = [i for i in self._marks_after(ANSWER.content, ANSWER) if i not in end_reasoning]
        # Some templates close no turn, and stop on the marker that opens the next one.
        going_on = self._marks_after(ANSWER.content, ANSWER, QUESTION)[: len(closing) or 1]
        declared = [id_ for id_ in going_on if id_ in self.declared_stops]
        declared = [id_ for id_ in declared if id_ in closing or not closing]
        return [*declared, *closing, self.tokenizer.end_id][0]

    @cached_property
    def call_stop_id(self) -> int:
        """The token that ends a turn with tool calls. Some templates have a separate one."""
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
        sample = self._render(self.history(Conversation((QUESTION, ANSWER))), is_prompt=False)
        return sorted({*self._marks(sample), self.stop_id})

    @cached_property
    def spaces_answers(self) -> bool:
        """Whether the template leaves the space before an answer for the model to write."""
        return self._probe(ANSWER).startswith(f"{self._probe()} ")

    def history(self, conversation: Conversation) -> History:
        """Return a chat ready to render, with any control token that it spells made plain text."""
        self.template  # noqa: B018 (it decides which tokens are escaped)
        if not all(isinstance(image, Picture) for image in conversation.images):
            raise BrokenRowError("it has an image, and only text can be given here")
        dialect = self._image_dialect if conversation.images else self._dialect
        chat = conversation.rewritten(self.tokenizer.escape)
        return History(chat.messages, dialect.turns(chat.messages), chat.tools)

    def turn_of(self, message: Message) -> Json:
        """A message as the template takes it."""
        return self._dialect.turns([message])[0]

    def prompt_text(self, messages: Sequence[Message], tools: Sequence[Json] = ()) -> str:
        return self._checked_prompt(self.history(Conversation(tuple(messages), tuple(tools))))

    def prompt_ids(self, messages: Sequence[Message], tools: Sequence[Json] = ()) -> list[int]:
        ids = self.tokenizer.encode_chat(self.prompt_text(messages, tools))
        return self._with_image_ids(ids, messages)

    def ids_to_answer(self, conversation: Conversation) -> list[int]:
        """The prompt for a chat's next reply, which continues the last turn if that is an answer.

        Earlier replies may be given as they were written, with the markers of their reasoning.
        """
        chat = self.of_chat(conversation)
        *turns, last = map(self._with_reasoning_apart, conversation.messages)
        if not conversation.is_prefilled:
            return chat.prompt_ids([*turns, last], conversation.tools)
        if last.reasoning is None or last.content:
            last = replace(last, content=last.content + _CUT)
        else:
            last = replace(last, reasoning=last.reasoning + _CUT, content=ANSWER.content)
        history = chat.history(Conversation((*turns, last), conversation.tools))
        text = "".join(chat._prompt_and_answer(history)).rpartition(_CUT)[0]
        return self._with_image_ids(self.tokenizer.encode_chat(text), turns)

    def _with_reasoning_apart(self, turn: Message) -> Message:
        if turn.role != "assistant" or turn.reasoning:
            return turn
        parsed = self.parser.parse(turn.content, tools=())
        if parsed.content == turn.content:
            return turn
        return replace(turn, content=parsed.content, reasoning=parsed.reasoning)

    def _prompt_and_answer(self, chat: History) -> tuple[str, str]:
        answer = chat.messages[-1]
        if answer.calls and not self._dialect.carries_tools:
            raise RenderError("cannot carry tool calls")
        if answer.reasoning and self._dialect.reasoning == "off":
            remedy = "Switch it on with --chat-template thinking, or use --chat-template builtin."
            raise RenderError("has reasoning switched off", remedy)
        prompt, whole = self._checked_prompt(chat[:-1]), self._render(chat, is_prompt=False)
        text = whole[len(prompt) :]
        keeps_reasoning = verify.Rendered(text).has_text(answer.reasoning or "")
        if not (whole.startswith(prompt) and keeps_reasoning):
            text = self._answer_alone(prompt, answer, chat.tools)
        markers = self._dialect.markers or INLINE
        if (
            prompt.rstrip().endswith(markers.opening.strip())
            and markers.closing.strip() not in text
        ):
            text = markers.closing + text  # or the answer would be trained as reasoning
        verify.check_answer(answer, text)
        return prompt, text

    def encode_answer(self, chat: History) -> tuple[list[int], list[int]]:
        """Return the ids of the last message's prompt, and those of the message and its stop."""
        answer, (prompt, text) = chat.messages[-1], self._prompt_and_answer(chat)
        prompt_ids = self.tokenizer.encode_chat(prompt)
        joined = self.tokenizer.encode_chat(prompt + text)
        ids = joined[len(prompt_ids) :]
        # A token may span the join, or the prompt's last may swallow the answer's first spaces.
        last = self.tokenizer.added.get(prompt_ids[-1])
        is_swallowed = last and last.rstrip and answer.content[:1].isspace()
        if is_swallowed or joined[: len(prompt_ids)] != prompt_ids:
            ids = self.tokenizer.encode(text, continuing=True)
        stop = self.call_stop_id if answer.calls else self.stop_id
        if stop in ids:
            ids = ids[: len(ids) - 1 - ids[::-1].index(stop)]
        return self._with_image_ids(prompt_ids, chat.messages), [*ids, stop]

    def loses_reasoning(self, history: History) -> bool:
        """Whether the prompt leaves out the reasoning of a message that is only context."""
        context = [m.reasoning for m in history.messages if m.reasoning and not m.is_answer]
        if not context:
            return False
        return not all(map(verify.Rendered(self._checked_prompt(history)).has_text, context))

    def looks_rendered(self, text: str) -> bool:
        """Whether a document is really a chat that has been through this template."""
        if self.is_plain:
            return False
        signs = {self._answer_header.strip(), self.tokenizer.decode([self.stop_id])}
        return len(signs) > 1 and all(sign in text for sign in signs)

    def _trained_text(self, answer: Message) -> str:
        """What is trained of `answer` to the probe question, or "" if the template refuses it."""
        for tools in (tuple(TOOLS), ()):  # some templates write calls, but no list of tools
            with suppress(BrokenRowError):
                history = self.history(Conversation((QUESTION, answer), tools))
                return self.tokenizer.decode(self.encode_answer(history)[1][:-1])
        return ""

    def _checked_prompt(self, history: History) -> str:
        prompt = self._render(history, is_prompt=True)
        verify.check_prompt(history.messages, history.tools, prompt)
        return prompt

    def _render(self, history: History, is_prompt: bool) -> str:
        """Render a chat, with the text that the processor puts around each image's placeholder."""
        text = self._run(self.template, history.turns, history.tools, is_prompt)
        if not (self.processor and (pictures := _pictures_of(history.messages))):
            return text
        placeholder = self.processor.placeholder
        text, *pieces = re.split(f"(?<!{ESCAPE}){re.escape(placeholder)}", text)
        if len(pieces) != len(pictures):
            raise RenderError("drops an image", "Use the model's own chat template.")
        for layout, piece in zip(map(self.processor.layout, pictures), pieces, strict=True):
            text += layout.before + placeholder + layout.after + piece
        return text

    def _with_image_ids(self, ids: list[int], messages: Sequence[Message]) -> list[int]:
        """Put each picture's own ids in the place of its placeholder."""
        if not (self.processor and (pictures := _pictures_of(messages))):
            return ids
        placeholder = self.tokenizer.control[self.processor.placeholder]
        expansions = map(self.processor.ids, pictures)
        return [own for id_ in ids for own in (next(expansions) if id_ == placeholder else [id_])]

    def _answer_alone(self, prompt: str, answer: Message, tools: Sequence[Json]) -> str:
        """Return an answer's text where the finished chat does not start with its own prompt.

        Such a template may rewrite the history once an answer follows, strip all reasoning, or
        open or close a block of reasoning only in the prompt.
        """
        opener, opened = self._probe(), _OPENS_REASONING.search(prompt[-64:])
        alone = self._after_question([answer], tools)
        opens_alike = bool(opened) == bool(_OPENS_REASONING.search(opener))
        if opens_alike and alone.startswith(opener) and (answer.reasoning or "") in alone:
            return alone.removeprefix(opener)

        body = self._after_question([replace(answer, reasoning=None)], tools)
        header = self._answer_header
        header = header if body.startswith(header) else header.rstrip()
        if not body.startswith(header):
            raise RenderError("writes this answer differently from what its prompt expects")
        body = body.removeprefix(header)
        if opened:
            closing = INLINE.closing if opened[1] else INLINE.closing.strip()
            return (answer.reasoning or "") + closing + body
        if answer.reasoning and self._dialect.reasoning == "inline":
            return INLINE.opening + answer.reasoning + INLINE.closing + body
        return body

    @cached_property
    def _dialect(self) -> ChatDialect:
        return ChatDialect.find(self.source, self._run)

    @cached_property
    def _image_dialect(self) -> ChatDialect:
        """The dialect for a chat with images. A template for text gets the placeholder as text."""
        assert self.processor
        placeholder = self.processor.placeholder
        if placeholder not in self.tokenizer.added_ids:
            raise ModelError(
                f"The tokenizer lacks {placeholder}, which the model's processor writes.",
                "Use the tokenizer that the model was trained with.",
            )
        self.tokenizer.treat_as_control([self.tokenizer.added_ids[placeholder]])
        with suppress(RenderError):
            turn = self.turn_of(Message("user", IMAGE + QUESTION.content, images=("",)))
            if placeholder in self._run(self.template, [turn], (), True):
                return self._dialect
        return replace(self._dialect, image=placeholder)

    @cached_property
    def _answer_header(self) -> str:
        """The text between a question and its answer."""
        return self._probe(ANSWER).partition(ANSWER.content)[0]

    def _marks_after(self, text: str, *messages: Message) -> list[int]:
        return self._marks(self._probe(*messages).partition(text)[2])

    def _marks(self, text: str) -> list[int]:
        """The control and stop tokens in a text."""
        marks = {*self.tokenizer.control.values(), *self.declared_stops}
        return [id_ for id_ in self.tokenizer.encode(text, continuing=True) if id_ in marks]

    def _probe(self, *messages: Message) -> str:
        """The text of probe messages that follow the probe question, or "" if they are refused."""
        with suppress(RenderError):
            return self._after_question(messages, TOOLS if CALL in messages else ())
        return ""

    def _after_question(self, messages: Sequence[Message], tools: Sequence[Json]) -> str:
        chat = [QUESTION, *messages]
        is_prompt = chat[-1].role != "assistant"
        text = self._run(self.template, self._dialect.turns(chat), tools, is_prompt)
        return text.partition(QUESTION.content)[2]

    def _run(
        self,
        source: str,
        turns: list[Json],
        tools: Sequence[Json],
        is_prompt: bool,
        arguments: Json | None = None,
    ) -> str:
        variables = self.arguments | (arguments or {}) | self.tokenizer.variables
        return rendering.render(source, variables, self.day, turns, list(tools) or None, is_prompt)


def _pictures_of(messages: Sequence[Message]) -> list[Picture]:
    return [image for message in messages for image in message.images if isinstance(image, Picture)]
