"""Limits on the time that a chat template may run for, and on the text that it may make.

A template is a program that comes with a model. Jinja's sandbox keeps it away from Python, but
not from nested loops or from a string that doubles, so each such step is charged to a budget.
"""

import time
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import jinja2
from jinja2 import nodes, runtime, sandbox

BUDGET = "budget of this render"  # a key of the context that no template can spell

SECONDS, SECONDS_PER_MESSAGE = 2.0, 0.0002  # of CPU time, so that a busy machine is no reason
CHARACTERS, CHARACTERS_PER_INPUT = 2**20, 16

_STEPS_BETWEEN_CHECKS = 2**10  # an ordinary render never reads the clock


class RunawayError(Exception):
    """A template has used up its budget. The message says which part."""


@dataclass(slots=True)
class Budget:
    """What one render has spent. It may spend more on a longer chat."""

    messages: Sized
    tools: object
    _steps: int = 0
    _started: float | None = None
    _written: int = 0
    _max_size: int = CHARACTERS

    def spend_steps(self, count: int) -> None:
        self._steps += count
        if self._steps < _STEPS_BETWEEN_CHECKS:
            return
        self._steps, self._started = 0, self._started or time.thread_time()
        seconds = SECONDS + SECONDS_PER_MESSAGE * len(self.messages)
        if time.thread_time() - self._started > seconds:
            raise RunawayError(f"runs for more than {seconds:.0f} seconds")

    def spend_output(self, size: int) -> None:
        self._written += size
        self.check_size(self._written)

    def check_size(self, size: int) -> None:
        if size > self._max_size == CHARACTERS:  # only now is the input worth measuring
            self._max_size += CHARACTERS_PER_INPUT * len(repr([self.messages, self.tools]))
        if size > self._max_size:
            raise RunawayError(f"makes more than {self._max_size:,} characters")

    def check_value(self, value: object) -> None:
        if isinstance(value, str | list | tuple):
            self.check_size(len(value))


class LimitedSandbox(sandbox.ImmutableSandboxedEnvironment):
    """A Jinja environment whose templates are rendered with a Budget under the key `BUDGET`."""

    intercepted_binops = frozenset({"*", "**"})

    def limited(self, source: str) -> jinja2.Template:
        """Compile a template so that its loops, assignments and output go through the budget."""
        self.filters |= {"_looped": _looped, "_assigned": _assigned, "_written": _written}
        tree = self.parse(source)
        for node in list(tree.find_all((nodes.For, nodes.Assign, nodes.Output))):
            if isinstance(node, nodes.For):
                node.iter = _filtered(node.iter, "_looped")
            elif isinstance(node, nodes.Assign):
                node.node = _filtered(node.node, "_assigned")
            elif isinstance(node, nodes.Output):
                node.nodes = [_filtered(nodes.Concat(node.nodes), "_written")]
        tree.set_environment(self)
        return self.from_string(tree)

    def call(self, context: runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget: Budget = context.parent[BUDGET]
        budget.spend_steps(1)
        for value in (*args, *kwargs.values()):
            budget.check_value(value)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: runtime.Context, operator: str, left: Any, right: Any) -> Any:
        budget: Budget = context.parent[BUDGET]
        for value, times in ((left, right), (right, left)):
            if isinstance(value, Sized) and isinstance(times, int):
                budget.check_size(len(value) * times)
        if isinstance(left, int) and isinstance(right, int):
            factors = right if operator == "**" else 1
            budget.check_size(left.bit_length() * factors + right.bit_length())
        return super().call_binop(context, operator, left, right)


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno or 1)


@jinja2.pass_context
def _looped(context: runtime.Context, items: Any) -> Any:
    items = items if isinstance(items, Sized) else list(items)
    context.parent[BUDGET].spend_steps(len(items))
    return items


@jinja2.pass_context
def _assigned(context: runtime.Context, value: object) -> object:
    budget: Budget = context.parent[BUDGET]
    budget.spend_steps(1)
    budget.check_value(value)
    return value


@jinja2.pass_context
def _written(context: runtime.Context, text: str) -> str:
    context.parent[BUDGET].spend_output(len(text))
    return text
