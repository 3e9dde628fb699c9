"""The one training loop."""

from collections.abc import Callable, Iterator

from tunesmith.data.batching.packing import Batches
from tunesmith.training.step import StepRecord, TrainStep


def train_steps(
    train_step: TrainStep, batches: Batches, between: Callable[[], None] = lambda: None
) -> Iterator[StepRecord]:
    """`between` may raise before any pack: the weights are then as the last step left them."""
    for batch in batches.after(train_step.state.step):
        record = None
        while record is None:  # more than once only while fp16 finds its loss scale
            losses = []
            for pack in batch.packs:
                between()
                losses.append(train_step.accumulate(pack, batch))
            record = train_step.update(batch, float(sum(losses)))
        yield record
