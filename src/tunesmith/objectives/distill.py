"""Distillation: the KL divergence from a teacher's stored top logits."""

from dataclasses import replace
from functools import cached_property

import torch

from tunesmith import progress
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Packer
from tunesmith.evaluation import preferences
from tunesmith.evaluation.result import Evaluation, Span, Spans
from tunesmith.models.forward.base import Forward
from tunesmith.objectives import traits
from tunesmith.objectives.base import Loss, Objective
from tunesmith.objectives.scorers import StoredTeacher
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack
from tunesmith.runs.scores import TopLogits


class Distill(Objective):
    """KL(teacher || student) at a temperature T, times T squared (Hinton et al., 2015).

    It is the mean over a step's trained tokens. The tokens outside the teacher's top count as one,
    which gives a lower bound of the full divergence that is still 0 for equal models.
    """

    traits = traits.DISTILL

    @cached_property
    def scorer(self) -> StoredTeacher:
        run = self.run
        k = run.settings.objective.top_logits
        logits = TopLogits(run.folder.teacher, k, run.spec.chat.tokenizer.size)
        return StoredTeacher(run, logits, run.examples.store)

    @property
    def measure(self) -> None:
        """A divergence says nothing of which replies would be exactly right."""

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        divergence = outputs.tempered(self.temperature).kl(pack.teacher())
        return Loss(self.temperature**2 * divergence)

    @torch.no_grad()
    def evaluate(self, examples: Subset, model: Forward, packer: Packer) -> Evaluation:
        teacher = replace(self.scorer, tokens=examples.store)
        own: Spans = {}
        with progress.task("Evaluating", len(examples)) as task:
            for window in preferences.windows(examples):
                for pack in packer.pack(window):
                    self.run.between()
                    losses = self._losses(teacher.score(pack).to(model.compute.device), model)
                    for sequence, loss in zip(pack.sequences, losses, strict=True):
                        if sequence.targets:
                            own[f"{teacher.key_of(sequence):x}"] = Span(loss, sequence.targets, 0)
                task.advance(len(window))
        shares = packer.world.gather(own)
        spans = {name: Span(*span) for share in shares for name, span in share.items()}
        return Evaluation.of_spans(spans, len(examples))

    def _losses(self, pack: Pack, model: Forward) -> list[float]:
        """The summed loss of each of the pack's sequences."""
        teacher = pack.teacher()
        student = model(pack).tempered(self.temperature).top_k(teacher.ids, teacher.vocabulary)
        return pack.sum_by_sequence(self.temperature**2 * teacher.kl_to(student)).tolist()
