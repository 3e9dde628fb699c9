"""`Prompting`: how a run turned a row into a prompt. Every command and exporter follows it."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any, Self

from tunesmith import storage
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.templates import with_defaults
from tunesmith.data.formats.content import Conversation, Json, Message
from tunesmith.data.prompt_columns import PromptColumns
from tunesmith.errors import ModelError

log = logging.getLogger(__name__)

FORMAT = 1
RECORD = "tunesmith-prompting.json"  # beside the tokenizer, in a result, a checkpoint or an export


@dataclass(frozen=True, slots=True)
class Prompting:
    """What a model's prompts were made of in training. The empty value adds nothing to a chat."""

    template: str | None = None  # as it was trained. It is noted when the template is saved.
    template_date: str | None = None
    system: str | None = None  # for a chat that has no system prompt of its own
    systems_differ: bool = False  # most chats had one, and none of them is the run's
    tools: list[Json] = field(default_factory=list)  # for a chat that names none
    columns: PromptColumns | None = None  # None unless it was trained on chats
    reading: dict[str, Any] = field(default_factory=dict)  # the options that named columns
    max_length: int | None = None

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

    def completed(self, turns: Sequence[Message], tools: Sequence[Json] | None) -> Conversation:
        """A chat with the system prompt and the tools of training, unless it brings its own."""
        opening = [Message("system", self.system)] if self.system else []
        has_system = bool(turns) and turns[0].role == "system"
        messages = turns if has_system else [*opening, *turns]
        return Conversation(tuple(messages), tuple(self.tools if tools is None else tools))

    def fitted(self, row: object) -> object:
        """A row to score, without columns that would enter its prompt and were not trained."""
        return self.columns.without_others(row) if self.columns else row

    def exported_template(self, chat: ChatFormat) -> str:
        """The chat template with which other programs complete a chat as `completed` does."""
        system = chat.turn_of(Message("system", self.system)) if self.system else None
        day = self.dated(chat).day if self.template_date else None
        return with_defaults(chat.template, system, self.tools, day)

    def remark_on_system(self, name: str) -> None:
        """Say so if a chat with no system prompt is unlike any that the model was trained on."""
        if self.systems_differ:
            log.warning(
                f"The rows of {name} had different system prompts, so none is added for you. "
                "Send the one that suits each prompt."
            )
