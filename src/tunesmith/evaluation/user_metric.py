"""Opening the metric that the user names: a built-in one, `FILE.py:FUNCTION`, or a callable."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from tunesmith.config import METRICS
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.replies import CallSyntax
from tunesmith.errors import ConfigError, gist
from tunesmith.evaluation.metrics import TITLES, Metric, Row
from tunesmith.evaluation.user_code import from_file

_SIGNATURE = "Write it as `def score(reply: str, answer: str) -> float`, where higher is better."


def open_function(metric: str | Callable[..., Any] | None) -> Metric | None:
    """The user's own metric, or None if `metric` is not one. A file's code is run."""
    if metric is None or metric in METRICS:
        return None
    function = from_file(metric, "--metric", _SIGNATURE) if isinstance(metric, str) else metric
    name = getattr(function, "__name__", "").strip("<>") or "metric"
    try:
        signature = inspect.signature(function)
        takes_prompt = "prompt" in signature.parameters
        signature.bind("", "", **({"prompt": ""} if takes_prompt else {}))
    except (TypeError, ValueError):
        problem = f"The metric {name} cannot be called with a reply and an answer."
        raise ConfigError(problem, _SIGNATURE) from None

    def of_row(row: Row) -> float:
        extra = {"prompt": row.prompt} if takes_prompt else {}
        try:
            value = float(function(row.reply, row.answer, **extra))
        except (Exception, SystemExit) as error:
            problem = f"The metric {name} failed on the reply {row.reply[:200]!r}: {gist(error)}."
            raise ConfigError(problem, _SIGNATURE) from error
        if not math.isfinite(value):
            raise ConfigError(f"The metric {name} gave {value}.", _SIGNATURE)
        return value

    return Metric(f"own_{name}" if name in (*TITLES, "loss") else name, of_row)


def built_in(name: str, chat: Callable[[], ChatFormat]) -> Metric:
    """The built-in metric of that name. Only those for tool calls ask for the template."""
    if not name.startswith("tool_"):
        return Metric(name)
    if not (syntax := CallSyntax.of(chat())):
        raise ConfigError(
            f"{name} scores tool calls, and this chat template writes none.",
            "Leave --metric out, or use --chat-template builtin.",
        )
    return Metric(name, syntax=syntax)
