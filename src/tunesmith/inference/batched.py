"""Writing many replies at once. Each is the one that its request would get alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tunesmith import progress
from tunesmith.config import ReplyOptions
from tunesmith.data.batching.packing import Packer
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.inference import generate
from tunesmith.inference.engine import Engine
from tunesmith.inference.generate import Reply, ReplyStream
from tunesmith.inference.sampling import Draw, next_tokens
from tunesmith.memory.workload import MOST_ROWS
from tunesmith.models.forward.packed import PackedForward
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence


@dataclass(frozen=True, slots=True)
class Request:
    ids: list[int]
    stops: list[int]
    options: ReplyOptions
    until: Sequence[str] = ()  # it also ends once it has written one of these


def write_all(
    engine: Engine,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    between: Callable[[], None] = lambda: None,
    name: str = "Writing answers",
) -> list[Reply]:
    replies = dict(as_finished(engine, tokenizer, requests, between, name))
    return [replies[index] for index in range(len(requests))]


def as_finished(
    engine: Engine,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    between: Callable[[], None],
    name: str,
) -> Iterator[tuple[int, Reply]]:
    """Each reply, after the number of its request."""
    if not requests:
        return
    prompt = max(len(request.ids) for request in requests)
    new = max(request.options.max_new_tokens for request in requests)
    with progress.task(name, len(requests)) as task:
        with engine.for_batches(prompt, new, len(requests)) as (path, packer, room):
            # Past a threshold RoPE changes for a whole pass, so the rows could not be kept apart.
            is_short = all(prompt + new <= threshold for threshold in packer.thresholds)
            if isinstance(path, PackedForward) and path.fusion.has_kv_cache and is_short:
                rows = [_Row(index, request, tokenizer) for index, request in enumerate(requests)]
                for wave in _waves(
                    rows, room, MOST_ROWS[path.compute.device.type], path.state_tokens
                ):
                    for row in _write_wave(path, packer, wave, between):
                        task.advance()
                        yield row.index, row.text.reply
                return
        with engine.for_generation(prompt, new) as model:
            for index, r in enumerate(requests):
                between()
                arguments = (engine.compute, tokenizer, r.ids, r.stops, r.options)
                yield index, generate.write(model, *arguments, until=r.until)
                task.advance()


class _Row:
    def __init__(self, index: int, request: Request, tokenizer: Tokenizer) -> None:
        self.index, self.request = index, request
        self.prompt = TokenSequence(
            np.array(request.ids, np.int32), np.zeros(len(request.ids), bool)
        )
        self.text = ReplyStream(tokenizer, request.stops)
        self.left = request.options.max_new_tokens
        self.last = 0
        self._random = np.random.default_rng(request.options.seed)

    def draw(self) -> Draw | None:
        """How its next token is sampled, or None if it takes the likeliest."""
        options = self.request.options
        if generate.is_greedy(options):
            return None
        return Draw(options.temperature, options.top_p, self._random.random())

    def write(self, token: int) -> bool:
        """Add one more token, and return whether the reply goes on."""
        self.last = token
        self.text.add(self.last)
        self.left -= 1
        is_done = self.text.stopped or not self.left or self.text.contains_any(self.request.until)
        if is_done:
            self.text.end()
        return not is_done


def _waves(rows: list[_Row], room: int, most: int, state: int = 0) -> Iterator[list[_Row]]:
    """In the packer's order, in which neighbours share the most."""
    wave: list[_Row] = []
    longest = new = 0
    for row in sorted(rows, key=lambda row: row.prompt.ids.tobytes()):
        longest, new = max(longest, len(row.prompt)), max(new, row.left)
        common = row.prompt.shared_with(wave[0].prompt) if wave else 0
        if wave and (
            len(wave) == most or common + (len(wave) + 1) * (longest - common + new + state) > room
        ):
            yield wave
            wave, longest, new = [], len(row.prompt), row.left
        wave.append(row)
    yield wave


def _write_wave(
    path: PackedForward, packer: Packer, rows: list[_Row], between: Callable[[], None]
) -> Iterator[_Row]:
    """A row leaves as soon as it is done."""
    prompts = [row.prompt for row in rows]
    cache, device = path.new_cache(prompts, max(row.left for row in rows)), path.compute.device
    firsts = []
    for group in packer.group(prompts):
        between()
        firsts.append(path.read_prompts(Pack.of(group).to(device), cache))
    logits = torch.cat(firsts)
    while True:
        tokens = next_tokens(logits, [row.draw() for row in rows])
        going = [row.write(token) for row, token in zip(rows, tokens, strict=True)]
        yield from (row for row, goes in zip(rows, going, strict=True) if not goes)
        if not any(going):
            return
        between()
        rows = [rows[index] for index in cache.keep(going)]
        logits = path.read_next([row.last for row in rows], cache)
