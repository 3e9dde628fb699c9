"""Forgetting: the loss on a few ordinary chats, which no fine-tune should raise by much."""

import json
from contextlib import suppress
from importlib import resources

import torch

from tunesmith.data.batching.packing import Packer
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import Conversation, Message, SkippedRowError
from tunesmith.data.tokenize.examples import Example, encode_conversation
from tunesmith.models.forward.base import Forward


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
def chat_loss(
    forward: Forward, packer: Packer, chat: ChatFormat, max_length: int, system: str | None
) -> float | None:
    """The mean loss on the ordinary chats' answers, or None if none fits in `max_length`."""
    if not (examples := encode_chats(ordinary_chats(), chat, max_length, system)):
        return None
    packs = packer.pack(examples)
    own = sum(forward(pack.to(forward.compute.device)).cross_entropy().item() for pack in packs)
    total, targets = packer.world.total(own, sum(len(pack.labels) for pack in packs))
    return total / targets
