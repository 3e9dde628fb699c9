"""The seam between the training loop and the loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from torch import Tensor

from tunesmith.backends.world import World
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batch, Packer
from tunesmith.evaluation.loss import Loss as HeldOutLoss
from tunesmith.inference.engine import Engine
from tunesmith.models.forward.base import Forward
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.run_spec import RunSpec


@dataclass(frozen=True, slots=True)
class RunContext:
    """What an objective may use of its run. The folder is filled only when training begins."""

    spec: RunSpec
    folder: RunFolder
    engine: Engine  # the model in training, to sample from
    world: World
    between: Callable[[], None]  # to call between passes; it raises if the run is to stop

    @property
    def examples(self) -> Subset:
        """The examples that the run trains on."""
        examples = self.spec.batches.examples
        assert isinstance(examples, Subset)
        return examples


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


@runtime_checkable
class HasOwnMeasure(Protocol):
    """An objective that is not judged by the held-out cross-entropy."""

    measure: str | None  # the name of its spans' scores, if they have any

    def evaluate(self, examples: Subset, model: Forward, packer: Packer) -> HeldOutLoss:
        """Its loss on held-out examples, with a span for each row that two models can differ on."""
