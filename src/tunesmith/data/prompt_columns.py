"""Which columns made a run's prompts, and which columns of another file stand for them."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tunesmith.data.formats import catalog, layouts, messages, metadata
from tunesmith.data.formats.fields import key_of
from tunesmith.errors import DataError

# What a column of bare texts is usually called.
TEXTS = (
    *catalog.CLASSIFIED,
    *("message", "body", "content", "description", "comment", "document", "email", "ticket"),
)
_BESIDE_A_TEXT = (*layouts.BESIDE_CHAT, "history")
COULD_ENTER = {  # a prompt, by their names alone
    *(*messages.CHAT_KEYS, *catalog.CLASSIFIED, *_BESIDE_A_TEXT),
    *layouts.prompt_parts("instruction"),
}


@dataclass(frozen=True, slots=True)
class Selection:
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

    required: list[list[str]]  # for each layout of rows, those that went into all its prompts
    used: list[str]  # those that went into any prompt
    answers: list[str]
    named: str | None = None  # as --prompt-column gave them

    def select(self, names: Iterable[str], source: str, named: str | None = None) -> Selection:
        """The columns to read from a file that has `names`. Raises if it does not fit the run.

        `named` are columns that the user has named in place of the run's.
        """
        present = {key_of(name): name for name in names}
        of_texts = {key for layout in self.required for key in layout}.intersection(TEXTS)
        beside = {_root(key) for key in self.used} - of_texts
        if named:
            return Selection(frozenset({key_of(named), *_roots(named), *beside}), named)
        if self.has_layout(present):
            is_a_request = is_a_chat(present.keys() & self.used)
            keys = {*self.used, *map(_root, self.used), *layouts.BESIDE_CHAT * is_a_request}
            return Selection(frozenset(keys), self.named)
        if is_a_chat(present):
            return Selection()
        texts = [key for key in present if key in TEXTS]
        if texts == ["instruction", "input"] and self._is_of_chats:
            return Selection(frozenset({*texts, *beside}))
        is_alone = len(present) == 1 and any(len(layout) == 1 for layout in self.required)
        if len(texts) == 1 and (is_alone or self._is_of_chats):
            return Selection(frozenset({*texts, *beside}), texts[0])
        raise self._misfit(source, present, texts)

    def without_others(self, row: object) -> object:
        """A row that has the run's columns, less any others that would enter its prompt."""
        if not isinstance(row, Mapping) or not self.has_layout(keys := {*map(key_of, row)}):
            return row
        if is_a_chat(keys.intersection(self.used)):
            return row
        others = COULD_ENTER.difference(self.used, self.answers)
        return {name: value for name, value in row.items() if key_of(name) not in others}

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
        is_filing = (metadata.is_id, metadata.has_metadata_name, self.answers.__contains__)
        others = [key for key in present if not any(test(key) for test in is_filing)]
        likely = shlex.quote(present[[*texts, *others, *present][0]])
        remedy = f"Name the column that holds the prompt, as --prompt-column {likely}."
        if len(present) == 1 and not texts:
            remedy += " If that is no header, add a first line `text`."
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


def _roots(named: str) -> list[str]:
    keys = [key_of(name) for name in named.split(",")]
    return [*keys, *map(_root, keys)]
