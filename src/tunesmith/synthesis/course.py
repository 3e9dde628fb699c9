"""The steps of `teach`: write a folder of lessons, and derive the settings that train on it."""

import logging
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from tunesmith import storage
from tunesmith.config import UNKNOWN_REPLY, DeviceOptions, Settings, WriteOptions
from tunesmith.config.objective import is_a_url
from tunesmith.data.formats.questions import Question
from tunesmith.data.sources.source import Source
from tunesmith.data.tally import count
from tunesmith.errors import TeacherError
from tunesmith.models.targets import find_target
from tunesmith.runs.folder import find_weights
from tunesmith.setup import defaults, resolve
from tunesmith.synthesis import anchors, endpoint, lessons
from tunesmith.synthesis.composer import Composer
from tunesmith.synthesis.drafter import Drafter
from tunesmith.synthesis.facts import Fact
from tunesmith.synthesis.material import Material, read_material
from tunesmith.synthesis.writers import LocalWriter, Writer

log = logging.getLogger(__name__)

_EPOCHS, _BATCH = 3, 8
_LORA_SCALE = 8  # alpha over rank. Facts need a larger update than style does.
_LESSON_LENGTH = 512
_TOTAL_WORDINGS, _MIN_WORDINGS, _MAX_WORDINGS = 600, 6, 12


def write_lessons(
    sources: list[Source], settings: Settings, options: WriteOptions, to: Path
) -> None:
    """Write lessons from `sources` into the folder `to`, unless it has current ones already.

    The documents and the memory plan are checked before any model loads.
    """
    material = read_material(sources, settings.reading.replace(system=None), options.subject)
    student = resolve.open_start(settings, [])[1]
    short = settings.replace(max_length=min(_LESSON_LENGTH, student.base.context or 512))
    resolve.plan_without_data(short).require_fit()
    items = len(material.facts) + len(material.questions)
    wordings = options.wordings or max(_MIN_WORDINGS, min(_MAX_WORDINGS, _TOTAL_WORDINGS // items))
    teacher = [options.teacher, options.teacher_model, *filter(None, [options.teacher_extra_body])]
    inputs = [student.base.name, teacher, wordings, settings.run.seed, settings.data.system]
    inputs += [] if options.unknown_reply == UNKNOWN_REPLY else [options.unknown_reply]
    key = storage.digest(_contents(material), inputs)
    if lessons.are_current(to, key):
        log.info(f"The lessons in {to} are taught as they are, with any edits.")
        return

    student_writer = LocalWriter(student, settings.placement, settings.data.chat_template)
    writer = _teacher(options, settings.placement) or student_writer
    composer = Composer(Drafter(writer, settings.run.seed), wordings)
    composer.compose(material, options, student_writer.common_words)
    if not (composer.trained or material.questions):
        reasons = Counter(row["reason"] for row in composer.lessons.dropped)
        raise TeacherError(
            f"{writer.name} wrote no question that can be used. Most often "
            f"{max(reasons, key=reasons.__getitem__)}.",
            "Name a stronger writer with --teacher, or add questions of your own to DOCS.",
        )
    similar = anchors.find_similar_subjects(composer, material.facts)
    if isinstance(writer, LocalWriter) and writer is not student_writer:
        writer.unload()  # both need not fit at once
    anchors.anchor(composer, similar, student_writer, settings.data.system)
    student_writer.unload()
    lessons.save(composer.lessons, to, key)
    _log_summary(composer.lessons, to)


def settings_for(folder: Path, settings: Settings) -> Settings:
    """The settings for training on a folder of lessons: the user's, over `teach`'s defaults."""
    lessons.read_index(folder)
    student = resolve.open_start(settings, [])[1]
    method, evaluation = settings.model.method, settings.evaluation
    teach_defaults: dict[str, object] = {"epochs": _EPOCHS, "batch_size": _BATCH}
    has_a_scale = student.adapter or settings.lora.rslora or "alpha" in settings.given()
    if method == "full" or has_a_scale:
        teach_defaults["learning_rate"] = defaults.teaching_rate(method, student.base)
    else:
        teach_defaults["alpha"] = _LORA_SCALE * settings.lora.rank
    teach_defaults |= {"eval_every": 0, "samples": 0, "eval_fraction": 0, "metric": "loss"}
    if method == "lora":  # the lessons have the anchors already, as rows
        teach_defaults["preserve"] = 0
    ordinary = [f"ordinary={file}" for file in lessons.file_of(folder, "ordinary") or ()]
    contrasts = lessons.file_of(folder, "contrasts") if method == "lora" else None
    questions = evaluation.questions or lessons.file_of(folder, "test")
    files: dict[str, object] = {
        "data": [str(folder / "train.jsonl"), *(contrasts or ())],
        "eval_data": [*ordinary, *(evaluation.data or ())] or None,
        "questions": questions,
        "other_questions": evaluation.other_questions or lessons.file_of(folder, "others"),
        "passages": evaluation.passages or (questions and lessons.file_of(folder, "passages")),
    }
    # These named the columns of DOCS, which the lessons do not have.
    docs_options = {"prompt_column", "answer_column", "text_column", "subset", "split"}
    given = settings.flat(exclude_unset=True, exclude_none=True, exclude=docs_options)
    if settings.optimizer.max_steps or settings.optimizer.max_tokens:
        del teach_defaults["epochs"]
    return Settings.parse(teach_defaults | given | files)


def _teacher(options: WriteOptions, device_options: DeviceOptions) -> Writer | None:
    if options.teacher is None:
        return None
    if is_a_url(options.teacher):
        log.info("The documents are sent to the teacher's URL, in sentences and passages.")
        return endpoint.Endpoint(options)
    return LocalWriter(find_target(find_weights(options.teacher)), device_options)


def _contents(material: Material) -> list[object]:
    """The material as a cache key, without file names, which depend on the working folder."""
    items: list[Fact | Question] = [*material.facts, *material.questions]
    return [asdict(item) | {"where": ""} for item in items]


def _log_summary(written: lessons.Lessons, folder: Path) -> None:
    kinds = Counter(row["kind"] for row in written.train)
    log.info(
        f"Wrote {folder}: {count(kinds['question'], 'question')}, {count(kinds['cue'], 'cue')}, "
        f"{count(kinds['text'], 'text')}, {count(kinds['unknown'], 'question')} to decline, "
        f"and {kinds['other subject'] + kinds['ordinary']:,} of the model's own answers. "
        f"Held out for testing: {count(len(written.test), 'question')}. "
        f"Dropped: {count(len(written.dropped), 'wording')}."
    )
    if not written.test:
        log.warning("No question could be held out. Measure recall with --questions FILE.")
