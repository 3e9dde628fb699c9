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
from tunesmith.data.store import TokenStore
from tunesmith.data.tally import FLAWS, OTHER_TEXTS, STOPPING_FLAWS, FileReport, Tally, count
from tunesmith.errors import DataError
from tunesmith.objectives.traits import RowKind

MEND = "Fix those rows."

_HOPELESS_ROWS = 2000
_STRAYS = 0.05  # up to this share of a file, rows of another task are skipped and not its task
_UNFINISHED = 0.25  # a sheet that is still being filled in may have this share without answers
_ACCEPT = "add --max-broken 1"
_FORMATS = "A row holds `messages`, a prompt and an answer, or `text`."
_VISION_MODELS = "SmolVLM, Qwen2.5-VL, Qwen3-VL, Qwen3.5, Gemma 3 or 4, or Mistral 3"
_JUDGED = {Task.PREFERENCE: RowKind.PAIRS, Task.LABELLED: RowKind.LABELLED}
_OTHER_TASKS = {
    Task.PREFERENCE: "preference pairs, which SFT does not train on",
    Task.LABELLED: "answers labelled as good or bad, which SFT does not train on",
    Task.PROMPTS: "prompts without answers, which SFT does not train on",
    Task.IMAGES: "examples with images, which this model cannot be trained on",
    Task.AUDIO: "examples with audio, which tunesmith cannot train on",
    Task.VIDEO: "examples with video, which tunesmith cannot train on",
}


class OtherTaskError(DataError):
    """A file was read as chats or documents, and is meant for another task."""

    rows: RowKind | None  # how to read it again, if it holds pairs or labelled answers


def to_reading(tokens: TokenStore, options: DataOptions) -> Iterator[DataError]:
    """The objections that leave nothing to look at: a file has no usable row, or another task."""
    for report, has_data in _data_files(tokens):
        if not report.used and not (report.is_optional and has_data):
            yield nothing_left(report)
        elif report.used and (error := _other_task(report, max(_STRAYS, options.max_broken))):
            yield error


def to_training(tokens: TokenStore, options: DataOptions) -> Iterator[DataError]:
    """All the objections, among them that too much of the data would be lost or misread."""
    yield from to_reading(tokens, options)
    if options.max_broken == 1:
        return
    for report, _ in _data_files(tokens):
        if lost := _too_many(losses(report), options.max_broken):
            yield _too_much_lost(report, lost, tokens, options)
        yield from _mistrained(report, options)
    if classes := _lost_classes(tokens.total):
        report = next(report for report in tokens.files if classes[0] in report.lost_labels)
        yield DataError(
            f"{report.name}: no row is left of the class {', '.join(map(repr, classes[:5]))}, "
            f"so the model would never give that answer.{report.reasons()}",
            f"{remedy_for(report)} To train without that class, {_ACCEPT}.",
        )


def losses(report: Tally) -> Counter[str]:
    """How many rows were read, and how many of them are broken, too long or incomplete."""
    counted_apart = (Task.PROMPTS, Task.LABELLED)  # as incomplete, and as left out on purpose
    strays = sum(rows for task, (rows, _) in report.tasks.items() if task not in counted_apart)
    long = report.too_long + max(report.cut, report.flaws.get("too_long", [0])[0])
    broken = report.broken + strays
    return Counter(read=report.read, broken=broken, long=long, incomplete=report.incomplete)


def require_sound_stream(so_far: Counter[str], latest: FileReport, max_broken: float) -> None:
    """Raise if too many of a stream's rows have been lost, with the `latest` window's reasons."""
    if lost := _too_many(so_far, max_broken):
        raise DataError(
            f"{latest.name}: {lost:,} of its first {so_far['read']:,} rows are broken, incomplete "
            f"or longer than --max-length.{latest.reasons()}",
            "Fix them and train again, or go on with `tunesmith resume RUN --max-broken 1`.",
        )


def require_no_judgements(tokens: TokenStore) -> None:
    """Raise OtherTaskError if a file that was read as chats holds pairs or labelled answers."""
    for report in tokens.files:
        if report.used or not (report.is_optional and len(tokens)):
            # If every row has a label, the file is of labelled answers, however few are bad.
            is_labelled = report.labelled >= (1 - _STRAYS) * report.used
            strays = 0 if is_labelled and Task.LABELLED in report.tasks else _STRAYS
            if (error := _other_task(report, strays)) and error.rows:
                raise error


def require_columns(tokens: TokenStore, options: DataOptions) -> None:
    """Raise if no row has the named columns, so that a typo cannot select another format."""
    if not tokens.traits.learns_text:
        return  # the other kinds of row do not fall back on other columns
    asked = RowFormats(options).asked
    pair = " and ".join(filter(None, (options.prompt_column, options.answer_column)))
    for is_pair, wanted in ((True, pair), (False, options.text_column)):
        if wanted and tokens.shapes.isdisjoint(f.name for f in asked if f.is_pair == is_pair):
            report = tokens.files[0]
            present = dict.fromkeys([*"/".join(report.shapes).split("/"), *report.unused_fields])
            remedy = f"Name columns among: {', '.join(present)}."
            raise DataError(f"{report.name}: no row was read from {wanted}.", remedy)


def give_up_early(report: FileReport) -> None:
    """Raise once thousands of a file's first rows are unusable, rather than read all of it."""
    refused = sum(rows for rows, _ in report.tasks.values())
    if max(report.broken, refused) >= _HOPELESS_ROWS and not report.used and not report.is_optional:
        raise nothing_left(report, "the first ")


def nothing_left(report: FileReport, which: str = "") -> DataError:
    """The refusal of a file with no usable row."""
    if not report.read:
        return DataError(" ".join([f"{report.name}: it has no rows.", *report.notices]), _FORMATS)
    if not report.too_long and (error := _other_task(report, _STRAYS)):
        return error
    remedy = remedy_for(report)
    if report.unknown == report.read:
        return DataError(f"{report.name}: {report.skipped[0][1]}.", remedy)
    return DataError(
        f"{report.name}: no row is left to train on, of {which}{report.read:,}.{report.reasons()}",
        f"{MEND} {_FORMATS} {columns.MAP_RECORD}" if remedy == MEND else remedy,
    )


def remedy_for(report: FileReport) -> str:
    """The remedy that fixes the most of a file's unusable rows."""
    remedies = dict(report.remedies)
    if long := losses(report)["long"]:
        if 2 * report.beyond_context > long:
            remedy = "Shorten those rows, or use a model with a longer context"
        elif report.needed_length:
            remedy = f"Use --max-length {report.needed_length} or more"
        else:
            remedy = "Use a larger --max-length"
        smaller = ", or a smaller --max-image-size" if report.image_files else ""
        remedies[f"{remedy}{smaller}."] = long
    if report.unknown and (report.unknown_columns or not remedies):
        remedies[columns.suggestion(report.unknown_columns)] = report.unknown
    return max(remedies, key=remedies.__getitem__, default=MEND)


def _data_files(tokens: TokenStore) -> Iterator[tuple[FileReport, bool]]:
    """Each DATA's files, less a folder's other files, and whether that DATA has a usable row."""
    for _, group in groupby(tokens.files, key=lambda report: report.part):
        reports = sorted(group, key=lambda report: (report.is_optional, -report.read))
        has_data = any(report.used for report in reports)
        for report in reports:
            is_data = report.used or report.misread or report.too_long or not report.is_optional
            if is_data or not has_data:
                yield report, has_data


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
    whole = " whole" if losses(report)["long"] > report.too_long else ""
    problem = (
        f"{report.name}: {lost:,} of {report.read:,} rows cannot be used{whole}, "
        f"which is over {options.max_broken * 100:g}%.{report.reasons()}"
    )
    if report.cut:
        length, first = tokens.recipe.options["max_length"], report.flaws["cut"][1]
        rows = count(report.cut, "row")
        problem += f"\n  {rows} would be cut at {length:,} tokens, from row {first}"
    accept = "To train on what fits" if whole else "To train without them"
    return DataError(problem, f"{remedy_for(report)} {accept}, {_ACCEPT}.")


def _mistrained(report: FileReport, options: DataOptions) -> Iterator[DataError]:
    """The objections to rows that would be trained as something that their author did not mean."""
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
        if flaw in STOPPING_FLAWS and rows > options.max_broken * report.read:
            problem = FLAWS[flaw].format(report.details.get(flaw))
            yield DataError(
                f"{report.name}, {rows:,} of {report.read:,} rows, from row {first}: {problem}",
                f"{STOPPING_FLAWS[flaw]} To train them as they are, {_ACCEPT}.",
            )


def _lost_classes(total: Tally) -> list[str]:
    """The classes that only skipped rows have, if the answers are classes."""
    labelled = sum(total.labels.values())
    # Classes are short answers that nearly all rows have, with three rows or more to a class.
    if OTHER_TEXTS in total.labels or labelled < max(0.9 * total.used, 3 * len(total.labels)):
        return []
    lost = [label for label, rows in total.lost_labels.items() if rows > 1]  # one may be misread
    return [label for label in lost if label not in total.labels and label != OTHER_TEXTS]


def _other_task(report: FileReport, strays: float) -> OtherTaskError | None:
    """The refusal of a file in which over a share of `strays` of the rows are for another task."""
    found = {Task(name): seen for name, seen in report.tasks.items()}
    if report.used:  # an unfinished chat among finished ones is no sign of another task
        found.pop(Task.PROMPTS, None)
    if report.used and report.named_columns:  # the user has asked for SFT on the good answers
        found.pop(Task.LABELLED, None)
    if sum(rows for rows, _ in found.values()) <= strays * report.read:
        return None
    task = max(found, key=found.__getitem__)
    rows, first = found[task]
    reason = next(reason for row, reason in report.skipped if row == first)
    error = OtherTaskError(
        f"{report.name}: it holds {_OTHER_TASKS[task]} ({rows:,} of {count(report.read, 'row')})."
        f"\n  {report.name}, row {first}: {reason}",
        _how_to_train(task, report),
    )
    error.rows = _JUDGED.get(task)
    return error


def _how_to_train(task: Task, report: FileReport) -> str:
    if task is Task.PROMPTS:
        return (
            "To learn from rewards, add --reward (to `inspect`, --objective grpo).\n"
            "To have the answers written, add --teacher.\n"
            f"For SFT, each prompt needs an answer. {columns.suggestion(report.unknown_columns)}"
        )
    if task is Task.PREFERENCE:
        return "Use --objective dpo. To train the chosen answers alone, add --answer-column chosen."
    if task is Task.LABELLED:
        usual = max(report.shapes, key=report.shapes.__getitem__, default="").rpartition("/")[2]
        good = f"To train the good answers alone, add --answer-column {shlex.quote(usual)}."
        good = good if report.chats else "SFT needs good answers, and the file has none."
        return f"Use --objective kto. {good} If the field means something else, rename it."
    able = f"Use a vision-language model: {_VISION_MODELS}. " if task is Task.IMAGES else ""
    rest = f"To train the rows that are only text, {_ACCEPT}. " if report.chats else ""
    return (
        f"{able}{rest}If the text makes sense alone, remove what refers to the {task.value}, or "
        "train one column as documents with --text-column."
    )
