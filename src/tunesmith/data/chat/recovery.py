"""Finding the system prompt and tools of tokenised chats, in stores that did not count them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import QUESTION
from tunesmith.data.formats.content import BrokenRowError, Json, Message
from tunesmith.data.tokenize.tokenizer import ESCAPE

_SYSTEM = Message("system", "System0")
_FUNCTION_START = re.compile(r'\{\s*"(name|description)":')


class Recovery:
    """Undoes a chat template, as far as the start of a prompt goes."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat

    def opening(self, ids: list[int]) -> tuple[str, list[Json]]:
        """A prompt's system prompt and tools. Either is empty if the tokens do not prove it."""
        prompt = self._chat.tokenizer.decode(ids)
        # A system prompt may spell tools out itself, so the template must be seen to write them.
        for tools in (_tools_in(prompt), []):
            if (system := self._system(prompt, tools)) is not None:
                return system, tools
        return "", []

    def _system(self, prompt: str, tools: Sequence[Json]) -> str | None:
        """The system prompt with which the template begins `prompt`, given these tools."""
        if (bare := self._lead([QUESTION], tools)) and prompt.startswith(bare):
            return ""  # any that it has is the template's own
        before, _, after = self._lead([_SYSTEM, QUESTION], tools).partition(_SYSTEM.content)
        # Where only white space parts it from the question, the two cannot be told apart.
        if not (after.strip() and prompt.startswith(before) and after in prompt[len(before) :]):
            return None
        system = prompt.removeprefix(before).partition(after)[0]
        # Tools that are not JSON may follow it, behind a control token.
        return self._chat.tokenizer.escape(system).partition(ESCAPE)[0]

    def _lead(self, turns: Sequence[Message], tools: Sequence[Json]) -> str:
        """What the template writes before the first question, or "" if it refuses these turns."""
        try:
            ids = self._chat.prompt_ids(turns, tools)
        except BrokenRowError:
            return ""
        return self._chat.tokenizer.decode(ids).partition(QUESTION.content)[0]


def _tools_in(prompt: str) -> list[Json]:
    """The tools that a prompt lists as JSON."""
    tools, decoder = [], json.JSONDecoder()
    for start in _FUNCTION_START.finditer(prompt):
        with suppress(ValueError):
            function = decoder.raw_decode(prompt, start.start())[0]
            if function.keys() >= {"description", "parameters"}:
                tools.append({"type": "function", "function": function})
    return tools
