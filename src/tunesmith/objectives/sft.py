"""Supervised fine-tuning (SFT), which on documents is also pre-training."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tunesmith.data.batching.packing import Batch
from tunesmith.objectives.base import Loss, Objective, Pass
from tunesmith.objectives.scorers import FrozenBase
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import Role


def anchor_loss(base: Outputs, outputs: Outputs, pack: Pack) -> Loss:
    """The symmetric KL divergence (Jeffreys, 1946) from the base model, at a pack's targets.

    Forward KL barely penalises tokens that the base finds unlikely, so the reverse KL is added.
    """
    divergence = outputs.kl(base, symmetric=True)
    return Loss(divergence, {"anchor_kl": divergence})


class SFT(Objective):
    """Next-token cross-entropy, as the mean over all of a step's trained tokens.

    A row that is marked as an `anchor` is not learned: a LoRA adapter is held to its base model
    there. Full fine-tuning has no base model left, and learns an anchor like any other row.
    """

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        return Loss(outputs.cross_entropy())

    def passes(self, batch: Batch) -> Iterator[Pass]:
        if self.run.settings.model.method != "lora":
            yield from super().passes(batch)
            return
        anchors = [example for example in batch.examples if example[0].role is Role.ANCHOR]
        lessons = [example for example in batch.examples if example[0].role is not Role.ANCHOR]
        yield from super().passes(replace(batch, examples=lessons))
        base = FrozenBase(self.run.model)
        for pack in batch.packer.pack(anchors):
            yield Pass(pack, partial(anchor_loss, base.outputs(pack)))
