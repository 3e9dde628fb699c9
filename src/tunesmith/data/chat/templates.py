"""A chat template's source: choosing it, and writing a run's defaults into it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from importlib import resources
from pathlib import Path

import jinja2

from tunesmith.data.chat import rendering
from tunesmith.data.chat.dialect import THINKING
from tunesmith.data.formats.content import Json
from tunesmith.data.readers.files import File
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import ConfigError, DataError

MAX_CHARACTERS = 2**20

_BODY = resources.files(__package__).joinpath("builtin.jinja").read_text("utf-8").rstrip()
_NAMES = ("own", "builtin", "chatml", "plain", "thinking")
_MARKERS = ("<|im_start|>", "<|im_end|>")
_DATE_DIRECTIVE = re.compile(r"%-?[aAbBdejmyYHIMSp]")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})

START = "{{ bos_token }}"
PLAIN = "{%- set chatml = false -%}\n" + _BODY  # only text and EOS, which any model knows
CHATML = "{%- set chatml = true -%}\n" + _BODY
_OFF_BY_EFFORT = "reasoning_effort = 'none'"  # as in Mistral's templates


def choose_template(asked: str | None, tokenizer: Tokenizer) -> str:
    """Return the Jinja source for a value of `--chat-template`."""
    own = tokenizer.chat_template
    has_markers = tokenizer.added_ids.keys() >= set(_MARKERS)
    match asked:
        case None:
            return own or PLAIN
        case "plain":
            return PLAIN
        case "builtin":
            return CHATML if has_markers and all(m in (own or "") for m in _MARKERS) else PLAIN
        case "chatml" if has_markers:
            return CHATML
        case "chatml":
            problem = f"The model has no tokens {' and '.join(_MARKERS)}."
            raise ConfigError(problem, "Use --chat-template plain.")
        case "own" | "thinking" if own:
            return _switched_on(own) if asked == "thinking" else own
        case "own" | "thinking":
            problem = "The model has no chat template of its own."
            raise ConfigError(problem, "Leave --chat-template out.")
    return _read(asked)


def _switched_on(template: str) -> str:
    """The template with reasoning on, unless a chat's own arguments say otherwise."""
    effort = {"reasoning_effort": "high"} if _OFF_BY_EFFORT in template else {}
    return _defaults(THINKING | effort) + template


def _defaults(arguments: Json) -> str:
    """Jinja that gives a template these arguments where its caller has not."""
    return "".join(
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}"
        for name, value in arguments.items()
    )


def check_named(asked: str | None) -> None:
    """Raise if `--chat-template` is neither a known name nor a file with a template."""
    if asked is not None and asked not in _NAMES:
        _read(asked)


def portable(asked: str | None) -> str | None:
    """Return a value of `--chat-template` that works from any working directory."""
    return asked if asked is None or asked in _NAMES else str(Path(asked).expanduser().absolute())


def with_defaults(
    template: str,
    system: Json | None,
    tools: Sequence[Json],
    day: date | None,
    arguments: Json | None = None,
) -> str:
    """Make a template add `system`, `tools` and `arguments` where a chat has none; fix its date.

    The result keeps to the part of Jinja that llama.cpp and transformers.js also understand.
    """
    header = _defaults(arguments or {})
    if system:
        header += (
            "{%- if messages and messages[0]['role'] not in ['system', 'developer'] %}"
            f"{{%- set messages = [{_literal(system)}] + messages | list %}}{{%- endif %}}"
        )
    if tools:
        header += (
            "{%- if tools is not defined or tools is none %}"
            f"{{%- set tools = {_literal(tools)} %}}{{%- endif %}}"
        )
    if day:
        directives = sorted(set(_DATE_DIRECTIVE.findall(template)))
        filled = "".join(f'.replace("{one}", "{day.strftime(one)}")' for one in directives)
        header += f"{{%- macro strftime_now(format) %}}{{{{- format{filled} -}}}}{{%- endmacro %}}"
    # After a block's end tag, Jinja would drop a newline that the template begins with.
    return f'{header}{{{{- "" }}}}{template}' if header else template


def _literal(value: object) -> str:
    """A JSON value as a Jinja expression, in which text stays text."""
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, Mapping):
        pairs = (f"{_literal(key)}: {_literal(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, Sequence):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value)


def _read(name: str) -> str:
    remedy = f"Name a UTF-8 file that holds a Jinja chat template, or one of: {', '.join(_NAMES)}."
    try:
        template = File(str(Path(name).expanduser())).whole_text("a template", MAX_CHARACTERS)
        if "messages" not in template:
            raise ConfigError(f"{name}: this is not a chat template.", remedy)
        rendering.compiled(template)
    except DataError as error:
        raise ConfigError(error.problem, remedy) from None
    except OSError as error:
        raise ConfigError(f"chat_template: {name[:200]}: {error.strerror}.", remedy) from None
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"{name}, line {error.lineno}: {error.message}", remedy) from None
    return template
