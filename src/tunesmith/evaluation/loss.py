"""Cross-entropy on held-out examples, and on ordinary chats, where a rise shows forgetting."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import resources

import numpy as np
import torch
from torch import Tensor

from tunesmith import progress
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.batching.packing import Packer
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import Conversation, Message, SkippedRowError
from tunesmith.data.tokenize.examples import Example, encode_conversation
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.evaluation.result import MAX_SPANS, Evaluation, Span, Spans, merged
from tunesmith.models.forward.base import Forward
from tunesmith.ops.pack import Pack

_SPAN_TOKENS = 256  # a longer sequence counts as several rows, or two documents could prove nothing
_MIN_LINE_LENGTH = 4  # in characters: a lone bracket is no test


@torch.no_grad()
def measure_loss(
    forward: Forward,
    packer: Packer,
    examples: Subset,
    tokenizer: Tokenizer,
    between: Callable[[], None] = lambda: None,
) -> Evaluation:
    """The mean loss over trained tokens. `between` is called before each pack, and may raise."""
    total, targets = 0.0, 0
    lines: list[bool] = []
    spans: Spans = {}
    with progress.task("Evaluating", examples.tokens // packer.world.size) as task:
        for pack in packer.pack_all(examples):
            between()
            log_probs, likeliest = forward.scores(pack.to(forward.compute.device))
            log_probs, likeliest = log_probs.cpu(), likeliest.cpu()
            total -= log_probs.sum().item()
            targets += len(pack.labels)
            if examples.store.is_code:
                for owner in range(len(pack.segments)):
                    own = pack.owners == owner
                    lines += _exact_lines(pack.labels[own], likeliest[own], tokenizer)
            spans.update(_spans_of(pack, log_probs, likeliest))
            if len(spans) > 2 * MAX_SPANS:
                spans = merged([spans])
            task.advance(len(pack.lineage))
    total, tokens, right, counted = packer.world.sum(total, targets, sum(lines), len(lines))
    spans = merged(packer.world.gather(spans))
    result = Evaluation.of_loss(total, int(tokens), len(examples), spans)
    return replace(result, next_line=right / counted, lines=int(counted)) if counted else result


def _spans_of(pack: Pack, log_probs: Tensor, likeliest: Tensor) -> Iterator[tuple[str, Span]]:
    """Each span of a pack, with its name. The tensors have one value for each target."""
    order = pack.owners.argsort(stable=True)
    ends = np.cumsum([segment.trained for segment in pack.segments])[:-1]
    columns = (pack.labels, -log_probs.double(), likeliest == pack.labels)
    by_sequence = [np.split(column[order].numpy(), ends) for column in columns]
    inputs = pack.ids[pack.lineage].split(pack.lengths)
    for ids, labels, losses, hits in zip(inputs, *by_sequence, strict=True):
        name = hashlib.blake2b(ids.numpy().tobytes() + labels.tobytes(), digest_size=6).hexdigest()
        for start in range(0, len(labels), _SPAN_TOKENS):
            part = slice(start, start + _SPAN_TOKENS)
            span = Span(float(losses[part].sum()), len(losses[part]), bool(hits[part].all()))
            yield f"{name}.{start}", span


def _exact_lines(labels: Tensor, likeliest: Tensor, tokenizer: Tokenizer) -> Iterator[bool]:
    """For each line of code in one sequence, whether greedy decoding would write it exactly.

    That is so if each of its tokens is the likeliest, given the text above and the indentation.
    A line that is cut, by the example's ends or for fill-in-the-middle, does not count.
    """
    ids, special_ids = labels.tolist(), set(tokenizer.control.values())
    line: str | None = None
    is_right = True
    for label, predicted, piece in zip(ids, likeliest.tolist(), tokenizer.pieces(ids), strict=True):
        end, newline, start = piece.partition("\n")
        if label in special_ids:
            line = None
        elif newline:
            # This token may go on into the next line's indentation, which is not asked for.
            ends_alike = predicted == label or tokenizer.decode([predicted]).startswith(end + "\n")
            if line is not None and len((line + end).strip()) >= _MIN_LINE_LENGTH:
                yield is_right and ends_alike
            line, is_right = start.lstrip(), True
        elif line is not None and (line := (line + piece).lstrip()):
            is_right = is_right and predicted == label


def ordinary_chats() -> list[dict[str, str]]:
    """Twelve model-written questions and answers, on everyday matters, sums and code."""
    text = resources.files(__package__).joinpath("ordinary_chats.jsonl").read_text("utf-8")
    return [json.loads(line) for line in text.splitlines()]


def encode_chats(
    rows: list[dict[str, str]], chat: ChatFormat, max_length: int, system: str | None = None
) -> list[Example]:
    """Questions and answers as examples, without those whose prompt fills `max_length`."""
    examples: list[Example] = []
    for row in rows:
        turns = [Message("system", system)] if system else []
        turns += [Message("user", row["question"]), Message("assistant", row["answer"], True)]
        with suppress(SkippedRowError):
            encoded = encode_conversation(Conversation(tuple(turns)), chat, max_length, False)
            examples += encoded.examples
    return examples


@torch.no_grad()
def chat_loss(forward: Forward, packer: Packer, chats: list[Example]) -> float:
    """The mean loss on the answers of a few chats."""
    packs = packer.pack(chats)
    own = sum(forward(pack.to(forward.compute.device)).cross_entropy().item() for pack in packs)
    total, targets = packer.world.sum(own, sum(len(pack.labels) for pack in packs))
    return total / targets
