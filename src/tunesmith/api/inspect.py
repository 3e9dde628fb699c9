"""`inspect`: the data as training will see it, with no weights loaded."""

from typing import Unpack

from tunesmith import storage
from tunesmith.api.arguments import data_settings
from tunesmith.config.keywords import PrepareKeywords
from tunesmith.data import validation
from tunesmith.data.sources.find import Data, PathLike, find_training_sources
from tunesmith.data.sources.source import MapRecord
from tunesmith.data.tokenize import preparing
from tunesmith.errors import ConfigError
from tunesmith.reports import pages, terminal
from tunesmith.reports.inspection import Inspection, inspect_store, write_page
from tunesmith.setup.preprocessing import open_to_tokenise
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
    chosen = data_settings(model, options, trust_config)
    page = None if html is None else pages.check_free(storage.local_path(html))
    sources = find_training_sources(data, chosen, map_record)
    chosen, target = open_to_tokenise(chosen, sources, whole=bool(page))
    tokens, preprocessor = tokens_to_train(target, sources, chosen)
    validation.shown(tokens, chosen.reading)
    if page:
        allowed = preparing.permissions_for(sources, page, tokens)
        write_page(page, tokens, preprocessor, target.base, allowed)
    return inspect_store(tokens, preprocessor.chat.tokenizer, limit, chosen.reading)
