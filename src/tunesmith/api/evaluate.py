"""`evaluate`: one model's scores on data, on recall questions and on benchmarks."""

import logging
from dataclasses import replace
from typing import Unpack

from tunesmith.api.arguments import split_callables
from tunesmith.config import EvaluateOptions, MeasureOptions
from tunesmith.config.keywords import EvaluateKeywords
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.sources.find import Data, PathLike, require_sources
from tunesmith.data.sources.source import MapRecord, Source
from tunesmith.errors import ConfigError
from tunesmith.evaluation import metrics, questions, selection
from tunesmith.evaluation.harness import load_tasks
from tunesmith.evaluation.measure import EvaluatedModel, measure
from tunesmith.evaluation.result import Answered, Evaluation
from tunesmith.exporters.job import base_of
from tunesmith.reports import terminal
from tunesmith.setup.preprocessing import chat_format
from tunesmith.setup.resolve import starting_model
from tunesmith.setup.run_spec import Callables
from tunesmith.setup.saved_model import SavedModel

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
    saved = SavedModel.open(target, chosen)
    if data is None and not (chosen.tasks or chosen.questions):
        raise ConfigError(
            "There is nothing to evaluate on.", "Give --data, --questions or --tasks."
        )
    tasks, context = load_tasks(chosen), saved.target.base.context
    in_use = chosen.replace(system=saved.prompting.with_system(chosen.system).system)
    asked = questions.from_files("question", chosen.questions, saved.chat, in_use, context)

    result = Evaluation()
    if data is not None:
        reading = chosen.select(MeasureOptions)
        result = _on_data(saved, require_sources(data, reading, map_record), reading, callables)
    model = EvaluatedModel(saved.loaded, saved.chat, context)
    result = result.with_answers(list(map(Answered.of, asked, model.ask(asked))))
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


def _on_data(
    saved: SavedModel, sources: list[Source], options: MeasureOptions, callables: Callables
) -> Evaluation:
    metric = metrics.users_own(callables.metric or options.metric)
    options = selection.with_reward(options, saved, has_metric=metric is not None)
    store, chat = saved.tokenise(sources, options, saved.prompting)
    metric = metric or selection.choose_metric(saved, options.metric, store, chat)
    log.info(f"Evaluating on {saved.loaded.compute}.")
    reference, run, settings = None, saved.run, saved.settings
    if store.traits.ranks_answers and run and settings and settings.traits.has_reference:
        saved.loaded.unload()  # both need not fit at once
        reference = saved.load(starting_model(run, settings))
    model = EvaluatedModel(saved.loaded, chat, saved.target.base.context)
    examples = Subset.whole(store)
    sampler = selection.sampler_for(model, examples, options, callables.rewards)
    replies = options.samples if metric or sampler else 0
    result = measure(model, examples, replies=replies, reference=reference, sampler=sampler)
    return result.scored_by(metric)
