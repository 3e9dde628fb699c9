"""`export`: a model in the format of another program."""

import logging
import os
from pathlib import Path
from typing import Unpack

from tunesmith import storage
from tunesmith.config import ExportOptions
from tunesmith.config.keywords import ExportKeywords
from tunesmith.data.sources.find import PathLike
from tunesmith.errors import ConfigError, ExportError
from tunesmith.reports import terminal

log = logging.getLogger(__name__)


@terminal.showing()
def export(target: PathLike, output: PathLike, **options: Unpack[ExportKeywords]) -> Path | str:
    """Write `target` for transformers, PEFT or llama.cpp: to a folder, a URL or `hf://user/repo`.

    Returns the path, or the URL if `output` is one.
    """
    chosen, output = ExportOptions.parse(options), os.fspath(output)
    if chosen.quantize and chosen.kind_of(output) != "gguf":
        raise ConfigError("Only GGUF files are quantised.", "Add --to gguf.")
    from tunesmith.exporters import destination, hugging_face
    from tunesmith.exporters.job import ExportJob
    from tunesmith.reports.card import write_card
    from tunesmith.setup.saved_model import SavedModel

    job = ExportJob(SavedModel.open(target, chosen), output, chosen)
    if job.kind == "adapter" and not job.target.adapter:
        problem = f"{job.target.base.name} is a whole model, with no adapter."
        raise ExportError(problem, "Export it --to hf.")
    write = hugging_face.write_adapter if job.kind == "adapter" else hugging_face.write_model
    if job.kind == "gguf":
        from tunesmith.exporters.gguf.writer import GgufWriter  # slow to import

        write = GgufWriter(job).write
    with storage.explained(output, "then export again"), destination.staged(job) as staging:
        checks, engines = write(job, staging)
        write_card(job, staging, checks, engines)
    for check in checks:
        log.info(str(check))
    return output if "://" in output else storage.local_path(output)
