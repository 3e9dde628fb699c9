"""Finding lm-eval's tasks by name, loading them once, and running them on any model."""

import logging
import math
import os
import random
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import Any

import lm_eval.tasks
import numpy as np
import yaml
from jinja2 import TemplateError
from lm_eval import evaluator, utils
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager

from tunesmith import storage
from tunesmith.config import ReplyOptions, TaskOptions, suggest
from tunesmith.data.readers.files import suffix_of
from tunesmith.data.sources.objects import uncounted
from tunesmith.errors import ConfigError, DataError, gist
from tunesmith.evaluation.measure import EvaluatedModel
from tunesmith.evaluation.result import TaskScores
from tunesmith.inference.batched import write_all
from tunesmith.inference.logprobs import score
from tunesmith.inference.request import Request
from tunesmith.ops.sequence import TokenSequence

_SEED, _FEW_SHOT_SEED = 0, 1234  # lm-eval's defaults, so that its items are the same
_ALLOWS_CODE = "HF_ALLOW_CODE_EVAL"  # the metric of HumanEval and MBPP asks for it
_NO_FORKING = "DISABLE_MULTIPROC"  # a fork beside torch's threads hangs
_RESAMPLES = 1000  # for the standard error of a metric that is not a mean
# The defaults of lm-eval's own `hf` back end.
_CONTEXT, _NEW_TOKENS = 2048, 256
_BUILT_IN = Path(lm_eval.tasks.__file__).parent
_LOADERS = {".csv": "csv", ".parquet": "parquet"}
_SPLITS = ("training_split", "validation_split", "test_split", "fewshot_split")


class Tasks:
    """A set of lm-eval tasks, loaded once with their data and run as often as needed."""

    def __init__(self, options: TaskOptions) -> None:
        self._options = options
        files = dict(task.partition("=")[::2] for task in options.tasks or ())
        with self._isolated(), tempfile.TemporaryDirectory() as scratch:
            manager = _find_manager(list(files), options.task_folder)
            for name in files:
                if _runs_code(manager, name) and not options.run_code:
                    raise ConfigError(
                        f"{name} runs code that the model writes, on this machine and unconfined.",
                        "Allow that with --run-code, best in a container that has nothing to lose.",
                    )
            self._loaded: dict[str, Any] = {"tasks": {}, "groups": {}, "group_map": {}}
            for name, file in files.items():
                spec = _with_local_rows(manager, name, file, Path(scratch)) if file else name
                for kind, found in _load(manager, spec, name, file).items():
                    self._loaded[kind] |= found
        for task in self._loaded["tasks"].values():
            own = task.get_config("num_fewshot")  # 0 says that its prompt has no room for any
            asked = own if options.few_shot is None or own == 0 else options.few_shot
            task.set_config(key="num_fewshot", value=asked or 0)

    def run(self, model: EvaluatedModel) -> TaskScores:
        """Score a model on every task."""
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(_FEW_SHOT_SEED)
        with self._isolated(), _as_data_errors():
            found = evaluator.evaluate(
                HarnessModel(model),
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
            variables = {_NO_FORKING, _ALLOWS_CODE} if self._options.run_code else {_NO_FORKING}
            for name in variables - os.environ.keys():
                os.environ[name] = "1"
                stack.callback(os.environ.pop, name)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(random.setstate, state)
            logger.setLevel(logging.ERROR)
            random.seed(_SEED)
            yield


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """An lm-eval model. Prompts are plain text with no chat template, as in published scores."""

    def __init__(self, model: EvaluatedModel) -> None:
        super().__init__()
        self._engine, self._chat, self._between = model.engine, model.chat, model.between
        self._context = model.context or _CONTEXT

    @property
    def eot_token_id(self) -> int:
        """The end-of-text token's id."""
        return self._chat.tokenizer.end_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context: BOS if there is one, or else EOS."""
        tokenizer = self._chat.tokenizer
        return tokenizer.control.get(tokenizer.named.get("bos_token", ""), tokenizer.end_id)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """The token ids of `string`, in which the spelling of a special token stays text."""
        tokenizer = self._chat.tokenizer
        start = [] if add_special_tokens is False else tokenizer.start_ids
        return [*start, *tokenizer.encode(tokenizer.escape(string))]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
        """Each continuation's log-probability, and whether greedy decoding would produce it."""
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._score([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        """The log-probability of each whole document, summed over context-sized windows."""
        documents = [list(self._windows(request.args[0])) for request in requests]
        scores = iter(self._score([window for windows in documents for window in windows]))
        return [sum(next(scores)[0] for _ in windows) for windows in documents]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        """The generated text for each request, cut at its first stop string."""
        jobs, texts = [self._generation_request(*request.args) for request in requests], []
        replies = write_all(self._engine, self._chat.tokenizer, jobs, self._between)
        for job, text in zip(jobs, map(str, replies), strict=True):
            for end in job.until:
                text = text.partition(end)[0]
            for control in self._chat.tokenizer.control:
                text = text.replace(control, "")
            texts.append(text)
        return texts

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Score (context, continuation) pairs, truncating from the left.

        One token more than the context length fits, since the last is only a label.
        """
        sequences = []
        for context, continuation in pairs:
            ids = np.array((context + continuation)[-self._context - 1 :], np.int32)
            first = max(1, len(ids) - len(continuation))
            sequences.append(TokenSequence(ids, np.arange(len(ids)) >= first))
        return score(self._engine, sequences, self._between)

    def _windows(self, text: str) -> Iterator[tuple[list[int], list[int]]]:
        ids = self.tok_encode(text, add_special_tokens=False)
        windows = utils.get_rolling_token_windows(ids, self.prefix_token_id, self._context, 1)
        return map(utils.make_disjoint_window, windows)

    def _generation_request(self, prompt: str, gen_kwargs: dict[str, Any]) -> Request:
        asked = gen_kwargs.get("max_gen_toks") or gen_kwargs.get("max_new_tokens") or _NEW_TOKENS
        new = asked if asked < self._context else self._context // 2
        values = {"max_new_tokens": new}
        if gen_kwargs.get("do_sample"):
            values |= {
                "temperature": gen_kwargs.get("temperature", 1.0),
                "top_p": gen_kwargs.get("top_p"),
            }
        until = gen_kwargs.get("until") or []
        ids = self.tok_encode(prompt)[new - self._context :] or [self.prefix_token_id]
        ends = [until] if isinstance(until, str) else [end for end in until if end]
        return Request(ids, self._chat.declared_stops, ReplyOptions.parse(values), ends)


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


def _find_manager(names: list[str], folder: str | None) -> Any:
    """An lm-eval `TaskManager` that has indexed at least the tasks in `names`."""
    folders = [Path(folder).expanduser()] if folder else []
    if folders and not folders[0].is_dir():
        raise ConfigError(f"{folder}: no such folder.", "Check --task-folder.")
    custom = TaskManager(include_path=folders, include_defaults=False)
    if all(name in custom.all_subtasks for name in names):
        return custom
    # Reading all built-in YAML files takes over ten seconds, and a task needs only its folder.
    task_folders = storage.remembered(
        "tasks", storage.digest(metadata.version("lm-eval")), _task_folders
    )
    for name in names:
        if name not in task_folders and name not in custom.all_tasks:
            guess = suggest(name, [*task_folders, *custom.all_tasks])
            remedy = "`lm-eval ls tasks` lists them, and --task-folder adds your own."
            raise ConfigError(
                f"lm-eval has no task {name!r}.", guess if guess.startswith("Did") else remedy
            )
    built_in = {task_folders.get(name, "") for name in names if name not in custom.all_subtasks}
    roots = [_BUILT_IN] if "" in built_in else [_BUILT_IN / place for place in built_in]
    return TaskManager(include_path=roots + folders, include_defaults=False)


def _runs_code(manager: Any, name: str) -> bool:
    """Whether a task executes generated code. Only its YAML is read, as loading it runs code."""
    return any(config.get("unsafe_code") for config in _configs(manager, name, set()))


def _with_local_rows(manager: Any, name: str, file: str, scratch: Path) -> str:
    """Write a task YAML that reads every split from `file`, and return its path.

    The few-shot examples come from that file too.
    """
    entry, rows = manager.task_index[name], Path(file).expanduser()
    if name not in manager.all_subtasks:
        raise ConfigError(f"{name} is a group, and a file holds one task's rows.", "Name a task.")
    if not rows.is_file():
        raise DataError(f"{file}: no such file.", f"Name the file that holds the rows of {name}.")
    split = entry.cfg.get("test_split") or entry.cfg.get("validation_split")
    config = {
        "include": str(entry.yaml_path),
        "dataset_path": _LOADERS.get(suffix_of(file), "json"),
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {split: str(rows.absolute())}},
        **{key: split for key in _SPLITS if entry.cfg.get(key)},
        "fewshot_split": None if entry.cfg.get("fewshot_config", {}).get("samples") else split,
        "test_split": split,  # lm-eval keeps an item out of its own shots only if these agree
    }
    path = scratch / f"{storage.digest(name)}.yaml"
    path.write_text(yaml.safe_dump(config), "utf-8")
    return str(path)


def _task_folders() -> dict[str, str]:
    """The folder of each built-in task, or "" for a group or a tag, which may span folders."""
    manager = TaskManager()
    tasks = ((name, manager.task_index[name].yaml_path) for name in manager.all_subtasks)
    folders = {name: path.parent.relative_to(_BUILT_IN).as_posix() for name, path in tasks}
    return dict.fromkeys(manager.all_tasks, "") | folders


def _configs(manager: Any, member: Any, seen: set[str]) -> Iterator[dict[str, Any]]:
    """Yield the config of a task, or of every member of a group or a tag."""
    if isinstance(member, str):
        if member in seen or not (entry := manager.task_index.get(member)):
            return
        seen.add(member)
        member = entry.cfg or {"task": sorted(entry.tags)}
    yield member
    inner = member.get("task") or member.get("group") or []
    for one in inner if isinstance(inner, list) else [inner]:
        yield from _configs(manager, one, seen)
