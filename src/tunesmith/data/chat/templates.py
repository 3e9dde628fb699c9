"""Choosing a chat template: the model's own, a built-in one, or one from a file."""

from collections.abc import Callable
from importlib import resources
from pathlib import Path

import jinja2

from tunesmith.data.chat import rendering
from tunesmith.data.readers.files import File
from tunesmith.data.readers.records import DoubtError
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import ConfigError

MAX_CHARACTERS = 2**20

_BODY = resources.files(__package__).joinpath("builtin.jinja").read_text("utf-8").rstrip()
_MARKERS = ("<|im_start|>", "<|im_end|>")

START = "{{ bos_token }}"

# Made of plain text and the end token, all of which any model knows.
PLAIN = "{%- set chatml = false -%}\n" + _BODY
CHATML = "{%- set chatml = true -%}\n" + _BODY


def choose_template(asked: str | None, tokenizer: Tokenizer) -> str:
    """Return the Jinja source for a value of `--chat-template`."""
    if asked is None:
        return tokenizer.chat_template or PLAIN
    return _BY_NAME[asked](tokenizer) if asked in _BY_NAME else _read(asked)


def portable(asked: str | None) -> str | None:
    """Return a value of `--chat-template` that works from any working directory."""
    return asked if asked is None or asked in _BY_NAME else str(Path(asked).expanduser().absolute())


def _own(tokenizer: Tokenizer) -> str:
    if tokenizer.chat_template is None:
        raise ConfigError(
            "The model has no chat template of its own.", "Leave --chat-template out."
        )
    return tokenizer.chat_template


def _builtin(tokenizer: Tokenizer) -> str:
    uses_chatml = all(marker in (tokenizer.chat_template or "") for marker in _MARKERS)
    return CHATML if uses_chatml and _has_markers(tokenizer) else PLAIN


def _chatml(tokenizer: Tokenizer) -> str:
    if not _has_markers(tokenizer):
        raise ConfigError(
            f"The model has no tokens {' and '.join(_MARKERS)}.", "Use --chat-template plain."
        )
    return CHATML


def _thinking(tokenizer: Tokenizer) -> str:
    """Return the model's template with reasoning switched on, for inference as for training."""
    return "{%- set enable_thinking = true %}{% set thinking = true %}" + _own(tokenizer)


_BY_NAME: dict[str, Callable[[Tokenizer], str]] = {
    "own": _own,
    "builtin": _builtin,
    "chatml": _chatml,
    "plain": lambda _: PLAIN,
    "thinking": _thinking,
}


def _has_markers(tokenizer: Tokenizer) -> bool:
    return {token.content for token in tokenizer.added.values()}.issuperset(_MARKERS)


def _read(name: str) -> str:
    remedy = f"Name a file that holds a Jinja chat template, or one of: {', '.join(_BY_NAME)}."
    try:
        with File(str(Path(name).expanduser())).text() as file:
            template = file.read(MAX_CHARACTERS + 1)
        if len(template) > MAX_CHARACTERS:
            problem = f"over {MAX_CHARACTERS:,} characters, so this is not a chat template"
            raise ConfigError(f"{name}: {problem}.", remedy)
        if "messages" not in template:
            raise ConfigError(f"{name}: this is not a chat template.", remedy)
        rendering.compiled(template)
    except DoubtError as error:
        raise ConfigError(error.problem, "Save the template as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"chat_template: {name[:200]}: {error.strerror}.", remedy) from None
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"{name}, line {error.lineno}: {error.message}", remedy) from None
    return template
