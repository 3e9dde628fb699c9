"""Reporting what became of the data, and refusing data that should not be trained as it is."""

import logging
import shlex
from itertools import groupby
from pathlib import Path

import numpy as np

from tunesmith.config import DataOptions
from tunesmith.data.formats import columns
from tunesmith.data.formats.catalog import CLASSIFICATIONS
from tunesmith.data.formats.content import Task
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.formats.tasks import NOT_FOR_SFT, OBJECTIVES
from tunesmith.data.secrets import removal
from tunesmith.data.sources.find import fingerprint_of
from tunesmith.data.store import TokenStore
from tunesmith.data.tally import FileReport, Skipped, Tally
from tunesmith.errors import DataError

log = logging.getLogger(__name__)

_SHOWN = 5
_MOST_FILES = 12  # past this, those that are sound are described together
_HOPELESS_ROWS = 2000
_STRAYS = 0.05  # up to this share of a file, rows of another task are skipped and not its task
_FEWEST_ALIKE = 3  # examples, for it to mean anything that they are the same
_MEND = "Mend those rows."
_FORMATS = "A row holds `messages`, a prompt and an answer, or `text`."
_READ_IMAGES = "SmolVLM, Qwen2.5-VL, Qwen3-VL, Qwen3.5, Gemma 3 or 4, or Mistral 3"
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
    "too_long": "some of a row's examples are left out, since their prompts leave no room for an "
    "answer. The first needs --max-length {}.",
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


class OtherTaskError(DataError):
    """A file was read for SFT, and is meant for another task."""

    task: Task


def checked(tokens: TokenStore, options: DataOptions) -> TokenStore:
    """Describe the data and return it. Raises DataError if training should not start on it."""
    if error := _objection(tokens, options):
        raise error
    describe(tokens)
    return tokens


def shown(tokens: TokenStore, options: DataOptions) -> None:
    """Describe the data as `checked` does, but only warn of too many broken rows."""
    if error := _objection(tokens, options.model_copy(update={"max_broken": 1})):
        raise error
    describe(tokens)
    for warning in _would_stop(tokens, options):
        log.warning(warning)


def warnings_of(tokens: TokenStore, options: DataOptions | None = None) -> list[str]:
    """Every warning about the data. With `options`, also why training would not start on it."""
    found = [line for report in tokens.files for line in _file_warnings(report)]
    return found + _repetition(tokens) + (_would_stop(tokens, options) if options else [])


def _would_stop(tokens: TokenStore, options: DataOptions) -> list[str]:
    if error := _objection(tokens, options):
        return [f"Training would stop here. {error.problem.splitlines()[0]}\n{error.remedy}"]
    return []


def _objection(tokens: TokenStore, options: DataOptions) -> DataError | None:
    """The error that would keep training from starting on this data, if there is one."""
    for _, group in groupby(tokens.files, key=lambda report: report.part):
        reports = list(group)
        has_data = any(report.used for report in reports)
        for report in sorted(reports, key=lambda report: (report.is_optional, -report.read)):
            if not report.used and not (report.is_optional and has_data):
                return _nothing_left(report)
            if report.used and (error := _other_task(report)):
                return error
            if report.used and report.broken > options.max_broken * report.read:
                return DataError(
                    f"{report.name}: {report.broken:,} of {report.read:,} rows cannot be used, "
                    f"which is over {options.max_broken * 100:g}%.{_listed(report)}",
                    f"{_remedy(report)} To train without them, add --max-broken 1.",
                )
    return None


def require_no_judgements(tokens: TokenStore) -> None:
    """Raise OtherTaskError if a file that was read for SFT holds pairs or labelled answers."""
    has_data = any(report.used for report in tokens.files)
    for report in tokens.files:
        is_data = report.used or not (report.is_optional and has_data)
        if is_data and (error := _other_task(report)) and error.task in OBJECTIVES:
            raise error


def require_columns(tokens: TokenStore, options: DataOptions) -> None:
    """Raise if no row has the named columns, so that a typo cannot select another format."""
    if tokens.objective not in ("sft", "distill"):
        return  # their readers do not fall back on other columns
    asked = RowFormats(options).asked
    for is_pair in (True, False):
        if (names := {s.name for s in asked if s.is_pair == is_pair}) and not names & tokens.shapes:
            pair = (options.prompt_column, options.answer_column)
            wanted = " and ".join(filter(None, pair if is_pair else [options.text_column]))
            report = tokens.files[0]
            present = [*"/".join(report.shapes).split("/"), *report.unused_fields]
            raise DataError(
                f"{report.name}: no row was read from {wanted}.",
                f"Name columns among: {', '.join(dict.fromkeys(present))}.",
            )


def give_up_early(report: FileReport) -> None:
    """Raise once thousands of a file's first rows are unusable, rather than read all of it."""
    refused = sum(rows for rows, _ in report.tasks.values())
    if max(report.broken, refused) >= _HOPELESS_ROWS and not report.used and not report.is_optional:
        raise _nothing_left(report, "the first ")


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
        found.append(
            f"{leaked:,} of {count(len(held_out), 'evaluation example')} are also in the "
            "training data, so the held-out loss will look better than it is."
        )
    return found


def total_of(tokens: TokenStore) -> Tally:
    """The counts of all the files together."""
    total = Tally()
    for report in tokens.files:
        total.add(report)
    return total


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


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _describe_rows(name: str, report: Tally) -> None:
    log.info(
        f"{name}: {report.read:,} read, {report.used:,} used ({', '.join(report.shapes)}), "
        f"{report.cut:,} cut, {len(report.skipped):,} skipped: {count(report.examples, 'example')}"
    )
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
        remedy = _remedy(report) if report.used else _nothing_left(report).remedy
        remedy = "" if remedy.startswith(_MEND) else f"\n{remedy}"
        rows_skipped = count(len(report.skipped), "row")
        lines.append(f"{report.name}: skipped {rows_skipped}:{_listed(report)}{remedy}")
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


def _other_task(report: FileReport) -> OtherTaskError | None:
    """The refusal of a file that is meant for another task than SFT."""
    # An unfinished chat among finished ones is a flawed row, and no sign of another task.
    found = {Task(name): seen for name, seen in report.tasks.items()}
    found = {
        task: seen for task, seen in found.items() if task is not Task.PROMPTS or not report.used
    }
    refused = sum(rows for rows, _ in found.values())
    if refused <= _STRAYS * report.read or (report.used and report.named_columns):
        return None
    task = max(found, key=found.__getitem__)
    rows, first = found[task]
    reason = next(reason for row, reason in report.skipped if row == first)
    has_objective = task in (*OBJECTIVES, Task.PROMPTS)
    limit = "SFT does not train on" if has_objective else "tunesmith cannot train on yet"
    limit = "this model cannot be trained on" if task is Task.IMAGES else limit
    error = OtherTaskError(
        f"{report.name}: it holds {NOT_FOR_SFT[task].file}, which {limit} "
        f"({rows:,} of {count(report.read, 'row')}).\n  {Skipped(report.name, first, reason)}",
        _what_works(task, report),
    )
    error.task = task
    return error


def _what_works(task: Task, report: FileReport) -> str:
    """How to use a file that SFT cannot take as it is."""
    if task is Task.PROMPTS:
        suggestion = columns.suggestion(report.unknown_columns)
        return (
            "To learn from rewards, add --reward (to `inspect`, --objective grpo).\n"
            "To have the answers written, add --teacher.\n"
            f"For SFT, each prompt needs an answer. {suggestion}"
        )
    if task is Task.PREFERENCE:
        return (
            "Use --objective dpo. To fine-tune on the preferred answers alone, add "
            "--answer-column chosen."
        )
    usual = max(report.shapes, key=report.shapes.__getitem__, default="").rpartition("/")[2]
    flag = f"--answer-column {shlex.quote(usual)}"
    if task is Task.LABELLED:
        good = f"To fine-tune on the good answers alone, add {flag}." if report.chats else ""
        good = good or "Fine-tuning needs good answers, and it has none."
        return f"Use --objective kto. {good} If the field means something else, rename it."
    rest = f"To fine-tune on the rows that are only text, add {flag}. " if report.chats else ""
    able = f"Use a vision-language model: {_READ_IMAGES}. " if task is Task.IMAGES else ""
    return (
        f"{able}{rest}If the text makes sense alone, remove what refers to "
        f"the {task.value}, or train one column as documents with --text-column."
    )


def _nothing_left(report: FileReport, some: str = "") -> DataError:
    if not report.read:
        return DataError(" ".join([f"{report.name}: it has no rows.", *report.notices]), _FORMATS)
    if not report.needed_length and (error := _other_task(report)):
        return error
    if report.unknown == report.read:
        return DataError(f"{report.name}: {report.skipped[0][1]}.", _remedy(report))
    if (remedy := _remedy(report)) == _MEND:
        remedy = f"{_MEND} {_FORMATS} {columns.MAP_RECORD}"
    if report.needed_length:
        smaller = ", or a smaller --max-image-size" * bool(report.image_files)
        remedy = f"Use --max-length {report.needed_length} or more{smaller}."
    return DataError(
        f"{report.name}: no row is left to train on, of {some}{report.read:,}.{_listed(report)}",
        remedy,
    )


def _remedy(report: FileReport) -> str:
    """The remedy that mends the most of a file's broken rows."""
    remedies = dict(report.remedies)
    if report.unknown and (report.unknown_columns or not remedies):
        remedies[columns.suggestion(report.unknown_columns)] = report.unknown
    return max(remedies, key=remedies.__getitem__, default=_MEND)


def _listed(report: FileReport) -> str:
    """A line for each of the first reasons for skipping, with the rows that it applies to."""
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
