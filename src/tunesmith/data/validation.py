"""Telling the user what became of the data, and stopping when too little of it is usable."""

import logging
from itertools import groupby
from pathlib import Path

import numpy as np

from tunesmith.config import DataOptions
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.sources.find import fingerprint_of
from tunesmith.data.store import TokenStore
from tunesmith.data.tally import FileReport, Skipped, Tally
from tunesmith.errors import DataError

log = logging.getLogger(__name__)

_SHOWN = 5
_MOST_FILES = 12  # past this, those that are sound are described together
_HOPELESS_ROWS = 2000
_SHAPES = "A row holds `messages`, a prompt and an answer, or `text`."
_FLAWS = {
    "cut": "cut short, with no stop token to learn. A larger --max-length avoids that.",
    "rendered": "`text` holds a chat that is already rendered, and its markers will be trained "
    "as plain text. Use --keep-special-tokens, or better, give the chats as `messages`.",
    "garbled": "text that was once decoded wrongly, as `cafÃ©`. --fix-text mends it.",
    "mended": "text that was once decoded wrongly has been mended.",
    "other_columns": "the named columns are not there, so others with known names were read.",
    "split": "longer than --max-length, and so split. Raise it to the length of the shards.",
    "folded": "this model's tokenizer does not keep its white space. A model for code would.",
    "replaced": "the character U+FFFD, where some program has lost another.",
    "lost_reasoning": "a turn that is only context has reasoning, and the template leaves that "
    "out. --chat-template builtin keeps it.",
}


def checked(tokens: TokenStore, options: DataOptions) -> TokenStore:
    """Describe the data, or raise for a file that gives nothing or is too broken."""
    if error := _objection(tokens, options):
        raise error
    describe(tokens)
    return tokens


def shown(tokens: TokenStore, options: DataOptions) -> None:
    """As `checked`, but whatever can be used is shown, even if training would not start."""
    if error := _objection(tokens, options.model_copy(update={"max_broken": 1})):
        raise error
    describe(tokens)
    if error := _objection(tokens, options):
        log.warning(f"Training would stop here. {error.problem.splitlines()[0]}\n{error.remedy}")


def _objection(tokens: TokenStore, options: DataOptions) -> DataError | None:
    """Why training would not start on these."""
    for _, group in groupby(tokens.files, key=lambda report: report.part):
        reports = list(group)
        has_data = any(report.used for report in reports)
        for report in sorted(reports, key=lambda report: (report.is_optional, -report.read)):
            if not report.used and not (report.is_optional and has_data):
                return _nothing_left(report)
            if report.used and report.broken > options.max_broken * report.read:
                return DataError(
                    f"{report.name}: {report.broken:,} of {report.read:,} rows cannot be used, "
                    f"which is over {options.max_broken * 100:g}%.{_listed(report)}",
                    f"{_remedy(report)} To train without them, add --max-broken 1.",
                )
    return None


def require_columns(tokens: TokenStore, options: DataOptions) -> None:
    """A misspelt column must not fall back on a shape that happens to be there."""
    asked = RowFormats(options).asked
    for is_pair in (True, False):
        if (names := {s.name for s in asked if s.is_pair == is_pair}) and not names & tokens.shapes:
            pair = (options.prompt_column, options.answer_column)
            wanted = " and ".join(filter(None, pair if is_pair else [options.text_column]))
            report = tokens.files[0]
            columns = [*"/".join(report.shapes).split("/"), *report.unused_fields]
            raise DataError(
                f"{report.name}: no row was read from {wanted}.",
                f"Name columns among: {', '.join(dict.fromkeys(columns))}.",
            )


def give_up_early(report: FileReport) -> None:
    """Rather than read gigabytes to learn what the first rows show."""
    if report.broken >= _HOPELESS_ROWS and not report.used and not report.is_optional:
        raise _nothing_left(report, "the first ")


def describe(tokens: TokenStore) -> None:
    used = [report for report in tokens.files if report.used]
    total, copies = total_of(tokens), duplicates(tokens)
    if len(used) > _MOST_FILES:
        _describe_rows(count(len(tokens.files), "file"), total)
    for report in tokens.files:
        if report.used and len(used) <= _MOST_FILES:
            _describe_rows(report.name, report)
        warn(report)
    shortest, median, longest = np.percentile(tokens.lengths, [0, 50, 100], overwrite_input=True)
    log.info(
        f"{count(total.tokens, 'token')}, of which {total.trained_tokens:,} are trained. "
        f"Sequences run from {shortest:,.0f} to {longest:,.0f}, with a median of {median:,.0f}."
        + (f" Repeats of an earlier example: {copies:,}." if copies else "")
    )


def compare(train: TokenStore, held_out: TokenStore) -> None:
    """Warn when the held-out loss will not mean what the user thinks."""
    if held_out.shapes - train.shapes:
        log.warning(
            f"The evaluation data has another shape ({', '.join(sorted(held_out.shapes))}) than "
            f"the training data ({', '.join(sorted(train.shapes))})."
        )
    if leaked := int(np.isin(held_out.column("content"), train.column("content")).sum()):
        log.warning(
            f"{leaked:,} of {count(len(held_out), 'evaluation example')} are also in the "
            "training data, so the held-out loss will look better than it is."
        )


def total_of(tokens: TokenStore) -> Tally:
    total = Tally()
    for report in tokens.files:
        total.add(report)
    return total


def duplicates(tokens: TokenStore) -> int:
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


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _describe_rows(name: str, report: Tally) -> None:
    log.info(
        f"{name}: {report.read:,} read, {report.used:,} used ({', '.join(report.shapes)}), "
        f"{report.cut:,} cut, {len(report.skipped):,} skipped: {count(report.examples, 'example')}"
    )
    if report.unused_fields:
        log.info(f"{name}: fields not used: {', '.join(report.unused_fields)}")


def flaws_of(report: FileReport) -> list[str]:
    """What is amiss in a file, beside the rows that were skipped."""
    lines = [f"{report.name}: {notice.rstrip('.')}." for notice in report.notices]
    for flaw, (rows, first) in report.flaws.items():
        rows = min(rows, report.used)  # a long document is examined in stretches
        which = f"row {first}" if rows == 1 else f"{rows:,} rows, from row {first}"
        lines.append(f"{report.name}, {which}: {_FLAWS[flaw]}")
    return lines


def warn(report: FileReport) -> None:
    for line in flaws_of(report):
        log.warning(line)
    if report.skipped and (report.used or report.broken):  # an empty file is no news
        rows = count(len(report.skipped), "row")
        remedy = f"\n{_remedy(report)}" if report.remedies else ""
        log.warning(f"{report.name}: skipped {rows}:{_listed(report)}{remedy}")


def _nothing_left(report: FileReport, some: str = "") -> DataError:
    if not report.read:
        return DataError(" ".join([f"{report.name}: it has no rows.", *report.notices]), _SHAPES)
    if report.unknown == report.read:
        return DataError(f"{report.name}: {report.skipped[0][1]}.", _remedy(report))
    remedy = _remedy(report) if report.remedies else f"Mend those rows. {_SHAPES}"
    return DataError(
        f"{report.name}: no row is left to train on, of {some}{report.read:,}.{_listed(report)}",
        f"Use --max-length {report.needed_length} or more." if report.needed_length else remedy,
    )


def _remedy(report: FileReport) -> str:
    return max(report.remedies, key=report.remedies.__getitem__, default="Mend those rows.")


def _listed(report: FileReport) -> str:
    """The first rows, with each reason once."""
    rows: dict[str, list[int]] = {}
    for row, reason in report.skipped:
        rows.setdefault(reason, []).append(row)
    lines, shown = [], list(rows.items())[:_SHOWN]
    for reason, (first, *others) in shown:
        more = f" and {len(others) - _SHOWN:,} more" if len(others) > _SHOWN else ""
        also = f" (also {', '.join(map(str, others[:_SHOWN]))}{more})" if others else ""
        lines.append(f"{Skipped(report.name, first, reason)}{also}")
    if left := len(report.skipped) - sum(len(numbers) for _, numbers in shown):
        lines.append(f"and {left:,} more")
    return "".join(f"\n  {line}" for line in lines)
