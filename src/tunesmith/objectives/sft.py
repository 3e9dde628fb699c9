"""Supervised fine-tuning (SFT), which on documents is also pre-training."""

from tunesmith.data.batching.packing import Batch
from tunesmith.models.forward.base import Forward
from tunesmith.objectives.base import Loss
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack


class SFT:
    """Next-token cross-entropy, as the mean over all of a step's trained tokens."""

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        return batch

    def normalizer(self, batch: Batch) -> float:
        return batch.trained_tokens

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        return Loss(outputs.cross_entropy())
