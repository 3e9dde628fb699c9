"""Finding the system prompt and tools of tokenised chats, in stores that did not count them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import QUESTION, TOOLS
from tunesmith.data.formats.content import BrokenRowError, Json, Message

_SYSTEM = Message("system", "System0")
_TOOL_START = re.compile(r'\{\s*"type":\s*"function"')


class Recovery:
    """Undoes a chat template, as far as the start of a prompt goes."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat

    def opening(self, ids: list[int]) -> tuple[str, list[Json]]:
        """A prompt's system prompt and tools. Either is empty if the tokens do not prove it."""
        prompt = self._chat.tokenizer.decode(ids)
        tools = _tools_in(prompt)
        if prompt.startswith(self._lead([QUESTION], tools)):
            return "", tools  # any system prompt in it is the template's own
        before, _, after = self._lead([_SYSTEM, QUESTION], tools).partition(_SYSTEM.content)
        # Where only white space parts it from the question, the two cannot be told apart.
        if not (after.strip() and prompt.startswith(before)):
            return "", tools
        system, found, _ = prompt.removeprefix(before).partition(after)
        return (system, tools) if found else ("", [])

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
    for start in _TOOL_START.finditer(prompt):
        with suppress(ValueError):
            tool = decoder.raw_decode(prompt, start.start())[0]
            if tool.keys() == TOOLS[0].keys() and "arguments" not in tool["function"]:
                tools.append(tool)
    return tools
