"""How likely a model finds given continuations, with shared prefixes computed once."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from tunesmith import progress
from tunesmith.data.batching.packing import Packer
from tunesmith.data.tokenize.examples import Example
from tunesmith.inference.engine import Engine
from tunesmith.models.forward.base import Forward
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence


@torch.no_grad()
def by_key(
    forward: Forward, packer: Packer, examples: Sequence[Example], between: Callable[[], None]
) -> dict[int, float]:
    """The log-probability of each sequence's trained tokens, by its `key`, on every worker."""
    found: list[tuple[int, float]] = []
    for pack in packer.pack(examples):
        between()
        sums = pack.sum_by_sequence(forward(pack.to(forward.compute.device)).logprobs())
        found += zip((sequence.key for sequence in pack.sequences), sums.tolist(), strict=True)
    return {key: value for theirs in packer.world.gather(found) for key, value in theirs}


def score(
    engine: Engine, sequences: Sequence[TokenSequence], between: Callable[[], None] = lambda: None
) -> list[tuple[float, bool]]:
    """Each sequence's log-probability, and whether greedy decoding gives its trained tokens."""
    found = {sequence.key: (0.0, True) for sequence in sequences}
    scored = [sequence for sequence in sequences if sequence.trained.any()]
    longest, tokens = max(map(len, scored), default=1), sum(map(len, scored))
    with (
        engine.for_evaluation(longest, max(tokens, 1)) as (path, packer),
        progress.task("Scoring", len(scored)) as task,
    ):
        for group in replace(packer, longest=0).group(scored):
            between()
            pack = Pack.of(group, longest=0)
            log_probs, likeliest = (x.cpu() for x in path.scores(pack.to(path.compute.device)))
            sums = torch.bincount(pack.owners, log_probs.double(), len(group))
            misses = torch.bincount(pack.owners[likeliest != pack.labels], minlength=len(group))
            for sequence, total, missed in zip(group, sums.tolist(), misses.tolist(), strict=True):
                found[sequence.key] = (total, not missed)
            task.advance(len(group))
    return [found[sequence.key] for sequence in sequences]
