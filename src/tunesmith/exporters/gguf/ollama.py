"""Ollama's Modelfile.

Ollama needs a Go template. It is derived from what the Jinja template renders for made-up turns.
"""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import CALL, TOOLS
from tunesmith.data.formats.content import BrokenRowError, Call, Message
from tunesmith.data.prompting import Prompting
from tunesmith.exporters.destination import MODELFILE_HEADER
from tunesmith.exporters.metadata import Metadata

log = logging.getLogger(__name__)

_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}  # transformers' defaults
_USUAL_CONTEXT = 4096  # Ollama silently cuts a longer prompt

_SYSTEM, _FIRST, _ANSWER, _SECOND = "System0", "Question1", "Answer2", "Question3"
_TURNS = (Message("user", _FIRST), Message("assistant", _ANSWER), Message("user", _SECOND))
_SYSTEM_TURN = Message("system", _SYSTEM)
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
_EACH_MESSAGE = (
    "{{ range $i, $m := .Messages }}{{ $rest := slice $.Messages $i }}"
    "{{ $last := eq (len $rest) 1 }}%s{{ end }}"
)


def modelfile(file: str, metadata: Metadata) -> str:
    """The Modelfile for a GGUF `file`: its template, stop tokens and sampling parameters."""
    chat, template = metadata.chat, "{{ .Prompt }}"
    if metadata.chats:
        template = _Translator(chat, metadata.prompting).template()
    lines = [f"FROM ./{file}", f'TEMPLATE """{template}"""']
    stops = [chat.tokenizer.decode([id_]) for id_ in metadata.stop_ids]
    quotable = (stop for stop in stops if stop.strip() and stop.isprintable() and '"' not in stop)
    lines += [f'PARAMETER stop "{stop}"' for stop in quotable]
    # By default Ollama samples, and penalises a token for having been in the prompt.
    own = metadata.base.repository.read_json("generation_config.json")
    sampling = {key: own.get(key, usual) for key, usual in _SAMPLING.items()}
    samples = own.get("do_sample") and not metadata.is_greedy
    sampling = (sampling if samples else {"temperature": 0}) | {"repeat_penalty": 1}
    if (longest := metadata.prompting.max_length or 0) > _USUAL_CONTEXT:
        sampling["num_ctx"] = longest
    lines += [f"PARAMETER {key} {x}" for key, x in sampling.items() if type(x) in (int, float)]
    return MODELFILE_HEADER + "\n".join(lines) + "\n"


@dataclass(frozen=True, slots=True)
class _Translator:
    """Builds a Go template that adds the system prompt and tools of `trained` to a bare chat."""

    chat: ChatFormat
    trained: Prompting

    def template(self) -> str:
        start, end = self._around(_TURNS[:1], [_FIRST]) or ("", "")
        before_answer, after_answer = self._around(_TURNS)[1:3] or ("", "")
        around_system = self._around([_SYSTEM_TURN, _TURNS[0]])[:2]
        head, question = _text(start), self._content("user")
        if around_system:
            head = self._system(head, *map(_text, around_system))
        if bare := self._system_moves(around_system):
            head, after_answer = _text(bare[0]), bare[2]
            system = self._system(_text(start.removeprefix(bare[0])), "", _text(around_system[1]))
            question = _if("$last", system) + question
        elif not self._only_grows(around_system, end):
            log.warning(f"{_ONE_QUESTION} llama.cpp has no such limit.")
            refusal = '{{ index "' + _ONE_QUESTION + '" -1 }}'  # fails, and Ollama quotes it
            question = _if("not $last", refusal) + question
        answer = self._content("assistant") + _if("not $last", _text(after_answer))
        if tools := self._tools(before_answer, end):
            head = _if(".Tools", tools[0], head)
            answer = _if(".ToolCalls", tools[1], answer) + tools[2]
        if "</think>" in self.chat.source:
            answer = _REASONING + answer
        question += _if("$last", _text(end), _text(before_answer))
        turn = _if('eq .Role "user"', question + '{{ else if eq .Role "assistant" }}' + answer)
        return head + _EACH_MESSAGE % turn

    def _render(self, turns: Sequence[Message], tools: Any = None) -> str:
        """The prompt for some turns, without the BOS token that Ollama adds. Empty if refused."""
        whole, tokenizer = self.trained.completed(turns, tools), self.chat.tokenizer
        try:
            text = self.chat.of_chat(whole).prompt_text(whole.messages, whole.tools)
        except BrokenRowError:
            return ""
        return text.removeprefix(tokenizer.decode(tokenizer.start_ids))

    def _around(
        self, turns: Sequence[Message], texts: Sequence[str] = (), tools: Any = None
    ) -> list[str]:
        """What the prompt has before, between and after `texts`, which default to the turns' own.

        The list is empty unless all of the texts are there, in order.
        """
        texts = texts or [turn.content for turn in turns]
        pattern = "(.*?)".join(["", *map(re.escape, texts), ""])
        match = re.fullmatch(pattern, self._render(turns, tools), re.DOTALL)
        return list(match.groups()) if match else []

    def _only_grows(self, around_system: list[str], end: str) -> bool:
        """Whether later turns leave the start of a chat as its first prompt had it."""
        start, parts = self._around(_TURNS[:1])[:1], self._around(_TURNS)
        with_system = self._around([_SYSTEM_TURN, *_TURNS])
        keeps_system = not around_system or with_system == [*around_system, *parts[1:]]
        return parts[:1] == start and parts[-1:] == [end] and keeps_system

    def _system_moves(self, around_system: list[str]) -> list[str]:
        """The text around a bare chat's turns, if a system prompt goes before its last question."""
        untrained = _Translator(self.chat, Prompting())
        bare = untrained._around(_TURNS)
        moved = untrained._around([_SYSTEM_TURN, *_TURNS], [_FIRST, _ANSWER, _SYSTEM, _SECOND])
        return bare if moved and moved == [*bare[:3], *around_system[1:], *bare[3:]] else []

    def _content(self, role: str) -> str:
        """Go for the text of a turn, which is trimmed if the Jinja template trims it."""
        turns = [_SYSTEM_TURN, *_TURNS] if role == "system" else _TURNS
        value = "$.System" if role == "system" else ".Content"
        padded = [replace(t, content=f" {t.content}\n") if t.role == role else t for t in turns]
        is_trimmed = self._render(padded) == self._render(turns)
        return _TRIMMED % value if is_trimmed else "{{ " + value + " }}"

    def _system(self, without: str, before: str, after: str) -> str:
        """Go for a request's system prompt between `before` and `after`, or else for `without`."""
        return _if("$.System", before + self._content("system") + after, without)

    def _tools(self, before_answer: str, end: str) -> tuple[str, str, str] | None:
        """Go for the head with tools, a turn's calls and their replies, if all are in JSON."""
        listed = [*map(json.dumps, _TOOLS), _FIRST]
        bare = self._around(_TURNS[:1], listed, _TOOLS)
        with_system = self._around([_SYSTEM_TURN, _TURNS[0]], [_SYSTEM, *listed], _TOOLS)
        turns = [_TURNS[0], replace(CALL, calls=_CALLS), *_REPLIES]
        spoken = [text for call in _CALLS for text in (call.name, json.dumps(call.arguments))]
        calls = self._around(turns, [_FIRST, *spoken, *(r.content for r in _REPLIES)], _TOOLS)
        later = self._around([*turns, *_TURNS[1:]], [_REPLIES[1].content, _ANSWER], _TOOLS)
        is_json = bare and with_system and calls and later
        if not (is_json and bare[-1] == end and calls[1].startswith(before_answer)):
            if bare or _CALLS[0].name in self._render(_TURNS[:1], _TOOLS):
                log.warning(
                    "Ollama will refuse a request with tools, which this chat template writes in a "
                    "way of its own. llama.cpp has no such limit."
                )
            return None

        def tools(before: str, between: str, after: str) -> str:
            return _text(before) + _joined("$tool := .Tools", _TOOL, between) + _text(after)

        head = self._system(tools(*bare[:3]), _text(with_system[0]), tools(*with_system[1:4]))
        _, opening, middle, between, _, to_replies, between_replies, last = calls
        opening = opening.removeprefix(before_answer)
        # Ollama takes the first plain text of the calls as the mark by which a reply's calls begin.
        mark = re.split(r"[^\n -!#-z|~]", opening)[0]
        opening = (mark or _if("false", "{ ")) + _text(opening.removeprefix(mark))
        call = "{{ .Function.Name }}" + _text(middle) + _ARGUMENTS
        turn = opening + _joined("$call := .ToolCalls", call, between) + _text(to_replies)
        to_next_reply = '{{ else if eq (index $rest 1).Role "tool" }}' + _text(between_replies)
        after_reply = _if("$last", _text(last) + to_next_reply, _text(later[1]))
        return head, turn, '{{ else if eq .Role "tool" }}{{ .Content }}' + after_reply


def _if(condition: str, then: str, otherwise: str | None = None) -> str:
    else_ = "" if otherwise is None else "{{ else }}" + otherwise
    return "{{ if " + condition + " }}" + then + else_ + "{{ end }}"


def _joined(items: str, each: str, separator: str) -> str:
    return "{{ range $n, " + items + " }}" + _if("$n", _text(separator)) + each + "{{ end }}"


def _text(text: str) -> str:
    """Text as a Go string literal, so that neither the Modelfile nor the template interprets it."""
    return '{{ "' + "".join(map(_escaped, text)) + '" }}' if text else ""


def _escaped(character: str) -> str:
    # Ollama's parser drops what is not printable, such as a no-break space or a zero-width joiner.
    if character.isprintable() and character not in '"\\':
        return character
    return "\\n" if character == "\n" else f"\\U{ord(character):08x}"
