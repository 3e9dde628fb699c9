"""Default hyperparameters. They depend on the model and the data, and never on the hardware."""

import logging
import math

from tunesmith.backends import is_compiled
from tunesmith.config import LEARNABLE_METRICS, Settings
from tunesmith.data.batching.blocks import Blocks
from tunesmith.data.batching.ordering import (
    FEWEST_HELD_OUT,
    Subset,
    class_sizes,
    least_held_out,
    steps_per_epoch,
)
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.store import TokenStore
from tunesmith.memory.model_shape import ModelShape
from tunesmith.models.sources import ModelSource
from tunesmith.objectives.traits import SFT, Traits
from tunesmith.setup import task

log = logging.getLogger(__name__)

_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.05, 200
_SMALL_SHARE, _ENOUGH_HELD_OUT = 0.1, 50  # a small dataset gives up more, to be judged by
_MAX_SHARE = 0.2  # of a tiny dataset, that may be held out to have enough rows to judge by
_MAX_HELD_OUT_LABELS = 1000
_HELD_OUT_CODE = 0.1  # files differ more than chats do
_MAX_EPOCHS = 2
_EXACT_EPOCHS = (3, 15)  # at least and at most
_FACT_EPOCHS = (20, 40)  # a fact in one wording is learned after it has been met about 15 times
_EXACT_MAX_STEPS = 2000  # past which more epochs cost more than they gain
# The usual learning rates at hidden size 4096, and the power of the width that divides them.
_LEARNING_RATES = {"lora": (2e-4, 1.0), "full": (2e-5, 0.5)}
TEACHER_TOKENS = 512  # the limit on an answer that a teacher writes
# From scratch: Chinchilla's tokens per parameter, and the epochs past which repeats help little.
_TOKENS_PER_PARAMETER, _MAX_REPEATS = 20, 4
_MAX_LEARNING_RATE = 3e-3
_MIN_EVALUATIONS, _MAX_EVALUATIONS, _EVALUATION_SHARE = 4, 10, 0.05


def eval_fraction(
    requested: float | None, tokens: TokenStore, stratify: bool, lists_facts: bool = False
) -> float:
    """The share of examples to hold out: 5 to 10%, up to 200, and five of each class of labels.

    Chats that are too few to judge by are trained instead, and so is all of a list of facts.
    """
    if requested is not None or lists_facts:
        return requested or 0.0
    share = _HELD_OUT_CODE if tokens.is_code else _HELD_OUT_SHARE
    count = min(int(share * len(tokens)), _MAX_HELD_OUT)
    if count and tokens.has_chats:
        count = max(count, min(int(_SMALL_SHARE * len(tokens)), _ENOUGH_HELD_OUT))
    if stratify:
        of_classes = int(sum(map(least_held_out, class_sizes(tokens))))
        count = max(count, min(of_classes, _MAX_HELD_OUT_LABELS))
    if tokens.has_chats and not tokens.is_code and count < FEWEST_HELD_OUT:
        can_spare = _MAX_SHARE * len(tokens) >= FEWEST_HELD_OUT
        return FEWEST_HELD_OUT / len(tokens) if can_spare else 0.0
    if not count and tokens.is_code and sum(report.used for report in tokens.files) > 2:
        count = 1
    if not count and len(tokens) >= 4 * sum(report.used for report in tokens.files):
        count = 1  # a few chats are too precious to hold one out; a long document's tail is not
    return count / len(tokens)


def preserve(asked: Settings, chat: ChatFormat, metric: str, tokens: TokenStore) -> float:
    """The weight of the anchors. A model that can chat has them, unless its task is narrow."""
    # A base model may have a template too, but does not stop where that ends a turn.
    can_chat = chat.tokenizer.chat_template and chat.stop_id in chat.declared_stops
    if not can_chat or asked.model.from_scratch or is_compiled(asked.parallel.device):
        return 0.0
    if task.is_narrow(metric, tokens):
        return 0.0
    return asked.traits.preserve


def batch_size(examples: int) -> int:
    """The global batch size for fine-tuning on this many examples."""
    return 8 if examples <= 5_000 else 16 if examples <= 50_000 else 32


def for_tuning(
    asked: Settings, model: ModelSource, train: Subset | Blocks, metric: str, lists_facts: bool
) -> tuple[int, float, float]:
    """The batch size, the epochs and the default learning rate for data that `metric` suits."""
    optimizer, examples = asked.optimizer, len(train)
    if isinstance(train, Subset) and train.store.is_code:  # whose examples are long and few
        batch = max(1, min(batch_size(examples), examples // SFT.enough_steps))
        epochs = _epochs(examples, batch, "loss", SFT, lists_facts=False)
    else:
        batch = optimizer.batch_size or asked.traits.batch_size or batch_size(examples)
        epochs = _epochs(examples, batch, metric, asked.traits, lists_facts)
    return optimizer.batch_size or batch, optimizer.epochs or epochs, learning_rate(asked, model)


def _epochs(examples: int, batch: int, metric: str, objective: Traits, lists_facts: bool) -> int:
    """Epochs for the objective's usual steps. Free text soon overfits, and labels go on gaining."""
    steps = steps_per_epoch(examples, batch)
    enough = math.ceil(objective.enough_steps / steps)
    if metric not in LEARNABLE_METRICS:
        return min(_MAX_EPOCHS, enough)
    least, most = _FACT_EPOCHS if lists_facts else _EXACT_EPOCHS
    return min(most, max(enough, min(least, _EXACT_MAX_STEPS // steps)))


def learning_rate(asked: Settings, model: ModelSource) -> float:
    """The peak learning rate for fine-tuning, which is higher for a narrower model."""
    rate, power = _LEARNING_RATES[asked.model.method]
    return _for_width(rate * asked.traits.rate_share, power, model)


def teaching_rate(method: str, model: ModelSource) -> float:
    """The peak learning rate for `teach`. Facts need a higher one than style does."""
    return _for_width(2.5 * _LEARNING_RATES[method][0], 0.5, model)


def _for_width(rate: float, power: float, model: ModelSource) -> float:
    width = max(getattr(model.text_config, "hidden_size", 4096), 512)
    return float(f"{rate * (4096 / width) ** power:.2g}")


def for_pretraining(
    asked: Settings, model: ModelSource, train: Subset | Blocks
) -> tuple[int, float, float]:
    """The batch size, the epochs and the default learning rate for a model from scratch.

    The batch size and the rate follow from the tokens to train on, by Step Law (Li et al., 2025).
    """
    optimizer, shape, tokens = asked.optimizer, ModelShape(model), train.tokens
    usual_budget = min(_TOKENS_PER_PARAMETER * shape.parameters, _MAX_REPEATS * tokens)
    epochs = optimizer.epochs or usual_budget / tokens
    length = math.ceil(tokens / len(train))

    best_blocks = 0.58 * (epochs * tokens) ** 0.571 / length
    batch = optimizer.batch_size or 2 ** max(0, math.floor(math.log2(best_blocks)))

    budget = optimizer.max_steps * batch * length if optimizer.max_steps else epochs * tokens
    in_layers = max(1, shape.parameters - shape.tables)
    rate = min(_MAX_LEARNING_RATE, 1.79 * in_layers**-0.713 * budget**0.307)
    return batch, epochs, float(f"{rate:.2g}")


def optimizer(from_scratch: bool) -> dict[str, object]:
    """The default schedule and AdamW settings, for pre-training or for fine-tuning."""
    if from_scratch:
        return {"schedule": "wsd", "betas": [0.9, 0.95], "weight_decay": 0.1}
    return {"schedule": "cosine", "betas": [0.9, 0.999], "weight_decay": 0.0}


def total_steps(max_steps: int | None, passes: float | None, examples: int, batch: int) -> int:
    """The number of optimizer steps: `max_steps` if given, or else those of `passes` epochs."""
    return max_steps or max(1, math.ceil((passes or 1) * steps_per_epoch(examples, batch) - 1e-9))


def eval_every(steps: int, batch: int, train: Subset | Blocks, held_out: Subset) -> int:
    """The steps between evaluations, or 0 if nothing is held out.

    Evaluation gets a twentieth of the training time, and runs between four and ten times.
    """
    if not len(held_out):
        return 0
    affordable = _EVALUATION_SHARE * training_cost(steps, batch, train) / held_out.tokens - 1
    return math.ceil(steps / min(_MAX_EVALUATIONS, max(_MIN_EVALUATIONS, int(affordable))))


def training_cost(steps: int, batch: int, train: Subset | Blocks) -> float:
    """A run's cost in tokens of a forward pass. The backward pass costs at least as much again."""
    return 2 * steps * train.tokens / steps_per_epoch(len(train), batch)
