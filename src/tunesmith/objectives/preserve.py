"""`preserve`: holding a model to how it chatted when the run began, beside any objective.

The anchors are ordinary chats. Their answers are not learned: they only give the places at which
the model's predictions are compared with the starting model's. Those are scored once and stored,
so full fine-tuning needs no second model, and a step no second pass.
"""

import json
from dataclasses import replace
from functools import cached_property
from importlib import resources

import torch
from torch import Tensor

from tunesmith.backends.world import SINGLE
from tunesmith.data.batching.ordering import places_in_step
from tunesmith.data.batching.packing import Batch, Packer
from tunesmith.data.tokenize.examples import Example
from tunesmith.evaluation.forgetting import encode_chats
from tunesmith.models.forward.base import Forward
from tunesmith.objectives.base import RunContext
from tunesmith.ops.outputs import TopK
from tunesmith.ops.pack import Pack
from tunesmith.runs.scores import TeacherScores, by_sequence, laid_out

_TOP_LOGITS = 64
_ANCHORS_IN_A_STEP = 4
# A long run pays a quarter as much: after its first steps, only one in four has anchors.
_FIRST_STEPS, _LATER_INTERVAL = 128, 4


def anchor_chats() -> list[dict[str, str]]:
    """Model-written questions and answers. None is among the chats that the verdict measures."""
    text = resources.files(__package__).joinpath("anchors.jsonl").read_text("utf-8")
    return [json.loads(line) for line in text.splitlines()]


class Anchors:
    """A run's anchors, and the starting model's top logits on them."""

    def __init__(self, run: RunContext) -> None:
        self._run, self._settings = run, run.spec.settings
        self._vocabulary = run.spec.chat.tokenizer.size
        self._k = min(_TOP_LOGITS, self._vocabulary - 1)
        self._scores: dict[int, tuple[Tensor, Tensor]] = {}  # by each sequence's `key`

    @cached_property
    def _examples(self) -> list[Example]:
        """Every other anchor has the run's system prompt, so that chat survives with or without."""
        chats, chat, length = anchor_chats(), self._run.spec.chat, self._settings.data.max_length
        bare = encode_chats(chats[::2], chat, length)
        return bare + encode_chats(chats[1::2], chat, length, self._run.spec.prompting.system)

    def load(self) -> bool:
        """Read the run's stored scores. Returns whether every worker has all of them."""
        stored = TeacherScores(self._run.folder.path / "tokens/anchors")
        keys = [sequence.key for (sequence,) in self._examples]
        self._scores = {key: stored.read(key) for key in keys if key in stored}
        return not self._run.world.any(any(key not in stored for key in keys))

    @torch.no_grad()
    def score(self, model: Forward, packer: Packer) -> None:
        """Score the anchors with `model`, which must have the weights that the run started with."""
        found: dict[int, TopK] = {}
        for pack in replace(packer, world=SINGLE).pack(self._examples):  # each worker needs all
            self._run.between()
            outputs = model(pack.to(model.compute.device))
            found |= by_sequence(outputs.top_k(self._k, self._vocabulary), pack)
        self._scores = {key: (top.ids, top.logprobs) for key, top in found.items()}
        if self._run.world.is_main:
            TeacherScores(self._run.folder.path / "tokens/anchors").add(found, seconds=0)

    def batch(self, step: int, packer: Packer) -> Batch | None:
        """The anchors of a step, if it has any. They follow from the seed and the step alone."""
        turn, wait = divmod(step, _interval(step))
        if wait or not self._examples:
            return None
        places = places_in_step(
            turn, len(self._examples), _ANCHORS_IN_A_STEP, self._settings.run.seed
        )
        return Batch.of(step, [self._examples[place] for place in places], packer)

    def divergence(self, model: Forward, pack: Pack) -> Tensor:
        """KL(starting model || model), summed over a pack's targets."""
        scores = [self._scores[sequence.key] for sequence in pack.sequences if sequence.targets]
        pack = pack.to(model.compute.device)
        return model(pack).kl(laid_out(scores, pack, self._k, self._vocabulary))

    def weight(self, step: int) -> float:
        """What a step's mean divergence counts for, which makes up for the steps without any."""
        return self._settings.objective.preserve * _interval(step)


def _interval(step: int) -> int:
    return 1 if step <= _FIRST_STEPS else _LATER_INTERVAL
