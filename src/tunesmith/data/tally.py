"""Counts of what became of a source's rows, and of their flaws. Rows read = used + skipped."""

import json
import math
from dataclasses import dataclass, field

from tunesmith.data.formats import columns
from tunesmith.data.formats.columns import Columns
from tunesmith.data.formats.content import Conversation
from tunesmith.errors import first_few

OTHER_TEXTS = "\0"  # counts the texts that come after the first distinct ones
# What may be wrong with a row that is trained all the same. `{}` takes the flaw's detail.
FLAWS = {
    "cut": "cut short at --max-length, with no stop token to learn.",
    "split": "longer than --max-length, and so split. Raise it to the length of the shards.",
    "too_long": "some examples are left out, since their prompts are too long ({} tokens needed).",
    "other_columns": "the named columns are not there, so others with known names were read.",
    "rendered": "`text` has chat markers, which are trained as plain text. Give chats as "
    "`messages`, or add --keep-special-tokens.",
    "rendered_chat": "a chat that is already rendered, whose markers are trained as plain text.",
    "structure": "`{}` spells a list of messages or parts, and is trained as that text.",
    "no_roles": "`{}` lists texts with no roles, read as the user's and the assistant's in turn.",
    "empty_turn": "{} is empty. It stays as context, and the chat's other answers are trained.",
    "partly_masked": "part of `{}` is marked as not to be trained, so none of that turn is.",
    "unanswerable": "questions that have no answer are left out.",
    "lost_reasoning": "a turn that is only context has reasoning, which the template leaves out. "
    "--chat-template builtin keeps it.",
    "garbled": "text that was once decoded wrongly, as `cafÃ©`.",
    "mended": "text that was once decoded wrongly has been mended.",
    "replaced": "the character U+FFFD, which stands for one that some program has lost.",
    "folded": "this model's tokenizer does not keep the white space of code.",
    "end_token": "the text ends with {}, typed by hand. The model's own end token replaces it.",
    "stop_removed": "the answer ends with the stop sequence {}, which the end token replaces.",
    # Only the token stores of earlier releases have these.
    "stop_sequence": "the answer ends with the stop sequence {}. Remove it, or it is learned.",
    "secret": "it holds a secret ({}), which a model could repeat.",
    "secret_removed": "a secret has been taken out ({}).",
}
# The flaws that stop a run if too many rows have them, and their remedies.
STOPPING_FLAWS = {
    "rendered_chat": "Give the chats as `messages`, or if the template was this model's, add "
    "--keep-special-tokens.",
    "structure": "If it is a chat, save the data as JSONL, with each chat under `messages`.",
    "partly_masked": "Mark whole turns.",
    "garbled": "Add --fix-text to mend it.",
    "replaced": "Export the data again as UTF-8.",
    "folded": "Use a model for code.",
}

_MOST_NAMES, _MOST_TEXTS, _MOST_REASONS = 20, 8, 5
_MOST_LABELS, _LONGEST_LABEL = 1000, 80
_SUMS = (
    *("used", "chats", "labelled", "broken", "unknown", "misread", "too_long", "incomplete"),
    *("beyond_context", "examples", "tokens", "trained_tokens"),
)
_MOST_DISTINCT = {  # of the counts whose keys are texts from the data
    **dict.fromkeys(("systems", "tool_lists", "template_kwargs"), _MOST_TEXTS),
    **dict.fromkeys(("labels", "lost_labels"), _MOST_LABELS),
}


@dataclass(frozen=True, slots=True)
class Skipped:
    """A row that is not trained on, and why."""

    file: str
    row: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}, row {self.row}: {self.reason}"


@dataclass(slots=True)
class Tally:
    """The counts for some rows. Token stores keep them as JSON, so a new field needs a default."""

    used: int = 0
    chats: int = 0  # among the used; the others are documents
    broken: int = 0  # among the skipped
    unknown: int = 0  # among the broken: in no known format
    misread: int = 0  # among the broken: with a field that could give the row another meaning
    too_long: int = 0  # among the skipped
    beyond_context: int = 0  # among the too long and the cut: longer than the model's context
    incomplete: int = 0  # among the skipped: with only a part of an example
    labelled: int = 0  # among the used: marked as a good answer
    examples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    needed_length: int = 0  # the `max_length` that its chats need, within the model's context
    shapes: dict[str, int] = field(default_factory=dict)  # rows in each format
    remedies: dict[str, int] = field(default_factory=dict)  # and the broken rows that each mends
    flaws: dict[str, list[int]] = field(default_factory=dict)  # of used rows: count, first row
    unused_fields: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    skipped: list[tuple[int, str]] = field(default_factory=list)  # row and reason
    details: dict[str, str] = field(default_factory=dict)  # of each flaw, in its first row
    dropped_fields: list[str] = field(default_factory=list)  # the unused that could carry meaning
    tasks: dict[str, list[int]] = field(default_factory=dict)  # untrainable: count, first row
    unknown_columns: Columns = field(default_factory=dict)  # of rows in which no answer was found
    named_columns: Columns = field(default_factory=dict)  # the prompts and answers that flags named
    image_files: dict[str, str] = field(default_factory=dict)  # a hash of each, or "" if unread
    prompt_fields: dict[str, int] = field(default_factory=dict)  # used rows with each in the prompt
    secrets: list[tuple[int, str]] = field(default_factory=list)  # row, and the kinds removed
    held_out_rows: list[int] = field(default_factory=list)  # by what their `split` says
    labels: dict[str, int] = field(default_factory=dict)  # used rows with each short answer
    lost_labels: dict[str, int] = field(default_factory=dict)  # the same of unusable rows
    # The chats, anchors aside, with each system prompt, template arguments and tools. "" is none.
    systems: dict[str, int] = field(default_factory=dict)
    template_kwargs: dict[str, int] = field(default_factory=dict)
    tool_lists: dict[str, int] = field(default_factory=dict)

    @property
    def read(self) -> int:
        return self.used + len(self.skipped)

    @property
    def cut(self) -> int:
        return self.flaws.get("cut", [0])[0]

    def flag(self, flaw: str, row: int, count: int = 1, detail: str = "") -> None:
        self.flaws.setdefault(flaw, [0, row])[0] += count
        if detail:
            self.details.setdefault(flaw, detail)

    def refuse(self, task: str, row: int, count: int = 1) -> None:
        self.tasks.setdefault(task, [0, row])[0] += count

    def leave_unused(self, names: list[str], dropped: list[str]) -> None:
        self.unused_fields = list(dict.fromkeys(self.unused_fields + names))[:_MOST_NAMES]
        self.dropped_fields = list(dict.fromkeys(self.dropped_fields + dropped))[:_MOST_NAMES]

    def count_chat(self, chat: Conversation) -> None:
        first = chat.messages[0]
        _count_text(self.systems, first.content if first.role == "system" else "", 1, _MOST_TEXTS)
        tools = json.dumps(chat.tools, ensure_ascii=False) if chat.tools else ""
        _count_text(self.tool_lists, tools, 1, _MOST_TEXTS)
        arguments = json.dumps(chat.chat_template_kwargs, sort_keys=True)
        _count_text(self.template_kwargs, arguments, 1, _MOST_TEXTS)

    def count_label(self, answer: str, is_lost: bool) -> None:
        """Count a row's answer, if it is short enough to be the name of a class."""
        if len(answer) <= _LONGEST_LABEL and (label := answer.strip()):
            _count_text(self.lost_labels if is_lost else self.labels, label, 1, _MOST_LABELS)

    def add(self, later: "Tally") -> None:
        """Add the counts of later rows."""
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(later, name))
        for name in ("shapes", "remedies", "prompt_fields", *_MOST_DISTINCT):
            for key, rows in getattr(later, name).items():
                _count_text(getattr(self, name), key, rows, _MOST_DISTINCT.get(name, math.inf))
        for flaw, (count, row) in later.flaws.items():
            self.flag(flaw, row, count, later.details.get(flaw, ""))
        for task, (count, row) in later.tasks.items():
            self.refuse(task, row, count)
        columns.merge(self.unknown_columns, later.unknown_columns)
        columns.merge(self.named_columns, later.named_columns)
        self.needed_length = max(self.needed_length, later.needed_length)
        self.leave_unused(later.unused_fields, later.dropped_fields)
        self.image_files |= later.image_files
        self.held_out_rows += later.held_out_rows
        self.notices += later.notices
        self.secrets += later.secrets
        self.skipped += later.skipped


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _count_text(counts: dict[str, int], text: str, count: int, most: float) -> None:
    key = text if text in counts or len(counts) < most else OTHER_TEXTS
    counts[key] = counts.get(key, 0) + count


@dataclass(slots=True, kw_only=True)
class FileReport(Tally):
    """The counts for one source, and where it came from."""

    name: str
    path: str | None  # if it is a file, which may change while a run is stopped
    fingerprint: str
    part: int = 0  # which DATA it came from
    label: str = ""  # the name of its evaluation set
    is_optional: bool = False  # it was found in a folder, and may not be data at all

    def reasons(self) -> str:
        """An indented line for each of the first reasons for skipping, with its rows."""
        rows: dict[str, list[int]] = {}
        for row, reason in self.skipped:
            rows.setdefault(reason, []).append(row)
        text, left = "", len(self.skipped)
        for reason, (first, *others) in list(rows.items())[:_MOST_REASONS]:
            text += f"\n  {Skipped(self.name, first, reason)}"
            if others:
                text += f" (also {first_few(others, 5)})"
            left -= 1 + len(others)
        return f"{text}\n  and {left:,} more" if left else text
