"""Default hyperparameters. They depend on the model and the data, and never on the hardware."""

import logging
import math

from tunesmith.data.batching.blocks import Blocks
from tunesmith.data.batching.ordering import Subset, steps_per_epoch
from tunesmith.data.store import TokenStore
from tunesmith.models.sources import ModelSource

log = logging.getLogger(__name__)

_MAX_LENGTH = 2048
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.05, 200
_HELD_OUT_CODE = 0.1  # files differ more than chats do
_CODE_EPOCHS = 2
_MIN_STEPS, _MAX_EPOCHS = 120, 5
# The usual learning rates at hidden size 4096. Narrower models take higher ones.
_LEARNING_RATES = {"lora": 2e-4, "full": 2e-5}
# From scratch: Chinchilla's tokens per parameter, and the epochs past which repeats help little.
_TOKENS_PER_PARAMETER, _MAX_REPEATS = 20, 4
_MAX_LEARNING_RATE = 3e-3
_MAX_EVALUATIONS, _EVALUATION_SHARE = 10, 0.1


def max_length(requested: int | None, model: ModelSource) -> int:
    """The maximum sequence length: as requested or 2,048, capped at the model's context length."""
    length = min(requested or _MAX_LENGTH, model.context or math.inf)
    if requested and length < requested:
        log.warning(f"max_length is {length}, not {requested}: that is the model's context length.")
    return int(length)


def eval_fraction(requested: float | None, tokens: TokenStore) -> float:
    """The share of examples to hold out: 5%, or 10% of code, and at most 200 examples."""
    if requested is not None:
        return requested
    share = _HELD_OUT_CODE if tokens.is_code else _HELD_OUT_SHARE
    count = min(int(share * len(tokens)), _MAX_HELD_OUT)
    if not count and tokens.is_code and sum(report.used for report in tokens.files) > 2:
        count = 1
    if not count and len(tokens) >= 4 * sum(report.used for report in tokens.files):
        count = 1  # a few chats are too precious to hold one out; a long document's tail is not
    return count / len(tokens)


def batch_size(examples: int) -> int:
    """The global batch size for fine-tuning on this many examples."""
    return 8 if examples <= 5_000 else 16 if examples <= 50_000 else 32


def epochs(examples: int, batch: int) -> int:
    """Enough epochs for about 120 steps, and at most five, since more only memorise the data."""
    return min(_MAX_EPOCHS, math.ceil(_MIN_STEPS / steps_per_epoch(examples, batch)))


def for_code(examples: int) -> tuple[int, int]:
    """The batch size and epochs for a codebase, whose examples are long and few."""
    batch = max(1, min(batch_size(examples), examples // _MIN_STEPS))
    return batch, min(_CODE_EPOCHS, epochs(examples, batch))


def learning_rate(method: str, model: ModelSource) -> float:
    """The peak learning rate for fine-tuning, scaled by 1 / sqrt(hidden size)."""
    width = max(getattr(model.text_config, "hidden_size", 4096), 256)
    return float(f"{_LEARNING_RATES[method] * math.sqrt(4096 / width):.2g}")


def token_budget(parameters: int, tokens: int) -> int:
    """The tokens to pre-train on: 20 per parameter, in at most four epochs."""
    return min(_TOKENS_PER_PARAMETER * parameters, _MAX_REPEATS * tokens)


def scratch_batch_size(budget: float, length: int) -> int:
    """The pre-training batch size in blocks of `length`, by Step Law (Li et al., 2025)."""
    blocks = 0.58 * budget**0.571 / length
    return int(2 ** max(0, math.floor(math.log2(blocks))))


def scratch_learning_rate(parameters: int, budget: float) -> float:
    """The peak learning rate for pre-training on `budget` tokens, by Step Law (Li et al., 2025)."""
    return float(f"{min(_MAX_LEARNING_RATE, 1.79 * parameters**-0.713 * budget**0.307):.2g}")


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

    Evaluation gets about a tenth of the training time, and runs between two and ten times.
    """
    if not len(held_out):
        return 0
    trained_tokens = steps * train.tokens / steps_per_epoch(len(train), batch)
    affordable = _EVALUATION_SHARE * 2 * trained_tokens / held_out.tokens  # no backward pass
    return math.ceil(steps / min(_MAX_EVALUATIONS, max(2, int(affordable))))
