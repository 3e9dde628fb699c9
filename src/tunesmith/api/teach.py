"""`teach`: from documents to lessons, and from lessons to a run."""

from pathlib import Path
from typing import Unpack

from tunesmith import distributed, storage
from tunesmith.api.arguments import split_callables
from tunesmith.api.load import Run
from tunesmith.api.train import check_inputs, output_folder, permissions, train
from tunesmith.config import Settings, TeachSettings, WriteOptions, combine
from tunesmith.config.keywords import TeachKeywords
from tunesmith.data.secrets.removal import with_safe_system
from tunesmith.data.sources.find import Data, PathLike, require_sources
from tunesmith.errors import ConfigError
from tunesmith.models.sources import model_name
from tunesmith.reports import terminal
from tunesmith.runs import trust
from tunesmith.setup.conflicts import reconciled
from tunesmith.synthesis.lessons import named_lessons


@terminal.showing()
def teach(
    model: PathLike,
    docs: Data,
    *,
    output: PathLike | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    trust_config: bool = False,
    **options: Unpack[TeachKeywords],
) -> Run | Path:
    """Write lessons from `docs`, train on them, and measure recall on wordings that were kept out.

    `docs` may also be the `lessons` folder of an earlier call. With `write_only`, that folder is
    returned and nothing is trained.
    """
    given, callables = split_callables({**options, "model": model_name(model), "output": output})
    check = None if trust_config else trust.check_config
    values = combine(config, given, TeachSettings, check).given()
    writing = WriteOptions.parse({name: values.pop(name, None) for name in WriteOptions.fields()})
    settings = with_safe_system(Settings.parse(values))
    if callables.objective or settings.objective.reward or not settings.traits.is_default:
        raise ConfigError(
            "teach trains by SFT.", "Leave --objective out, or use `tunesmith train`."
        )
    if distributed.workers():
        raise ConfigError(
            "teach writes its lessons in one process.", "Use --devices, not torchrun."
        )
    folder = output_folder(settings)
    lessons, as_prose = named_lessons(docs), settings.reading.replace(code=False)
    sources = [] if lessons else require_sources(docs, as_prose)
    if reconciled(settings).model.is_new:
        raise ConfigError("teach needs a pretrained model.", "Use `tunesmith train`.")
    from tunesmith.synthesis import course

    if not lessons:
        lessons = folder.lessons if folder.is_remote else Path(folder.name, "lessons")
        check_inputs(folder, settings.replace(teacher=writing.teacher), sources)
        with (
            storage.explained(folder.name, "then teach again"),
            folder.claimed(overwrite),
            folder.protected(permissions(folder, settings, sources)),
        ):
            course.write_lessons(sources, settings, writing, lessons.expanduser())
    if writing.write_only:
        return lessons
    values = course.settings_for(lessons.expanduser(), settings).given()
    values["metric"] = callables.metric or values.get("metric")
    values["callbacks"] = [*(values.get("callbacks") or ()), *callables.callbacks] or None
    values["output"] = folder.name
    return train(overwrite=overwrite, **values)
