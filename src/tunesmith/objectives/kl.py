"""Anchors: examples on which a LoRA adapter is held to its base model by a KL divergence."""

from dataclasses import replace

from tunesmith.data.batching.packing import Batch
from tunesmith.models.forward.base import Forward
from tunesmith.models.layers import adapter_disabled
from tunesmith.objectives.base import Loss
from tunesmith.objectives.sft import SFT
from tunesmith.ops.outputs import Outputs
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import Role


class AnchoredSFT(SFT):
    """SFT, except that an anchor's loss is the symmetric KL divergence from the base model.

    KL(base || model) alone would hardly mind a new favourite token.
    """

    def prepare(self, batch: Batch, model: Forward) -> Batch:
        if not any(example[0].role is Role.ANCHOR for example in batch.examples):
            return batch
        # A pack at a time, and before its own pass, while no activations are held.
        return replace(batch, packs=(_with_base_outputs(pack, model) for pack in batch.packs))

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        if pack.reference is None:
            return super().loss(outputs, pack)
        learned = outputs.cross_entropy(pack.targets_with(Role.TARGET).float())
        held = outputs.kl(pack.reference, symmetric=True)
        return Loss(learned + held, {"anchor_kl": held})


def _with_base_outputs(pack: Pack, model: Forward) -> Pack:
    # Under FSDP a worker whose pack has no anchor must still run the pass with the others.
    if not (model.is_sharded or any(s.role is Role.ANCHOR for s in pack.segments)):
        return pack
    with adapter_disabled(model.model):
        return replace(pack, reference=model(pack.to(model.compute.device), only=Role.ANCHOR))
