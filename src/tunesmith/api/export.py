"""`export`: a model in the format of another program."""

import os
from pathlib import Path
from typing import Unpack

from tunesmith import storage
from tunesmith.config import ExportOptions
from tunesmith.config.keywords import ExportKeywords
from tunesmith.data.sources.find import PathLike
from tunesmith.data.store import TokenStore
from tunesmith.errors import ConfigError
from tunesmith.exporters import agreement, uploading
from tunesmith.exporters.job import ExportJob
from tunesmith.exporters.metadata import Metadata
from tunesmith.exporters.origin import origin_of, verdict_of
from tunesmith.exporters.writers import WRITERS
from tunesmith.inference import generate, prompts
from tunesmith.reports import terminal
from tunesmith.reports.card import Card
from tunesmith.runs.folder import find_weights, require_finished
from tunesmith.setup.saved_model import SavedModel


@terminal.showing()
def export(target: PathLike, output: PathLike, **options: Unpack[ExportKeywords]) -> Path | str:
    """Write `target` for transformers, PEFT or llama.cpp: to a folder, a URL or `hf://user/repo`.

    Returns the path, or the URL if `output` is one.
    """
    chosen, output = ExportOptions.parse(options), os.fspath(output)
    model = SavedModel.open(target, chosen)
    require_finished(model.name)
    kind = chosen.to or ("gguf" if output.lower().endswith(".gguf") else "hf")
    if chosen.quantize and kind != "gguf":
        raise ConfigError("Only GGUF files are quantised.", "Add --to gguf.")
    trained = model.prompting.with_system(chosen.system)
    trained.remark_on_system(model.name)
    if chosen.system:  # which the template may refuse
        generate.prompt_ids(model.chat, prompts.conversation("?", trained), None)
    run, chats = model.run, bool(chosen.system) or not model.chat.is_plain
    verdict = verdict_of(model.target, run)
    with (
        storage.explained(output, "then export again"),
        uploading.placed(output, kind, chosen, verdict, trained) as to,
    ):
        tokens = TokenStore(run.train_tokens) if run and run.train_tokens.exists() else None
        origin, name = origin_of(model.target, run), to.resolve().name.removesuffix(".gguf")
        weights = Path(find_weights(model.name)).expanduser().resolve()
        is_the_result = run is not None and run.is_named(str(weights.parent))
        job = ExportJob(
            model.target,
            Metadata(model.target.base, model.chat, chats, trained),
            to,
            chosen,
            origin,
            agreement.prompts_for(model.chat, chats, tokens),
            agreement.contexts_with_images(tokens),
            Card(
                output[5:] if output.startswith("hf://") else name,
                kind,
                origin,
                run,
                is_the_result,
                chats,
                bool(tokens and len(tokens.pictures)),
                verdict=verdict,
            ),
            verdict,
        )
        WRITERS[kind](job)
    return output if "://" in output else to
