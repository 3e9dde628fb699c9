"""The body of a chat-completions request, in the fields that one server turns out to accept."""

import logging
import re
import threading
from collections.abc import Mapping
from typing import Any

from tunesmith.synthesis.writers import TOP_P, Order

log = logging.getLogger(__name__)

Body = dict[str, Any]

REASONING_TOKENS = 4096

# A field that a server may refuse, and what takes its place. GPT-5 refuses all but `seed`, which
# Gemini refuses.
_REPLACEMENTS = {
    "max_tokens": "max_completion_tokens",
    "seed": None,
    "top_p": None,
    "temperature": None,
}


class RequestBodies:
    """Makes each request's body, and learns from the server's replies what to change in the next.

    The user's `extra` fields are sent as they are, whatever the server says of them.
    """

    def __init__(self, model: str, extra: Mapping[str, Any]) -> None:
        self._model, self._extra = model, extra
        self._refused = {name for name, instead in _REPLACEMENTS.items() if instead in extra}
        self._reasoning_tokens = 0
        self._lock = threading.Lock()

    def of(self, order: Order) -> Body:
        """The body that asks for `order`."""
        usual = {
            "model": self._model,
            "messages": [{"role": turn.role, "content": turn.content} for turn in order.prompt],
            "max_tokens": order.tokens + self._reasoning_tokens,
            "temperature": order.temperature,
            "top_p": TOP_P,
            "seed": order.seed,
        }
        names = {name: _REPLACEMENTS[name] if name in self._refused else name for name in usual}
        body = {new: usual[name] for name, new in names.items() if new} | dict(self._extra)
        return {name: value for name, value in body.items() if value is not None}

    def note_refusal(self, message: str) -> None:
        """Stop sending the fields that a server's error `message` names."""
        named = {name for name in _REPLACEMENTS if re.search(rf"\b{name}\b", message)}
        with self._lock:
            new = named - self._refused - self._extra.keys()
            self._refused = self._refused | new
        for name in sorted(new):
            instead = _REPLACEMENTS[name]
            outcome = f"`{instead}` is sent instead" if instead else "it is left out"
            log.info(f"The teacher's server refuses `{name}`, so {outcome}.")

    def note_reasoning(self) -> None:
        """Leave room for reasoning, since a reply reached its limit before it had begun."""
        with self._lock:
            is_news, self._reasoning_tokens = not self._reasoning_tokens, REASONING_TOKENS
        if is_news:
            log.warning(
                f"The teacher reasons first, so each reply may take {REASONING_TOKENS:,} more "
                "tokens. Switching that off with --teacher-extra-body is faster and cheaper."
            )
