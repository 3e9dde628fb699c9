"""The data's side of a memory estimate: sequence lengths, pack sizes and tokens per step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tunesmith.backends import Backend
from tunesmith.backends.world import World
from tunesmith.config import RunSettings
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Batches, Packer, weight_of
from tunesmith.data.tokenize.examples import Example
from tunesmith.ops.recurrence import STRIDE
from tunesmith.ops.sequence import TokenSequence

_SAMPLED_STEPS, _SAMPLED_WORKERS = 40, 4


@dataclass(frozen=True, slots=True)
class Workload:
    """Token counts that describe a job's data, measured on its batches or assumed from a length."""

    longest: int  # tokens in the longest sequence
    fullest: int  # tokens in the largest pack, before any memory limit
    trained_share: float = 1.0  # the share of that pack's tokens that are trained
    step_tokens: float = 0.0  # computed by one worker in a step, on average
    mean_length: float = 0.0
    mean_trained_share: float = 1.0
    steps: int | None = None
    longest_held_out: int = 0
    held_out_tokens: int = 0  # over all of the run's evaluations and other scoring passes
    sequences: int = 1  # the most in a pack
    inherited: int = 0  # the most tokens in a pack's shared prefixes, counted for each heir
    uneven: bool = False  # packs come in many sizes
    cached_tokens: int = 0  # tokens in the KV cache during generation
    image_tokens: int = 0  # of the largest image
    images: float = 0.0  # the tokens of all the distinct images
    image_share: float = 0.0  # of the tokens that are computed
    # For some sequences: the tokens that they add to a pack, and those that a mixer repeats.
    pieces: tuple[tuple[int, int], ...] = ()

    def padding_share(self, chunk: int) -> float:
        """The tokens that fill each sequence's last chunk in a mixer, for each real token."""
        pieces = self.pieces or ((self.longest, 0),)
        padding = sum(-(own + repeated) % chunk + repeated for own, repeated in pieces)
        return padding / max(1, sum(own for own, _ in pieces))


def packer(
    backend: Backend,
    thresholds: tuple[int, ...],
    tuned: bool,
    budget: int | None = None,
    inherited_share: float = 0,
) -> Packer:
    """The sample packer for a device. The plain path gets one sequence per pack.

    `thresholds` are the lengths at which RoPE scaling changes, and `budget` limits a pack's tokens.
    """
    enough, most = backend.pack_tokens
    share = max(inherited_share, Packer(0).inherited_share)  # attending to a token is never free
    return Packer(budget or most, thresholds, enough, inherited_share=share) if tuned else Packer(0)


def as_trained(examples: Sequence[Example], settings: RunSettings) -> Sequence[Example]:
    """A step's examples. Sampled replies are assumed to be all long and all different."""
    new = _sampled_tokens(settings)
    if not new:
        return examples

    def with_reply(prompt: TokenSequence, token: int) -> TokenSequence:
        reply = np.full(min(new, settings.data.max_length - len(prompt)), token)
        ids = np.append(prompt.ids, reply).astype(np.int32)
        return TokenSequence(ids, np.arange(len(ids)) >= len(prompt))

    replies = range(settings.objective.generations)
    return [tuple(with_reply(prompt, number) for number in replies) for (prompt,) in examples]


def of_run(batches: Batches, held_out: Subset, evaluations: int, settings: RunSettings) -> Workload:
    """The workload of a training run, measured on its first steps.

    No later pack is larger, because the largest of these becomes the run's packing limit.
    """
    workers = batches.packer.world.size
    worlds = [World(rank, workers) for rank in range(min(workers, _SAMPLED_WORKERS))]
    sampled = min(batches.steps, _SAMPLED_STEPS)
    steps = [as_trained(batches.of_step(step + 1), settings) for step in range(sampled)]
    packers = [replace(batches.packer, world=world) for world in worlds]
    packs = [pack for one in packers for examples in steps for pack in one.pack(examples)]
    tokens, lengths = sum(len(p.ids) for p in packs), [n for p in packs for n in p.lengths]

    new, longest = _sampled_tokens(settings), batches.examples.longest
    if sampled == batches.steps:
        longest = max(lengths)
    elif new:
        longest = min(longest + new, settings.data.max_length)
    # The steps' worth of forward passes with no gradient: a reference's, a baseline's or sampling.
    passes = settings.traits.reference_passes * batches.steps_in_first_epoch
    passes += settings.traits.passes_in_step * batches.steps
    scored = passes * tokens // sampled // len(worlds)
    weights = [weight_of(pack, batches.packer.inherited_share) for pack in packs]
    fullest = max(weights)
    large = [pack for pack, weight in zip(packs, weights, strict=True) if weight > 0.8 * fullest]
    most_targets = max(len(pack.labels) for pack in large) if longest <= fullest else fullest
    return Workload(
        longest=longest,
        fullest=fullest,
        trained_share=min(1, most_targets / fullest),
        step_tokens=tokens / sampled / len(worlds),
        mean_length=sum(n * n for n in lengths) / sum(lengths),
        mean_trained_share=min(1, sum(len(pack.labels) for pack in packs) / tokens),
        pieces=tuple((s.own, min(s.inherited, STRIDE)) for p in large[:8] for s in p.segments),
        sequences=max(len(pack.segments) for pack in packs),
        inherited=max(sum(pack.lengths) - len(pack.ids) for pack in packs),
        uneven=len({len(pack.ids) for pack in packs}) > 2,
        image_share=sum(int((pack.ids < 0).sum()) for pack in packs) / tokens,
        steps=batches.steps,
        longest_held_out=held_out.longest,
        held_out_tokens=(held_out.tokens + new * len(held_out)) * evaluations // workers + scored,
    )


def _sampled_tokens(settings: RunSettings) -> int:
    """The most tokens in a reply that is sampled for training, or 0 if none is."""
    return (settings.objective.max_new_tokens or 0) if settings.traits.samples else 0


def of_length(length: int, batch_size: int, steps: int | None, unlimited: Packer) -> Workload:
    """The workload assumed without data: every example has `length` tokens, all of them trained."""
    in_pack = max(1, min(batch_size, (unlimited.enough or 0) // length))
    return Workload(
        longest=length,
        fullest=in_pack * length,
        sequences=in_pack,
        step_tokens=batch_size * length,
        mean_length=length,
        steps=steps,
        longest_held_out=length,
    )


def of_evaluation(longest: int, tokens: int, unlimited: Packer) -> Workload:
    """The workload of scoring `tokens` tokens, in sequences of at most `longest`."""
    fullest = max(longest, min(tokens, unlimited.budget))
    return Workload(longest, fullest, step_tokens=tokens, uneven=True)


def of_generation(prompt: int, rows: int, cached: int, unlimited: Packer) -> Workload:
    """The workload of answering `rows` prompts at once, with `cached` tokens in the KV cache."""
    work = of_evaluation(prompt, rows * prompt, unlimited)
    return replace(work, trained_share=min(1, rows / work.fullest), cached_tokens=cached)
