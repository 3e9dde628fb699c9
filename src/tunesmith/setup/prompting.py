"""A run's `Prompting`: worked out from its tokens when it starts, and read back by each command."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import QUESTION
from tunesmith.data.formats import catalog, layouts, messages
from tunesmith.data.formats.content import BrokenRowError, Json, Message
from tunesmith.data.formats.fields import key_of
from tunesmith.data.prompting import PromptColumns, Prompting
from tunesmith.data.references import References
from tunesmith.data.store import TokenStore
from tunesmith.data.tally import OTHER_TEXTS, FileReport
from tunesmith.data.tokenize.tokenizer import ESCAPE
from tunesmith.errors import DataError
from tunesmith.models.sources import Target
from tunesmith.runs.folder import run_around
from tunesmith.setup.preprocessing import chat_format

COLUMN_OPTIONS = ("prompt_column", "answer_column", "text_column")

_NEARLY_ALL = 0.9  # of the chats, so that a typo in one row does not cost the run its prompt
_EXAMINED = 200  # examples of a store that did not count its system prompts
_SYSTEM = Message("system", "System0")
_FUNCTION_START = re.compile(r'\{\s*"(name|description)":')


def of_tokens(tokens: TokenStore, chat: ChatFormat) -> Prompting:
    """How the rows of a store became prompts. `chat` is the format that they were written in."""
    options = tokens.recipe.options
    found = _of_options(options, chat)
    if not (reports := [report for report in tokens.files if report.chats]):
        return found
    systems, tools = _total(r.systems for r in reports), _total(r.tool_lists for r in reports)
    if not all(report.prompt_fields for report in reports):  # an earlier release wrote it
        systems, tools, reports = _recovered(tokens, found.dated(chat), reports)
    system = _shared(systems) or found.system
    rows = References(chat).sample(Subset.whole(tokens), _EXAMINED)
    return replace(
        found,
        reasons=any(row.parsed.reasoning for row in rows),
        system=system,
        systems_differ=not system and 2 * systems[""] < systems.total(),
        tools=json.loads(_shared(tools) or "[]"),
        chat_template_kwargs=json.loads(
            _shared(_total(r.template_kwargs for r in reports)) or "{}"
        ),
        columns=_columns(reports, options.get("prompt_column")),
    )


def of_target(target: Target) -> Prompting:
    """The record beside a model's tokenizer, or for a run that has none, what its tokens show."""
    if stored := Prompting.read(target.tokenizer.folder):
        return stored
    if not (run := run_around(target.tokenizer.name)):
        return Prompting()
    chat = chat_format(target)
    with suppress(DataError):  # it has lost its tokens
        return of_tokens(TokenStore(run.train_tokens), chat)
    return _of_options(run.read_settings().flat(), chat)


def _of_options(options: Mapping[str, Any], chat: ChatFormat) -> Prompting:
    return Prompting(
        template_date=options.get("template_date") if chat.writes_date else None,
        system=options.get("system") or None,
        reading={name: options[name] for name in COLUMN_OPTIONS if options.get(name)},
        max_length=options.get("max_length"),
    )


def _total(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    return sum(map(Counter, counts), Counter[str]())


def _shared(counts: Counter[str]) -> str:
    """The text that nearly all the chats have, or "" if there is none."""
    for text, count in counts.most_common(1):
        if text != OTHER_TEXTS and count >= _NEARLY_ALL * counts.total():
            return text
    return ""


def _columns(reports: list[FileReport], named: str | None) -> PromptColumns:
    """Which columns the rows' prompts and answers came from, with each set that made a prompt."""
    required: list[list[str]] = []
    used, answers = [], []
    for report in reports:
        counts, is_mixed = report.prompt_fields, len(report.shapes) > 1
        used += list(counts)
        in_every_row = [key for key in counts if counts[key] >= report.chats]
        for keys in (shape.split("/") for shape in report.shapes):
            answers += [key for key in keys if key not in counts]
            layout = [key for key in keys if key in counts] if is_mixed else in_every_row
            layout = [key for key in layout if key not in (*layouts.BESIDE_CHAT, "history")]
            is_a_document = is_mixed and keys == [catalog.TEXT.name]
            if layout not in required and not is_a_document:
                required.append(layout)
    return PromptColumns(required, list(dict.fromkeys(used)), list(dict.fromkeys(answers)), named)


def _recovered(
    tokens: TokenStore, chat: ChatFormat, reports: list[FileReport]
) -> tuple[Counter[str], Counter[str], list[FileReport]]:
    """For a store of an earlier release: its system prompts, tools and columns, from a sample."""
    rows = References(chat).sample(Subset.whole(tokens), _EXAMINED)
    openings = [system_and_tools(chat, row.ids) for row in rows]
    systems = Counter(system for system, _ in openings)
    tools = Counter(json.dumps(listed) if listed else "" for _, listed in openings)
    # Which of these a row had was not kept, so each counts unless the tokens rule it out.
    possible = ["history", *layouts.TOOL_KEYS]
    if len(systems) > 1:
        possible += layouts.SYSTEM_KEYS
    if not tokens.shapes <= {*messages.CHAT_KEYS} and any("\n\n" in row.prompt for row in rows):
        possible += ["context", "input"]
    if len(tokens.pictures):
        possible += ["image", "images"]
    named = tokens.recipe.options.get("prompt_column")

    def with_columns(report: FileReport) -> FileReport:
        asked = [*map(key_of, named.split(","))] if named else []
        for keys in (shape.split("/") for shape in report.shapes):
            known = (*messages.CHAT_KEYS, *catalog.CLASSIFIED)
            asked += keys[:-1] or [key for key in keys if key in known]
        counts = dict.fromkeys(possible, 0) | dict.fromkeys(asked, report.chats)
        return replace(report, prompt_fields=counts)

    return systems, tools, list(map(with_columns, reports))


def system_and_tools(chat: ChatFormat, ids: list[int]) -> tuple[str, list[Json]]:
    """Recover a prompt's system prompt and tools, for a token store that did not record them.

    Either is empty if the tokens do not prove it.
    """
    prompt = chat.tokenizer.decode(ids)
    # A system prompt may spell tools out itself, so the template must be seen to write them.
    for tools in (_tools_in(prompt), []):
        bare = _before_question(chat, [QUESTION], tools)
        if bare and prompt.startswith(bare):
            return "", tools  # any system prompt is the template's own
        opening = _before_question(chat, [_SYSTEM, QUESTION], tools)
        before, _, after = opening.partition(_SYSTEM.content)
        system, separator, _ = prompt.removeprefix(before).partition(after or ESCAPE)
        # White space alone could not tell the system prompt from the question.
        if prompt.startswith(before) and after.strip() and separator:
            # Tools that are not JSON may follow it, behind a control token.
            return chat.tokenizer.escape(system).partition(ESCAPE)[0], tools
    return "", []


def _before_question(chat: ChatFormat, turns: Sequence[Message], tools: Sequence[Json]) -> str:
    """What the template writes before the probe question, or "" if it refuses these turns."""
    with suppress(BrokenRowError):
        return chat.tokenizer.decode(chat.prompt_ids(turns, tools)).partition(QUESTION.content)[0]
    return ""


def _tools_in(prompt: str) -> list[Json]:
    """The tools that a prompt lists as JSON."""
    tools = []
    for start in _FUNCTION_START.finditer(prompt):
        with suppress(ValueError):
            function = json.JSONDecoder().raw_decode(prompt, start.start())[0]
            if function.keys() >= {"description", "parameters"}:
                tools.append({"type": "function", "function": function})
    return tools
