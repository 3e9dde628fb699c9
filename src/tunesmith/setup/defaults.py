"""The settings that decide the result, where the user left them open. None depends on hardware."""

import logging
import math

from tunesmith.data.batching.blocks import Blocks
from tunesmith.data.batching.ordering import Subset, steps_per_epoch
from tunesmith.data.store import TokenStore
from tunesmith.models.sources import ModelSource

log = logging.getLogger(__name__)

_MAX_LENGTH = 2048
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 200
_HELD_OUT_CODE = 0.1  # files differ more than chats do
_CODE_EPOCHS = 2
_FEWEST_STEPS, _MOST_EPOCHS = 120, 5
# The usual rates for a model of width 4096. Narrower models take more, as 1 / sqrt(width).
_RATES = {"lora": 2e-4, "full": 2e-5}
# From scratch: Chinchilla's tokens for each parameter, and no more epochs than still teach.
_TOKENS_PER_PARAMETER, _MOST_REPEATS = 20, 4
_HIGHEST_RATE = 3e-3
_MOST_EVALUATIONS, _EVALUATION_SHARE = 10, 0.1


def max_length(asked: int | None, model: ModelSource) -> int:
    length = min(asked or _MAX_LENGTH, model.context or math.inf)
    if asked and length < asked:
        log.warning(f"max_length is {length}, not {asked}: the model has no more positions.")
    return int(length)


def eval_fraction(asked: float | None, tokens: TokenStore) -> float:
    if asked is not None:
        return asked
    share = _HELD_OUT_CODE if tokens.is_code else _HELD_OUT_SHARE
    count = min(int(share * len(tokens)), _MOST_HELD_OUT)
    if not count and tokens.is_code and sum(report.used for report in tokens.files) > 2:
        count = 1
    if not count and len(tokens) >= 4 * sum(report.used for report in tokens.files):
        count = 1  # a few chats are too precious to hold one out; a long document's tail is not
    return count / len(tokens)


def batch_size(examples: int) -> int:
    return 8 if examples <= 5_000 else 16 if examples <= 50_000 else 32


def epochs(examples: int, batch: int) -> int:
    """Little data needs several passes to give enough steps; more than five only memorise it."""
    return min(_MOST_EPOCHS, math.ceil(_FEWEST_STEPS / steps_per_epoch(examples, batch)))


def for_code(examples: int) -> tuple[int, int]:
    """The batch and the epochs. Its examples are long and few, so a step takes fewer of them."""
    batch = max(1, min(batch_size(examples), examples // _FEWEST_STEPS))
    return batch, min(_CODE_EPOCHS, epochs(examples, batch))


def learning_rate(method: str, model: ModelSource) -> float:
    width = max(getattr(model.text_config, "hidden_size", 4096), 256)
    return float(f"{_RATES[method] * math.sqrt(4096 / width):.2g}")


def token_budget(parameters: int, tokens: int) -> int:
    return min(_TOKENS_PER_PARAMETER * parameters, _MOST_REPEATS * tokens)


def scratch_batch_size(budget: float, length: int) -> int:
    """This and the rate follow Step Law (Li and others, 2025): both grow with the tokens."""
    blocks = 0.58 * budget**0.571 / length
    return int(2 ** max(0, math.floor(math.log2(blocks))))


def scratch_learning_rate(parameters: int, budget: float) -> float:
    return float(f"{min(_HIGHEST_RATE, 1.79 * parameters**-0.713 * budget**0.307):.2g}")


def optimizer(from_scratch: bool) -> dict[str, object]:
    if from_scratch:
        return {"schedule": "wsd", "betas": [0.9, 0.95], "weight_decay": 0.1}
    return {"schedule": "cosine", "betas": [0.9, 0.999], "weight_decay": 0.0}


def total_steps(max_steps: int | None, passes: float | None, examples: int, batch: int) -> int:
    return max_steps or max(1, math.ceil((passes or 1) * steps_per_epoch(examples, batch) - 1e-9))


def eval_every(steps: int, batch: int, train: Subset | Blocks, held_out: Subset) -> int:
    """As often as costs a tenth of the training time, and at least once in mid-run."""
    if not len(held_out):
        return 0
    trained_tokens = steps * train.tokens / steps_per_epoch(len(train), batch)
    affordable = _EVALUATION_SHARE * 2 * trained_tokens / held_out.tokens  # no backward pass
    return math.ceil(steps / min(_MOST_EVALUATIONS, max(2, int(affordable))))
