"""Reading a record: finding its format, building its content, and judging the fields left out."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tunesmith.config import DataOptions
from tunesmith.data.formats import catalog, layouts, media, messages, metadata, tools, vendors
from tunesmith.data.formats.catalog import RowFormat
from tunesmith.data.formats.content import (
    BrokenRowError,
    Content,
    Conversation,
    Document,
    IncompleteRowError,
    Message,
    MisreadRowError,
    Notes,
    SkippedRowError,
    Task,
    UnknownFormatError,
)
from tunesmith.data.formats.fields import (
    Fields,
    at_path,
    fields_of,
    first_of,
    is_blank,
    key_of,
    text_of,
    unpacked,
)
from tunesmith.data.readers.records import Hints
from tunesmith.errors import first_few
from tunesmith.objectives import traits

_MOST_LISTED = 30
_TOKENIZED = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids", "length"}
# Beside a prompt, these hold what a reward function checks a sampled answer against.
_REWARD_KEYS = {"reward_model", "reward", "ground_truth", "reference_answer", "verification_info"}
_ROW_MARKS = ("weight", "train", "trainable", "do_not_train")
# Where an annotator or a reviewer says whether a row is to be used. Prodigy's field is `answer`.
_REVIEW = re.compile(r"answer|(review_|annotation_)?(status|decision)|review|annotation")
_ACCEPTED = ("accept", "accepted", "approve", "approved", "keep")
_TURNED_DOWN = ("reject", "rejected", "ignore", "ignored", "skip", "skipped", "discarded")
_QUALITY = re.compile(r".*(score|perplexity|prob|probability|quality)")  # as corpora are filtered
_BOX_PLACEHOLDER = re.compile("<ref-object>|<bbox>")  # ms-swift's


class Reading(NamedTuple):
    """What one record holds."""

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
        self._named = dict.fromkeys(key for format_ in self.asked for key in format_.keys)
        roots = [tuple(key.partition(".")[0] for key in format_.keys) for format_ in self.asked]
        self._headers = [*(format_.keys for format_ in self.asked), *roots, *catalog.HEADERS]

    def is_header(self, names: Iterable[str]) -> bool:
        """Whether a row with these fields is in a format that is known."""
        keys = set(map(key_of, names))
        return any(map(keys.issuperset, self._headers))

    def read(self, value: object) -> Reading:
        """What a record holds. Raises SkippedRowError if it gives nothing to train on."""
        record, notes = self.as_record(value), Notes()
        fields = self.fields(record)
        asked = next((format_ for format_ in self.asked if format_.matches(fields)), None)
        found = [asked] if asked else _known_formats(fields, self.reads_images)
        unread = {key: item for key, item in fields.items() if not is_blank(item)}
        if not found:
            _refuse_other_tasks(fields, self.images_among(unread, notes)[0], takes_pairs=False)
            raise _unknown(record, fields)

        format_, images = found[0], None
        unread = {key: item for key, item in unread.items() if not format_.uses(key, item)}
        if format_.task is not Task.DOCUMENTS:
            unread, images = self.images_among(unread, notes)
        is_preference = False
        if unread and not (asked and asked.task is Task.DOCUMENTS):
            is_preference = _refuse_other_tasks(fields, unread, bool(asked and self._answer))
            _refuse_unwanted(format_, fields, unread)
        if len(found) > 1:
            both = f"both {found[0].name} and {found[1].name}"
            raise UnknownFormatError(f"{both} are among its columns: {_listed(record)}")
        if not asked and format_.is_pair and self._lacks_named_answer(fields):
            remedy = f"--answer-column must name one of the rows' columns: {_listed(record)}."
            raise IncompleteRowError(f"it has no `{self._answer}`", remedy)

        built = format_.layout(format_.keys, fields, notes)
        contents: list[Content]
        if isinstance(built, Document):
            contents = [built]
        else:
            chats = map(last_exchange_only, built) if is_preference else built
            contents = [conversation_of(t, fields, self._system, notes, images) for t in chats]
        for key, item in unread.items():
            if not any(path.startswith(f"{key}.") for path in format_.keys):
                notes.unused[key] = _could_matter(key, item, format_, fields, contents[0])
        notes.is_labelled = any(metadata.judgement(key, item) for key, item in unread.items())
        notes.prompt_fields = vendors.own_names(notes.prompt_fields, record)
        return Reading(format_, contents, notes, asked is not None)

    def images_among(self, fields: Fields, notes: Notes) -> tuple[Fields, list[str] | None]:
        """The fields that hold no image, and the images of the rest: None for a text model."""
        if not self.reads_images:
            return fields, None
        columns = {key: fields[key] for key in media.image_keys(fields)}
        notes.prompt_fields += columns
        return {k: v for k, v in fields.items() if k not in columns}, media.in_columns(columns)

    def as_record(self, value: object) -> Mapping[str, object]:
        """A record as a mapping, also if it is a bare text or a list of messages."""
        if isinstance(value, str):
            inner = unpacked(value)  # JSON that was encoded twice
            is_row = isinstance(inner, Mapping) and self.is_header(inner)
            value = inner if is_row or messages.holds_chat(inner) else {"text": value}
        if isinstance(value, list) and (messages.holds_turns(value) or messages.holds_chat(value)):
            return {"messages": value}
        return value if isinstance(value, Mapping) else fields_of(value)  # which raises

    def fields(self, record: Mapping[str, object]) -> Fields:
        """A record's fields under their usual names, and the dotted paths that the user named."""
        fields = fields_of(record)
        for path in self._named:
            if "." in path and path not in fields:
                with suppress(LookupError):
                    fields[path] = at_path(fields, path)
        named = {key: fields[key] for key in self._named if key in fields}
        fields = vendors.standardised(fields)
        if not vendors.rejected_key(fields):
            return named | fields
        return vendors.with_chosen(fields) if self._answer == "chosen" else fields

    def _lacks_named_answer(self, fields: Fields) -> bool:
        """Whether a row has the prompt that the options ask for, and so only lacks their answer."""
        has_prompt = any(fields.keys() >= {*f.keys[:-1]} for f in self.asked if f.keys[:-1])
        return has_prompt and self._answer not in ("", "chosen")


def conversation_of(
    turns: list[Message], fields: Fields, system: str, notes: Notes, images: Sequence[str] | None
) -> Conversation:
    """A row's turns with its system prompt, or else `system`, its tools and its images.

    `images` are those in the row's columns, or None for a model that reads none.
    """
    if images is None and any(turn.images for turn in turns):
        raise media.refusal(Task.IMAGES, "content")
    if fields.get("objects") and any(_BOX_PLACEHOLDER.search(turn.content) for turn in turns):
        raise MisreadRowError(
            "it has placeholders that stand for its `objects`",
            "Replace <ref-object> and <bbox> with the names and the boxes as your model writes "
            "them. From Python, `map_record` can do that.",
        )
    turns = _with_answers_checked(media.placed(turns, images or ()), fields, notes)
    turns = [turn for turn in turns if turn.role != "system" or turn.content.strip()]
    own = _system_prompt(first_of(fields, *layouts.SYSTEM_KEYS))
    if turns[0].role == "system":
        system = "" if own == turns[0].content else own
    else:
        system = own or system
    if system:
        turns.insert(0, Message("system", system))
    listed = tools.read_tools(first_of(fields, *layouts.TOOL_KEYS), "tools")
    notes.prompt_fields += [key for key in layouts.BESIDE_CHAT if not is_blank(fields.get(key))]
    turns = [tools.without_strays(turn, listed) if turn.calls else turn for turn in turns]
    arguments = tools.read_template_kwargs(*map(fields.get, layouts.TEMPLATE_KEYS))
    return Conversation(tuple(tools.link_replies(turns)), listed, arguments)


def last_exchange_only(turns: Sequence[Message]) -> list[Message]:
    """The turns, with the answers before the last question as context only."""
    last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    return [*(replace(turn, is_answer=False) for turn in turns[:last]), *turns[last:]]


def require_understood(format_: RowFormat, notes: Notes, options: DataOptions) -> None:
    """Refuse a row with a left-out field that could matter, unless the user has named columns."""
    doubtful = [key for key, matters in notes.unused.items() if matters]
    if not doubtful or options.prompt_column or options.answer_column or options.text_column:
        return
    names = " and ".join(f"`{key}`" for key in doubtful)
    problem = f"{names} would be left out, which could change what the row means"
    columns, answer = [key for key in doubtful if "[]" not in key], shlex.quote(format_.keys[-1])
    flags = f"--answer-column {answer}"
    if format_.task is Task.DOCUMENTS and not format_.fits:
        raise MisreadRowError(
            problem,
            f"For documents, add --text-column {answer}. For a prompt and its answer, use "
            f"--prompt-column {shlex.quote(columns[0])} {flags}, or the other way round.",
        )
    if not traits.named(options.objective).learns_text:  # a named answer alone would mean SFT
        flags = f"--objective {options.objective} {flags}"
    parts = (*layouts.prompt_parts(format_.keys[0]), *format_.keys[:-1])
    prompt = [key for key in notes.prompt_fields if key in parts]
    if not (format_.is_pair and prompt and columns) or format_.keys[0] in messages.CHAT_KEYS:
        raise MisreadRowError(problem, f"To train without it, add {flags}.")
    with_it = f"--prompt-column {shlex.quote(','.join(columns + prompt))} {flags}"
    if any(key in catalog.CLASSIFIED for key in notes.unused):  # which could pass for the prompt
        flags = f"--prompt-column {shlex.quote(','.join(prompt))} {flags}"
    remedy = f"To train without it, add {flags}. To put it in the prompt, add {with_it}."
    raise MisreadRowError(problem, remedy)


def _asked_formats(options: DataOptions) -> list[RowFormat]:
    """The formats that the column options name. One column of a pair may keep its usual name."""
    asked = []
    answer = key_of(options.answer_column or "")
    if names := options.prompt_column:
        answers = [answer] if answer else (*catalog.ANSWERS, *layouts.LABELS)
        for prompt in dict.fromkeys([(key_of(names),), tuple(map(key_of, names.split(",")))]):
            asked += [catalog.named_pair(*prompt, key) for key in answers]
    elif answer:
        known = [f for f in (*catalog.COMMON, *catalog.OTHERS[:-1]) if f.keys[-1] == answer]
        prompts = dict.fromkeys((*messages.PROMPT_KEYS, *messages.CHAT_KEYS, *catalog.CLASSIFIED))
        # A chat is the fuller prompt where a row has both, unless it has its answer already.
        chats = [key for key in messages.CHAT_KEYS if key != answer]
        asked += [catalog.pair(key, answer, catalog.awaits_answer) for key in chats]
        asked += [replace(format_, is_pair=True) for format_ in known if not format_.is_pair]
        asked += [catalog.pair(prompt, answer) for prompt in prompts if prompt != answer]
        asked += [format_ for format_ in known if format_.is_pair]
        asked.append(RowFormat((answer,), layouts.chat, fits=catalog.is_chat, is_pair=True))
        asked.append(catalog.named_pair(answer, fits=catalog.is_lone_image))
    if options.text_column:
        asked.append(catalog.document(key_of(options.text_column)))
    return asked


@lru_cache(maxsize=256)
def _named_by(keys: frozenset[str]) -> list[list[RowFormat]]:
    """The continued, the common and the other formats whose fields are all among `keys`."""
    groups = (catalog.CONTINUED, catalog.COMMON, catalog.OTHERS)
    return [[format_ for format_ in group if keys.issuperset(format_.keys)] for group in groups]


def _known_formats(fields: Fields, reads_images: bool) -> list[RowFormat]:
    """The first format whose fields are filled in or else present, then any that contradicts it."""
    continued, common, others = _named_by(frozenset(fields))
    filled = {key for key, value in fields.items() if not is_blank(value)}
    found = [format_ for format_ in common if filled.issuperset(format_.keys)]
    if not common:
        found = [format_ for format_ in continued + others if format_.matches(fields)][:1]
    elif answered := [f for f in continued if f.keys[1] in filled and f.matches(fields)]:
        found = answered[:1]
    elif not found:  # a rendered copy in `text` does not make up for a missing answer
        has_prompt = any(format_.keys[0] in filled for format_ in common)
        found = [catalog.TEXT] if "text" in filled and not has_prompt else common[:1]
    if reads_images and found in ([], [catalog.TEXT]):
        return [format_ for format_ in catalog.CAPTIONS if format_.matches(fields)][:1] or found
    if len(found) < 2 or not found[0].is_pair:
        return found[:1]
    own = [fields.get(key) for key in (*found[0].keys, *found[0].optional)]
    rivals = [f for f in found if f.is_pair and any(fields[key] not in own for key in f.keys)]
    return [found[0], *rivals]


def _unknown(record: Mapping[str, object], fields: Fields) -> UnknownFormatError:
    remedy = ""
    if messages.holds_turns(record):
        remedy = 'Each row is one turn. Put the turns of a chat in one row, as {"messages": [...]}.'
    elif "input_ids" in fields and fields.keys() <= _TOKENIZED:
        remedy = (
            "These are token ids, and nothing says which tokenizer made them. Give the original "
            "text, or from Python decode them to `text` in `map_record`."
        )
    named = [key for key, value in fields.items() if not metadata.is_metadata(key, value)]
    is_prompt = named == ["prompt"] or isinstance(unpacked(fields.get("prompt")), list)
    task = Task.PROMPTS if is_prompt or _REWARD_KEYS & fields.keys() else None
    problem = f"no prompt and answer found among its columns: {_listed(record)}"
    return UnknownFormatError(problem, remedy, task)


def _listed(record: Mapping[str, object]) -> str:
    return first_few((str(name).strip() for name in record), _MOST_LISTED) or "none"


def _refuse_other_tasks(fields: Fields, unread: Fields, takes_pairs: bool) -> bool:
    """Refuse a row with media, or unless `takes_pairs` a preference pair. Return if it is one."""
    media.refuse_media(unread)
    rejected = vendors.rejected_key(fields)
    if rejected and not takes_pairs:
        raise BrokenRowError(f"it is a preference pair (`{rejected}`)", task=Task.PREFERENCE)
    return bool(rejected)


def _refuse_unwanted(format_: RowFormat, fields: Fields, unread: Fields) -> None:
    """Refuse a row that one of its left-out fields labels as bad, or as not to be trained."""
    if format_.task is Task.SFT:
        answer = fields[format_.keys[-1]]
        is_no = isinstance(answer, str) and answer.strip(" .").lower() in ("no", "false")
        # Beside the answer "No", a `label` of false only repeats it.
        metadata.refuse_bad_answer(unread | {"label": None} if is_no else unread)
    for key, value in unread.items():
        is_marked = key in _ROW_MARKS and metadata.training_mark(key, value) is False
        judges_a_class = format_.task is Task.CLASSIFICATION and key not in layouts.LABELS
        is_wrong = judges_a_class and metadata.judgement(key, value) is False
        if is_marked or is_wrong or _review(key, value) in _TURNED_DOWN:
            raise SkippedRowError(f"`{key}` marks it as not to be trained")


def _review(key: str, value: object) -> str:
    """What a reviewer has decided, if this is a field for that."""
    return key_of(value[:20]) if isinstance(value, str) and _REVIEW.fullmatch(key) else ""


def _could_matter(
    key: str, value: object, format_: RowFormat, fields: Fields, content: Content
) -> bool:
    """Whether a field that is left out says anything that the row's content does not."""
    if _review(key, value) in _ACCEPTED or metadata.training_mark(key, value):
        return False
    if isinstance(content, Document):
        is_label = key in layouts.LABELS and key not in layouts.FILING_LABELS
        return is_label or not (metadata.is_metadata(key, value) or _QUALITY.fullmatch(key))
    if metadata.is_metadata(key, value) or unpacked(value) in ([], {}):
        return False
    if key in vendors.REJECTED_KEYS or metadata.judgement(key, value) is not None:
        return False
    if key in layouts.LABELS and format_.keys[-1] in layouts.LABEL_NAMES:
        return False
    if any(value == fields[used] or key == f"{used}_html" for used in format_.keys):
        return False
    if not isinstance(value, str):
        return True
    texts = [turn.content.strip() for turn in content.messages]
    is_rendered = key == "text" and all(text[:40] in value for text in texts[-2:])
    return not is_rendered and value.strip() not in texts


def _system_prompt(value: object) -> str:
    """The text of a system prompt: a string, Bedrock's list of parts, or Gemini's message."""
    if isinstance(value, Mapping):
        value = first_of(fields_of(value), "parts", "content", "text") or value
    if isinstance(value, list):
        return "\n\n".join(messages.read_parts([part], "system").text for part in value)
    return text_of(value, "system")


def _with_answers_checked(turns: list[Message], fields: Fields, notes: Notes) -> list[Message]:
    """The turns, with an answer kept as context if it is empty or has no question before it."""
    checked, empty, is_asked = [], [], False
    for number, turn in enumerate(turns, 1):
        is_empty = turn.role in ("user", "assistant") and not turn.calls and is_blank(turn.content)
        if is_empty:
            empty.append(number)
            notes.flaws.setdefault("empty_turn", f"turn {number}")
        is_cut = turn.content.lstrip().startswith("<think>") and "</think>" not in turn.content
        if is_cut and turn.is_answer:
            raise BrokenRowError(f"turn {number} opens <think> and never closes it")
        if turn.role == "user":
            is_asked = not is_empty
            media.refuse_placeholder(turn.content)
        is_context = turn.is_answer and (is_empty or not is_asked)
        checked.append(replace(turn, is_answer=False) if is_context else turn)
    if any(turn.is_answer for turn in checked):
        return checked
    if empty:
        turn = turns[empty[0] - 1]
        problem = "the prompt is empty" if turn.role == "user" else "the answer is empty"
        problem += ", or is all reasoning up to a last </think>" if turn.reasoning else ""
        problem += f" (turn {empty[0]})" if len(turns) > 2 else ""
        raise SkippedRowError(problem) if len(empty) == len(turns) else IncompleteRowError(problem)
    if is_asked and turns[-1].role == "assistant":
        raise SkippedRowError("no answer in it is marked to be trained")
    if len(turns) == 1 and turns[0].role == "assistant" and "messages" in fields:  # as in ms-swift
        remedy = "To train lone answers as documents, add --text-column messages.0.content."
        raise SkippedRowError("no answer follows a user turn", remedy)
    task = Task.PROMPTS if is_asked and turns[-1].role == "user" else None
    raise IncompleteRowError("no answer follows a user turn", task=task)
