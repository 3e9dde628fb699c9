"""The Preprocessor: everything that decides which tokens a row of data gives."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from functools import cached_property

from tunesmith import storage
from tunesmith.config import DataOptions
from tunesmith.data import store
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.preferences import JudgedRows
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.prompting import Prompting
from tunesmith.data.tally import Tally
from tunesmith.objectives import traits


@dataclass(frozen=True)
class Preprocessor:
    """A chat format, a length and the data options. It is sent to each tokenising process."""

    chat: ChatFormat
    max_length: int
    options: DataOptions = field(default_factory=lambda: DataOptions.parse({}))
    trained: Prompting = field(default_factory=Prompting)  # of the model that will be scored
    context: int | None = None  # the model's, which chats may fill unless the user set a length

    @cached_property
    def formats(self) -> RowFormats:
        return RowFormats(self.options, self.chat.processor is not None)

    @cached_property
    def judged_formats(self) -> JudgedRows:
        return JudgedRows(self.options, self.chat.processor is not None)

    @property
    def traits(self) -> traits.Traits:
        """The objective that rows are read for."""
        return traits.named(self.options.objective)

    @property
    def chat_length(self) -> int:
        """The length at which a chat is cut."""
        return self.max_length if self.options.max_length else self.context or self.max_length

    @property
    def recipe(self) -> store.StoreRecipe:
        """What a token store records of how it was made."""
        tokenizer, source = self.chat.tokenizer, self.chat.source
        return store.StoreRecipe(
            tokenizer.identity, tokenizer.chat_template, source, self._decisive
        )

    @property
    def _decisive(self) -> dict[str, object]:
        """The options that can change a token. The template's text stands for `chat_template`."""
        names = DataOptions.model_fields.keys() - {"chat_template", "max_broken"}
        if self.traits.is_supervised:
            names.remove("objective")
        return self.options.model_dump(include=names) | {"max_length": self.max_length}

    def fingerprint(self) -> str:
        """A cache key that changes with anything that could change a token."""
        chat, trained = self.chat, self.trained
        return storage.digest(
            [storage.code_digest(), self._decisive, self.context, self.chat_length],
            [chat.tokenizer.fingerprint(), chat.tokenizer.rows, chat.tokenizer.chat_template],
            [chat.template, chat.stop_ids, chat.processor and chat.processor.fingerprint()],
            [
                trained.tools,
                trained.chat_template_kwargs,
                trained.columns and asdict(trained.columns),
            ],
        )

    def on(self, day: str | None) -> "Preprocessor":
        """A copy whose chat template sees `day` as today's date, if one is given."""
        if day is None:
            return self
        options = self.options.replace(template_date=day)
        return replace(self, chat=self.chat.on(date.fromisoformat(day)), options=options)

    def fitted_to(self, reports: Sequence[Tally]) -> "Preprocessor":
        """A copy whose `max_length` holds these files' chats, unless the user has set it."""
        needed = max(self.max_length, *(report.needed_length for report in reports))
        return replace(self, max_length=min(needed, self.chat_length))

    def reading_for(self, objective: str) -> "Preprocessor":
        """A copy that reads rows for the objective of this name."""
        return replace(self, options=self.options.replace(objective=objective))
