"""`preserve`: holding a model to how it chatted when the run began, beside any objective.

The anchors are ordinary chats. Their answers are not learned: they only give the places at which
the model's predictions are compared with the starting model's. Those are scored once and stored,
so full fine-tuning needs no second model, and a step no second pass.
"""

import json
from dataclasses import replace
from importlib import resources

import torch
from torch import Tensor

from tunesmith.backends.world import SINGLE
from tunesmith.data.batching.ordering import places_in_step
from tunesmith.data.batching.packing import Batch, Packer
from tunesmith.evaluation.loss import encode_chats
from tunesmith.objectives.scorers import RunContext
from tunesmith.ops.outputs import TopK
from tunesmith.ops.pack import Pack
from tunesmith.runs.scores import TopLogits, by_key

_TOP_LOGITS = 64
_ANCHORS_IN_A_STEP = 4
# A long run pays a quarter as much: after its first steps, only one in four has anchors.
_FIRST_STEPS, _LATER_INTERVAL = 128, 4


def anchor_chats() -> list[dict[str, str]]:
    """Model-written questions and answers. None is among the chats that the verdict measures."""
    text = resources.files(__package__).joinpath("anchors.jsonl").read_text("utf-8")
    return [json.loads(line) for line in text.splitlines()]


class Anchors:
    """A run's anchors, with the starting model as their teacher."""

    def __init__(self, run: RunContext) -> None:
        """Read the starting model's top logits on the anchors, or have it score them now."""
        self._run = run
        # Every other anchor has the run's system prompt, so that chat survives with or without.
        chats, chat, length = anchor_chats(), run.spec.chat, run.settings.data.max_length
        self._examples = encode_chats(chats[::2], chat, length)
        self._examples += encode_chats(chats[1::2], chat, length, run.spec.prompting.system)

        self._stored = TopLogits(
            run.folder.path / "tokens/anchors", _TOP_LOGITS, chat.tokenizer.size
        )
        keys = [anchor.key for (anchor,) in self._examples]
        self._logits = {key: self._stored.read(key) for key in keys if key in self._stored}
        if run.world.any(any(key not in self._logits for key in keys)):
            with run.starting_weights():
                run.fitted(self._score)

    def batch(self, step: int, packer: Packer) -> Batch | None:
        """The anchors of a step, if it has any. They follow from the seed and the step alone."""
        turn, wait = divmod(step, _interval(step))
        if wait or not self._examples:
            return None
        seed = self._run.settings.run.seed
        places = places_in_step(turn, len(self._examples), _ANCHORS_IN_A_STEP, seed)
        return Batch.of(step, [self._examples[place] for place in places], packer)

    def divergence(self, pack: Pack) -> Tensor:
        """KL(starting model || model), summed over a pack's targets."""
        model, empty = self._run.model, self._stored.empty
        logits = [self._logits[one.key] if one.targets else empty for one in pack.sequences]
        pack = pack.carrying(teacher=logits).to(model.compute.device)
        return model(pack).kl(pack.teacher())

    def weight(self, step: int) -> float:
        """What a step's mean divergence counts for, which makes up for the steps without any."""
        return self._run.settings.objective.preserve * _interval(step)

    @torch.no_grad()
    def _score(self, packer: Packer) -> None:
        model, stored = self._run.model, self._stored
        found: dict[int, TopK] = {}
        for pack in replace(packer, world=SINGLE).pack(self._examples):  # each worker needs all
            self._run.between()
            outputs = model(pack.to(model.compute.device))
            found |= by_key(outputs.top_k(stored.k, stored.vocabulary), pack)
        self._logits = found
        if self._run.world.is_main:
            stored.add(found, seconds=0)


def _interval(step: int) -> int:
    return 1 if step <= _FIRST_STEPS else _LATER_INTERVAL
