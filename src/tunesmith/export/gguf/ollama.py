"""Ollama's Modelfile. Its Go template is derived from what the Jinja chat template renders."""

import logging
from dataclasses import dataclass

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import BrokenRowError, Message
from tunesmith.export.metadata import Metadata

log = logging.getLogger(__name__)

HEADER = "# Written by tunesmith. Use it with: ollama create NAME -f THIS_FILE\n"

_SYSTEM, _FIRST, _ANSWER, _SECOND = "System0", "Question1", "Answer2", "Question3"
_TURNS = (Message("user", _FIRST), Message("assistant", _ANSWER), Message("user", _SECOND))
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}  # as transformers has them


@dataclass(frozen=True, slots=True)
class _Frames:
    """What a template writes around the turns' own text."""

    start: str
    around_system: tuple[str, str] | None
    before_answer: str
    after_answer: str
    end: str


def modelfile(file: str, metadata: Metadata, system: str | None) -> str:
    """The Modelfile for a GGUF `file`: its template, stop tokens and sampling parameters."""
    chat = metadata.chat
    template = _template(_frames(chat), system) if metadata.chats else "{{ .Prompt }}"
    lines = [f"FROM ./{file}", f'TEMPLATE """{template}"""']
    stops = [chat.tokenizer.decode([id_]) for id_ in metadata.stop_ids]
    quotable = (stop for stop in stops if stop.strip() and stop.isprintable() and '"' not in stop)
    lines += [f'PARAMETER stop "{stop}"' for stop in quotable]
    # Ollama's own defaults sample, and punish a token for having been in the prompt.
    own = metadata.base.repository.read_json("generation_config.json")
    sampling = {key: own.get(key, usual) for key, usual in _SAMPLING.items()}
    sampling = (sampling if own.get("do_sample") else {"temperature": 0}) | {"repeat_penalty": 1}
    lines += [
        f"PARAMETER {key} {value}" for key, value in sampling.items() if type(value) in (int, float)
    ]
    return HEADER + "\n".join(lines) + "\n"


def _frames(chat: ChatFormat) -> _Frames:
    bos = chat.tokenizer.decode(chat.tokenizer.start_ids)

    def written(*turns: Message) -> str:
        try:
            return chat.prompt_text(turns).removeprefix(bos)  # Ollama adds that itself
        except BrokenRowError:
            return ""

    start, _, end = written(_TURNS[0]).partition(_FIRST)
    between = written(*_TURNS).partition(_FIRST)[2].partition(_SECOND)[0]
    before_answer, _, after_answer = between.partition(_ANSWER)
    before, found, after = written(Message("system", _SYSTEM), _TURNS[0]).partition(_SYSTEM)
    around = (before, after.partition(_FIRST)[0]) if found else None
    rest = f"{_FIRST}{between}{_SECOND}{end}"
    is_exact = written(*_TURNS) == start + rest and (
        not around or written(Message("system", _SYSTEM), *_TURNS) == _SYSTEM.join(around) + rest
    )
    if not is_exact:
        log.warning(
            "This chat template moves text about as a chat grows, which the Modelfile's does not. "
            "In Ollama, only the prompt of a first question is exactly as in training."
        )
    return _Frames(start, around, before_answer, after_answer, end)


def _template(frames: _Frames, system: str | None) -> str:
    start = _text(frames.start)
    if frames.around_system:
        before, after = frames.around_system
        start = _text(before + system + after) if system else start
        given = _text(before) + "{{ .System }}" + _text(after)
        start = "{{ if .System }}" + given + "{{ else }}" + start + "{{ end }}"
    return (
        start
        + "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        + '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}'
        + _text(frames.end)
        + "{{ else }}"
        + _text(frames.before_answer)
        + '{{ end }}{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}'
        + _text(frames.after_answer)
        + "{{ end }}{{ end }}{{ end }}"
    )


def _text(text: str) -> str:
    """Text as a Go string literal, so that neither the Modelfile nor the template interprets it."""
    return '{{ "' + "".join(map(_escaped, text)) + '" }}' if text else ""


def _escaped(character: str) -> str:
    # Ollama's parser drops what is not printable, such as a no-break space or a zero-width joiner.
    if character.isprintable() and character not in '"\\':
        return character
    return "\\n" if character == "\n" else f"\\U{ord(character):08x}"
