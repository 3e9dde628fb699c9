"""The one training loop."""

from collections.abc import Callable, Iterator

from tunesmith.data.batching.packing import Batches
from tunesmith.training.step import Learner, StepRecord


def train_steps(
    learner: Learner, batches: Batches, between: Callable[[], None] = lambda: None
) -> Iterator[StepRecord]:
    """`between` may raise before any pack: the weights are then as the last step left them."""
    for batch in batches.after(learner.state.step):
        record = None
        while record is None:  # more than once only while fp16 finds its loss scale
            losses = []
            for pack in batch.packs:
                between()
                losses.append(learner.accumulate(pack, batch))
            record = learner.update(batch, float(sum(losses)))
        yield record
