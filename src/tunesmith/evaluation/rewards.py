"""Rewards: the built-in metrics, and Python functions with TRL's signature."""

import inspect
import logging
import math
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tunesmith.config import FROM_PYTHON, METRICS
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.markers import INLINE
from tunesmith.data.formats.content import Json
from tunesmith.errors import ConfigError, DataError, RewardError, gist
from tunesmith.evaluation import metrics, user_code
from tunesmith.evaluation.metrics import Metric, Response
from tunesmith.inference.prompts import Reply

log = logging.getLogger(__name__)

RewardFunction = Callable[..., Any]

_SIGNATURE = (
    "Write it as `def score(completions, **kwargs) -> list[float]`, with one number for each "
    "completion. It also gets `prompts`, and each of the data's other columns by its name."
)
_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_RESUME = "Once the reward is corrected, the run goes on with `tunesmith resume`."
_PAUSES = (1, 4)  # seconds before each new try of a function that has raised
_CHECKED_ROWS = 200  # on which a built-in reward is tried before a run
_CALLED_ROWS = 16  # the same for functions, whose calls may cost money

# The names in `metrics.jsonl` that are the run's own, which `log_metric` may not replace.
_OWN_FIGURES = {
    *("step", "loss", "learning_rate", "grad_norm", "param_norm", "loss_scale", "skipped", "kl"),
    *("tokens", "trained_tokens", "tokens_per_second", "matmul_share", "preference_accuracy"),
    *("reward", "flat_groups", "reply_tokens", "unstopped", "unscored", "preserve_kl"),
}
_OWN_PREFIXES = ("eval_", "tasks/", "reward/")


class Attempt(NamedTuple):
    """One reply to one row."""

    origin: str  # the file and the row
    row: Json  # as `encode_prompt` stored it
    reply: Reply


@dataclass(slots=True)
class Rewarded:
    """The summed reward of each attempt, and the figures that the functions have logged."""

    totals: list[float]  # NaN where every function gave None
    figures: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class _RaisedError(RewardError):
    """A reward function has raised, which another try may mend."""


class Rewards:
    """A run's reward functions, whose scores are added up."""

    def __init__(
        self,
        names: Sequence[str],
        functions: Sequence[RewardFunction],
        chat: ChatFormat,
        timeout: float = 300,
    ) -> None:
        """`functions` are the callables that `names` stand in for. A named file's code is run.

        `timeout` is the seconds that a function has for one call.
        """
        self._chat, self._timeout = chat, timeout
        self._metrics: dict[str, Metric] = {}
        self._functions: dict[str, RewardFunction] = {}
        given = iter(functions)
        for name in names:
            short = name.rpartition(":")[2]
            while short in self._metrics or short in self._functions:
                short += "_"
            if name in METRICS and (metric := metrics.built_in(name, chat)):
                self._metrics[short] = metric
            else:
                self._functions[short] = _opened(name, given)

    def check(self, examples: Subset) -> None:
        """Raise if a reward needs something that the rows lack."""
        store, columns = examples.store, set[str]()
        checking = [metric for metric in self._metrics.values() if metric.name != "json_valid"]
        for number in examples.numbers.tolist():
            row = store.extras(number)
            columns.update(_columns(row))
            if checking and not row["answer"]:
                raise DataError(
                    f"{store.origin(number)}: it has no right answer for {checking[0].name} to "
                    "check.",
                    "Give each row an `answer`, or name its column with --answer-column.",
                )
        for metric in checking:
            if right := self._right_answers(examples, _CHECKED_ROWS):
                self._check_metric(metric, right)
        for name, function in self._functions.items():
            try:
                keywords = _accepted(function, dict.fromkeys([*_GIVEN, *columns]))
                inspect.signature(function).bind(**keywords)
            except TypeError as error:
                problem = f"The reward `{name}` cannot be called: {error}."
                listed = ", ".join(sorted(columns)) or "none"
                raise ConfigError(problem, f"{_SIGNATURE} The columns are: {listed}.") from None

    def check_direction(self, examples: Subset, steps: int) -> None:
        """Raise if the functions make an empty reply worth more than the rows' right answers.

        A tie passes, since a function may want a form, such as tags, that the bare answers lack.
        """
        if not (self._functions and (right := self._right_answers(examples, _CALLED_ROWS))):
            return
        empty = [one._replace(reply=self._as_reply("")) for one in right]
        try:
            totals = [self._score(some, 0, steps, self._call).totals for some in (right, empty)]
        except _RaisedError:  # it need not expect these replies, and the run shows a real fault
            return
        if (lead := np.nansum(np.subtract(totals[1], totals[0]))) > 0:
            raise ConfigError(
                f"The reward pays {lead / len(right):.3g} more for an empty reply than for the "
                f"right answer, on average over {len(right)} rows such as {right[0].origin}. The "
                "model would learn to say nothing.",
                "Correct the reward, in which higher is better, or add --no-check-reward.",
            )

    def score(self, attempts: Sequence[Attempt], step: int = 0, steps: int = 0) -> Rewarded:
        """Reward each attempt. As in TRL, a None adds nothing, and all None is no score."""
        return self._score(attempts, step, steps, self._call_with_retries)

    def _score(
        self, attempts: Sequence[Attempt], step: int, steps: int, call: Callable[..., Rewarded]
    ) -> Rewarded:
        if not attempts:
            return Rewarded([])
        state = SimpleNamespace(global_step=step, max_steps=steps)
        parts = {n: Rewarded(self._by_metric(one, attempts)) for n, one in self._metrics.items()}
        parts |= {name: call(name, attempts, state) for name in self._functions}
        each = np.array([part.totals for part in parts.values()])
        found = Rewarded(np.where(np.isnan(each).all(0), np.nan, np.nansum(each, 0)).tolist())
        for name, part in parts.items():
            for key, values in part.figures.items():
                is_taken = key in _OWN_FIGURES or key.startswith(_OWN_PREFIXES)
                found.figures[f"logged/{key}" if is_taken else key] += values
            if len(parts) > 1:
                found.figures[f"reward/{name}"] += [x for x in part.totals if not math.isnan(x)]
        return found

    def _check_metric(self, metric: Metric, right: list[Attempt]) -> None:
        """Raise unless the right answers score higher than an empty reply, and than nonsense."""
        call = next((one for one in right if one.reply.tool_calls), None)
        if call and not metric.parser:
            raise DataError(
                f"{call.origin}: its answer is a tool call, which {metric.name} cannot check.",
                "Use --reward tool_call. To check the answer that ends each chat, name the chats' "
                "column, as in --answer-column messages.",
            )
        earned = sum(self._by_metric(metric, right))
        for text, what in (("", "an empty reply"), ("lorem ipsum", "nonsense")):
            wrong = [one._replace(reply=Reply(text, True)) for one in right]
            if sum(self._by_metric(metric, wrong)) >= earned:
                raise DataError(
                    f"{metric.name} pays no more for the right answers than for {what}, so it "
                    f"would teach nothing. In {right[0].origin}, the answer is "
                    f"{right[0].reply.text[:200]!r}.",
                    "Choose a --reward that suits such answers (exact_match suits any), or name "
                    "another column with --answer-column.",
                )

    def _right_answers(self, examples: Subset, most: int) -> list[Attempt]:
        """Some rows, each with its own right answer as the reply."""
        store, numbers = examples.store, examples.capped(most, 0).numbers.tolist()
        rows = [(store.origin(number), store.extras(number)) for number in numbers]
        return [
            Attempt(at, row, self._as_reply(row["answer"])) for at, row in rows if row["answer"]
        ]

    def _as_reply(self, text: str) -> Reply:
        ids = [*self._chat.tokenizer.encode(text), self._chat.stop_id]
        return Reply(text, True, ids, parsed=self._chat.parser.parse_answer(text))

    def _by_metric(self, metric: Metric, attempts: Sequence[Attempt]) -> list[float]:
        scores = []
        for _, row, reply in attempts:
            prompt, answer = row["messages"][-1]["content"], row["answer"] or ""
            wanted = self._chat.parser.parse_answer(answer).said
            scores.append(metric(Response(prompt, wanted, reply.said, reply.stopped)))
        return scores

    def _call_with_retries(self, name: str, attempts: Sequence[Attempt], state: object) -> Rewarded:
        """Call a function, and again if it raises, since a judge's timeout may pass."""
        for pause in _PAUSES:
            try:
                return self._call(name, attempts, state)
            except _RaisedError as error:
                log.warning(f"{error.problem} Trying again in {pause} s.")
                time.sleep(pause)
        try:
            return self._call(name, attempts, state)
        except _RaisedError as error:
            what = f"raised {_described(error.__cause__ or error)}"
            if culprit := self._culprit(name, attempts, state):
                raise _failure(name, culprit, what) from error.__cause__
            problem = f"{error.problem} It did so {len(_PAUSES) + 1} times, whatever the row."
            raise RewardError(problem, _remedy(attempts[0])) from error.__cause__

    def _culprit(self, name: str, attempts: Sequence[Attempt], state: object) -> Attempt | None:
        """The first attempt on which a function raises, by bisection, if it can score others."""

        def passes(some: Sequence[Attempt]) -> bool:
            with suppress(_RaisedError):
                return bool(self._call(name, some, state))
            return False

        scores_others = False
        while middle := len(attempts) // 2:
            first, second = attempts[:middle], attempts[middle:]
            first_passes, second_passes = passes(first), passes(second)
            if first_passes and second_passes:
                return None
            scores_others = scores_others or first_passes or second_passes
            attempts = second if first_passes else first
        return attempts[0] if scores_others else None

    def _call(self, name: str, attempts: Sequence[Attempt], state: object) -> Rewarded:
        function, found = self._functions[name], Rewarded([])
        keywords = _keywords(attempts, self._chat) | {
            "trainer_state": state,
            "log_metric": lambda key, value: found.figures[str(key)].append(float(value)),
            "log_extra": lambda column, values: None,  # TRL's table has no counterpart
        }
        try:
            given = user_code.call(
                partial(function, **_accepted(function, keywords)), self._timeout
            )
            values = [None if value is None else float(value) for value in given]
        except user_code.Overdue as error:
            raise RewardError(
                f"The reward `{name}` gave no result in {self._timeout:g} seconds{_place(error)}.",
                f"If it is only slow, raise --reward-timeout. {_RESUME}",
            ) from None
        except SystemExit as error:
            problem = f"The reward `{name}` called sys.exit(){_place(error)}."
            raise RewardError(problem, _RESUME) from None
        except Exception as error:
            problem = f"The reward `{name}` raised {_described(error)}."
            raise _RaisedError(problem, _RESUME) from error
        if len(values) != len(attempts):
            problem = f"The reward `{name}` gave {len(values)} numbers for {len(attempts)} replies."
            raise RewardError(problem, _SIGNATURE)
        for attempt, value in zip(attempts, values, strict=True):
            if value is not None and not math.isfinite(value):
                raise _failure(name, attempt, f"gave {value}")
        found.totals = [math.nan if value is None else value for value in values]
        return found


def _opened(name: str, given: Iterator[RewardFunction]) -> RewardFunction:
    if not name.startswith(FROM_PYTHON):
        return user_code.from_file(name, "--reward", _SIGNATURE)
    if (function := next(given, None)) is None:
        raise ConfigError(
            f"The reward {name.removeprefix(FROM_PYTHON)} is a function that came from Python.",
            "Give it again as `reward=`, or put it in a file and use --reward FILE.py:FUNCTION.",
        )
    return function


def _columns(row: Json) -> Json:
    """The row's columns, with the right answer as `answer` unless a column has that name."""
    columns = ({} if row["answer"] is None else {"answer": row["answer"]}) | row["columns"]
    return {k: v for k, v in columns.items() if k not in ("prompt", "completion", *_GIVEN)}


def _keywords(attempts: Sequence[Attempt], chat: ChatFormat) -> Json:
    """As in TRL, prompts and completions are messages, unless the data's prompts are strings."""
    rows = [_columns(one.row) for one in attempts]
    keywords = {name: [row.get(name) for row in rows] for row in rows for name in row}
    keywords |= {"prompts": [], "completions": [], "completion_ids": []}
    # Without tools, TRL leaves <think> tags in the content, where rewards for a format seek them.
    has_channels = not (chat.parser.markers or INLINE).is_inline
    for _, row, reply in attempts:
        turn = (
            reply.message
            if has_channels or row.get("has_tools")
            else {"role": "assistant", "content": reply.text}
        )
        keywords["prompts"].append(
            row["messages"][-1]["content"] if row["is_text"] else row["messages"]
        )
        keywords["completions"].append(reply.text if row["is_text"] else [turn])
        keywords["completion_ids"].append(list(reply.ids))
    return keywords


def _accepted(function: RewardFunction, keywords: Json) -> Json:
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in keywords.items() if takes_all or name in parameters}


def _described(error: BaseException) -> str:
    return f"{type(error).__name__} ({gist(error)}){_place(error)}"


def _place(error: BaseException) -> str:
    """The line of the user's function that an exception came from, if it came from there."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("tunesmith.", "concurrent.", "asyncio.")):
            return f" at {frame.f_code.co_filename}, line {line}"
    return ""


def _remedy(attempt: Attempt) -> str:
    kind = "a text" if attempt.row["is_text"] else "a list of one message"
    return (
        f"It should give a finite number or None for each completion, which for this data is "
        f"{kind}. {_RESUME}"
    )


def _failure(name: str, attempt: Attempt, what: str) -> RewardError:
    problem = f"the reward `{name}` {what}, on the reply {attempt.reply.text[:200]!r}."
    return RewardError(f"{attempt.origin}: {problem}", _remedy(attempt))
