"""The seam between the training loop and the loss."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from tunesmith.data.batching.packing import Batch
from tunesmith.models.forward.base import Forward
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack


@dataclass(frozen=True, slots=True)
class Loss:
    """One pack's loss and named metrics, all as sums.

    The step adds each up over its packs and workers, and divides it by the normalizer. The metrics
    then go into `metrics.jsonl` and TensorBoard under their names.
    """

    total: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)


class Objective(Protocol):
    """A training loss. How a batch is packed or divided among workers must not change it."""

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        """The batch with whatever the loss needs beside the data, such as reference outputs.

        It is called again if the step is, after running out of memory or overflowing fp16.
        """

    def normalizer(self, batch: Batch) -> float:
        """What the summed loss is divided by: the whole step's trained tokens, or its pairs."""

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        """The summed loss of one pack, from the outputs of the model that is being trained."""
