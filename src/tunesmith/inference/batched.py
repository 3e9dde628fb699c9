"""Writing many replies at once. Each is the one that its request would get alone.

A wave is a set of replies that are prefilled together, share a KV cache, and decode in step.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from tunesmith import progress
from tunesmith.backends import HOST
from tunesmith.data.batching.packing import Packer
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.inference import generate
from tunesmith.inference.engine import Engine
from tunesmith.inference.generate import OnText, Reply, ReplyStream, Request
from tunesmith.inference.sampling import next_tokens
from tunesmith.models.forward.base import Forward
from tunesmith.models.forward.packed import PackedForward
from tunesmith.ops.kv_cache import JoinedCaches
from tunesmith.ops.pack import Pack


class Wave:
    """The replies that are still being written, with their KV cache."""

    def __init__(self, forward: PackedForward, rows: Iterable[ReplyStream]) -> None:
        self.rows = _in_packing_order(rows)
        prompts = [row.prompt for row in self.rows]
        self.cache = forward.new_cache(prompts, max(row.max_new_tokens for row in self.rows))

    def prefill(
        self, forward: PackedForward, packer: Packer, between: Callable[[], None] = lambda: None
    ) -> list[ReplyStream]:
        """Read the prompts, and write each reply's first token. Returns the finished replies."""
        logits = []
        for group in packer.group([row.prompt for row in self.rows]):
            between()
            pack = Pack.of(group).to(forward.compute.device)
            logits.append(forward.read_prompts(pack, self.cache))
        return _advance([self], torch.cat(logits))


def decode(forward: PackedForward, waves: Sequence[Wave]) -> list[ReplyStream]:
    """Write one more token of every reply. Returns the finished ones, which leave their waves."""
    if len(waves) > 1 and forward.state_tokens:  # a hybrid's states cannot be joined for one step
        return [row for wave in waves for row in decode(forward, [wave])]
    cache = waves[0].cache if len(waves) == 1 else JoinedCaches([wave.cache for wave in waves])
    last_tokens = [row.ids[-1] for wave in waves for row in wave.rows]
    return _advance(waves, forward.read_next(last_tokens, cache))


def in_waves(forward: Forward, packer: Packer, longest: int) -> PackedForward | None:
    """The forward pass, if it can write many sequences of up to `longest` tokens at once."""
    # Past a threshold RoPE changes for a whole pass, so the rows could not be kept apart.
    if any(longest > threshold for threshold in packer.thresholds):
        return None
    return forward if isinstance(forward, PackedForward) and forward.fusion.has_kv_cache else None


def write_all(
    engine: Engine,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    between: Callable[[], None] = lambda: None,
) -> list[Reply]:
    """The reply to each request, in order. `between` is called between steps, and may raise."""
    replies = dict(as_finished(engine, tokenizer, requests, between, "Writing answers"))
    return [replies[index] for index in range(len(requests))]


def as_finished(
    engine: Engine,
    tokenizer: Tokenizer,
    requests: Sequence[Request],
    between: Callable[[], None] = lambda: None,
    name: str | None = None,
    on_text: OnText | None = None,
) -> Iterator[tuple[int, Reply]]:
    """Yield each request's number and reply. With a `name`, show the progress under it."""
    if not requests:
        return
    if name:
        with progress.task(name, len(requests), batch=HOST.most_rows) as task:
            for found in as_finished(engine, tokenizer, requests, between):
                task.advance()
                yield found
        return
    numbers = {ReplyStream(one, tokenizer, on_text): n for n, one in enumerate(requests)}
    engine.expect_images(max(request.image_tokens for request in requests))
    prompt = max(len(request.ids) for request in requests)
    new = max(request.options.max_new_tokens for request in requests)
    with engine.for_batches(prompt, new, len(requests)) as (path, packer, room):
        if forward := in_waves(path, packer, prompt + new):
            for rows in _divided(numbers, room, forward):
                wave = Wave(forward, rows)
                yield from ((numbers[r], r.reply) for r in wave.prefill(forward, packer, between))
                while wave.rows:
                    between()
                    yield from ((numbers[row], row.reply) for row in decode(forward, [wave]))
                del wave  # or two caches would be held at once
            return
    with engine.for_generation(prompt, new) as model:
        for stream, number in numbers.items():
            between()
            yield number, generate.write(model, engine.compute, stream)


def _divided(
    rows: Iterable[ReplyStream], room: int, forward: PackedForward
) -> Iterator[list[ReplyStream]]:
    """Group replies into waves whose KV cache fits in `room` tokens."""
    most = forward.compute.backend.most_rows
    wave: list[ReplyStream] = []
    longest = new = 0
    for row in _in_packing_order(rows):
        longest, new = max(longest, len(row.prompt)), max(new, row.max_new_tokens)
        common = row.prompt.shared_with(wave[0].prompt) if wave else 0
        for_each = longest - common + new + forward.state_tokens
        if wave and (len(wave) == most or common + (len(wave) + 1) * for_each > room):
            yield wave
            wave, longest, new = [], len(row.prompt), row.max_new_tokens
        wave.append(row)
    yield wave


def _in_packing_order(rows: Iterable[ReplyStream]) -> list[ReplyStream]:
    return sorted(rows, key=lambda row: row.prompt.ids.tobytes())


def _advance(waves: Sequence[Wave], logits: Tensor) -> list[ReplyStream]:
    """Add a token to every reply, and drop the finished ones from their waves and caches."""
    rows = [row for wave in waves for row in wave.rows]
    tokens = next_tokens(logits, [row.draw() for row in rows])
    if any(row.choices for row in rows):
        logits = logits.cpu()
    for number, row in enumerate(rows):
        row.add(row.choose(logits[number]) if row.choices else tokens[number])
    for wave in waves:
        going = [not row.has_ended for row in wave.rows]
        wave.rows = [wave.rows[index] for index in wave.cache.keep(going)] if any(going) else []
    return [row for row in rows if row.has_ended]
