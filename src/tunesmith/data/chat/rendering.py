"""Running a chat template as transformers does, but with a fixed date and within limits.

Importing transformers would cost each tokenising process seconds and hundreds of megabytes, so
this module has a sandbox of its own. Tests compare the two on every stock template.

A template is a program that comes with a model. Jinja's sandbox keeps it away from Python, but
not from nested loops or from a string that doubles, so each such step is charged to a budget.
"""

import json
import time
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, runtime, sandbox

from tunesmith.data.formats.content import BrokenRowError, Json
from tunesmith.errors import ModelError, gist

SECONDS, SECONDS_PER_MESSAGE = 2.0, 0.0002  # of CPU time, which a busy machine does not use up
CHARACTERS, CHARACTERS_PER_INPUT = 2**20, 16

_REMEDY = "Use --chat-template builtin, or name another template with --chat-template FILE."
_BUDGET = "budget of this render"  # a key of the context that no template can spell
_STEPS_BETWEEN_CHECKS = 2**10  # an ordinary render never reads the clock
_LONG_CHAT = 100  # messages. A template that exceeds its budget on fewer would on every row.


class RenderError(BrokenRowError):
    """A valid row that the chat template cannot render in full."""

    def __init__(self, problem: str, remedy: str = _REMEDY) -> None:
        super().__init__(f"the chat template {problem}", remedy)


def render(
    template: str,
    variables: Mapping[str, object],
    day: date,
    messages: list[Json],
    tools: list[Json] | None,
    is_prompt: bool,
) -> str:
    """Render a chat. `is_prompt` is transformers' `add_generation_prompt`."""
    try:
        return compiled(template).render(
            {**variables, _BUDGET: _Budget(messages, tools)},
            messages=messages,
            tools=tools,
            documents=None,
            add_generation_prompt=is_prompt,
            strftime_now=day.strftime,
        )
    except _OverBudgetError as error:
        if len(messages) > _LONG_CHAT:
            raise RenderError(f"{error} on it", f"Split the chat. {_REMEDY}") from None
        raise ModelError(f"The chat template {error} on a short chat.", _REMEDY) from None
    except Exception as error:  # a template may fail in any way
        raise RenderError(f"refuses it: {gist(error)}") from None


@lru_cache(maxsize=8)
def compiled(template: str) -> jinja2.Template:
    """Compile a template as transformers does, with its loops, values and output charged."""
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTags, ext.loopcontrols]
    )
    environment.filters |= {"tojson": _to_json, "_charge": _charge}
    environment.globals["raise_exception"] = _raise
    tree = environment.parse(template)
    for node in list(tree.find_all((nodes.For, nodes.Assign, nodes.Output))):
        if isinstance(node, nodes.For):
            node.iter = _charged(node.iter, "loop")
        elif isinstance(node, nodes.Assign):
            node.node = _charged(node.node, "value")
        elif isinstance(node, nodes.Output):
            node.nodes = [_charged(nodes.Concat(node.nodes), "output")]
    program = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]
    program.globals = dict(program.globals)  # a ChainMap, which is slow to copy for each call
    return program


class _OverBudgetError(Exception):
    """A template has used up its time or its characters. The message says which."""


@dataclass(slots=True)
class _Budget:
    """What one render has spent. `loop`, `value` and `output` charge their input and return it."""

    messages: Sized
    tools: object
    steps: int = 0
    started: float | None = None
    written: int = 0
    max_size: int = CHARACTERS

    def loop(self, items: Any) -> Any:
        items = items if isinstance(items, Sized) else list(items)
        self._spend(len(items))
        return items

    def value(self, value: object) -> object:
        self._spend(1)
        if isinstance(value, str | list | tuple):
            self.check_size(len(value))
        return value

    def output(self, text: str) -> str:
        self.written += len(text)
        self.check_size(self.written)
        return text

    def check_size(self, size: int) -> None:
        if size > self.max_size == CHARACTERS:  # only now is the input worth measuring
            self.max_size += CHARACTERS_PER_INPUT * len(repr([self.messages, self.tools]))
        if size > self.max_size:
            raise _OverBudgetError(f"makes more than {self.max_size:,} characters")

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps >= _STEPS_BETWEEN_CHECKS:
            self.steps, self.started = 0, self.started or time.thread_time()
            seconds = SECONDS + SECONDS_PER_MESSAGE * len(self.messages)
            if time.thread_time() - self.started > seconds:
                raise _OverBudgetError(f"runs for more than {seconds:.0f} seconds")


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Charges calls, repetitions and powers to the render's budget."""

    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        for value in (function, *args, *kwargs.values()):
            context.parent[_BUDGET].value(value)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        budget: _Budget = context.parent[_BUDGET]
        for value, times in ((left, right), (right, left)):
            if isinstance(value, Sized) and isinstance(times, int):
                budget.check_size(len(value) * times)
        if isinstance(left, int) and isinstance(right, int):
            factors = right if operator == "**" else 1
            budget.check_size(left.bit_length() * factors + right.bit_length())
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja would first try `message.role` as an attribute, which takes a third of a render.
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


def _charged(value: nodes.Node, kind: str) -> nodes.Filter:
    """The expression `value | _charge(kind)`."""
    arguments = [nodes.Const(kind)]
    return nodes.Filter(value, "_charge", arguments, [], None, None, lineno=value.lineno or 1)


@jinja2.pass_context
def _charge(context: runtime.Context, value: object, kind: str) -> Any:
    return getattr(context.parent[_BUDGET], kind)(value)


def _to_json(value: object, ensure_ascii: bool = False, *args: Any, **options: Any) -> str:
    options |= zip(("indent", "separators", "sort_keys"), args, strict=False)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
