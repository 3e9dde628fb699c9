"""Reading a record: its format, its task, its content, and the fields that are left out."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from tunesmith.config import DataOptions
from tunesmith.data.formats import (
    catalog,
    layouts,
    marks,
    media,
    messages,
    metadata,
    tasks,
    vendors,
)
from tunesmith.data.formats.catalog import RowFormat
from tunesmith.data.formats.content import (
    Content,
    Document,
    IncompleteRowError,
    Message,
    MisreadRowError,
    Notes,
    SkippedRowError,
    Task,
    UnknownFormatError,
)
from tunesmith.data.formats.conversations import conversation_of
from tunesmith.data.formats.fields import Fields, at_path, fields_of, is_blank, key_of, unpacked
from tunesmith.data.readers.records import Hints

_MOST_LISTED = 30
_ONE_TURN = 'Each row is one turn. Put the turns of a chat in one row, as {"messages": [...]}.'
_TOKENIZED = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids", "length"}
_TOKEN_IDS = (
    "These are token ids, and nothing says which tokenizer made them. Give the text that they were "
    "made from, or from Python decode them to `text` in `map_record`."
)


class Reading(NamedTuple):
    format: RowFormat
    contents: list[Content]
    notes: Notes
    is_asked: bool  # the user's options named the format


class RowFormats:
    """Reads records in the format that the user's options name, or else in a known one."""

    def __init__(self, options: DataOptions, reads_images: bool = False) -> None:
        self.asked, self.reads_images = _asked_formats(options), reads_images
        self.names_a_pair = any(format_.is_pair for format_ in self.asked)
        self.hints = Hints(
            self.is_header, options.subset, options.split, options.encoding, options.as_is
        )
        self._system = options.system or ""
        self._answer = key_of(options.answer_column or "")
        self._paths = {key for format_ in self.asked for key in format_.keys if "." in key}
        roots = [tuple(key.partition(".")[0] for key in format_.keys) for format_ in self.asked]
        self._headers = [*(format_.keys for format_ in self.asked), *roots, *catalog.HEADERS]

    def is_header(self, names: Iterable[str]) -> bool:
        """Whether a row with these fields is in a format that is known."""
        return any(map(set(map(key_of, names)).issuperset, self._headers))

    def read(self, value: object) -> Reading:
        """What a record holds. Raises SkippedRowError if it gives nothing to train on."""
        record = self.as_record(value)
        fields = self.fields(record)
        format_ = next((f for f in self.asked if f.matches(fields)), None)
        is_asked, rivals = format_ is not None, list[RowFormat]()
        if format_ is None and (known := _known_formats(fields)):
            format_, *rivals = known
        if self.reads_images and not is_asked and format_ in (None, catalog.TEXT):
            format_ = next((f for f in catalog.CAPTIONS if f.matches(fields)), format_)
        unread = {
            key: item
            for key, item in fields.items()
            if not is_blank(item) and not (format_ and format_.uses(key, item))
        }
        is_a_document = bool(format_ and format_.task is Task.DOCUMENTS)
        notes = Notes()
        unread, shown = (unread, None) if is_a_document else self.images_among(unread, notes)
        is_pair = self._check_task(fields, unread, format_, is_asked)
        if format_ is None or rivals:
            raise _unknown(record, fields, [format_, *rivals] if format_ else [])

        if not is_asked and format_.is_pair and self._lacks_named_answer(fields):
            listed = ", ".join(map(str, record))
            remedy = f"--answer-column must name a column that the rows have, among: {listed}."
            raise IncompleteRowError(f"it has no `{self._answer}`", remedy)
        built = format_.build(fields, notes)
        contents: list[Content]
        if isinstance(built, Document):
            contents = [built]
        else:
            chats = map(_last_answer_only, built) if is_pair else built
            contents = [conversation_of(t, fields, self._system, notes, shown) for t in chats]
        for key, item in unread.items():
            if not any(path.startswith(f"{key}.") for path in format_.keys):
                notes.unused[key] = could_matter(key, item, format_, fields, contents[0])
        notes.is_labelled = any(tasks.verdict(key, item) for key, item in unread.items())
        notes.prompt_fields = vendors.own_names(notes.prompt_fields, record)
        return Reading(format_, contents, notes, is_asked)

    def images_among(self, fields: Fields, notes: Notes) -> tuple[Fields, list[str] | None]:
        """The other fields, and the images that these hold, or None if the model reads none."""
        if not self.reads_images:
            return fields, None
        keys, sources = media.in_columns(fields)
        notes.prompt_fields += keys
        return {key: value for key, value in fields.items() if key not in keys}, sources

    def as_record(self, value: object) -> Mapping[str, object]:
        """A record as a mapping, also if it is a bare text or a list of messages."""
        if isinstance(value, str):
            inner = unpacked(value)  # JSON that was encoded twice
            is_row = isinstance(inner, Mapping) and self.is_header(inner)
            value = inner if is_row or messages.holds_chat(inner) else {"text": value}
        if isinstance(value, list) and (messages.holds_turns(value) or messages.holds_chat(value)):
            return {"messages": value}
        if not isinstance(value, Mapping):
            fields_of(value)  # raises, with the reason
        assert isinstance(value, Mapping)
        return value

    def fields(self, record: Mapping[str, object]) -> Fields:
        """A record's fields under their usual names, and the dotted paths that the user named."""
        fields = fields_of(record)
        for path in self._paths - fields.keys():
            try:
                fields[path] = at_path(fields, path)
            except LookupError:
                continue
        named = {key: fields[key] for f in self.asked for key in f.keys if key in fields}
        fields = vendors.standardised(fields)
        if self._answer == "chosen" and tasks.rejected_key(fields):
            return vendors.with_chosen(fields)
        return fields if tasks.rejected_key(fields) else named | fields

    def _lacks_named_answer(self, fields: Fields) -> bool:
        """Whether a row has the prompt that the options ask for, and so only lacks their answer."""
        has_prompt = any(fields.keys() >= {*f.keys[:-1]} for f in self.asked if f.keys[:-1])
        return has_prompt and self._answer not in ("", "chosen")

    def _check_task(
        self, fields: Fields, unread: Fields, format_: RowFormat | None, is_asked: bool
    ) -> bool:
        """Refuse a row whose task cannot be trained. Return whether it is a preference pair."""
        if not unread or (is_asked and format_ and format_.task is Task.DOCUMENTS):
            return False
        is_pair = False
        for decision in tasks.decide(fields, unread, format_.task if format_ else None):
            if decision.task is Task.PREFERENCE and is_asked and self._answer:
                is_pair = True  # the user has said which of its answers to train
            elif (
                decision.task is Task.LABELLED
                and format_
                and _restates(decision.key, format_, fields)
            ):
                continue
            elif decision.task in tasks.NOT_FOR_SFT:
                raise decision.refusal()
        if format_:
            require_wanted(unread, format_)
        return is_pair


def _asked_formats(options: DataOptions) -> list[RowFormat]:
    """The formats that the column options name. One column of a pair may keep its usual name."""
    asked = []
    answer = key_of(options.answer_column or "")
    if names := options.prompt_column:
        for prompt in dict.fromkeys([(key_of(names),), tuple(map(key_of, names.split(",")))]):
            for key in [answer] if answer else (*catalog.ANSWERS, *catalog.LABELS):
                layout = layouts.classification if key in catalog.LABELS else layouts.exchange
                build = partial(layouts.joined, layout, prompt, key)
                asked.append(RowFormat((*prompt, key), layouts.BESIDE_PAIR, build, is_pair=True))
    elif answer:
        prompts = dict.fromkeys((*messages.PROMPT_KEYS, *messages.CHAT_KEYS, *catalog.CLASSIFIED))
        # A chat is the fuller prompt where a row has both, unless it has its answer already.
        asked += [catalog.continued(key, answer) for key in messages.CHAT_KEYS if key != answer]
        known = (*(f for f in catalog.COMMON if f is not catalog.TEXT), *catalog.OTHERS)
        asked += [replace(f, is_pair=True) for f in known if f.keys[-1] == answer and not f.is_pair]
        asked += [catalog.pair(prompt, answer) for prompt in prompts if prompt != answer]
        asked += [f for f in catalog.OTHERS if f.keys[-1] == answer and f.is_pair]
        asked += [catalog.whole_chat(answer), catalog.caption(answer)]
    if options.text_column:
        asked.append(catalog.document(key_of(options.text_column)))
    return asked


@lru_cache(maxsize=256)
def _named_by(keys: tuple[str, ...]) -> tuple[list[RowFormat], ...]:
    """The continued, the common and the other formats whose fields are all among `keys`."""
    groups = (catalog.CONTINUED, catalog.COMMON, catalog.OTHERS)
    return tuple([f for f in group if set(keys).issuperset(f.keys)] for group in groups)


def _known_formats(fields: Fields) -> list[RowFormat]:
    """The first format whose fields are filled in or else present, then any that contradicts it."""
    continued, present, others = _named_by(tuple(fields))
    if present in ([], [catalog.TEXT]):
        return [f for f in (*continued, *others) if f.matches(fields)][:1] or present
    if found := [f for f in continued if f.matches(fields) and not is_blank(fields[f.keys[1]])]:
        return found[:1]
    filled = [f for f in present if not any(is_blank(fields[key]) for key in f.keys)]
    if filled == [catalog.TEXT] and any(not is_blank(fields[f.keys[0]]) for f in present[:-1]):
        filled = []  # a rendered copy does not make up for a missing answer
    first, *rest = filled or present[:1]
    return [
        first,
        *(f for f in rest if first.is_pair and f.is_pair and _disagree(first, f, fields)),
    ]


def _disagree(first: RowFormat, other: RowFormat, fields: Fields) -> bool:
    own = [fields.get(key) for key in (*first.keys, *first.optional)]
    return any(fields[key] not in own for key in other.keys)


def _restates(key: str, format_: RowFormat, fields: Fields) -> bool:
    """Whether a label only repeats the answer, as `false` does beside "No"."""
    answer = fields[format_.keys[-1]]
    return (
        isinstance(answer, str) and answer.strip(" .").lower() in ("no", "false") and key == "label"
    )


def _last_answer_only(turns: list[Message]) -> list[Message]:
    """A preference pair's turns. The history that both of its answers share is only context."""
    last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    return [replace(turn, is_answer=False) for turn in turns[:last]] + turns[last:]


def _unknown(record: Mapping[str, object], fields: Fields, rivals: list[RowFormat]) -> Exception:
    names = [str(name).strip() for name in record]
    listed = ", ".join(names[:_MOST_LISTED] + ["..."] * (len(names) > _MOST_LISTED)) or "none"
    if rivals:
        both = f"both {rivals[0].name} and {rivals[1].name}"
        return UnknownFormatError(f"{both} are among its columns: {listed}")
    remedy = _TOKEN_IDS if "input_ids" in fields and fields.keys() <= _TOKENIZED else ""
    return UnknownFormatError(
        f"no prompt and answer found among its columns: {listed}",
        _ONE_TURN if messages.holds_turns(record) else remedy,
        Task.PROMPTS if tasks.is_prompt_only(fields) else None,
    )


_ROW_MARKS = ("weight", "train", "trainable", "do_not_train")
# Where an annotator or a reviewer says whether a row is to be used. Prodigy's field is `answer`.
_REVIEW = re.compile(r"answer|(review_|annotation_)?(status|decision)|review|annotation")
_ACCEPTED = ("accept", "accepted", "approve", "approved", "keep")
_TURNED_DOWN = ("reject", "rejected", "ignore", "ignored", "skip", "skipped", "discarded")
_QUALITY = re.compile(r".*(score|perplexity|prob|probability|quality)")  # as corpora are filtered


def require_wanted(unread: Fields, format_: RowFormat) -> None:
    """Skip a row that one of its fields marks as not to be trained."""
    unwanted = [k for k, learn in marks.marks_of(unread).items() if k in _ROW_MARKS and not learn]
    unwanted += [key for key, value in unread.items() if _review(key, value) in _TURNED_DOWN]
    if format_.task is Task.CLASSIFICATION:  # a class is no answer for KTO to learn against
        others = (key for key in unread if key not in catalog.LABELS)
        unwanted += [key for key in others if tasks.verdict(key, unread[key]) is False]
    if unwanted:
        raise SkippedRowError(f"`{unwanted[0]}` marks it as not to be trained")


def could_matter(
    key: str, value: object, format_: RowFormat, fields: Fields, content: Content
) -> bool:
    """Whether a field that is left out says anything that the row's content does not."""
    if _review(key, value) in _ACCEPTED or marks.marks_of({key: value}).get(key):
        return False
    if isinstance(content, Document):
        is_label = key in catalog.LABELS and key not in catalog.FILING_LABELS
        return is_label or not (metadata.is_metadata(key, value) or _QUALITY.fullmatch(key))
    if key in tasks.REJECTED_KEYS or tasks.verdict(key, value) is not None:
        return False
    if key in catalog.LABELS and format_.keys[-1] in catalog.LABEL_NAMES:
        return False
    if metadata.is_metadata(key, value) or key in (f"{used}_html" for used in format_.keys):
        return False
    if any(value == fields[used] for used in format_.keys) or unpacked(value) in ([], {}):
        return False
    texts = [turn.content.strip() for turn in content.messages]
    if not isinstance(value, str):
        return True
    is_rendered = key == "text" and all(text[:40] in value for text in texts[-2:])
    return not is_rendered and value.strip() not in texts


def require_understood(format_: RowFormat, notes: Notes, options: DataOptions) -> None:
    """Refuse a row with an unread field that could matter, unless the user has named columns."""
    doubtful = [key for key, matters in notes.unused.items() if matters]
    if not doubtful or options.prompt_column or options.answer_column or options.text_column:
        return
    names = " and ".join(f"`{key}`" for key in doubtful)
    problem = f"{names} would be left out, which could change what the row means"
    own, answer = [key for key in doubtful if "[]" not in key], shlex.quote(format_.keys[-1])
    if format_.task is Task.DOCUMENTS and not format_.fits:
        flags = f"--prompt-column {shlex.quote(own[0])} --answer-column {answer}"
        pair = f"For a prompt and its answer, use {flags}, or the other way round."
        raise MisreadRowError(problem, f"For documents, add --text-column {answer}. {pair}")
    objective = options.objective
    is_judged = objective not in ("auto", "sft", "distill")
    flags = f"--objective {objective} " * is_judged + f"--answer-column {answer}"
    parts = (*layouts.prompt_parts(format_.keys[0]), *format_.keys[:-1])
    prompt = [key for key in notes.prompt_fields if key in parts]
    if not (format_.is_pair and prompt and own) or format_.keys[0] in messages.CHAT_KEYS:
        raise MisreadRowError(problem, f"To train without it, add {flags}.")
    without, with_it = (shlex.quote(",".join(keys)) for keys in (prompt, [*own, *prompt]))
    is_ambiguous = any(key in catalog.CLASSIFIED for key in notes.unused)
    named = f"--prompt-column {without} " * is_ambiguous
    raise MisreadRowError(
        problem,
        f"To train without it, add {named}{flags}. "
        f"To put it in the prompt, add --prompt-column {with_it} {flags}.",
    )


def _review(key: str, value: object) -> str:
    """What a reviewer has decided, if this is a field for that."""
    return key_of(value[:20]) if isinstance(value, str) and _REVIEW.fullmatch(key) else ""
