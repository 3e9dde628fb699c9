"""The health check: reporting what became of the data, and refusing what should not be trained."""

import logging
from pathlib import Path

import numpy as np

from tunesmith.config import DataOptions
from tunesmith.data import objections
from tunesmith.data.formats import catalog
from tunesmith.data.formats.content import Task
from tunesmith.data.secrets import removal
from tunesmith.data.sources.source import fingerprint_of
from tunesmith.data.store import TokenStore
from tunesmith.data.tally import FLAWS, STOPPING_FLAWS, FileReport, Tally, count

log = logging.getLogger(__name__)

_MOST_FILES = 12  # past this, the files are described together
_FEWEST_ALIKE = 3  # examples, for it to mean anything that they are the same


def checked(tokens: TokenStore, options: DataOptions) -> TokenStore:
    """Describe the data and return it. Raises DataError if training should not start on it."""
    if error := next(objections.to_training(tokens, options), None):
        raise error
    _describe(tokens)
    return tokens


def shown(tokens: TokenStore, options: DataOptions) -> None:
    """Describe the data as `checked` does, but only warn of rows that are lost or misread."""
    if error := next(objections.to_reading(tokens, options), None):
        raise error
    _describe(tokens)
    for warning in _would_stop(tokens, options):
        log.warning(warning)


def warnings_of(tokens: TokenStore, options: DataOptions | None = None) -> list[str]:
    """Every warning about the data. With `options`, also why training would not start on it."""
    found = [line for report in tokens.files for line in _file_warnings(report)]
    return found + _repetition(tokens) + (_would_stop(tokens, options) if options else [])


def warn(report: FileReport) -> None:
    """Log a file's warnings."""
    for line in _file_warnings(report):
        log.warning(line)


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
        outcome = "they are not scored"
        if leaked == len(held_out):
            outcome = "the held-out loss will look better than it is"
        examples = count(len(held_out), "evaluation example")
        found.append(f"{leaked:,} of {examples} are also in the training data, so {outcome}.")
    return found


def duplicates(tokens: TokenStore) -> int:
    """The number of examples that repeat an earlier one."""
    contents = tokens.column("content")
    contents.sort()
    return int(np.count_nonzero(contents[1:] == contents[:-1]))


def changed_files(tokens: TokenStore) -> list[str]:
    """The files that no longer hold what was tokenised."""
    changed = []
    for report in tokens.files:
        if report.path and not Path(report.path).is_file():
            log.warning(f"{report.path} is gone; the run goes on with its own copy of the tokens.")
        elif report.path and fingerprint_of(report.path) != report.fingerprint:
            changed.append(report.path)
    return changed


def _describe(tokens: TokenStore) -> None:
    """Log each file's counts and warnings, and then the totals."""
    total, copies = tokens.total, duplicates(tokens)
    are_many = sum(bool(report.used) for report in tokens.files) > _MOST_FILES
    if are_many:
        _describe_rows(count(len(tokens.files), "file"), total)
    for report in tokens.files:
        if report.used and not are_many:
            _describe_rows(report.name, report)
        warn(report)
    if tokens.traits.ranks_answers:
        log.info(f"The rows are read as chosen and rejected answers, for {tokens.traits.title}.")
    for warning in _repetition(tokens):
        log.warning(warning)
    if images := len(tokens.pictures):
        largest = tokens.pictures.most_tokens
        log.info(f"{count(images, 'image')}, of up to {largest:,} tokens each (--max-image-size).")
    trained = f", of which {total.trained_tokens:,} are trained"
    shortest, median, longest = np.percentile(tokens.lengths, [0, 50, 100], overwrite_input=True)
    log.info(
        f"{count(total.tokens, 'token')}{' of prompts' if tokens.traits.samples else trained}. "
        f"Sequences run from {shortest:,.0f} to {longest:,.0f}, with a median of {median:,.0f}."
        + (f" Repeats of an earlier example: {copies:,}." if copies else "")
    )


def _describe_rows(name: str, report: Tally) -> None:
    log.info(
        f"{name}: {report.read:,} read, {report.used:,} used ({', '.join(report.shapes)}), "
        f"{report.cut:,} cut, {len(report.skipped):,} skipped: {count(report.examples, 'example')}"
    )
    if held_out := len(report.held_out_rows):
        log.info(f"{name}: {count(held_out, 'row')} of the test or validation split.")
    if harmless := [key for key in report.unused_fields if key not in report.dropped_fields]:
        log.info(f"{name}: fields not used: {', '.join(harmless)}")
    for format_ in catalog.OTHERS:
        if format_.task is Task.CLASSIFICATION and format_.name in report.shapes:
            text, label = format_.keys
            log.info(
                f"{name}: read as classification, so the model learns to answer `{text}` with "
                f"`{label}`. To train on the texts as documents, add --text-column {text}."
            )


def _file_warnings(report: FileReport) -> list[str]:
    name = report.name
    lines = [f"{name}: {notice.rstrip('.')}." for notice in report.notices]
    lines += removal.described(name, report.secrets)
    for flaw, (rows, first) in report.flaws.items():
        rows = min(rows, report.used)  # a long document is examined in passages
        which = f"row {first}" if rows == 1 else f"{rows:,} rows, from row {first}"
        problem = FLAWS[flaw].format(report.details.get(flaw))
        lines.append(f"{name}, {which}: {problem} {STOPPING_FLAWS.get(flaw, '')}".rstrip())
    if report.dropped_fields:
        lines.append(
            f"{name}: fields not used: {', '.join(report.dropped_fields)}. If they belong to the "
            "example, name them with --prompt-column or --answer-column, or use `map_record`."
        )
    for part, column in report.named_columns.items():
        if column["rows"] >= _FEWEST_ALIKE and len(column["values"]) == 1:
            lines.append(f"{name}: every {part} is the same. Check --{part}-column.")
    if report.skipped and (report.used or report.broken or report.tasks):  # not for an empty file
        remedy = objections.remedy_for(report)
        if not report.used:
            remedy = objections.nothing_left(report).remedy
        skipped = f"{name}: skipped {count(len(report.skipped), 'row')}:{report.reasons()}"
        lines.append(skipped if remedy.startswith(objections.MEND) else f"{skipped}\n{remedy}")
    return lines


def _repetition(tokens: TokenStore) -> list[str]:
    """A warning if nearly all the examples are copies of a few."""
    distinct = len(tokens) - duplicates(tokens)
    if len(tokens) < _FEWEST_ALIKE or distinct > max(1, len(tokens) // 10):
        return []
    among = f"{distinct:,} distinct among {len(tokens):,}"
    return [f"Nearly all examples are the same: {among}. Check which columns are read."]


def _would_stop(tokens: TokenStore, options: DataOptions) -> list[str]:
    if error := next(objections.to_training(tokens, options), None):
        return [f"Training would stop here. {error.problem.splitlines()[0]}\n{error.remedy}"]
    return []
