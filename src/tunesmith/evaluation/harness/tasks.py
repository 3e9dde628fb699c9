"""Loading lm-eval's tasks once, and running them on any model."""

import logging
import math
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from lm_eval import evaluator

from tunesmith.config import TaskOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.sources.objects import uncounted
from tunesmith.errors import ConfigError, DataError, gist
from tunesmith.evaluation.harness import Scores, catalogue
from tunesmith.evaluation.harness.backend import Backend
from tunesmith.inference.engine import Engine

_SEED, _FEW_SHOT_SEED = 0, 1234  # lm-eval's defaults, so that its items are the same
_ALLOWS_CODE = "HF_ALLOW_CODE_EVAL"  # the metric of HumanEval and MBPP asks for it
_NO_FORKING = "DISABLE_MULTIPROC"  # a fork beside torch's threads hangs
_RESAMPLES = 1000  # for the standard error of a metric that is not a mean


class Tasks:
    """A set of lm-eval tasks, loaded once with their data and run as often as needed."""

    def __init__(self, options: TaskOptions) -> None:
        self._options = options
        files = dict(task.partition("=")[::2] for task in options.tasks or ())
        with self._isolated(), tempfile.TemporaryDirectory() as scratch:
            manager = catalogue.find_manager(list(files), options.task_folder)
            for name in files:
                if catalogue.runs_code(manager, name) and not options.run_code:
                    raise ConfigError(
                        f"{name} runs code that the model writes, on this machine and unconfined.",
                        "Allow that with --run-code, best in a container that has nothing to lose.",
                    )
            self._loaded: dict[str, Any] = {"tasks": {}, "groups": {}, "group_map": {}}
            for name, file in files.items():
                spec = (
                    catalogue.with_local_rows(manager, name, file, Path(scratch)) if file else name
                )
                for kind, found in _load(manager, spec, name, file).items():
                    self._loaded[kind] |= found
        for task in self._loaded["tasks"].values():
            own = task.get_config("num_fewshot")  # 0 says that its prompt has no room for any
            asked = own if options.few_shot is None or own == 0 else options.few_shot
            task.set_config(key="num_fewshot", value=asked or 0)

    def run(
        self,
        engine: Engine,
        chat: ChatFormat,
        context: int | None,
        between: Callable[[], None] = lambda: None,
    ) -> Scores:
        """Score a model on every task. `between` is called between forward passes."""
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(_FEW_SHOT_SEED)
        with self._isolated(), _as_data_errors():
            found = evaluator.evaluate(
                Backend(engine, chat, context, between),
                self._loaded,
                limit=self._options.task_limit,
                bootstrap_iters=_RESAMPLES,
                log_samples=False,
                confirm_run_unsafe_code=self._options.run_code,
            )
        scores = {name: _numbers(metrics) for name, metrics in found["results"].items()}
        return {name: metrics for name, metrics in scores.items() if metrics}

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Keep lm-eval's output, environment variables and use of `random` from leaking out."""
        logger, state = logging.getLogger("lm_eval"), random.getstate()
        with ExitStack() as stack:
            stack.enter_context(uncounted())
            stack.enter_context(redirect_stdout(sys.stderr))
            for name in {_NO_FORKING, *[_ALLOWS_CODE] * self._options.run_code} - {*os.environ}:
                os.environ[name] = "1"
                stack.callback(os.environ.pop, name)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(random.setstate, state)
            logger.setLevel(logging.ERROR)
            random.seed(_SEED)
            yield


@contextmanager
def _as_data_errors() -> Iterator[None]:
    """Turn lm-eval's errors into a `DataError`. It reads most rows only once a task runs."""
    try:
        yield
    except (AssertionError, AttributeError, LookupError, TemplateError, ValueError) as error:
        raise DataError(
            f"lm-eval cannot run these tasks ({type(error).__name__}: {gist(error)}).",
            "Check that each row has its task's fields, and that there are more than --few-shot.",
        ) from error


def _load(manager: Any, spec: str, name: str, file: str) -> Any:
    try:
        return manager.load([spec])
    except Exception as error:  # a task is a program, and fetches its own data
        problem = f"{type(error).__name__}: {gist(error)}"
        if file:
            remedy = "Its rows need the fields of that task's own dataset."
            raise DataError(f"{file} cannot be loaded as {name} ({problem}).", remedy) from None
        raise DataError(
            f"The task {name} cannot be loaded ({problem}).",
            f"Check the connection, give its rows as --tasks {name}=FILE, or use --tasks none.",
        ) from None


def _numbers(metrics: dict[str, object]) -> dict[str, float]:
    """A task's finite metrics, without the `,none` suffix of lm-eval's default filter."""
    return {
        key.removesuffix(",none"): float(value)
        for key, value in metrics.items()
        if "," in key and isinstance(value, int | float) and math.isfinite(value)
    }
