"""`prepare`: tokenising data once, for many runs."""

from pathlib import Path
from typing import Unpack

from tunesmith import storage
from tunesmith.api.arguments import data_settings
from tunesmith.config.keywords import PrepareKeywords
from tunesmith.data import validation
from tunesmith.data.sources.find import Data, PathLike, require_sources
from tunesmith.data.sources.source import MapRecord
from tunesmith.data.tokenize import preparing
from tunesmith.reports import terminal
from tunesmith.setup.preprocessing import open_to_tokenise
from tunesmith.setup.run_data import tokens_to_train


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
    chosen, folder = data_settings(model, options, trust_config), storage.local_path(output)
    with storage.explained(folder, "then prepare again"):
        preparing.check_free(folder, overwrite)
        sources = require_sources(data, chosen.reading, map_record)
        chosen, target = open_to_tokenise(chosen, sources)
        tokens, preprocessor = tokens_to_train(target, sources, chosen)
        tokens = validation.checked(tokens, chosen.reading)
        allowed = preparing.permissions_for(sources, folder, tokens)
        preparing.save(tokens, preprocessor.chat.tokenizer, folder, overwrite, allowed)
    return folder
