"""The reference of DPO and KTO: the model as the run starts. It is scored once, and never held."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from tunesmith import progress
from tunesmith.data.batching.packing import Packer
from tunesmith.data.tokenize.examples import Example
from tunesmith.evaluation import preferences
from tunesmith.inference import logprobs
from tunesmith.models.forward.base import Forward
from tunesmith.objectives.base import RunContext
from tunesmith.runs import scores


class Reference:
    """The starting model's log-probability of every answer that a run will meet."""

    def __init__(
        self, run: RunContext, beside: Callable[[Sequence[Example]], list[Example]] = lambda _: []
    ) -> None:
        """`beside` gives the examples that a step scores beside its own."""
        self._run, self._beside = run, beside

    @cached_property
    def logprobs(self) -> dict[int, float]:
        """The scores so far, by each sequence's `key`."""
        return scores.read_reference(self._run.folder.reference)

    def unscored(self) -> Iterator[list[Example]]:
        """The examples that still lack a score.

        They come as training will pack them, so that both round alike and the first margins are 0.
        """
        spec = self._run.spec
        with progress.task("Scoring the reference", spec.batches.steps_in_first_epoch) as task:
            for examples in spec.batches.first_epoch():
                yield from filter(self._lacks_any, (examples, self._beside(examples)))
                task.advance()
            for held_out in spec.held_out.by_label().values():
                yield from filter(self._lacks_any, preferences.windows(held_out))

    def score(self, examples: list[Example], model: Forward, packer: Packer) -> None:
        """Score examples with `model`, which must have the weights that the run started with."""
        for key, value in logprobs.by_key(model, packer, examples, self._run.between).items():
            self.logprobs.setdefault(key, value)

    def save(self) -> None:
        """Write the scores into the run folder."""
        if self._run.world.is_main and self.logprobs:
            scores.write_reference(self._run.folder.reference, self.logprobs)

    def _lacks_any(self, examples: list[Example]) -> bool:
        return any(s.key not in self.logprobs for example in examples for s in example)
