"""`Prompting`: how a run turned a row into a prompt. Every command and exporter follows it."""

import json
import logging
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any, Self

from tunesmith import storage
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.templates import with_defaults
from tunesmith.data.formats import catalog, layouts, messages, metadata
from tunesmith.data.formats.content import Conversation, Json, Message
from tunesmith.data.formats.fields import key_of
from tunesmith.errors import DataError, ModelError

log = logging.getLogger(__name__)

FORMAT = 1
RECORD = "tunesmith-prompting.json"  # beside the tokenizer, in a result, a checkpoint or an export
# What a column of bare texts is usually called.
TEXTS = (
    *catalog.CLASSIFIED,
    *("message", "body", "content", "description", "comment", "document", "email", "ticket"),
)
COULD_ENTER = {  # the columns whose names alone would put them in a prompt
    *(*messages.CHAT_KEYS, *catalog.CLASSIFIED, *layouts.BESIDE_CHAT, "history"),
    *layouts.prompt_parts("instruction"),
}


@dataclass(frozen=True, slots=True)
class ColumnSelection:
    """The columns of one file that its prompts are read from."""

    keys: frozenset[str] | None = None  # None stands for all
    named: str | None = None  # as for --prompt-column, if they are not found by their names

    def of(self, row: Mapping[str, object]) -> Mapping[str, object]:
        """A row with only those columns."""
        if self.keys is None:
            return row
        return {name: value for name, value in row.items() if key_of(name) in self.keys}


@dataclass(frozen=True, slots=True)
class PromptColumns:
    """The columns of a run's data, each as `key_of` spells it."""

    required: list[list[str]]  # for each shape of row, the columns in all of its prompts
    used: list[str]  # the columns that went into any prompt
    answers: list[str]
    named: str | None = None  # as --prompt-column gave them

    def select(
        self, names: Iterable[str], source: str, named: str | None = None
    ) -> ColumnSelection:
        """The columns to read from a file that has `names`. Raises if it does not fit the run.

        `named` are columns that the user has named in place of the run's.
        """
        present = {key_of(name): name for name in names}
        of_texts = {key for layout in self.required for key in layout}.intersection(TEXTS)
        beside = {_root(key) for key in self.used} - of_texts
        if named:
            keys = {key_of(name) for name in (named, *named.split(","))}
            return ColumnSelection(frozenset({*keys, *map(_root, keys), *beside}), named)
        if self.has_layout(present):
            keys = {*self.used, *map(_root, self.used)}
            if is_a_chat(present.keys() & self.used):  # a chat may bring its own system and tools
                keys.update(layouts.BESIDE_CHAT)
            return ColumnSelection(frozenset(keys), self.named)
        if is_a_chat(present):
            return ColumnSelection()
        texts = [key for key in present if key in TEXTS]
        if texts == ["instruction", "input"] and self._is_of_chats:
            return ColumnSelection(frozenset({*texts, *beside}))
        is_alone = len(present) == 1 and any(len(layout) == 1 for layout in self.required)
        if len(texts) == 1 and (is_alone or self._is_of_chats):
            return ColumnSelection(frozenset({*texts, *beside}), texts[0])
        raise self._misfit(source, present, texts)

    @property
    def _is_of_chats(self) -> bool:
        """Whether some prompts came from a field of whole chats, which a table of texts lacks."""
        whole = {*messages.CHAT_KEYS, *(one.keys[0] for one in catalog.RARE_CHATS), "chosen"}
        return any(not layout or not whole.isdisjoint(layout) for layout in self.required)

    def has_layout(self, keys: Iterable[str]) -> bool:
        """Whether these columns include all that made the prompts of some of the run's rows."""
        present = {*keys}
        return any(
            layout and all(key in present or _root(key) in present for key in layout)
            for layout in self.required
        )

    def _misfit(self, source: str, present: Mapping[str, str], texts: list[str]) -> DataError:
        listed = ", ".join(present.values())
        others = [k for k in present if not (metadata.has_metadata_name(k) or k in self.answers)]
        likely = shlex.quote(present[[*texts, *others, *present][0]])
        remedy = f"Name the column that holds the prompt, as --prompt-column {likely}."
        if len(present) == 1 and not texts:
            remedy += " A CSV file with no header needs a first line `text`."
        if self._is_of_chats:
            return DataError(f"{source}: it is not clear which is the prompt: {listed}.", remedy)
        wanted = " or ".join(" and ".join(layout) for layout in self.required)
        return DataError(
            f"{source}: the run read its prompts from {wanted}, and the columns here are {listed}.",
            remedy,
        )


def is_a_chat(names: Iterable[str]) -> bool:
    """Whether a row with these columns holds a chat, which is a whole prompt in any run."""
    return any(key_of(name) in messages.CHAT_KEYS for name in names)


def _root(key: str) -> str:
    """The column that a dotted path begins in."""
    return key.partition(".")[0]


@dataclass(frozen=True, slots=True)
class Prompting:
    """What a model's prompts were made of in training. The empty value adds nothing to a chat."""

    template: str | None = None  # as in training, before an export put defaults in front
    template_date: str | None = None
    system: str | None = None  # for a chat that has no system prompt of its own
    systems_differ: bool = False  # most chats had one, and none of them is the run's
    tools: list[Json] = field(default_factory=list)  # for a chat that names none
    chat_template_kwargs: Json = field(default_factory=dict)  # but those that a chat gives
    columns: PromptColumns | None = None  # None unless it was trained on chats
    reading: dict[str, Any] = field(default_factory=dict)  # the options that named columns
    max_length: int | None = None
    reasons: bool = False  # some answers had reasoning, so a label or JSON may follow some

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The record beside a model's tokenizer, if it has one."""
        if not (path := folder / RECORD).is_file():
            return None
        try:
            values = json.loads(path.read_bytes())
            if values.pop("format") > FORMAT:
                raise ModelError(f"{path}: a newer tunesmith wrote this.", "Upgrade tunesmith.")
            columns = values.pop("columns")
            return cls(**values, columns=columns and PromptColumns(**columns))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(
                f"{path} is damaged ({error}).",
                "Delete it. A run then works its prompts out from its tokens.",
            ) from None

    def write(self, folder: Path) -> None:
        storage.write_json(folder / RECORD, {"format": FORMAT, **asdict(self)})

    def with_system(self, system: str | None) -> Self:
        """A copy with the system prompt that the user has given, if any. "" stands for none."""
        if system is None:
            return self
        return replace(self, system=system or None, systems_differ=False)

    def without_columns(self) -> Self:
        """A copy that names nothing of the data's layout, for publishing."""
        return replace(self, columns=None, reading={})

    def as_trained(self, template: str | None) -> str | None:
        """A saved chat template without the defaults that were put in front of it."""
        saved, trained = (str(text).replace("\r\n", "\n") for text in (template, self.template))
        return self.template if template and self.template and saved.endswith(trained) else template

    def dated(self, chat: ChatFormat) -> ChatFormat:
        """`chat`, with the date that its template wrote in training."""
        return chat.on(date.fromisoformat(self.template_date)) if self.template_date else chat

    def completed(
        self, turns: Sequence[Message], tools: Sequence[Json] | None, arguments: Json | None = None
    ) -> Conversation:
        """A chat with training's system prompt, tools and template arguments, but for its own."""
        opening = [Message("system", self.system)] if self.system else []
        has_system = bool(turns) and turns[0].role == "system"
        messages = turns if has_system else [*opening, *turns]
        listed = tuple(self.tools if tools is None else tools)
        return Conversation(tuple(messages), listed, self.chat_template_kwargs | (arguments or {}))

    def fitted(self, row: object) -> object:
        """A row to score, without columns that would enter its prompt and were not trained."""
        if not (self.columns and isinstance(row, Mapping)):
            return row
        keys, used = set(map(key_of, row)), self.columns.used
        if not self.columns.has_layout(keys) or is_a_chat(keys.intersection(used)):
            return row
        others = COULD_ENTER.difference(used, self.columns.answers)
        return {name: value for name, value in row.items() if key_of(name) not in others}

    def exported_template(self, chat: ChatFormat) -> str:
        """The chat template with which other programs complete a chat as `completed` does."""
        system = chat.turn_of(Message("system", self.system)) if self.system else None
        day = self.dated(chat).day if self.template_date else None
        return with_defaults(chat.template, system, self.tools, day, self.chat_template_kwargs)

    def remark_on_system(self, name: str) -> None:
        """Say so if a chat with no system prompt is unlike any that the model was trained on."""
        if self.systems_differ:
            log.warning(
                f"The rows of {name} had different system prompts, so none is added for you. "
                "Send the one that suits each prompt."
            )
