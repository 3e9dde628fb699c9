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
    is_sft = asked.objective == "sft" or asked.teacher_writes
    is_whole = not (asked.from_scratch or asked.stream or data.eval)
    stratify = is_whole and (
        is_sft and task.has_labels(data.train) if asked.stratify is None else asked.stratify
    )
    has_task = is_sft and not asked.from_scratch
    metric = task.default_metric(data.train, preprocessor.chat) if has_task else "loss"
    lists_facts = facts.are_listed(data.train, preprocessor.chat, metric)
    fraction = defaults.eval_fraction(asked.eval_fraction, data.train, stratify, lists_facts)
    resolved = preprocessor.options.model_dump(exclude={"objective"}) | {
        "max_length": data.max_length,
        "eval_fraction": 0.0 if data.eval else fraction,
        "stratify": stratify,
        "metric": asked.metric or metric,
        "keep": asked.keep or ("last" if asked.from_scratch else "best"),
    }
    asked = portable(asked.model_copy(update=resolved))
    train, held_out = data.divide(asked, preprocessor.chat.tokenizer)
    batch, epochs, rate = (
        _from_scratch(asked, base, train)
        if asked.from_scratch
        else _for_tuning(asked, base, train, metric, lists_facts)
    )
    steps = defaults.total_steps(asked.max_steps, epochs, len(train), batch)
    if asked.eval_batches:
        held_out = held_out.capped(asked.eval_batches * batch, asked.seed)
    unless_asked = defaults.optimizer(asked.from_scratch) | defaults.of_objective(asked.objective)
    unless_asked |= {
        "learning_rate": max(max(p.start, p.end) for p in asked.phases) if asked.phases else rate,
        "preserve": defaults.preserve(asked, preprocessor.chat, metric, data.train),
        "eval_every": defaults.eval_every(steps, batch, train, held_out),
    }
    chosen = {
        "model": asked.model if asked.from_scratch else base.name,
        "method": asked.method,
        "batch_size": batch,
        "epochs": None if asked.max_steps else epochs,
    }
    settings = RunSettings.parse(unless_asked | asked.model_dump(exclude_none=True) | chosen)
    if settings.final_learning_rate > settings.learning_rate:
        raise ConfigError(
            f"final_learning_rate is above the peak of {settings.learning_rate:g}.",
            "Lower it, or raise --learning-rate.",
        )
    return settings


def portable(asked: Settings) -> Settings:
    """The settings with paths that work from any folder."""
    paths = {"tokenizer": asked.tokenizer, "task_folder": asked.task_folder}
    paths["data_root"] = asked.data_root
    paths |= {"initial_adapter": asked.initial_adapter, "teacher": asked.teacher}
    paths["model"] = None if from_scratch.named_size(asked) else asked.model
    changes: dict[str, object] = {name: _absolute(path) for name, path in paths.items() if path}
    parts = [task.partition("=") for task in asked.tasks or ()]
    changes["tasks"] = [
        name + sign + (file and _absolute(file)) for name, sign, file in parts
    ] or None
    for name in ("questions", "other_questions", "passages"):
        changes[name] = [_absolute(file) for file in getattr(asked, name) or ()] or None
    changes["metric"] = asked.metric and _portable_function(asked.metric)
    changes["reward"] = asked.reward and list(map(_portable_function, asked.reward))
    changes["callbacks"] = asked.callbacks and list(map(_portable_function, asked.callbacks))
    changes["chat_template"] = templates.portable(asked.chat_template)
    return asked.model_copy(update=changes)


def _portable_function(name: str) -> str:
    file, colon, function = name.rpartition(":")
    return _absolute(file) + colon + function if file.endswith(".py") else name


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if os.path.exists(path) else name  # noqa: PTH110 (never raises)


def _epochs(asked: Settings, train: Subset | Blocks) -> float | None:
    return asked.max_tokens / train.tokens if asked.max_tokens else asked.epochs


def _for_tuning(
    asked: Settings, base: ModelSource, train: Subset | Blocks, metric: str, lists_facts: bool
) -> tuple[int, float, float]:
    """The batch size, the epochs and the learning rate for data that `metric` suits."""
    usual = defaults.PROMPTS_IN_A_STEP if asked.reward else defaults.batch_size(len(train))
    batch = asked.batch_size or usual
    epochs = defaults.epochs(len(train), batch, metric, asked.objective, lists_facts)
    if isinstance(train, Subset) and train.store.is_code:
        batch, epochs = defaults.for_code(len(train))
    return (
        asked.batch_size or batch,
        _epochs(asked, train) or epochs,
        defaults.learning_rate(asked.method, base, asked.objective),
    )


def _from_scratch(
    asked: Settings, base: ModelSource, train: Subset | Blocks
) -> tuple[int, float, float]:
    sizes, tokens = model_shape.measure(base), train.tokens
    epochs = _epochs(asked, train) or defaults.token_budget(sizes.parameters, tokens) / tokens
    length = -(-tokens // len(train))
    batch = asked.batch_size or defaults.scratch_batch_size(epochs * tokens, length)
    budget = asked.max_steps * batch * length if asked.max_steps else epochs * tokens
    in_layers = max(1, sizes.parameters - sizes.tables)
    return batch, epochs, defaults.scratch_learning_rate(in_layers, budget)
