"""`Objective`, the seam between the training loop and the loss, and the values that cross it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

from torch import Tensor

from tunesmith.config import LEARNABLE_METRICS
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batch, Packer
from tunesmith.evaluation.loss import measure_loss
from tunesmith.evaluation.result import Evaluation
from tunesmith.models.forward.base import Forward
from tunesmith.objectives.scorers import RunContext, Scorer
from tunesmith.objectives.traits import SFT, Traits
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack


@dataclass(frozen=True, slots=True)
class Loss:
    """One pack's loss and named metrics, all as sums.

    The step adds each up over its packs and workers, and divides it by the objective's normalizer.
    The metrics then go into `metrics.jsonl` and TensorBoard under their names.
    """

    total: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)


LossFunction = Callable[[Outputs, Pack], Loss]


class Pass(NamedTuple):
    """One forward and backward pass of a step: a pack, and the loss to take of its outputs."""

    pack: Pack
    loss: LossFunction


class Objective(ABC):
    """A training loss. A subclass needs only `loss`, and has SFT's rows and defaults.

    How a step is divided into packs, or among workers, must not change the result. So `loss`
    returns a sum, and the step divides by the `normalizer` of the whole batch.
    """

    traits: ClassVar[Traits] = SFT
    run: RunContext  # set before the first step, so that a subclass has `__init__` to itself

    @cached_property
    def beta(self) -> float:
        return self.run.settings.objective.beta or 0.0

    @cached_property
    def temperature(self) -> float:
        return self.run.settings.objective.temperature

    @abstractmethod
    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        """The summed loss of one pack, from the outputs of the model that is being trained."""

    def normalizer(self, batch: Batch) -> float:
        """What the summed loss is divided by: the whole step's trained tokens, by default."""
        return batch.trained_tokens

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        """The batch to train on, with whatever the loss needs set on its sequences.

        It is called again if the step is repeated, after running out of memory or overflowing fp16.
        """
        return batch

    @property
    def scorer(self) -> Scorer | None:
        """The source of another model's log-probabilities, if the loss needs any."""
        return None

    def passes(self, batch: Batch) -> Iterator[Pass]:
        """This worker's passes. Each pack is scored while no activations are held."""
        scorer = self.scorer
        for pack in batch.packs:
            yield Pass(scorer.score(pack) if scorer else pack, self.loss)

    def evaluate(self, examples: Subset, model: Forward, packer: Packer) -> Evaluation:
        """The loss on held-out examples, with a span for each row. By default, cross-entropy."""
        return measure_loss(model, packer, examples, self.run.spec.chat.tokenizer, self.run.between)

    @property
    def measure(self) -> str | None:
        """The name of the scores in the spans that `evaluate` returns, if they mean anything."""
        if self.traits.measure:
            return self.traits.measure
        return "exact_match" if self.run.settings.evaluation.metric in LEARNABLE_METRICS else None
