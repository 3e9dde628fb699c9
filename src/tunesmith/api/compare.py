"""`compare`: several runs and their base, on the same rows."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from tunesmith import storage
from tunesmith.evaluation import selection as measuring
from tunesmith.api.arguments import model_name, split_callables
from tunesmith.api.load import Model
from tunesmith.config import CompareOptions, DeviceOptions, MeasureOptions
from tunesmith.config.keywords import CompareKeywords
from tunesmith.data import tally
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.prompting import Prompting
from tunesmith.data.sources.find import Data, PathLike, Source, require_sources
from tunesmith.data.sources.objects import MapRecord
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize import preparing
from tunesmith.errors import ConfigError
from tunesmith.evaluation import scoring, user_metric
from tunesmith.evaluation.metrics import Scores
from tunesmith.models.targets import Target
from tunesmith.reports import pages, terminal
from tunesmith.reports.comparison import Comparison
from tunesmith.runs.folder import RunFolder, run_around
from tunesmith.setup.preprocessing import chat_format
from tunesmith.setup.run_data import RunData

log = logging.getLogger(__name__)

_SHOWN_REPLIES = 8  # of free text, which are not scored

Rows = tuple[Subset, ChatFormat]


@terminal.showing()
def compare(
    targets: PathLike | Iterable[PathLike],
    data: Data | None = None,
    *,
    html: PathLike | None = None,
    map_record: MapRecord | None = None,
    **options: Unpack[CompareKeywords],
) -> Comparison:
    """Score `targets` and their base on `data`, and test each pair for a real difference.

    With no `data`, they are scored on the rows that the first of them held out. Rows that any of
    them was trained on are left out.
    """
    given, callables = split_callables(options)
    function, rewards = callables.metric, callables.rewards
    values = CompareOptions.parse(given).model_dump(exclude_unset=True)
    placement = {k: values.pop(k) for k in DeviceOptions.model_fields if k in values}
    with_trained = values.pop("trained_rows", False)
    chosen, page = MeasureOptions.parse(values), html and pages.check_free(storage.local_path(html))
    names = [targets] if isinstance(targets, str | os.PathLike) else list(targets)
    tuned = {model_name(name): Model(name, **placement) for name in names}
    own_metric = user_metric.open_function(function or chosen.metric)

    bases = _bases(tuned)
    if len(bases) + len(tuned) < 2:
        raise ConfigError("There is nothing to compare with.", "Name a run, or two models.")
    first = next(iter(tuned))
    chosen = measuring.with_the_runs_reward(chosen, None if own_metric else tuned[first]._run)
    sources = [] if data is None else require_sources(data, chosen, map_record)
    rows = _read(tuned, sources, chosen) if sources else _held_out(tuned)
    if sources and not with_trained:
        rows = _unseen(tuned, rows)

    metric = own_metric or tuned[first]._metric(chosen, *rows[first])
    has_chats = rows[first][0].store.has_chats
    replies = chosen.samples if metric or chosen.samples is not None else _SHOWN_REPLIES * has_chats
    how, measured = measuring.Measuring(chosen, rewards, replies), {}
    # A base model gets the very prompts and the precision that its run got.
    for name, (target, run) in (bases | {n: (m._target, n) for n, m in tuned.items()}).items():
        log.info(f"Scoring {name}.")
        (examples, chat), loaded = rows[run], tuned[run]._load(target)
        measured[name] = _alike(how.of(loaded, chat, examples, target.base.context))
        loaded.unload()
    result = Comparison.of(measured, set(bases), metric)
    if page:
        if sources:
            allowed = preparing.permissions_for(sources, Path(page))
        else:
            allowed = storage.permissions_of([rows[first][0].store.folder], Path(page))
        result.write_page(Path(page), allowed)
        log.info(f"Wrote {page}.")
    return result


def _alike(measured: scoring.Measurement) -> scoring.Measurement:
    """Pairs are ranked by likelihood alone, the one measure that needs no model's own reference."""
    if not (measured.scores and measured.scores.name == "preference_accuracy"):
        return measured
    return replace(measured, scores=Scores.of({"likelihood_accuracy": measured.scores.rows}))


def _bases(tuned: dict[str, Model]) -> dict[str, tuple[Target, str]]:
    """The base models that were not named themselves, each with a model that was tuned from it."""
    named = {model._target.base.name for model in tuned.values() if not model._target.adapter}
    found: dict[str, tuple[Target, str]] = {}
    for name, model in tuned.items():
        if (base := model._base()) and base.base.name not in named:
            found.setdefault(base.base.name, (base, name))
    return found


def _read(
    tuned: dict[str, Model], sources: list[Source], options: MeasureOptions
) -> dict[str, Rows]:
    """The data as each model is prompted. One that tunesmith did not train is as the first run."""
    known = {name: m._prompting for name, m in tuned.items() if m._prompting != Prompting()}
    first, rows = next(iter(known.values()), Prompting()), dict[str, Rows]()
    for name, model in tuned.items():
        store, chat = model._tokens(sources, options, known.get(name, first), quiet=bool(rows))
        rows[name] = Subset.whole(store), chat
    return rows


def _unseen(tuned: dict[str, Model], rows: dict[str, Rows]) -> dict[str, Rows]:
    """The rows, less those that any of the models was trained on."""
    stores = {name: examples.store for name, (examples, _) in rows.items()}
    seen = {name: _trained_on(run_around(os.fspath(tuned[name])), stores[name]) for name in rows}
    # Where the models' examples differ, as under two tokenizers, only whole rows can be matched.
    is_alike = len({store.column("content").tobytes() for store in stores.values()}) == 1
    keys = {n: np.arange(len(one)) if is_alike else _rows_of(one) for n, one in stores.items()}
    trained = np.concatenate([keys[name][seen[name]] for name in rows])
    left = {name: np.flatnonzero(~np.isin(keys[name], trained)) for name in rows}
    if not all(map(len, left.values())):
        raise ConfigError(
            "Every row of the data was trained on, and so cannot show which model is better.",
            "Name other rows, or score these all the same with --trained-rows.",
        )
    if count := max(len(stores[name]) - len(left[name]) for name in rows):
        log.info(f"Left out, since they were trained on: {tally.count(count, 'example')}.")
    return {name: (Subset(stores[name], left[name]), chat) for name, (_, chat) in rows.items()}


def _held_out(tuned: dict[str, Model]) -> dict[str, Rows]:
    """The first run's held-out rows, less any that another was trained on."""
    runs = {name: run_around(os.fspath(model)) for name, model in tuned.items()}
    first, remedy = next(iter(tuned)), "Name the rows to compare them on with --data."
    if not (run := runs[first]):
        raise ConfigError(f"{first} is no run, and so has no held-out rows.", remedy)
    stores, recipe = RunData.of_run(run), TokenStore(run.train_tokens).recipe
    dated = tuned[first]._prompting.dated
    chats = {name: dated(chat_format(one._target, recipe.template)) for name, one in tuned.items()}
    held_out = stores.divide(run.read_settings(), chats[first].tokenizer)[1]
    is_seen = np.zeros(len(held_out.store), bool)
    for name, other in runs.items():
        theirs = TokenStore(other.train_tokens).recipe if other else recipe
        is_alike = theirs.template == recipe.template and all(
            theirs.options[key] == recipe.options[key] for key in ("system", "template_date")
        )
        if chats[name].tokenizer.identity != chats[first].tokenizer.identity or not is_alike:
            raise ConfigError(f"{name} has another tokenizer or prompt than {first}.", remedy)
        is_seen |= _trained_on(other, held_out.store)
    unseen = Subset(held_out.store, held_out.numbers[~is_seen[held_out.numbers]])
    if not len(unseen):
        raise ConfigError(f"{first} held out no row that all of them have not seen.", remedy)
    left_out = len(held_out) - len(unseen)
    log.info(
        f"Comparing on the {len(unseen):,} rows that {first} held out"
        + (f", less {left_out:,} that were trained on." if left_out else ".")
    )
    return {name: (unseen, chat) for name, chat in chats.items()}


def _trained_on(run: RunFolder | None, store: TokenStore) -> Any:
    """For each example of `store`, whether the run was trained on it.

    One that the run had in other tokens, as under another `max_length`, is known by its row.
    """
    if run is None or not run.train_tokens.exists():
        return np.zeros(len(store), bool)
    data, settings, content = RunData.of_run(run), run.read_settings(), store.column("content")
    is_same_row = np.isin(_rows_of(store), _rows_of(data.train)[data.split(settings)[0].numbers])
    is_recut = is_same_row & ~np.isin(content, data.train.column("content"))
    return np.isin(content, data.trained_on(settings)) | is_recut


def _rows_of(store: TokenStore) -> NDArray[np.uint64]:
    """For each example, a number that stands for its file's bytes and its row in that file."""
    files = np.array([int(storage.digest(f.fingerprint)[:15], 16) for f in store.files], np.uint64)
    return np.asarray(files[store.column("file")] + store.column("row").astype(np.uint64))
