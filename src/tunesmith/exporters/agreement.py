"""Whether an export predicts the next token as the trained model does."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from tunesmith.backends import HOST, memory
from tunesmith.backends.devices import Compute
from tunesmith.config import MemoryOptions
from tunesmith.errors import ExportError
from tunesmith.models.build import quietly
from tunesmith.models.sources import Target
from tunesmith.models.structure import decoder_layers
from tunesmith.models.vision import ImageInputs, tower_of
from tunesmith.models.weights.files import WeightSource
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence

log = logging.getLogger(__name__)

COSTLY, RUINED = 0.1, 3.0  # divergences of a quantised model, for a warning and for a refusal

# The mean divergence, in nats, past which an export is broken. Rounding gives a hundredth of it.
_LIMITS = {"fp32": 0.002, "fp16": 0.02, "bf16": 0.1, "q8_0": 0.2, "adapter": 0.02}
_LENGTH, _POSITIONS = 48, 8  # tokens of each prompt, and the last of them that are compared
_AGAIN = "Check the disk, and export again. For GGUF, also upgrade llama.cpp."


@dataclass(frozen=True, slots=True)
class Agreement:
    """How closely an export's next-token distributions match the trained model's."""

    runtime: str
    format: str
    divergence: float  # the mean KL divergence over the positions, in nats
    same_choice: int  # positions at which the top tokens agree
    positions: int

    def __str__(self) -> str:
        return (
            f"In {self.runtime}, the {self.format} export predicts the same token as the trained "
            f"model at {self.same_choice} of {self.positions} positions (KL divergence "
            f"{self.divergence:.2g})."
        )

    def required(self, remedy: str = _AGAIN) -> "Agreement":
        """Return this result, or raise if the divergence is past the format's limit."""
        if not self.divergence <= _LIMITS[self.format]:
            fail(f"it is not the trained model. {self}", remedy)
        return self

    def tolerated(self, finest: str) -> "Agreement":
        """As `required`, for a quantised model. A warning advises the type `finest`."""
        if not self.divergence <= RUINED:
            raise ExportError(f"Nothing was exported. {self}", "Quantise it to more bits.")
        if self.divergence > COSTLY:
            remedy = "leave --quantize out" if self.format == finest else f"use --quantize {finest}"
            log.warning(f"{self.format} changes this model's answers. Try them, or {remedy}.")
        return self


def fail(reason: str, remedy: str = _AGAIN) -> NoReturn:
    """Raise the error for an export that did not pass a check."""
    problem = f"The export failed its check, so it was not kept: {reason.rstrip('.')}."
    raise ExportError(problem, remedy) from None


def contexts_with_images(examples: Sequence[TokenSequence]) -> list[list[int]]:
    """The last few prefixes of the first example that has an image, if there is one."""
    for sequence in examples:
        if len(in_images := np.flatnonzero(sequence.ids < 0)):
            ends = range(in_images[-1] + 2, len(sequence))[-_POSITIONS:]
            return [sequence.ids[:end].tolist() for end in ends]
    return []


def contexts_of(prompts: Sequence[list[int]], limit: int | None = None) -> list[list[list[int]]]:
    """For each prompt, the prefixes whose next token is compared: the last few, in its answer."""
    tails = [ids[:-1][-min(_LENGTH, limit or _LENGTH) :] for ids in prompts]
    return [[ids[:end] for end in range(1, len(ids) + 1)][-_POSITIONS:] for ids in tails]


@torch.no_grad()
def predictions(
    target: Target, contexts: list[list[list[int]]], weights: WeightSource | None = None
) -> Tensor:
    """Next-token log-probabilities [contexts, vocabulary], in fp32, streaming layer by layer.

    A single prompt may have images, if the model needs nothing but their embeddings.
    """
    memory.keep_freed_pages(False)
    placement = target.place(Compute(HOST.device, "fp32"), weights)
    depth = len(decoder_layers(placement.model))
    placement.apply(MemoryOptions(narrow_weights=True, stream_layers=depth), 1)
    longest = [torch.tensor(group[-1]) for group in contexts]
    # Padding comes last, where no token that is compared can see it.
    ids = torch.nn.utils.rnn.pad_sequence(longest, batch_first=True)
    with quietly(), ExitStack() as stack:
        if ids.min() < 0:
            prompt = TokenSequence(ids[0].int().numpy(), np.zeros(ids.shape[1], bool))
            images = ImageInputs.of(Pack.of([prompt]), tower_of(placement.model), 0)
            stack.enter_context(images.embedded(placement.model.get_input_embeddings()))
            ids = images.ids[None]
        logits: Tensor = placement.model(input_ids=ids, use_cache=False).logits
    del placement  # in a reference cycle, which `release` collects
    HOST.release()
    rows = [logits[n, len(context) - 1] for n, group in enumerate(contexts) for context in group]
    return torch.stack(rows).float().log_softmax(-1)


def compare(
    expected: Tensor, found: Tensor | Sequence[Mapping[int, float]], runtime: str, format_: str
) -> Agreement:
    """Measure KL(expected || found). If `found` has only the top tokens, the rest count as one."""
    divergence, same = 0.0, 0
    for ours, theirs in zip(expected.double(), found, strict=True):
        if isinstance(theirs, Tensor):
            ids, q = torch.arange(len(theirs)), theirs.double().exp()
        else:
            ids, q = torch.tensor([*theirs]), torch.tensor([*theirs.values()]).double().exp()
        same += int(ids[q.argmax()] == ours.argmax())
        p, q = (torch.cat([x, 1 - x.sum()[None]]).clamp(1e-6) for x in (ours[ids].exp(), q))
        divergence += float((p * (p / q).log() - p + q).sum()) / len(expected)
    return Agreement(runtime, format_, divergence, same, len(expected))
