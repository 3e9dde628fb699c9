"""`compare`: several runs and their base, on the same rows."""

import logging
import os
from collections.abc import Iterable
from typing import Unpack

from tunesmith import storage
from tunesmith.api.arguments import check_named_files, split_callables
from tunesmith.config import CompareOptions, MeasureOptions
from tunesmith.config.keywords import CompareKeywords
from tunesmith.data.sources.find import Data, PathLike, require_sources
from tunesmith.data.sources.source import MapRecord
from tunesmith.data.tokenize import preparing
from tunesmith.errors import ConfigError
from tunesmith.evaluation import metrics
from tunesmith.models.sources import Target, model_name
from tunesmith.reports import pages, terminal
from tunesmith.reports.comparison import Comparison

log = logging.getLogger(__name__)

_SHOWN_REPLIES = 8  # of free text, which are not scored


@terminal.showing()
def compare(
    targets: PathLike | Iterable[PathLike],
    data: Data | None = None,
    *,
    html: PathLike | None = None,
    map_record: MapRecord | None = None,
    **options: Unpack[CompareKeywords],
) -> Comparison:
    """Score `targets` and their base on `data`, and test each pair for a significant difference.

    With no `data`, they are scored on the rows that the first of them held out. Rows that any of
    them was trained on are left out. `html` names a page to write.
    """
    given, callables = split_callables(options)
    chosen = CompareOptions.parse(given)
    check_named_files(chosen)
    page = pages.check_free(storage.local_path(html)) if html else None
    names = [targets] if isinstance(targets, str | os.PathLike) else list(targets)
    sources = [] if data is None else require_sources(data, chosen, map_record)
    from tunesmith.evaluation import selection
    from tunesmith.evaluation.measure import EvaluatedModel, measure
    from tunesmith.exporters.job import base_of
    from tunesmith.setup.saved_model import SavedModel

    tuned = {model_name(name): SavedModel.open(name, chosen) for name in names}
    metric = metrics.users_own(callables.metric or chosen.metric)
    named = {model.target.base.name for model in tuned.values() if not model.target.adapter}
    bases: dict[str, tuple[Target, str]] = {}  # those not named, each with a model tuned from it
    for name, one in tuned.items():
        if (base := base_of(one.target, one.run)) and base.base.name not in named:
            bases.setdefault(base.base.name, (base, name))
    if len(bases) + len(tuned) < 2:
        raise ConfigError("There is nothing to compare with.", "Name a run, or two models.")

    first = next(iter(tuned))
    reading = selection.with_reward(chosen.select(MeasureOptions), tuned[first], bool(metric))
    rows = selection.tokenised(tuned, sources, reading)
    if sources and not chosen.trained_rows:
        rows = selection.without_trained(tuned, rows)
    store, chat = rows[first][0].store, rows[first][1]
    metric = metric or selection.choose_metric(tuned[first], chosen.metric, store, chat)
    replies = chosen.samples
    if replies is None and not (metric or store.traits.samples):
        replies = _SHOWN_REPLIES if store.has_chats else 0

    results = {}
    # A base model gets the very prompts and the precision that its run got.
    for name, (target, run) in (bases | {n: (m.target, n) for n, m in tuned.items()}).items():
        log.info(f"Scoring {name}.")
        (examples, chat), loaded = rows[run], tuned[run].load(target)
        model = EvaluatedModel.saved(loaded, chat, target.base.context, reading)
        sampler = selection.sampler_for(model, examples, reading, callables.rewards)
        results[name] = measure(model, examples, replies=replies, sampler=sampler)
        loaded.unload()
    comparison = Comparison.of(results, set(bases), metric)
    if page:
        if sources:
            allowed = preparing.permissions_for(sources, page)
        else:
            allowed = storage.permissions_of([store.folder], page)
        pages.write(page, "compare", allowed, result=comparison)
        log.info(f"Wrote {page}.")
    return comparison
