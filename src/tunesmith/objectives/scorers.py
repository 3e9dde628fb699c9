"""Scorers: the sources of another model's log-probabilities, none of which holds a second model."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from tunesmith import progress
from tunesmith.backends.world import World
from tunesmith.config import RunSettings
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Packer
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.examples import Example
from tunesmith.evaluation import preferences
from tunesmith.inference import logprobs
from tunesmith.inference.engine import Engine
from tunesmith.models.forward.base import Forward
from tunesmith.models.layers import adapter_disabled
from tunesmith.ops.outputs import Outputs, TopK
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence
from tunesmith.runs import scores
from tunesmith.runs.folder import RunFolder
from tunesmith.setup.run_spec import RunSpec


@dataclass(frozen=True, slots=True)
class RunContext:
    """What an objective may use of its run. The folder is filled only when training begins."""

    spec: RunSpec
    folder: RunFolder
    world: World
    model: Forward  # the model in training
    engine: Engine  # the same model, to sample from
    is_resumed: bool  # from a checkpoint
    between: Callable[[], None]  # to call between passes; it raises if the run is to stop
    fitted: Callable[[Callable[[Packer], None]], None]  # repeats work that runs out of memory
    starting_weights: Callable[[], AbstractContextManager[None]]  # puts those into `model`

    @property
    def settings(self) -> RunSettings:
        return self.spec.settings

    @property
    def examples(self) -> Subset:
        """The examples that the run trains on."""
        examples = self.spec.batches.examples
        assert isinstance(examples, Subset)
        return examples


class Scorer(Protocol):
    """Another model, with whose log-probabilities a loss compares the trained model's."""

    def prepare(self) -> float:
        """Make any scores that are stored. Returns the seconds to add to the run's time."""

    def score(self, pack: Pack) -> Pack:
        """The pack with the other model's log-probabilities on its sequences."""


@dataclass(frozen=True, slots=True)
class FrozenBase:
    """The base model under a LoRA adapter, run live. It sets `reference_logprobs`."""

    model: Forward
    temperature: float = 1.0

    def prepare(self) -> float:
        return 0.0

    def outputs(self, pack: Pack) -> Outputs:
        """All of the base model's predictions for a pack."""
        with adapter_disabled(self.model.model):
            return self.model(pack.to(self.model.compute.device))

    @torch.no_grad()
    def score(self, pack: Pack) -> Pack:
        parts = pack.split(self.outputs(pack).tempered(self.temperature).logprobs())
        return pack.carrying(reference_logprobs=parts)


class StoredReference:
    """The model as the run starts, which scores each answer once. It sets `reference`."""

    def __init__(
        self, run: RunContext, extra: Callable[[Sequence[Example]], list[Example]] | None = None
    ) -> None:
        """`extra` gives the examples that a step needs scores for, besides its own."""
        self._run = run
        self._extra = extra
        self.logprobs: dict[int, float] = {}  # by each sequence's `key`

    def prepare(self) -> float:
        run, began = self._run, time.monotonic()
        self.logprobs = scores.read_reference(run.folder.reference)
        with progress.hidden():
            if not any(map(self._lacks_scores, self._groups())):
                return 0.0
        try:
            with run.starting_weights():
                for examples in filter(self._lacks_scores, self._groups()):
                    run.fitted(partial(self._add, examples))
        finally:  # an interrupted run keeps what it has scored
            if run.world.is_main and self.logprobs:
                scores.write_reference(run.folder.reference, self.logprobs)
        return time.monotonic() - began

    def score(self, pack: Pack) -> Pack:
        totals = [self.logprobs[one.key] if one.targets else 0.0 for one in pack.sequences]
        return pack.carrying(reference=totals)

    def _groups(self) -> Iterator[list[Example]]:
        """All that the run will meet, grouped as it will be packed then.

        Both passes then round alike, so the first margins are exactly 0 in bf16 too.
        """
        spec = self._run.spec
        with progress.task("Scoring the reference", spec.batches.steps_in_first_epoch) as task:
            for examples in spec.batches.first_epoch():
                yield examples
                if self._extra:
                    yield self._extra(examples)
                task.advance()
            for held_out in spec.held_out.by_label().values():
                yield from preferences.windows(held_out)

    def _lacks_scores(self, examples: list[Example]) -> bool:
        return any(one.key not in self.logprobs for example in examples for one in example)

    def _add(self, examples: list[Example], packer: Packer) -> None:
        found = logprobs.by_key(self._run.model, packer, examples, self._run.between)
        for key, logprob in found.items():
            self.logprobs.setdefault(key, logprob)


@dataclass(frozen=True, slots=True)
class StoredTeacher:
    """A teacher's top logits, which were stored before the student loaded. It sets `teacher`."""

    run: RunContext
    logits: scores.TopLogits
    tokens: TokenStore  # that the sequences come from

    def prepare(self) -> float:
        return 0.0 if self.run.is_resumed else self.logits.seconds

    def score(self, pack: Pack) -> Pack:
        return pack.carrying(teacher=[self._top_k(sequence) for sequence in pack.sequences])

    def key_of(self, sequence: TokenSequence) -> int:
        """The key of the sequence as the teacher read it, which may be with a longer prompt."""
        example = self.tokens[sequence.example]
        place = [own.key for own in example].index(sequence.key)
        return self.tokens.for_teacher(example)[place].key

    def _top_k(self, sequence: TokenSequence) -> TopK:
        return self.logits.read(self.key_of(sequence)) if sequence.targets else self.logits.empty
