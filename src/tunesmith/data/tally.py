"""Counts of what became of a source's rows. Rows read = used + skipped."""

import json
from dataclasses import dataclass, field

from tunesmith.data.formats import columns
from tunesmith.data.formats.columns import Columns
from tunesmith.data.formats.content import Conversation

OTHER_TEXTS = "\0"  # counts the system prompts or lists of tools after the first few distinct ones

_MOST_NAMES, _MOST_TEXTS = 20, 8
_COUNTS = ("used", "chats", "broken", "unknown", "examples", "tokens", "trained_tokens")
_COUNTS_BY_KEY = ("shapes", "remedies", "prompt_fields")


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
    examples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    needed_length: int = 0  # the least `max_length` that holds one of the too-long rows whole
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
    # The chats, anchors aside, with each system prompt and each list of tools as JSON. "" is none.
    systems: dict[str, int] = field(default_factory=dict)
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
        _count_text(self.systems, first.content if first.role == "system" else "")
        tools = json.dumps(chat.tools, ensure_ascii=False) if chat.tools else ""
        _count_text(self.tool_lists, tools)

    def need_length(self, length: int) -> None:
        self.needed_length = min(filter(None, (length, self.needed_length)), default=0)

    def add(self, later: "Tally") -> None:
        for name in _COUNTS:
            setattr(self, name, getattr(self, name) + getattr(later, name))
        for name in _COUNTS_BY_KEY:
            ours, theirs = getattr(self, name), getattr(later, name)
            ours |= {key: ours.get(key, 0) + count for key, count in theirs.items()}
        for ours, theirs in ((self.systems, later.systems), (self.tool_lists, later.tool_lists)):
            for text, count in theirs.items():
                _count_text(ours, text, count)
        for flaw, (count, row) in later.flaws.items():
            self.flag(flaw, row, count, later.details.get(flaw, ""))
        for task, (count, row) in later.tasks.items():
            self.refuse(task, row, count)
        columns.merge(self.unknown_columns, later.unknown_columns)
        columns.merge(self.named_columns, later.named_columns)
        self.need_length(later.needed_length)
        self.leave_unused(later.unused_fields, later.dropped_fields)
        self.image_files |= later.image_files
        self.notices += later.notices
        self.secrets += later.secrets
        self.skipped += later.skipped


def _count_text(counts: dict[str, int], text: str, count: int = 1) -> None:
    key = text if text in counts or len(counts) < _MOST_TEXTS else OTHER_TEXTS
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
