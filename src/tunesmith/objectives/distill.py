"""Distillation: the KL divergence from a teacher's stored top logits."""

from collections.abc import Sequence
from functools import cached_property

import torch

from tunesmith import progress
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batch, Packer
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.examples import Example
from tunesmith.data.tokenize.objectives import as_the_teacher_sees
from tunesmith.evaluation import preferences
from tunesmith.evaluation.loss import Loss as HeldOutLoss
from tunesmith.evaluation.loss import Span, Spans
from tunesmith.models.forward.base import Forward
from tunesmith.objectives.base import Loss, RunContext
from tunesmith.ops.outputs import Outputs, TopK
from tunesmith.ops.pack import Pack
from tunesmith.runs.scores import TeacherScores, laid_out


class Distill:
    """KL(teacher || student) at a temperature T, times T squared (Hinton et al., 2015).

    It is the mean over a step's trained tokens. The tokens outside the teacher's top count as one,
    which gives a lower bound of the full divergence that is still 0 for equal models.
    """

    measure: str | None = None

    def __init__(self, run: RunContext) -> None:
        self._run, self._temperature = run, run.spec.settings.objective.temperature
        self._keys: dict[int, int] = {}  # of the teacher's view, by `id` of the student's sequence

    @cached_property
    def teacher(self) -> TeacherScores:
        return TeacherScores(self._run.folder.teacher)

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        self._look_up(batch.examples, self._run.examples.store)
        return batch

    def normalizer(self, batch: Batch) -> float:
        return batch.trained_tokens

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        divergence = outputs.tempered(self._temperature).kl(self._top_k(pack))
        return Loss(self._temperature**2 * divergence)

    @torch.no_grad()
    def evaluate(self, examples: Subset, model: Forward, packer: Packer) -> HeldOutLoss:
        spans: Spans = {}
        with progress.task("Evaluating", len(examples)) as task:
            for window in preferences.windows(examples):
                self._look_up(window, examples.store)
                for pack in packer.pack(window):
                    self._run.between()
                    spans |= self._spans(pack.to(model.compute.device), model)
                task.advance(len(window))
        everyones = {
            k: Span(*v) for theirs in packer.world.gather(spans) for k, v in theirs.items()
        }
        return HeldOutLoss.of(everyones, len(examples))

    def _spans(self, pack: Pack, model: Forward) -> Spans:
        theirs = self._top_k(pack)
        ours = model(pack).tempered(self._temperature).top_k(theirs.ids, theirs.vocabulary)
        sums = pack.sum_by_sequence(self._temperature**2 * theirs.kl_to(ours)).tolist()
        rows = zip(pack.sequences, sums, strict=True)
        return {f"{self._keys[id(s)]:x}": Span(x, s.targets, 0) for s, x in rows if s.targets}

    def _look_up(self, examples: Sequence[Example], store: TokenStore) -> None:
        self._keys = {
            id(own): seen.key
            for example in examples
            for own, seen in zip(example, as_the_teacher_sees(example, store), strict=True)
        }

    def _top_k(self, pack: Pack) -> TopK:
        """The teacher's predictions at a pack's targets, on its device."""
        vocabulary = self._run.spec.chat.tokenizer.size
        k = min(self._run.spec.settings.objective.top_logits, vocabulary - 1)
        scores = [self.teacher.read(self._keys[id(s)]) for s in pack.sequences if s.targets]
        return laid_out(scores, pack, k, vocabulary)
