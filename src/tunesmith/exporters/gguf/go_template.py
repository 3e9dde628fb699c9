"""Ollama's Go template for a chat, from what the Jinja template renders for made-up turns."""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import CALL, TOOLS
from tunesmith.data.formats.content import BrokenRowError, Call, Message
from tunesmith.data.prompting import Prompting

log = logging.getLogger(__name__)

_SYSTEM, _FIRST, _ANSWER, _SECOND = "System0", "Question1", "Answer2", "Question3"
_TURNS = (Message("user", _FIRST), Message("assistant", _ANSWER), Message("user", _SECOND))
_TOLD = Message("system", _SYSTEM)
_ONE_QUESTION = "In Ollama, this model takes one question a chat, as its template rewrites turns."
_TOOLS = [*TOOLS, json.loads(json.dumps(TOOLS[0]).replace("tool3", "tool9"))]
_CALLS = (*CALL.calls, Call("tool9", {"key4": "Value9"}, "call_9"))
_REPLIES = [Message("tool", f"Reply{n}", replies_to=call) for n, call in enumerate(_CALLS)]

# Go writes JSON without the spaces that a Jinja template puts after `:` and `,`.
_COMMA = "{{ if $n }}, {{ end }}"
_LIST = "[{{ range $n, $x := %s }}" + _COMMA + "{{ json $x }}{{ end }}]"
_OBJECT = (
    '{{ "{" }}{{ $n := false }}{{ range $key, $value := %s }}'
    + _COMMA
    + "{{ $n = true }}{{ json $key }}: %s{{ end }}}"
)
_PROPERTY = (
    '{"type": {{ json $value.Type }}{{ with $value.Items }}, "items": {{ json . }}{{ end }}'
    '{{ with $value.Description }}, "description": {{ json . }}{{ end }}'
    '{{ with $value.Enum }}, "enum": ' + _LIST % "." + "{{ end }}}"
)
_TOOL = (
    '{"type": "function", "function": {"name": {{ json .Function.Name }}'
    '{{ with .Function.Description }}, "description": {{ json . }}{{ end }}'
    ', "parameters": {"type": "object", "properties": '
    + _OBJECT % (".Function.Parameters.Properties", _PROPERTY)
    + '{{ with .Function.Parameters.Required }}, "required": '
    + _LIST % "."
    + "{{ end }}}}}"
)
_ARGUMENTS = _OBJECT % (".Function.Arguments", "{{ json $value }}")
# Ollama's templates have no function that trims. `len (slice $c 1)` is the last byte's place.
_TRIMMED = (
    "{{ $c := %s }}{{ range len $c }}{{ if gt (index $c 0) 32 }}{{ break }}{{ end }}"
    "{{ $c = slice $c 1 }}{{ end }}{{ range len $c }}{{ $n := len (slice $c 1) }}"
    "{{ if gt (index $c $n) 32 }}{{ break }}{{ end }}{{ $c = slice $c 0 $n }}{{ end }}{{ $c }}"
)
# Ollama finds the tags here, and takes what a reply has between them as its reasoning.
_REASONING = "{{ if false }}<think>{{ .Thinking }}</think>{{ end }}"


class _Sample:
    """What the template writes for some turns, once they are completed as in training."""

    def __init__(
        self, chat: ChatFormat, trained: Prompting, *turns: Message, tools: Any = None
    ) -> None:
        bos, whole = (
            chat.tokenizer.decode(chat.tokenizer.start_ids),
            trained.completed(turns, tools),
        )
        try:
            # Ollama adds the BOS token itself.
            self.text = chat.prompt_text(whole.messages, whole.tools).removeprefix(bos)
        except BrokenRowError:
            self.text = ""

    def around(self, *texts: str) -> list[str]:
        """What stands before, between and after these texts, or nothing unless all are there."""
        match = re.fullmatch("(.*?)".join(["", *map(re.escape, texts), ""]), self.text, re.DOTALL)
        return list(match.groups()) if match else []


Sampler = Callable[..., _Sample]


def go_template(chat: ChatFormat, trained: Prompting) -> str:
    """The template, which adds the system prompt and tools of `trained` to a chat with none."""
    sample = partial(_Sample, chat, trained)
    start, end = sample(_TURNS[0]).around(_FIRST) or ("", "")
    between = sample(*_TURNS).around(_FIRST, _ANSWER, _SECOND)[1:3]
    before_answer, after_answer = between or ("", "")
    with_system = sample(_TOLD, _TURNS[0]).around(_SYSTEM, _FIRST)[:2]
    head, question = _head(sample, start, with_system), _content(sample, "user")
    if bare := _system_moves(partial(_Sample, chat, Prompting()), with_system):
        head, after_answer = _text(bare[0]), bare[2]
        system = _head(sample, start.removeprefix(bare[0]), ["", with_system[1]])
        question = "{{ if $last }}" + system + "{{ end }}" + question
    elif not _only_grows(sample, with_system, end):
        log.warning(f"{_ONE_QUESTION} llama.cpp has no such limit.")
        refusal = '{{ index "' + _ONE_QUESTION + '" -1 }}'  # fails, and Ollama quotes it
        question = "{{ if not $last }}" + refusal + "{{ end }}" + question
    answer = (
        _content(sample, "assistant") + "{{ if not $last }}" + _text(after_answer) + "{{ end }}"
    )
    replies = ""
    if tools := _tools(sample, before_answer, end):
        head = "{{ if .Tools }}" + tools[0] + "{{ else }}" + head + "{{ end }}"
        answer, replies = (
            "{{ if .ToolCalls }}" + tools[1] + "{{ else }}" + answer + "{{ end }}",
            tools[2],
        )
    return (
        head
        + "{{ range $i, $m := .Messages }}{{ $rest := slice $.Messages $i }}"
        + "{{ $last := eq (len $rest) 1 }}"
        + '{{ if eq .Role "user" }}'
        + question
        + "{{ if $last }}"
        + _text(end)
        + "{{ else }}"
        + _text(before_answer)
        + '{{ end }}{{ else if eq .Role "assistant" }}'
        + _REASONING * ("</think>" in chat.source)
        + answer
        + replies
        + "{{ end }}{{ end }}"
    )


def _only_grows(sample: Sampler, with_system: list[str], end: str) -> bool:
    """Whether later turns leave the start of a chat as its first prompt had it."""
    start = sample(_TURNS[0]).around(_FIRST)[:1]
    marked = sample(*_TURNS).around(_FIRST, _ANSWER, _SECOND)
    told = sample(_TOLD, *_TURNS).around(_SYSTEM, _FIRST, _ANSWER, _SECOND)
    keeps_system = not with_system or told == [*with_system, *marked[1:]]
    return marked[:1] == start and marked[-1:] == [end] and keeps_system


def _system_moves(sample: Sampler, with_system: list[str]) -> list[str]:
    """What stands around a bare chat's turns, if a system prompt goes before its last question."""
    bare = sample(*_TURNS).around(_FIRST, _ANSWER, _SECOND)
    told = sample(_TOLD, *_TURNS).around(_FIRST, _ANSWER, _SYSTEM, _SECOND)
    return bare if told and told == [*bare[:3], *with_system[1:], *bare[3:]] else []


def _content(sample: Sampler, role: str) -> str:
    """The text of a turn of that role, which is trimmed if the template trims it."""
    turns, value = ([_TOLD, *_TURNS], "$.System") if role == "system" else (_TURNS, ".Content")
    padded = (replace(t, content=f" {t.content}\n") if t.role == role else t for t in turns)
    is_trimmed = sample(*padded).text == sample(*turns).text
    return _TRIMMED % value if is_trimmed else "{{ " + value + " }}"


def _head(sample: Sampler, without: str, around_system: list[str]) -> str:
    """All that comes before a question, given the text that it has with no system turn and with."""
    if not around_system:
        return _text(without)
    return _either(sample, _text(without), *map(_text, around_system))


def _either(sample: Sampler, without: str, before: str, after: str) -> str:
    """A request's system prompt between two pieces of template, or if it has none, `without`."""
    told = before + _content(sample, "system") + after
    return "{{ if $.System }}" + told + "{{ else }}" + without + "{{ end }}"


def _tools(sample: Sampler, before_answer: str, end: str) -> tuple[str, str, str] | None:
    """The head with tools, a turn's calls, and their replies, if the template has them as JSON."""
    listed = [*map(json.dumps, _TOOLS), _FIRST]
    bare = sample(_TURNS[0], tools=_TOOLS).around(*listed)
    told = sample(_TOLD, _TURNS[0], tools=_TOOLS).around(_SYSTEM, *listed)
    turns = [_TURNS[0], replace(CALL, calls=_CALLS), *_REPLIES]
    spoken = [text for call in _CALLS for text in (call.name, json.dumps(call.arguments))]
    spoken += [reply.content for reply in _REPLIES]
    calls = sample(*turns, tools=_TOOLS).around(_FIRST, *spoken)
    later = sample(*turns, *_TURNS[1:], tools=_TOOLS).around(_REPLIES[1].content, _ANSWER)
    if not (
        bare and told and calls and later and bare[-1] == end and calls[1].startswith(before_answer)
    ):
        if bare or _CALLS[0].name in sample(_TURNS[0], tools=_TOOLS).text:
            log.warning(
                "Ollama will refuse a request with tools, which this chat template writes in a way "
                "of its own. llama.cpp has no such limit."
            )
        return None

    def tools(before: str, between: str, after: str) -> str:
        each = (
            "{{ range $n, $tool := .Tools }}{{ if $n }}"
            + _text(between)
            + "{{ end }}"
            + _TOOL
            + "{{ end }}"
        )
        return _text(before) + each + _text(after)

    _, opening, middle, between, _, to_replies, between_replies, last = calls
    # Ollama takes the first plain text of the calls as the mark by which a reply's calls begin.
    mark = re.match(r"[\n -!#-z|~]*", opening := opening.removeprefix(before_answer))[0]  # type: ignore[index]
    each_call = (
        "{{ if $n }}"
        + _text(between)
        + "{{ end }}{{ .Function.Name }}"
        + _text(middle)
        + _ARGUMENTS
    )
    return (
        _either(sample, tools(*bare[:3]), _text(told[0]), tools(*told[1:4])),
        (mark or "{{ if false }}{ {{ end }}")
        + _text(opening[len(mark) :])
        + "{{ range $n, $call := .ToolCalls }}"
        + each_call
        + "{{ end }}"
        + _text(to_replies),
        '{{ else if eq .Role "tool" }}{{ .Content }}{{ if $last }}'
        + _text(last)
        + '{{ else if eq (index $rest 1).Role "tool" }}'
        + _text(between_replies)
        + "{{ else }}"
        + _text(later[1])
        + "{{ end }}",
    )


def _text(text: str) -> str:
    """Text as a Go string literal, so that neither the Modelfile nor the template interprets it."""
    return '{{ "' + "".join(map(_escaped, text)) + '" }}' if text else ""


def _escaped(character: str) -> str:
    # Ollama's parser drops what is not printable, such as a no-break space or a zero-width joiner.
    if character.isprintable() and character not in '"\\':
        return character
    return "\\n" if character == "\n" else f"\\U{ord(character):08x}"
