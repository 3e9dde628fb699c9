"""Running a chat template as transformers does, but with a fixed date and without its imports.

Each process that tokenises would pay seconds and hundreds of megabytes for those. Tests compare
the two on every stock template.
"""

import json
from collections.abc import Mapping
from datetime import date
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser

from tunesmith.data.chat.limits import BUDGET, Budget, LimitedSandbox, RunawayError
from tunesmith.data.formats.content import BrokenRowError, Json
from tunesmith.errors import ModelError, gist

REMEDY = "Use --chat-template builtin, which carries it, or name another with --chat-template FILE."

_LONG_CHAT = 100  # messages. A template that runs away on fewer would do so on every row.


class UncarriedError(BrokenRowError):
    """A valid row that the chat template cannot render in full."""

    def __init__(self, problem: str, remedy: str = REMEDY) -> None:
        super().__init__(f"the chat template {problem}", remedy)


def render(
    template: str,
    variables: Mapping[str, object],
    day: date,
    messages: list[Json],
    tools: list[Json] | None,
    prompt: bool,
) -> str:
    """Render a chat. `prompt` is transformers' `add_generation_prompt`."""
    try:
        return compiled(template).render(
            {**variables, BUDGET: Budget(messages, tools)},
            messages=messages,
            tools=tools,
            documents=None,
            add_generation_prompt=prompt,
            strftime_now=day.strftime,
        )
    except RunawayError as error:
        remedy = "Use --chat-template builtin, or name another with --chat-template FILE."
        if len(messages) > _LONG_CHAT:
            raise UncarriedError(f"{error} on it", f"Split the chat. {remedy}") from None
        raise ModelError(f"The chat template {error} on a short chat.", remedy) from None
    except Exception as error:  # a template is a program, and may fail in any way
        raise UncarriedError(f"refuses it: {gist(error)}") from None


@lru_cache(maxsize=8)
def compiled(template: str) -> jinja2.Template:
    """Compile a template with the filters, globals and whitespace rules of transformers."""
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTags, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    program = environment.limited(template)
    program.globals = dict(program.globals)  # a ChainMap, which is slow to copy for each call
    return program


class _Sandbox(LimitedSandbox):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja would first try `message.role` as an attribute, and fail, at a third of the time.
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        return super().getattr(obj, attribute)


class _GenerationTags(ext.Extension):
    """Accepts and ignores `{% generation %}` tags: the loss mask is found without them."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, *args: Any, **options: Any) -> str:
    options |= zip(("indent", "separators", "sort_keys"), args, strict=False)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
