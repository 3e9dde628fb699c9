"""Rewards: the built-in metrics, and Python functions with TRL's signature."""

import asyncio
import inspect
import math
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from tunesmith.config import FROM_PYTHON, METRICS
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import Json
from tunesmith.errors import ConfigError, DataError, gist
from tunesmith.evaluation import metrics, user_metric
from tunesmith.evaluation.metrics import Metric, Row
from tunesmith.inference.generate import Reply

RewardFunction = Callable[..., Any]

_SIGNATURE = (
    "Write it as `def score(completions, **kwargs) -> list[float]`, with one number for each "
    "completion. It also gets `prompts`, and each of the data's other columns by its name."
)
_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class Attempt(NamedTuple):
    """One reply to one row."""

    origin: str  # the file and the row
    row: Json  # as `encode_prompt` stored it
    reply: Reply


@dataclass(slots=True)
class Rewarded:
    """The summed reward of each attempt, and the figures that each function has to log."""

    totals: list[float]
    figures: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class Rewards:
    """A run's reward functions, whose scores are added up."""

    def __init__(
        self, names: Sequence[str], functions: Sequence[RewardFunction], chat: ChatFormat
    ) -> None:
        """`functions` are the callables that `names` stand in for. A file's code is run."""
        self._each: dict[str, Metric | RewardFunction] = {}
        given = iter(functions)
        for name in names:
            short = name.rpartition(":")[2]
            while short in self._each:
                short += "_"
            self._each[short] = _opened(name, given, chat)

    def check(self, examples: Subset) -> None:
        """Raise if a reward needs something that the rows lack."""
        store, columns = examples.store, set[str]()
        built_in = [
            n for n, one in self._each.items() if isinstance(one, Metric) and n != "json_valid"
        ]
        for number in examples.numbers.tolist():
            columns.update(_columns(row := store.extras(number)))
            if built_in and row["answer"] is None:
                raise DataError(
                    f"{store.origin(number)}: it has no right answer for {built_in[0]} to check.",
                    "Give each row an `answer`, or name its column with --answer-column.",
                )
        for name, function in self._each.items():
            if isinstance(function, Metric):
                continue
            try:
                keywords = _accepted(function, dict.fromkeys([*_GIVEN, *columns]))
                inspect.signature(function).bind(**keywords)
            except TypeError as error:
                problem = f"The reward `{name}` cannot be called: {error}."
                listed = ", ".join(sorted(columns)) or "none"
                raise ConfigError(problem, f"{_SIGNATURE} Those are: {listed}.") from None

    def score(self, attempts: Sequence[Attempt], step: int = 0, steps: int = 0) -> Rewarded:
        """Reward each attempt. A function may give None where it does not apply."""
        found = Rewarded([0.0] * len(attempts))
        for name, reward in self._each.items() if attempts else ():
            values: Sequence[float | None]
            if isinstance(reward, Metric):
                values = [metrics.of_one_row(reward, _as_row(one)) for one in attempts]
            else:
                extras = {
                    "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
                    "log_metric": lambda key, value: found.figures[key].append(float(value)),
                    "log_extra": lambda column, values: None,  # TRL's table has no counterpart
                }
                values = _called(name, reward, attempts, extras)
            found.totals = [a + (b or 0) for a, b in zip(found.totals, values, strict=True)]
            if len(self._each) > 1:
                found.figures[f"reward/{name}"] += [one for one in values if one is not None]
        return found


def _opened(name: str, given: Any, chat: ChatFormat) -> Metric | RewardFunction:
    if name in METRICS:
        return user_metric.built_in(name, lambda: chat)
    if not name.startswith(FROM_PYTHON):
        return user_metric.from_file(name, "--reward", _SIGNATURE)
    if (function := next(given, None)) is None:
        raise ConfigError(
            f"The reward {name.removeprefix(FROM_PYTHON)} is a function that came from Python.",
            "Give it again as `reward=`, or put it in a file and use --reward FILE.py:FUNCTION.",
        )
    return function  # type: ignore[no-any-return]


def _as_row(attempt: Attempt) -> Row:
    row, reply = attempt.row, attempt.reply
    return Row(row["messages"][-1]["content"], row["answer"] or "", reply.text, reply.stopped)


def _columns(row: Json) -> Json:
    """The row's columns, with the right answer as `answer` unless a column has that name."""
    columns = ({} if row["answer"] is None else {"answer": row["answer"]}) | row["columns"]
    return {k: v for k, v in columns.items() if k not in ("prompt", "completion", *_GIVEN)}


def _keywords(attempts: Sequence[Attempt]) -> Json:
    """As in TRL, prompts and completions are messages, unless the data's prompts are strings."""
    rows = [_columns(one.row) for one in attempts]
    keywords = {name: [row.get(name) for row in rows] for row in rows for name in row}
    keywords |= {"prompts": [], "completions": [], "completion_ids": []}
    for _, row, reply in attempts:
        turn = {"role": "assistant", "content": reply.text}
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


def _called(
    name: str, function: RewardFunction, attempts: Sequence[Attempt], extras: Json
) -> list[float | None]:
    try:
        found = function(**_accepted(function, _keywords(attempts) | extras))
        found = _awaited(found) if inspect.isawaitable(found) else found
        values = [None if value is None else float(value) for value in found]
    except Exception as error:
        for attempt in attempts if len(attempts) > 1 else ():  # to find the row at fault
            _called(name, function, [attempt], extras)
        raise _failure(name, attempts[0], f"raised {_described(error)}") from error
    if len(values) != len(attempts):
        problem = f"The reward `{name}` gave {len(values)} numbers for {len(attempts)} completions."
        raise DataError(problem, _SIGNATURE)
    for attempt, value in zip(attempts, values, strict=True):
        if value is not None and not math.isfinite(value):
            raise _failure(name, attempt, f"gave {value}")
    return values


def _awaited(result: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        return await result

    with ThreadPoolExecutor(1) as pool:  # a notebook's own loop is running in this thread
        return pool.submit(asyncio.run, wait()).result()


def _described(error: Exception) -> str:
    """An exception's type and message, and the line of the user's function that it came from."""
    frames = [one for one in traceback.extract_tb(error.__traceback__) if one.filename != __file__]
    where = f" at {frames[0].filename}, line {frames[0].lineno}," if frames else ""
    return f"{type(error).__name__} ({gist(error)}){where}"


def _failure(name: str, attempt: Attempt, what: str) -> DataError:
    kind = "a text" if attempt.row["is_text"] else "a list of one message"
    return DataError(
        f"{attempt.origin}: the reward `{name}` {what} on the reply {attempt.reply.text[:200]!r}.",
        f"It should give a finite number for each completion, which for this data is {kind}. "
        "Once it is corrected, a run goes on with `tunesmith resume`.",
    )
