"""From DOCS to a folder of lessons, and from that folder to the settings that teach it."""

import logging
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from tunesmith import storage
from tunesmith.config import DeviceOptions, Settings, WriteOptions
from tunesmith.data.formats.questions import Question
from tunesmith.data.sources.find import Data, Source, require_sources
from tunesmith.data.validation import count
from tunesmith.errors import ConfigError, TeacherError
from tunesmith.models.targets import Target, find_target
from tunesmith.runs.folder import find_weights
from tunesmith.setup import defaults, from_scratch, run_spec
from tunesmith.teach import anchoring, endpoint, lessons
from tunesmith.teach.composing import Composer
from tunesmith.teach.facts import Fact
from tunesmith.teach.material import Material, read_material
from tunesmith.teach.writers import LocalWriter, Writer

log = logging.getLogger(__name__)

_EPOCHS, _BATCH = 3, 4
_RATE_FACTOR = 2.5  # over tuning's: a fact takes larger steps than a style does
_LESSON_LENGTH = 512
_ALL_WORDINGS, _FEWEST_WORDINGS, _MOST_WORDINGS = 1000, 4, 8


def named_lessons(docs: Data) -> Path | None:
    """The folder, if DOCS is nothing but lessons that are written already."""
    only = docs[0] if isinstance(docs, list | tuple) and len(docs) == 1 else docs
    is_one = isinstance(only, str | os.PathLike) and lessons.are_lessons(Path(only).expanduser())
    return Path(str(only)) if is_one else None


def find_documents(docs: Data, asked: Settings) -> list[Source]:
    return require_sources(docs, asked.model_copy(update={"code": False}))


def write_lessons(sources: list[Source], asked: Settings, options: WriteOptions, to: Path) -> None:
    """All that can be refused is refused before a writer loads."""
    material = read_material(sources, asked.model_copy(update={"system": None}), options.subject)
    student = _student(asked)
    short = asked.model_copy(
        update={"max_length": min(_LESSON_LENGTH, student.base.context or 512)}
    )
    run_spec.plan_without_data(short, None).require_fit()
    items = len(material.facts) + len(material.questions)
    wordings = options.wordings or max(
        _FEWEST_WORDINGS, min(_MOST_WORDINGS, _ALL_WORDINGS // items)
    )
    teacher = [options.teacher, options.teacher_model]
    settings = [student.base.name, teacher, wordings, asked.seed, asked.system]
    key = storage.digest(_contents(material), settings)
    if lessons.are_current(to, key):
        log.info(f"The lessons in {to} are taught as they are, with any edits.")
        return

    place = DeviceOptions.parse(asked.model_dump(include=set(DeviceOptions.model_fields)))
    own = LocalWriter(student, place, asked.chat_template)
    composer = Composer(_teacher(options, place) or own, wordings, asked.seed)
    composer.compose(material, options.subject)
    if not (composer.trained or material.questions):
        reasons = Counter(row["reason"] for row in composer.lessons.dropped)
        raise TeacherError(
            f"{composer.writer.name} wrote no question that can be used. Most often "
            f"{max(reasons, key=reasons.__getitem__)}.",
            "Name a stronger writer with --teacher, or add questions of your own to DOCS.",
        )
    kin = anchoring.find_kin(composer, material.facts)
    if isinstance(composer.writer, LocalWriter) and composer.writer is not own:
        composer.writer.unload()  # both need not fit at once
    anchoring.anchor(composer, kin, own, asked.system)
    own.unload()
    lessons.save(composer.lessons, to, key)
    _describe(composer.lessons, to)


def settings_for(folder: Path, asked: Settings) -> Settings:
    """What the user has left open suits lessons."""
    lessons.read_index(folder)
    rate = _RATE_FACTOR * defaults.learning_rate(asked.method, _student(asked).base)
    usual: dict[str, object] = {
        "epochs": _EPOCHS,
        "batch_size": _BATCH,
        "learning_rate": float(f"{rate:.2g}"),
    }
    usual |= {"eval_every": 0, "samples": 0, "eval_fraction": 0}
    ordinary = [f"ordinary={file}" for file in lessons.file_of(folder, "ordinary") or ()]
    contrasts = lessons.file_of(folder, "contrasts") if asked.method == "lora" else None
    files: dict[str, object] = {
        "data": [str(folder / "train.jsonl"), *(contrasts or ())],
        "eval_data": [*ordinary, *(asked.eval_data or ())] or None,
        "questions": asked.questions or lessons.file_of(folder, "test"),
        "other_questions": asked.other_questions or lessons.file_of(folder, "others"),
    }
    # These named the columns of DOCS, which the lessons do not have.
    of_docs = {"prompt_column", "answer_column", "text_column", "subset", "split"}
    given = asked.model_dump(exclude_unset=True, exclude_none=True, exclude=of_docs)
    return Settings.parse(usual | given | files)


def _student(asked: Settings) -> Target:
    if from_scratch.is_asked(asked):
        raise ConfigError("teach needs a model that can already talk.", "Use `tunesmith train`.")
    return run_spec.open_start(asked, [])


def _teacher(options: WriteOptions, place: DeviceOptions) -> Writer | None:
    if options.teacher is None:
        return None
    if endpoint.is_a_url(options.teacher):
        log.info("The documents are sent to the teacher's URL, a sentence at a time.")
        return endpoint.Endpoint(options.teacher, options.teacher_model, options.teacher_timeout)
    return LocalWriter(find_target(find_weights(options.teacher)), place)


def _contents(material: Material) -> list[object]:
    """Without the names of files, which depend on the working folder."""
    items: list[Fact | Question] = [*material.facts, *material.questions]
    return [asdict(item) | {"where": ""} for item in items]


def _describe(written: lessons.Lessons, folder: Path) -> None:
    kinds = Counter(row["kind"] for row in written.train)
    log.info(
        f"Wrote {folder}: {count(kinds['question'], 'question')}, {count(kinds['text'], 'text')}, "
        f"and {kinds['other subject'] + kinds['ordinary']:,} of the model's own answers. "
        f"{len(written.test):,} more questions are kept out of training, and "
        f"{len(written.dropped):,} wordings were dropped."
    )
    if not written.test:
        log.warning("No question could be kept out. Measure recall with --questions FILE.")
