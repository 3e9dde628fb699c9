"""The reasons why training does not start on some data, each with its remedy."""

import shlex
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from tunesmith.config import DataOptions
from tunesmith.data.formats import columns
from tunesmith.data.formats.content import Task
from tunesmith.data.formats.fields import key_of
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.formats.tasks import NOT_FOR_SFT, OBJECTIVES
from tunesmith.data.store import TokenStore
from tunesmith.data.tally import OTHER_TEXTS, FileReport, Skipped, Tally, count
from tunesmith.errors import DataError

_SHOWN = 5
_NEARLY_ALL = 0.9
_ROWS_OF_A_CLASS = 3  # on average, for short answers to be classes
_FEWEST_LOST = 2  # one row may well have a misread label
_HOPELESS_ROWS = 2000
_STRAYS = 0.05  # up to this share of a file, rows of another task are skipped and not its task
MEND = "Mend those rows."
_FORMATS = "A row holds `messages`, a prompt and an answer, or `text`."
_READ_IMAGES = "SmolVLM, Qwen2.5-VL, Qwen3-VL, Qwen3.5, Gemma 3 or 4, or Mistral 3"
_UNFINISHED = 0.25  # a sheet that is still being filled in may have this share without answers
_ACCEPT = "add --max-broken 1"
# Rows with these flaws are trained as something that their author did not mean.
_MISTRAINED = {
    "rendered_chat": "hold a chat that a template has rendered, whose markers would be trained as "
    "plain text.\nGive the chats as `messages`, or if the template was this model's, add "
    "--keep-special-tokens.",
    "garbled": "hold text that was once decoded wrongly, as `cafÃ©`.\nAdd --fix-text to mend it.",
    "replaced": "have lost characters, which U+FFFD stands in for.\nExport them again as UTF-8.",
    "structure": "spell a list of messages, which would be trained as that text.\nSave the data as "
    "JSONL, with each chat under `messages`.",
    "partly_masked": "have a turn that is marked to be trained only in part, and so would not be "
    "trained at all.\nMark whole turns.",
    "folded": "are code, and this tokenizer loses white space.\nUse a model for code.",
}


class OtherTaskError(DataError):
    """A file was read for SFT, and is meant for another task."""

    task: Task


def to_reading(tokens: TokenStore, options: DataOptions) -> Iterator[DataError]:
    """The objections that leave nothing to look at: a file has no usable row, or another task."""
    for report in _data_files(tokens):
        if not report.used and not (report.is_optional and _has_data(tokens, report.part)):
            yield nothing_left(report)
        elif report.used and (error := _other_task(report, options.max_broken)):
            yield error


def to_training(tokens: TokenStore, options: DataOptions) -> Iterator[DataError]:
    """All the objections, among them that too much of the data would be lost or misread."""
    yield from to_reading(tokens, options)
    if options.max_broken == 1:
        return
    for report in _data_files(tokens):
        if lost := _too_many(losses(report), options.max_broken):
            yield _too_much_lost(report, lost, tokens, options)
        yield from _mistrained(report, options)
    if classes := vanished(Tally.of(tokens.files)):
        report = next(report for report in tokens.files if classes[0] in report.lost_labels)
        yield DataError(
            f"{report.name}: no row is left of the class {', '.join(map(repr, classes[:_SHOWN]))}, "
            f"so the model would never give that answer.{listed(report)}",
            f"{remedy_for(report)} To train without that class, {_ACCEPT}.",
        )


def losses(report: Tally) -> Counter[str]:
    """How many rows were read, how many cannot be used whole, and how many are incomplete."""
    shortened = max(report.cut, report.flaws.get("too_long", [0])[0])
    left_out = (Task.PROMPTS, Task.LABELLED)  # as incomplete, and on purpose
    strays = sum(rows for task, (rows, _) in report.tasks.items() if task not in left_out)
    return Counter(
        read=report.read,
        broken=report.broken + strays,
        long=report.too_long + shortened,
        incomplete=report.incomplete,
    )


def require_sound_stream(so_far: Counter[str], latest: FileReport, max_broken: float) -> None:
    """Raise if too many of a stream's rows have been lost, with the `latest` window's reasons."""
    if lost := _too_many(so_far, max_broken):
        raise DataError(
            f"{latest.name}: {lost:,} of its first {so_far['read']:,} rows are broken, incomplete "
            f"or longer than --max-length.{listed(latest)}",
            "Mend them and train again, or go on with `tunesmith resume RUN --max-broken 1`.",
        )


def require_no_judgements(tokens: TokenStore) -> None:
    """Raise OtherTaskError if a file that was read for SFT holds pairs or labelled answers."""
    for report in tokens.files:
        if report.used or not (report.is_optional and len(tokens)):
            # However few of its answers are bad, a file whose rows are all labelled is for KTO.
            is_labelled = report.labelled >= (1 - _STRAYS) * report.used
            is_for_kto = is_labelled and Task.LABELLED in report.tasks
            error = _other_task(report, 0, strays=0 if is_for_kto else _STRAYS)
            if error and error.task in OBJECTIVES:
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
        raise nothing_left(report, "the first ")


def _data_files(tokens: TokenStore) -> Iterator[FileReport]:
    """Each DATA's files, the largest first, less those in a folder that are no training data."""
    for _, group in groupby(tokens.files, key=lambda report: report.part):
        reports = sorted(group, key=lambda report: (report.is_optional, -report.read))
        has_data = any(report.used for report in reports)
        for report in reports:
            is_data = report.used or report.misread or report.too_long or not report.is_optional
            if is_data or not has_data:
                yield report


def _has_data(tokens: TokenStore, part: int) -> bool:
    return any(report.used for report in tokens.files if report.part == part)


def _too_many(rows: Counter[str], max_broken: float) -> int:
    """The number of rows that are lost, wholly or in part, if that is too many. Otherwise 0."""
    unusable = rows["broken"] + rows["long"]
    is_over = unusable > max_broken * rows["read"]
    if is_over or rows["incomplete"] > max(max_broken, _UNFINISHED) * rows["read"]:
        return min(unusable + rows["incomplete"], rows["read"])
    return 0


def _too_much_lost(
    report: FileReport, lost: int, tokens: TokenStore, options: DataOptions
) -> DataError:
    cut, first = report.flaws.get("cut", (0, 0))
    whole = " whole" if losses(report)["long"] > report.too_long else ""
    problem = (
        f"{report.name}: {lost:,} of {report.read:,} rows cannot be used{whole}, "
        f"which is over {options.max_broken * 100:g}%.{listed(report)}"
    )
    if cut:
        length = tokens.recipe.options["max_length"]
        problem += f"\n  {count(cut, 'row')} would be cut at {length:,} tokens, from row {first}"
    accept = "To train on what fits" if whole else "To train without them"
    return DataError(problem, f"{remedy_for(report)} {accept}, {_ACCEPT}.")


def _mistrained(report: FileReport, options: DataOptions) -> Iterator[DataError]:
    named = key_of(options.answer_column or "chosen")
    chats = [shape for shape in report.shapes if f"{shape}/{named}" in report.shapes]
    if chats and named != "chosen":
        yield DataError(
            f"{report.name}: some rows have no `{options.answer_column}`, so the answers in their "
            f"`{chats[0]}` would be trained.",
            f"Leave those rows out, as `map_record` can from Python. To train them too, {_ACCEPT}.",
        )
    for flaw, (rows, first) in report.flaws.items():
        # One lost character in a whole book is no reason to stop.
        rows = min(rows, report.chats if flaw == "replaced" else report.used)
        if flaw in _MISTRAINED and rows > options.max_broken * report.read:
            problem, remedy = _MISTRAINED[flaw].split("\n")
            yield DataError(
                f"{report.name}: {rows:,} of {count(report.read, 'row')}, from row {first}, "
                f"{problem}",
                f"{remedy} To train them as they are, {_ACCEPT}.",
            )


def _other_task(
    report: FileReport, max_broken: float = 0, strays: float = _STRAYS
) -> OtherTaskError | None:
    """The refusal of a file that is meant for another task than SFT."""
    # An unfinished chat among finished ones is a flawed row, and no sign of another task.
    found = {Task(name): seen for name, seen in report.tasks.items()}
    found = {
        task: seen for task, seen in found.items() if task is not Task.PROMPTS or not report.used
    }
    if report.used and report.named_columns:  # the user has asked for SFT on the good answers
        found.pop(Task.LABELLED, None)
    refused = sum(rows for rows, _ in found.values())
    if refused <= max(strays, max_broken if report.used else 0) * report.read:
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
    rest = f"To fine-tune on the rows that are only text, {_ACCEPT}. " if report.chats else ""
    able = f"Use a vision-language model: {_READ_IMAGES}. " if task is Task.IMAGES else ""
    return (
        f"{able}{rest}If the text makes sense alone, remove what refers to "
        f"the {task.value}, or train one column as documents with --text-column."
    )


def nothing_left(report: FileReport, some: str = "") -> DataError:
    if not report.read:
        return DataError(" ".join([f"{report.name}: it has no rows.", *report.notices]), _FORMATS)
    if not report.too_long and (error := _other_task(report)):
        return error
    if report.unknown == report.read:
        return DataError(f"{report.name}: {report.skipped[0][1]}.", remedy_for(report))
    if (remedy := remedy_for(report)) == MEND:
        remedy = f"{MEND} {_FORMATS} {columns.MAP_RECORD}"
    return DataError(
        f"{report.name}: no row is left to train on, of {some}{report.read:,}.{listed(report)}",
        remedy,
    )


def remedy_for(report: FileReport) -> str:
    """The remedy that mends the most of a file's unusable rows."""
    remedies = dict(report.remedies)
    if long := losses(report)["long"]:
        smaller = ", or a smaller --max-image-size" * bool(report.image_files)
        longer = f"Use --max-length {report.needed_length} or more{smaller}."
        longer = longer if report.needed_length else "Use a larger --max-length."
        beyond = f"Shorten those rows, or use a model with a longer context{smaller}."
        remedies[beyond if 2 * report.beyond_context > long else longer] = long
    if report.unknown and (report.unknown_columns or not remedies):
        remedies[columns.suggestion(report.unknown_columns)] = report.unknown
    return max(remedies, key=remedies.__getitem__, default=MEND)


def listed(report: FileReport) -> str:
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


def vanished(total: Tally) -> list[str]:
    """The classes that only skipped rows have, if the answers are classes."""
    labelled = sum(total.labels.values())
    are_classes = labelled >= max(_NEARLY_ALL * total.used, _ROWS_OF_A_CLASS * len(total.labels))
    if OTHER_TEXTS in total.labels or not are_classes:
        return []
    known = {*total.labels, OTHER_TEXTS}
    return [k for k, rows in total.lost_labels.items() if rows >= _FEWEST_LOST and k not in known]
