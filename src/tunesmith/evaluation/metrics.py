"""Task metrics, which score a model's replies against the answers in the data.

Each is a function from a `Response` to a score from 0 to 1. To add one, see
docs/internals/architecture.md#a-metric.
"""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from tunesmith.config.evaluation import BUILT_IN_METRICS, METRICS
from tunesmith.data import replies
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.parsing import Parser
from tunesmith.data.replies import as_label, as_structure
from tunesmith.errors import ConfigError, gist
from tunesmith.evaluation import mathematics, statistics, user_code

_MOST_CONFUSIONS, _MOST_FIELDS = 5, 20  # that are reported
_F1_RESAMPLES = 400
_SIGNATURE = "Write it as `def score(reply: str, answer: str) -> float`, where higher is better."

TITLES = {name: info.title for name, info in BUILT_IN_METRICS.items()} | {
    "recall": "Recall",
    "preference_accuracy": "Preference accuracy",
    "likelihood_accuracy": "Chosen answer is likelier",
}
"""What the terminal and the pages call each measure that runs from 0 to 1."""


class Response(NamedTuple):
    """A prompt, the answer that the data gives, and a model's reply, without their reasoning."""

    prompt: str
    answer: str
    reply: str
    stopped: bool = True
    parser: Parser | None = None  # for the metrics that read tool calls

    @property
    def said(self) -> str:
        """The reply, unless it was cut off, and so has given no answer."""
        return self.reply.strip() if self.stopped else ""


@dataclass(frozen=True, slots=True)
class Metric:
    """The metric that a task is judged by."""

    name: str
    own_function: Callable[[Response], float] | None = None  # if it is the user's
    parser: Parser | None = None

    def __call__(self, response: Response) -> float:
        """The score of one reply."""
        function = self.own_function or globals()[self.name]
        return function(response._replace(parser=self.parser))


@dataclass(frozen=True, slots=True)
class Confusion:
    """A right label, the wrong reply that it got, and how often."""

    answer: str
    reply: str
    count: int


def exact_match(response: Response) -> float:
    """Whether the reply is the answer: as a label, or if the answer is JSON, as a value."""
    if (wanted := as_structure(response.answer)) is not None:
        return float(_is_same(as_structure(response.said), wanted))
    return float(as_label(response.said) == as_label(response.answer))


macro_f1 = exact_match  # one row is only right or wrong; `f1_of_classes` scores a whole set


def json_valid(response: Response) -> float:
    """Whether the reply is a JSON object or list, and nothing else."""
    return float(as_structure(response.said) is not None)


def field_f1(response: Response) -> float:
    """The F1 of the reply's values against the answer's. It is 1 only for an exact match."""
    given, wanted = as_structure(response.said), as_structure(response.answer)
    if given is None or wanted is None:
        return 0.0
    return 2 * _shared_leaves(given, wanted) / (_leaves(given) + _leaves(wanted))


def tool_name(response: Response) -> float:
    """Whether the reply calls the answer's tools. Where no call is wanted, some text is."""
    given, wanted = _calls(response, "name")
    return float(bool(response.said) and given == wanted)


def tool_call(response: Response) -> float:
    """Whether the reply calls the answer's tools with the answer's arguments."""
    return tool_name(response) * _is_same(*_calls(response, "arguments"))


def final_number(response: Response) -> float:
    """Whether the number, fraction or formula that the reply ends on has the answer's value."""
    wanted = mathematics.final_result(response.answer)
    given = mathematics.final_result(response.said)
    return float(bool(wanted and given and mathematics.are_equal(wanted, given)))


def fact_recall(response: Response) -> float:
    """The share of the answer's numbers and longer words, new to the prompt, that the reply has."""
    reply = response.reply
    if not (terms := replies.new_terms(response.prompt, response.answer)):
        return float(replies.states(reply, response.answer))
    return len(terms.intersection(replies.words_of(replies.with_digits(reply)))) / len(terms)


def edit_similarity(response: Response) -> float:
    """1 less the edit distance from the reply to the answer, as a share of the longer text."""
    given = " ".join(response.reply.split())
    wanted = " ".join(response.answer.split())
    return Levenshtein.normalized_similarity(given, wanted)


def built_in(name: str, chat: ChatFormat) -> Metric | None:
    """The built-in metric of that name, or None for `loss`, which needs no replies."""
    if not name.startswith("tool_"):
        return None if name == "loss" else Metric(name)
    if not chat.parser.syntax:
        raise ConfigError(
            f"{name} scores tool calls, and this chat template writes none.",
            "Leave --metric out, or use --chat-template builtin.",
        )
    return Metric(name, parser=chat.parser)


def users_own(metric: str | Callable[..., Any] | None) -> Metric | None:
    """The user's metric, from a callable or by running `FILE.py:FUNCTION`. None for any other."""
    if metric is None or metric in METRICS:
        return None
    function = metric if callable(metric) else user_code.from_file(metric, "--metric", _SIGNATURE)
    name = getattr(function, "__name__", "").strip("<>") or "metric"
    try:
        signature = inspect.signature(function)
        takes_prompt = "prompt" in signature.parameters
        signature.bind("", "", **({"prompt": ""} if takes_prompt else {}))
    except (TypeError, ValueError):
        problem = f"The metric {name} cannot be called with a reply and an answer."
        raise ConfigError(problem, _SIGNATURE) from None

    def score(response: Response) -> float:
        prompt = {"prompt": response.prompt} if takes_prompt else {}
        try:
            value = float(function(response.reply, response.answer, **prompt))
        except (Exception, SystemExit) as error:
            problem = f"The metric {name} failed on the reply {response.reply[:200]!r}"
            raise ConfigError(f"{problem}: {gist(error)}.", _SIGNATURE) from error
        if not math.isfinite(value):
            raise ConfigError(f"The metric {name} gave {value}.", _SIGNATURE)
        return value

    return Metric(f"own_{name}" if name in (*TITLES, "loss") else name, score)


def score_rows(metric: Metric, responses: Sequence[Response]) -> dict[str, list[float]]:
    """Each response's score by `metric`, and by the metrics that are reported beside it."""
    functions: dict[str, Callable[[Response], float]] = {metric.name: metric}
    if not metric.own_function:
        beside = BUILT_IN_METRICS[metric.name].beside
        functions |= {name: Metric(name, parser=metric.parser) for name in beside}
    if "field_f1" in functions:
        answers = [as_structure(response.answer) for response in responses]
        keys = Counter(key for answer in answers if isinstance(answer, dict) for key in answer)
        for key, _ in keys.most_common(_MOST_FIELDS):
            functions[f"field/{key}"] = partial(_field_matches, key)
    return {name: list(map(function, responses)) for name, function in functions.items()}


def are_labels(responses: Sequence[Response]) -> bool:
    """Whether the answers repeat, as classes do."""
    return len({as_label(response.answer) for response in responses}) <= len(responses) / 2


def f1_of_classes(responses: Sequence[Response]) -> tuple[float, statistics.Interval]:
    """The mean F1 of the answers' classes, and its interval. A reply of no class is only a miss."""
    labels = sorted({as_label(response.answer) for response in responses})
    classes = {label: number for number, label in enumerate(labels)}
    all_wanted = np.array([classes[as_label(response.answer)] for response in responses])
    all_given = np.array([classes.get(as_label(one.said), len(classes)) for one in responses])

    def f1(rows: Any) -> float:
        wanted, given = all_wanted[rows], all_given[rows]
        count = partial(np.bincount, minlength=len(classes) + 1)
        right, real, said = count(wanted[wanted == given]), count(wanted), count(given)
        return float(np.mean(2 * right[real > 0] / (real + said)[real > 0]))

    batches = statistics.resamples(len(responses), _F1_RESAMPLES)
    return f1(slice(None)), statistics.central([f1(rows) for batch in batches for rows in batch])


def commonest_confusions(responses: Sequence[Response]) -> list[Confusion]:
    """The mistakes that a classifier makes most often."""
    wrong = [response for response in responses if not exact_match(response)]
    counts = Counter((one.answer.strip(), one.reply.strip()) for one in wrong)
    return [Confusion(*pair, count) for pair, count in counts.most_common(_MOST_CONFUSIONS)]


def title(name: str) -> str:
    """A metric's name for people."""
    return (TITLES | {"reward": "Reward"}).get(name) or name.replace("field/", "Field ", 1)


def shown(name: str, *values: float) -> str:
    """A value, or the two ends of an interval: in percent, unless the metric is the user's own."""
    is_share = name in TITLES or name.startswith("field/")
    return " to ".join(f"{value:.1%}" if is_share else f"{value:.4g}" for value in values)


def _calls(response: Response, part: str) -> tuple[list[Any], list[Any]]:
    """The name, or the arguments, of each tool call in the reply and in the answer."""
    assert response.parser
    given, wanted = map(response.parser.parse, (response.said, response.answer))
    found = [getattr(call, part) for call in given.calls] + [None] * given.has_broken_call
    return found, [getattr(call, part) for call in wanted.calls]


def _field_matches(key: str, response: Response) -> float:
    given, wanted = as_structure(response.said), as_structure(response.answer)
    if not isinstance(given, dict) or not isinstance(wanted, dict):
        return 0.0
    return float(_is_same(given.get(key), wanted.get(key)))


def _is_same(given: Any, wanted: Any) -> bool:
    """Whether two JSON values are equal. The order of lists counts, and true is not 1."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(_is_same(given[k], wanted[k]) for k in given)
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_is_same, given, wanted))
    return bool(given == wanted) and isinstance(given, bool) == isinstance(wanted, bool)


def _leaves(value: Any) -> int:
    """How many single values a JSON value holds. An empty list or object is one."""
    count, pending = 0, [value]
    while pending:  # not by recursion, which a deeply nested reply would exhaust
        item = pending.pop()
        if isinstance(item, dict | list) and item:
            pending += item.values() if isinstance(item, dict) else item
        else:
            count += 1
    return count


def _shared_leaves(given: Any, wanted: Any) -> int:
    """How many single values two JSON values have in the same place.

    Lists are aligned in order, as in a diff, so that a missing item costs only itself.
    """
    if isinstance(given, dict) and isinstance(wanted, dict) and wanted:
        return sum(_shared_leaves(given[key], wanted[key]) for key in wanted if key in given)
    if isinstance(given, list) and isinstance(wanted, list) and wanted:
        best = [0] * (len(wanted) + 1)  # for the given items so far, against each prefix of wanted
        for item in given:
            before = best.copy()
            for n, other in enumerate(wanted):
                best[n + 1] = max(best[n], before[n + 1], before[n] + _shared_leaves(item, other))
        return best[-1]
    return int(_is_same(given, wanted))
