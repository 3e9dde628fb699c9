"""Finding the special tokens that were typed into a text: an end token, or a chat's markers."""

import re
from collections.abc import Iterable

# The end tokens of well-known model families. Data is often written for another model.
_KNOWN = (
    *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eot|>"),
    *("<|eom_id|>", "<end_of_turn>", "<turn|>", "<|end|>", "<|return|>", "<|end_of_turn|>"),
    *("<|END_OF_TURN_TOKEN|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
_MOST_REPEATS = 8
# The first marker of a chat in a well-known template, after any start token.
_FIRST_TURN = re.compile(
    r"\s*(<[^<>\s]{1,30}>\s*)?"
    r"(<\|(im_start|start_header_id|start|system|user)\|>|<start_of_turn>|<\|turn>|\[INST\]"
    "|<\uff5cUser\uff5c>)"
)


def opens_a_chat(text: str) -> bool:
    """Whether a text begins as a chat does once a well-known template has rendered it."""
    return bool(_FIRST_TURN.match(text))


def end_tokens(own: Iterable[str]) -> tuple[str, ...]:
    """A model's own end tokens and the well-known ones. An ordinary word is never one."""
    return (*(token for token in own if token.startswith(("<", "["))), *_KNOWN)


def without_end(text: str, tokens: tuple[str, ...]) -> tuple[str, str]:
    """The text before its trailing end tokens, and the first of those, or "" if it has none."""
    found = ""
    for _ in range(_MOST_REPEATS):
        if not (trimmed := text.rstrip()).endswith(tokens):
            break
        token = next(token for token in tokens if trimmed.endswith(token))
        before = trimmed.removesuffix(token)
        if token == "</s>" and before.rfind("<s>") > max(before.rfind("</s>"), 0):
            break  # it closes HTML's strikethrough
        text, found = before.rstrip(" "), token
    return text, found
