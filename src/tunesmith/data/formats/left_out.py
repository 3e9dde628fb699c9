"""Judging the fields that a row's format leaves out: whether they could change what it means."""

import re
import shlex

from tunesmith.config import DataOptions
from tunesmith.data.formats import catalog, layouts, marks, messages, metadata, tasks
from tunesmith.data.formats.catalog import RowFormat
from tunesmith.data.formats.content import (
    Content,
    Document,
    MisreadRowError,
    Notes,
    SkippedRowError,
    Task,
)
from tunesmith.data.formats.fields import Fields, key_of, unpacked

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
