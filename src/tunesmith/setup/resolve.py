"""Settling each setting that the user left open, so that the run can freeze it."""

import os
from pathlib import Path

from tunesmith.config import RunSettings, Settings
from tunesmith.data.batching.blocks import Blocks
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat import templates
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.errors import ConfigError
from tunesmith.memory import model_shape
from tunesmith.models.sources import ModelSource
from tunesmith.setup import defaults, facts, from_scratch, task
from tunesmith.setup.run_data import RunData


def resolve(
    asked: Settings, base: ModelSource, preprocessor: Preprocessor, data: RunData
) -> RunSettings:
    """The settings with every default filled in. `asked` has its device and precision already."""
    is_sft = asked.objective.name == "sft" or asked.objective.teacher_writes
    is_whole = not (asked.model.from_scratch or asked.data.stream or data.eval)
    stratify = is_whole and (
        is_sft and task.has_labels(data.train)
        if asked.evaluation.stratify is None
        else asked.evaluation.stratify
    )
    has_task = is_sft and not asked.model.from_scratch
    metric = task.default_metric(data.train, preprocessor.chat) if has_task else "loss"
    lists_facts = facts.are_listed(data.train, preprocessor.chat, metric)
    fraction = defaults.eval_fraction(asked.evaluation.fraction, data.train, stratify, lists_facts)
    resolved = preprocessor.options.model_dump(exclude={"objective"}) | {
        "max_length": data.max_length,
        "eval_fraction": 0.0 if data.eval else fraction,
        "stratify": stratify,
        "metric": asked.evaluation.metric or metric,
        "keep": asked.evaluation.keep or ("last" if asked.model.from_scratch else "best"),
    }
    asked = portable(asked.replace(**resolved))
    train, held_out = data.divide(asked, preprocessor.chat.tokenizer)
    batch, epochs, rate = (
        _from_scratch(asked, base, train)
        if asked.model.from_scratch
        else _for_tuning(asked, base, train, metric, lists_facts)
    )
    steps = defaults.total_steps(asked.optimizer.max_steps, epochs, len(train), batch)
    if asked.evaluation.batches:
        held_out = held_out.capped(asked.evaluation.batches * batch, asked.run.seed)
    unless_asked = defaults.optimizer(asked.model.from_scratch) | defaults.of_objective(
        asked.objective.name
    )
    unless_asked |= {
        "learning_rate": max(max(p.start, p.end) for p in asked.optimizer.phases)
        if asked.optimizer.phases
        else rate,
        "preserve": defaults.preserve(asked, preprocessor.chat, metric, data.train),
        "eval_every": defaults.eval_every(steps, batch, train, held_out),
    }
    chosen = {
        "model": asked.model.name if asked.model.from_scratch else base.name,
        "method": asked.model.method,
        "batch_size": batch,
        "epochs": None if asked.optimizer.max_steps else epochs,
    }
    settings = RunSettings.parse(unless_asked | asked.flat(exclude_none=True) | chosen)
    if settings.optimizer.final_learning_rate > settings.optimizer.learning_rate:
        raise ConfigError(
            f"final_learning_rate is above the peak of {settings.optimizer.learning_rate:g}.",
            "Lower it, or raise --learning-rate.",
        )
    return settings


def portable(asked: Settings) -> Settings:
    """The settings with paths that work from any folder."""
    paths = {"tokenizer": asked.model.tokenizer, "task_folder": asked.evaluation.task_folder}
    paths["data_root"] = asked.data.data_root
    paths |= {"initial_adapter": asked.model.initial_adapter, "teacher": asked.objective.teacher}
    paths["model"] = None if from_scratch.named_size(asked) else asked.model.name
    changes: dict[str, object] = {name: _absolute(path) for name, path in paths.items() if path}
    parts = [task.partition("=") for task in asked.evaluation.tasks or ()]
    changes["tasks"] = [
        name + sign + (file and _absolute(file)) for name, sign, file in parts
    ] or None
    for name in ("questions", "other_questions", "passages"):
        changes[name] = [_absolute(file) for file in asked[name] or ()] or None
    changes["metric"] = asked.evaluation.metric and _portable_function(asked.evaluation.metric)
    changes["reward"] = asked.objective.reward and list(
        map(_portable_function, asked.objective.reward)
    )
    changes["callbacks"] = asked.run.callbacks and list(
        map(_portable_function, asked.run.callbacks)
    )
    changes["chat_template"] = templates.portable(asked.data.chat_template)
    return asked.replace(**changes)


def _portable_function(name: str) -> str:
    file, colon, function = name.rpartition(":")
    return _absolute(file) + colon + function if file.endswith(".py") else name


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if os.path.exists(path) else name  # noqa: PTH110 (never raises)


def _epochs(asked: Settings, train: Subset | Blocks) -> float | None:
    return (
        asked.optimizer.max_tokens / train.tokens
        if asked.optimizer.max_tokens
        else asked.optimizer.epochs
    )


def _for_tuning(
    asked: Settings, base: ModelSource, train: Subset | Blocks, metric: str, lists_facts: bool
) -> tuple[int, float, float]:
    """The batch size, the epochs and the learning rate for data that `metric` suits."""
    usual = (
        defaults.PROMPTS_IN_A_STEP if asked.objective.reward else defaults.batch_size(len(train))
    )
    batch = asked.optimizer.batch_size or usual
    epochs = defaults.epochs(len(train), batch, metric, asked.objective.name, lists_facts)
    if isinstance(train, Subset) and train.store.is_code:
        batch, epochs = defaults.for_code(len(train))
    return (
        asked.optimizer.batch_size or batch,
        _epochs(asked, train) or epochs,
        defaults.learning_rate(asked.model.method, base, asked.objective.name),
    )


def _from_scratch(
    asked: Settings, base: ModelSource, train: Subset | Blocks
) -> tuple[int, float, float]:
    sizes, tokens = model_shape.measure(base), train.tokens
    epochs = _epochs(asked, train) or defaults.token_budget(sizes.parameters, tokens) / tokens
    length = -(-tokens // len(train))
    batch = asked.optimizer.batch_size or defaults.scratch_batch_size(epochs * tokens, length)
    budget = (
        asked.optimizer.max_steps * batch * length if asked.optimizer.max_steps else epochs * tokens
    )
    in_layers = max(1, sizes.parameters - sizes.tables)
    return batch, epochs, defaults.scratch_learning_rate(in_layers, budget)
