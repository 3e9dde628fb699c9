"""What `evaluate` and `compare` measure saved models on: which rows, and by which measure."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tunesmith import storage
from tunesmith.config import FROM_PYTHON, METRICS, MeasureOptions
from tunesmith.config.settings import Callables
from tunesmith.data import tally
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.prompting import Prompting
from tunesmith.data.sources.source import Source
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError
from tunesmith.evaluation import metrics
from tunesmith.evaluation.measure import EvaluatedModel, measure
from tunesmith.evaluation.result import Evaluation
from tunesmith.evaluation.rewards import RewardFunction, Rewards
from tunesmith.evaluation.rollouts import Sampler
from tunesmith.objectives import traits
from tunesmith.runs.folder import RunFolder
from tunesmith.setup import task
from tunesmith.setup.preprocessing import chat_format
from tunesmith.setup.resolve import starting_model
from tunesmith.setup.run_data import RunData
from tunesmith.setup.saved_model import SavedModel

log = logging.getLogger(__name__)

Rows = dict[str, tuple[Subset, ChatFormat]]
"""For each model by its name: the examples in its own tokens, and the format that made them."""


def on_data(
    saved: SavedModel, sources: list[Source], options: MeasureOptions, callables: Callables
) -> Evaluation:
    """A model's loss and metric on data."""
    metric = metrics.users_own(callables.metric or options.metric)
    options = with_reward(options, saved, has_metric=metric is not None)
    store, chat = saved.tokenise(sources, options, saved.prompting)
    metric = metric or choose_metric(saved, options.metric, store, chat)
    log.info(f"Evaluating on {saved.loaded.compute}.")
    reference, run, settings = None, saved.run, saved.settings
    if store.traits.ranks_answers and run and settings and settings.traits.has_reference:
        saved.loaded.unload()  # both need not fit at once
        reference = saved.load(starting_model(run, settings))
    model = EvaluatedModel.saved(saved.loaded, chat, saved.target.base.context, options)
    examples = Subset.whole(store)
    sampler = sampler_for(model, examples, options, callables.rewards)
    replies = options.samples if metric or sampler else 0
    result = measure(model, examples, replies=replies, reference=reference, sampler=sampler)
    return result.scored_by(metric)


def tokenised(tuned: dict[str, SavedModel], sources: list[Source], options: MeasureOptions) -> Rows:
    """The data as each model is prompted. A model from elsewhere follows the first run."""
    if not sources:
        return held_out_by_first(tuned)
    known = {name: one.prompting for name, one in tuned.items() if one.prompting != Prompting()}
    first = next(iter(known.values()), Prompting())
    rows: Rows = {}
    for name, model in tuned.items():
        store, chat = model.tokenise(sources, options, known.get(name, first), quiet=bool(rows))
        rows[name] = Subset.whole(store), chat
    return rows


def choose_metric(
    model: SavedModel, name: str | None, store: TokenStore, chat: ChatFormat
) -> metrics.Metric | None:
    """The built-in metric of that name, or else the run's, or else the data's. None is the loss.

    A few test rows may not show that their answers are labels, so a run's metric holds for all data
    in the format that it was trained on. A run's own Python file is never run unasked.
    """
    if not store.traits.learns_text:
        return None
    if not name and model.run and model.settings and model.run.train_tokens.exists():
        is_alike = store.shapes == TokenStore(model.run.train_tokens).shapes
        if is_alike and model.settings.evaluation.metric in metrics.TITLES:
            name = model.settings.evaluation.metric
    return metrics.built_in(name or task.default_metric(store, chat), chat)


def with_reward(options: MeasureOptions, model: SavedModel, has_metric: bool) -> MeasureOptions:
    """The options for reading rows as bare prompts, if a reward is named or is the run's own."""
    trained = model.settings.objective if model.settings and not has_metric else None
    may_sample = options.objective == "auto" or traits.named(options.objective).samples
    if trained and trained.reward and may_sample and not (options.reward or options.metric):
        if code := [name for name in trained.reward if name not in METRICS]:
            flag = f"--reward {' '.join(trained.reward)}"
            raise ConfigError(
                "This run was rewarded by Python code, which is run only if you name it.",
                f"Add {'`reward=`' if code[0].startswith(FROM_PYTHON) else flag}, or to score rows "
                "that have answers, --objective sft.",
            )
        options = options.replace(reward=trained.reward)
    if not options.reward:
        return options
    limit = options.max_new_tokens or (trained and trained.max_new_tokens) or traits.REPLY_TOKENS
    objective = traits.default_for(traits.RowKind.PROMPTS)
    return options.replace(objective=objective.name, max_new_tokens=limit)


def sampler_for(
    model: EvaluatedModel,
    examples: Subset,
    options: MeasureOptions,
    functions: Sequence[RewardFunction],
) -> Sampler | None:
    """What answers and rewards the examples, if they are bare prompts."""
    if not examples.store.traits.samples:
        return None
    if not (options.reward and options.max_new_tokens):
        raise ConfigError("Prompts alone are scored by a reward.", "Name one with --reward.")
    rewards = Rewards(options.reward, functions, model.chat, options.reward_timeout)
    rewards.check(examples)
    max_length = examples.store.recipe.options["max_length"]
    return Sampler(model.engine, model.chat, rewards, options.max_new_tokens, max_length)


def without_trained(models: dict[str, SavedModel], rows: Rows) -> Rows:
    """The rows, less those that any of the models was trained on."""
    stores = {name: examples.store for name, (examples, _) in rows.items()}
    # Where the models' examples differ, as under two tokenizers, only whole rows can be matched.
    is_alike = len({store.column("content").tobytes() for store in stores.values()}) == 1
    keys = {name: np.arange(len(s)) if is_alike else _row_ids(s) for name, s in stores.items()}
    trained = [keys[name][_was_trained(models[name].run, stores[name])] for name in rows]
    left = {name: np.flatnonzero(~np.isin(keys[name], np.concatenate(trained))) for name in rows}
    if not all(map(len, left.values())):
        raise ConfigError(
            "Every row of the data was trained on, and so cannot show which model is better.",
            "Name other rows, or score these all the same with --trained-rows.",
        )
    if count := max(len(stores[name]) - len(left[name]) for name in rows):
        log.info(f"Left out, since they were trained on: {tally.count(count, 'example')}.")
    return {name: (Subset(stores[name], left[name]), chat) for name, (_, chat) in rows.items()}


def held_out_by_first(models: dict[str, SavedModel]) -> Rows:
    """The first run's held-out rows, less any that another of the models was trained on."""
    first, remedy = next(iter(models)), "Name the rows to compare them on with --data."
    run, dated = models[first].run, models[first].prompting.dated
    if not run:
        raise ConfigError(f"{first} is not a run, and so has no held-out rows.", remedy)
    recipe = TokenStore(run.train_tokens).recipe
    chats = {name: dated(chat_format(one.target, recipe.template)) for name, one in models.items()}
    _, held_out = RunData.of_run(run).divide(run.read_settings(), chats[first].tokenizer)
    is_seen = np.zeros(len(held_out.store), bool)
    for name, model in models.items():
        theirs = TokenStore(model.run.train_tokens).recipe if model.run else recipe
        is_alike = theirs.template == recipe.template and all(
            theirs.options[key] == recipe.options[key] for key in ("system", "template_date")
        )
        if chats[name].tokenizer.identity != chats[first].tokenizer.identity or not is_alike:
            raise ConfigError(f"{name} has another tokenizer or prompt than {first}.", remedy)
        is_seen |= _was_trained(model.run, held_out.store)
    unseen = Subset(held_out.store, held_out.numbers[~is_seen[held_out.numbers]])
    if not len(unseen):
        raise ConfigError(f"{first} held out no row that all of them have not seen.", remedy)
    left_out = len(held_out) - len(unseen)
    less = f", less {left_out:,} that were trained on" if left_out else ""
    log.info(f"Comparing on the {len(unseen):,} rows that {first} held out{less}.")
    return {name: (unseen, chat) for name, chat in chats.items()}


def _was_trained(run: RunFolder | None, store: TokenStore) -> NDArray[np.bool_]:
    """For each example of `store`, whether the run was trained on it.

    An example that the run had in other tokens, as under another `max_length`, is known by its row.
    """
    if run is None or not run.train_tokens.exists():
        return np.zeros(len(store), bool)
    data, settings, content = RunData.of_run(run), run.read_settings(), store.column("content")
    trained, _ = data.split(settings)
    is_same_row = np.isin(_row_ids(store), _row_ids(data.train)[trained.numbers])
    is_recut = is_same_row & ~np.isin(content, data.train.column("content"))
    return np.isin(content, data.trained_on(settings)) | is_recut


def _row_ids(store: TokenStore) -> NDArray[np.uint64]:
    """For each example, a number that stands for its file's bytes and its row in that file."""
    files = np.array([int(storage.digest(f.fingerprint)[:15], 16) for f in store.files], np.uint64)
    return np.asarray(files[store.column("file")] + store.column("row").astype(np.uint64))
