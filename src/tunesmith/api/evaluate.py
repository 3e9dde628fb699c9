"""`evaluate`: one model's scores on data, on recall questions and on benchmarks."""

import logging
from dataclasses import replace
from typing import Unpack

from tunesmith.api.arguments import check_named_files, split_callables
from tunesmith.config import EvaluateOptions, MeasureOptions
from tunesmith.config.keywords import EvaluateKeywords
from tunesmith.data.sources.find import Data, PathLike, require_sources
from tunesmith.data.sources.source import MapRecord
from tunesmith.errors import ConfigError
from tunesmith.evaluation.harness import load_tasks
from tunesmith.evaluation.result import Answered, Evaluation
from tunesmith.reports import terminal
from tunesmith.setup.preprocessing import chat_format

log = logging.getLogger(__name__)


@terminal.showing()
def evaluate(
    target: PathLike,
    data: Data | None = None,
    *,
    map_record: MapRecord | None = None,
    **options: Unpack[EvaluateKeywords],
) -> Evaluation:
    """Measure the loss and the metric on `data`, recall of `questions`, and lm-eval's `tasks`.

    The model that `target` was tuned from is scored on the tasks too.
    """
    given, callables = split_callables(options)
    chosen = EvaluateOptions.parse(given)
    check_named_files(chosen)
    if data is None and not (chosen.tasks or chosen.questions):
        raise ConfigError(
            "There is nothing to evaluate on.", "Give --data, --questions or --tasks."
        )
    reading = chosen.select(MeasureOptions)
    sources = [] if data is None else require_sources(data, reading, map_record)
    from tunesmith.evaluation import questions, selection
    from tunesmith.evaluation.measure import EvaluatedModel
    from tunesmith.exporters.job import base_of
    from tunesmith.setup.saved_model import SavedModel

    saved = SavedModel.open(target, chosen)
    tasks, context = load_tasks(chosen), saved.target.base.context
    trained = saved.prompting.with_system(chosen.system)
    asked = questions.from_files(saved.chat, trained, chosen, context, "question", chosen.questions)

    result = selection.on_data(saved, sources, reading, callables) if sources else Evaluation()
    model = EvaluatedModel.saved(saved.loaded, saved.chat, context, reading)
    said = [reply.said for reply in model.ask(asked)]
    result = result.with_answers(list(map(Answered.of, asked, said)))
    if tasks is None:
        return result

    log.info(f"Scoring {saved.name} on {saved.loaded.compute}.")
    result = replace(result, tasks=tasks.run(model))
    if not (base := base_of(saved.target, saved.run)):
        return result
    saved.loaded.unload()  # both need not fit at once
    model = EvaluatedModel(saved.load(base), chat_format(base), base.base.context)
    log.info(f"Scoring {base.base.name} on {model.engine.compute}.")
    return replace(result, base=base.base.name, base_tasks=tasks.run(model))
