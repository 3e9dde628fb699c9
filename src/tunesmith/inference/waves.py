"""Waves: replies that are prefilled together, share a KV cache, and then decode in step."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tunesmith.data.batching.packing import Packer
from tunesmith.inference.generate import ReplyStream, is_greedy
from tunesmith.inference.sampling import Draw, next_tokens
from tunesmith.models.forward.base import Forward
from tunesmith.models.forward.packed import PackedForward
from tunesmith.ops.kv_cache import JoinedCaches
from tunesmith.ops.pack import Pack
from tunesmith.ops.sequence import TokenSequence


class Row:
    """One reply in a wave. Its draws depend on its own seed alone."""

    def __init__(self, text: ReplyStream) -> None:
        ids, self.text = text.request.ids, text
        self.prompt = TokenSequence(np.array(ids, np.int32), np.zeros(len(ids), bool))
        self.new = text.request.options.max_new_tokens
        self.last = 0
        self._random = np.random.default_rng(text.request.options.seed)

    def draw(self) -> Draw | None:
        """How its next token is sampled, or None if it takes the likeliest."""
        options = self.text.request.options
        if is_greedy(options):
            return None
        return Draw(options.temperature, options.top_p, self._random.random())

    def write(self, token: int) -> bool:
        """Add one more token, and return whether the reply goes on."""
        self.last = token
        self.text.add(token)
        if is_done := self.text.is_done:
            self.text.end()
        return not is_done


class Wave:
    """The rows that are still being written, with their KV cache."""

    def __init__(self, forward: PackedForward, rows: list[Row]) -> None:
        """`rows` are `in_order`."""
        self.rows = rows
        self.cache = forward.new_cache([row.prompt for row in rows], max(row.new for row in rows))

    def begin(
        self, forward: PackedForward, packer: Packer, between: Callable[[], None]
    ) -> list[Row]:
        """Read the prompts, and write each row's first token. Returns the rows that are done."""
        firsts = []
        for group in packer.group([row.prompt for row in self.rows]):
            between()
            pack = Pack.of(group).to(forward.compute.device)
            firsts.append(forward.read_prompts(pack, self.cache))
        return _write([self], torch.cat(firsts))


def decode(forward: PackedForward, waves: Sequence[Wave]) -> list[Row]:
    """Write one more token of every row. Returns those that are done, which leave their waves."""
    if len(waves) > 1 and forward.state_tokens:  # a hybrid's states cannot be joined for one step
        return [row for wave in waves for row in decode(forward, [wave])]
    cache = waves[0].cache if len(waves) == 1 else JoinedCaches([wave.cache for wave in waves])
    return _write(waves, forward.read_next([r.last for wave in waves for r in wave.rows], cache))


def in_waves(forward: Forward, packer: Packer, longest: int) -> PackedForward | None:
    """The forward pass, if it can write many sequences of up to `longest` tokens at once."""
    # Past a threshold RoPE changes for a whole pass, so the rows could not be kept apart.
    is_short = all(longest <= threshold for threshold in packer.thresholds)
    is_able = isinstance(forward, PackedForward) and forward.fusion.has_kv_cache and is_short
    return forward if is_able else None  # type: ignore[return-value]


def divided(rows: Iterable[Row], room: int, most: int, state: int = 0) -> Iterator[list[Row]]:
    """Up to `most` rows at a time, whose cache fits in `room` tokens. Neighbours share the most.

    A row's recurrent state counts as `state` tokens.
    """
    wave: list[Row] = []
    longest = new = 0
    for row in in_order(rows):
        longest, new = max(longest, len(row.prompt)), max(new, row.new)
        common = row.prompt.shared_with(wave[0].prompt) if wave else 0
        if wave and (
            len(wave) == most or common + (len(wave) + 1) * (longest - common + new + state) > room
        ):
            yield wave
            wave, longest, new = [], len(row.prompt), row.new
        wave.append(row)
    yield wave


def in_order(rows: Iterable[Row]) -> list[Row]:
    """The rows in the packer's order."""
    return sorted(rows, key=lambda row: row.prompt.ids.tobytes())


def _write(waves: Sequence[Wave], logits: Tensor) -> list[Row]:
    rows = [row for wave in waves for row in wave.rows]
    tokens = next_tokens(logits, [row.draw() for row in rows])
    if choosing := [(n, row.text.choosing) for n, row in enumerate(rows) if row.text.choosing]:
        on_host = logits.cpu()
        for number, choice in choosing:
            tokens[number] = choice.step(on_host[number])
    goes = {row: row.write(token) for row, token in zip(rows, tokens, strict=True)}
    for wave in waves:
        going = [goes[row] for row in wave.rows]
        wave.rows = [wave.rows[index] for index in wave.cache.keep(going)] if any(going) else []
    return [row for row in rows if not goes[row]]
