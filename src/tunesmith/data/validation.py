"""Reporting what became of the data, and refusing data that should not be trained as it is."""

import logging
from pathlib import Path

import numpy as np

from tunesmith.config import DataOptions
from tunesmith.data import objections
from tunesmith.data.formats.catalog import CLASSIFICATIONS
from tunesmith.data.formats.tasks import OBJECTIVES
from tunesmith.data.secrets import removal
from tunesmith.data.sources.find import fingerprint_of
from tunesmith.data.store import TokenStore
from tunesmith.data.tally import FileReport, Tally, count

log = logging.getLogger(__name__)

_MOST_FILES = 12  # past this, those that are sound are described together
_FEWEST_ALIKE = 3  # examples, for it to mean anything that they are the same
_FLAWS = {
    "cut": "cut short at --max-length, with no stop token to learn.",
    "rendered": "`text` holds a chat that is already rendered, and its markers will be trained "
    "as plain text. Use --keep-special-tokens, or better, give the chats as `messages`.",
    "rendered_chat": "a chat that is already rendered, whose markers are trained as plain text.",
    "stop_removed": "the answer ends with the stop sequence {}, which the model's own end token "
    "replaces.",
    "garbled": "text that was once decoded wrongly, as `cafÃ©`. --fix-text mends it.",
    "mended": "text that was once decoded wrongly has been mended.",
    "other_columns": "the named columns are not there, so others with known names were read.",
    "split": "longer than --max-length, and so split. Raise it to the length of the shards.",
    "folded": "this model's tokenizer does not keep its white space. A model for code would.",
    "replaced": "the character U+FFFD, where some program has lost another.",
    "lost_reasoning": "a turn that is only context has reasoning, and the template leaves that "
    "out. --chat-template builtin keeps it.",
    "too_long": "some of a row's examples are left out, since their prompts leave no room for an "
    "answer. The first needs {} tokens.",
    "empty_turn": "{} is empty. It stays as context, and the chat's other answers are trained.",
    "partly_masked": "part of `{}` is marked as not to be trained. A turn is trained whole or not "
    "at all, so that turn is only context.",
    "no_roles": "`{}` lists texts with no roles, which are read as the user's and the assistant's "
    "in turn.",
    "structure": "`{}` spells a list of messages or parts, and is trained as that text. If it is a "
    "chat, save the data as JSONL, with the chat under `messages`.",
    "unanswerable": "questions that have no answer are left out.",
    "end_token": "the text ends with {}, typed by hand. It is trained as the model's own end "
    "token, once.",
    "stop_sequence": "the answer ends with the stop sequence {}, which the model will learn to "
    "write. It needs none, so remove that from the data.",
    "secret": "it holds a secret ({}), which a model could repeat.",
    "secret_removed": "a secret has been taken out ({}).",
}


def checked(tokens: TokenStore, options: DataOptions) -> TokenStore:
    """Describe the data and return it. Raises DataError if training should not start on it."""
    if error := next(objections.to_training(tokens, options), None):
        raise error
    describe(tokens)
    return tokens


def shown(tokens: TokenStore, options: DataOptions) -> None:
    """Describe the data as `checked` does, but only warn of rows that are lost or misread."""
    if error := next(objections.to_reading(tokens, options), None):
        raise error
    describe(tokens)
    for warning in _would_stop(tokens, options):
        log.warning(warning)


def warnings_of(tokens: TokenStore, options: DataOptions | None = None) -> list[str]:
    """Every warning about the data. With `options`, also why training would not start on it."""
    found = [line for report in tokens.files for line in _file_warnings(report)]
    return found + _repetition(tokens) + (_would_stop(tokens, options) if options else [])


def _would_stop(tokens: TokenStore, options: DataOptions) -> list[str]:
    if error := next(objections.to_training(tokens, options), None):
        return [f"Training would stop here. {error.problem.splitlines()[0]}\n{error.remedy}"]
    return []


def describe(tokens: TokenStore) -> None:
    """Log each file's counts and warnings, and then the totals."""
    used = [report for report in tokens.files if report.used]
    total, copies = total_of(tokens), duplicates(tokens)
    if len(used) > _MOST_FILES:
        _describe_rows(count(len(tokens.files), "file"), total)
    for report in tokens.files:
        if report.used and len(used) <= _MOST_FILES:
            _describe_rows(report.name, report)
        warn(report)
    if tokens.objective in OBJECTIVES.values():
        log.info(
            f"The rows are read as chosen and rejected answers, for {tokens.objective.upper()}."
        )
    for warning in _repetition(tokens):
        log.warning(warning)
    if images := len(tokens.pictures):
        largest = tokens.pictures.most_tokens
        log.info(f"{count(images, 'image')}, of up to {largest:,} tokens each (--max-image-size).")
    trained = f", of which {total.trained_tokens:,} are trained"
    trained = " of prompts" if tokens.objective == "grpo" else trained
    shortest, median, longest = np.percentile(tokens.lengths, [0, 50, 100], overwrite_input=True)
    log.info(
        f"{count(total.tokens, 'token')}{trained}. "
        f"Sequences run from {shortest:,.0f} to {longest:,.0f}, with a median of {median:,.0f}."
        + (f" Repeats of an earlier example: {copies:,}." if copies else "")
    )


def compare(train: TokenStore, held_out: TokenStore) -> None:
    """Warn when the held-out loss will not mean what the user thinks."""
    for warning in mismatches(train, held_out):
        log.warning(warning)


def mismatches(train: TokenStore, held_out: TokenStore) -> list[str]:
    """The ways in which evaluation data does not suit the training data."""
    found = []
    if held_out.shapes - train.shapes:
        found.append(
            f"The evaluation data has another format ({', '.join(sorted(held_out.shapes))}) than "
            f"the training data ({', '.join(sorted(train.shapes))})."
        )
    if leaked := int(np.isin(held_out.column("content"), train.column("content")).sum()):
        is_all = leaked == len(held_out)
        outcome = (
            "the held-out loss will look better than it is" if is_all else "they are not scored"
        )
        found.append(
            f"{leaked:,} of {count(len(held_out), 'evaluation example')} are also in the "
            f"training data, so {outcome}."
        )
    return found


def total_of(tokens: TokenStore) -> Tally:
    """The counts of all the files together."""
    return Tally.of(tokens.files)


def duplicates(tokens: TokenStore) -> int:
    """The number of examples that repeat an earlier one."""
    contents = tokens.column("content")
    contents.sort()
    return int(np.count_nonzero(contents[1:] == contents[:-1]))


def changed_files(tokens: TokenStore) -> list[str]:
    """The files that no longer hold what was tokenised."""
    changed = []
    for report in tokens.files:
        if report.path is None:
            continue
        if not Path(report.path).is_file():
            log.warning(f"{report.path} is gone; the run goes on with its own copy of the tokens.")
        elif fingerprint_of(report.path) != report.fingerprint:
            changed.append(report.path)
    return changed


def _describe_rows(name: str, report: Tally) -> None:
    log.info(
        f"{name}: {report.read:,} read, {report.used:,} used ({', '.join(report.shapes)}), "
        f"{report.cut:,} cut, {len(report.skipped):,} skipped: {count(report.examples, 'example')}"
    )
    if held_out := len(report.held_out_rows):
        log.info(f"{name}: {count(held_out, 'row')} of the test or validation split.")
    if quiet := [key for key in report.unused_fields if key not in report.dropped_fields]:
        log.info(f"{name}: fields not used: {', '.join(quiet)}")
    for format_ in sorted(CLASSIFICATIONS.intersection(report.shapes)):
        text, label = format_.split("/")
        log.info(
            f"{name}: read as classification, so the model learns to answer `{text}` with "
            f"`{label}`. To train on the texts as documents, add --text-column {text}."
        )


def warn(report: FileReport) -> None:
    """Log a file's warnings."""
    for line in _file_warnings(report):
        log.warning(line)


def _file_warnings(report: FileReport) -> list[str]:
    lines = [f"{report.name}: {notice.rstrip('.')}." for notice in report.notices]
    lines += removal.described(report.name, report.secrets)
    for flaw, (rows, first) in report.flaws.items():
        rows = min(rows, report.used)  # a long document is examined in passages
        which = f"row {first}" if rows == 1 else f"{rows:,} rows, from row {first}"
        lines.append(f"{report.name}, {which}: {_FLAWS[flaw].format(report.details.get(flaw))}")
    if report.dropped_fields:
        lines.append(
            f"{report.name}: fields not used: {', '.join(report.dropped_fields)}. They could "
            "change what a row means. If they do, name them with --prompt-column or "
            "--answer-column, or use `map_record` from Python."
        )
    for part, column in report.named_columns.items():
        if column["rows"] >= _FEWEST_ALIKE and len(column["values"]) == 1:
            lines.append(f"{report.name}: every {part} is the same. Check --{part}-column.")
    if report.skipped and (report.used or report.broken or report.tasks):  # not for an empty file
        remedy = (
            objections.remedy_for(report) if report.used else objections.nothing_left(report).remedy
        )
        remedy = "" if remedy.startswith(objections.MEND) else f"\n{remedy}"
        rows_skipped = count(len(report.skipped), "row")
        lines.append(f"{report.name}: skipped {rows_skipped}:{objections.listed(report)}{remedy}")
    return lines


def _repetition(tokens: TokenStore) -> list[str]:
    """A warning if nearly all the examples are copies of a few."""
    if len(tokens) < _FEWEST_ALIKE:
        return []
    distinct = len(tokens) - duplicates(tokens)
    if distinct > max(1, len(tokens) // 10):
        return []
    return [
        f"Nearly all examples are the same: of {len(tokens):,}, only {distinct:,} "
        f"{'is' if distinct == 1 else 'are'} distinct. Check which columns are read."
    ]
