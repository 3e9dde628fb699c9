"""Ollama's Go template for a chat, from what the Jinja template renders for made-up turns."""

import json
import logging
import re
from dataclasses import replace
from typing import Any

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import CALL, TOOLS
from tunesmith.data.formats.content import BrokenRowError, Call, Message

log = logging.getLogger(__name__)

_SYSTEM, _FIRST, _ANSWER, _SECOND = "System0", "Question1", "Answer2", "Question3"
_TURNS = (Message("user", _FIRST), Message("assistant", _ANSWER), Message("user", _SECOND))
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
# Ollama finds the tags here, and takes what a reply has between them as its reasoning.
_REASONING = "{{ if false }}<think>{{ .Thinking }}</think>{{ end }}"


class _Sample:
    """What the template writes for some turns."""

    def __init__(self, chat: ChatFormat, *turns: Message, tools: Any = ()) -> None:
        bos = chat.tokenizer.decode(chat.tokenizer.start_ids)
        try:
            self.text = chat.prompt_text(turns, tools).removeprefix(bos)  # Ollama adds that itself
        except BrokenRowError:
            self.text = ""

    def around(self, *texts: str) -> list[str]:
        """What stands before, between and after these texts, or nothing unless all are there."""
        match = re.fullmatch("(.*?)".join(["", *map(re.escape, texts), ""]), self.text, re.DOTALL)
        return list(match.groups()) if match else []


def go_template(chat: ChatFormat, system: str | None) -> str:
    """The template. `system` is the prompt for a chat that has none."""
    start, end = _Sample(chat, _TURNS[0]).around(_FIRST) or ("", "")
    whole = _Sample(chat, *_TURNS)
    _, before_answer, after_answer, _ = whole.around(_FIRST, _ANSWER, _SECOND) or [""] * 4
    rest = f"{_FIRST}{before_answer}{_ANSWER}{after_answer}{_SECOND}{end}"
    with_system = _Sample(chat, Message("system", _SYSTEM), _TURNS[0]).around(_SYSTEM, _FIRST)[:2]
    longer = _Sample(chat, Message("system", _SYSTEM), *_TURNS).text
    if whole.text != start + rest or (with_system and longer != _SYSTEM.join(with_system) + rest):
        log.warning(
            "This chat template moves text about as a chat grows, which the Modelfile's does not. "
            "In Ollama, only the prompt of a first question is exactly as in training."
        )
    head = _head(_text(start), list(map(_text, with_system)), system)
    answer, replies = "{{ .Content }}{{ if not $last }}" + _text(after_answer) + "{{ end }}", ""
    if tools := _tools(chat, system, before_answer, end):
        head = "{{ if .Tools }}" + tools[0] + "{{ else }}" + head + "{{ end }}"
        answer, replies = (
            "{{ if .ToolCalls }}" + tools[1] + "{{ else }}" + answer + "{{ end }}",
            tools[2],
        )
    return (
        head
        + "{{ range $i, $m := .Messages }}{{ $rest := slice $.Messages $i }}"
        + "{{ $last := eq (len $rest) 1 }}"
        + '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}'
        + _text(end)
        + "{{ else }}"
        + _text(before_answer)
        + '{{ end }}{{ else if eq .Role "assistant" }}'
        + _REASONING * ("</think>" in chat.source)
        + answer
        + replies
        + "{{ end }}{{ end }}"
    )


def _head(without: str, around_system: list[str], system: str | None) -> str:
    """All that comes before the first question."""
    if not around_system:
        return without
    before, after = around_system
    usual = before + _text(system) + after if system else without
    return (
        "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + usual + "{{ end }}"
    )


def _tools(
    chat: ChatFormat, system: str | None, before_answer: str, end: str
) -> tuple[str, str, str] | None:
    """The head with tools, a turn's calls, and their replies, if the template has them as JSON."""
    listed = [*map(json.dumps, _TOOLS), _FIRST]
    bare = _Sample(chat, _TURNS[0], tools=_TOOLS).around(*listed)
    told = _Sample(chat, Message("system", _SYSTEM), _TURNS[0], tools=_TOOLS).around(
        _SYSTEM, *listed
    )
    turns = [_TURNS[0], replace(CALL, calls=_CALLS), *_REPLIES]
    spoken = [text for call in _CALLS for text in (call.name, json.dumps(call.arguments))]
    spoken += [reply.content for reply in _REPLIES]
    calls = _Sample(chat, *turns, tools=_TOOLS).around(_FIRST, *spoken)
    later = _Sample(chat, *turns, *_TURNS[1:], tools=_TOOLS).around(_REPLIES[1].content, _ANSWER)
    if not (
        bare and told and calls and later and bare[-1] == end and calls[1].startswith(before_answer)
    ):
        if bare or _CALLS[0].name in _Sample(chat, _TURNS[0], tools=_TOOLS).text:
            log.warning(
                "The Modelfile has no tools: this chat template writes them in a way of its own."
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
        _head(tools(*bare[:3]), [_text(told[0]), tools(*told[1:4])], system),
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
