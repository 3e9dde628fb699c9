"""The functions that look at data and tokenise it, with no weights loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from tunesmith import storage
from tunesmith.api.arguments import settings_of
from tunesmith.config import (
    PrepareOptions,
    Settings,
)
from tunesmith.config.keywords import PrepareKeywords
from tunesmith.data import validation
from tunesmith.data.sources.find import (
    Data,
    PathLike,
    find_training_sources,
    require_sources,
)
from tunesmith.data.sources.objects import MapRecord
from tunesmith.data.tokenize import preparing
from tunesmith.errors import ConfigError
from tunesmith.reports import data_page, pages, terminal
from tunesmith.reports.inspection import Inspection, inspect_store
from tunesmith.runs import trust
from tunesmith.setup import run_spec
from tunesmith.setup.run_data import tokens_to_train


@terminal.showing()
def inspect(
    model: PathLike,
    data: Data,
    *,
    limit: int = 3,
    html: PathLike | None = None,
    trust_config: bool = False,
    map_record: MapRecord | None = None,
    **options: Unpack[PrepareKeywords],
) -> Inspection:
    """Show the data as training will see it, with the tokens of `limit` examples (0 for all).

    `html` names a page to write, which shows a sample of all the examples.
    """
    if limit < 0:
        raise ConfigError(f"limit cannot be {limit}.", "Give a count of examples, or 0 for all.")
    chosen = _data_settings(model, options, trust_config)
    page = None if html is None else pages.check_free(storage.local_path(html))
    sources = find_training_sources(data, chosen, map_record)
    target = run_spec.open_start(chosen, sources)
    tokens, preprocessor = tokens_to_train(target, sources, chosen)
    validation.shown(tokens, chosen.reading)
    if page:
        allowed = preparing.permissions_for(sources, page, tokens)
        data_page.write(page, tokens, preprocessor, target.base, allowed)
    return inspect_store(tokens, preprocessor.chat.tokenizer, limit, chosen.reading)


@terminal.showing()
def prepare(
    model: PathLike,
    data: Data,
    output: PathLike,
    *,
    overwrite: bool = False,
    trust_config: bool = False,
    map_record: MapRecord | None = None,
    **options: Unpack[PrepareKeywords],
) -> Path:
    """Tokenise `data` once. The folder is then DATA for any model with that tokenizer."""
    chosen, folder = _data_settings(model, options, trust_config), storage.local_path(output)
    with storage.explained(folder, "then prepare again"):
        preparing.check_free(folder, overwrite)
        sources = require_sources(data, chosen.reading, map_record)
        tokens, preprocessor = tokens_to_train(
            run_spec.open_start(chosen, sources), sources, chosen
        )
        tokens = validation.checked(tokens, chosen.reading)
        allowed = preparing.permissions_for(sources, folder, tokens)
        preparing.save(tokens, preprocessor.chat.tokenizer, folder, overwrite, allowed)
    return folder


def _data_settings(model: PathLike, options: Mapping[str, Any], trust_config: bool) -> Settings:
    chosen = PrepareOptions.parse(options)
    is_new = True if chosen.tokenizer or chosen.vocab_size else None
    given = {**options, "from_scratch": is_new}
    return settings_of(model, None, given, trust_config, trust.READING)
