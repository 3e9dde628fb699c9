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
    """Write `target` for transformers, PEFT, llama.cpp or mlx-lm.

    `output` is a path, a URL or `hf://user/repo`. Returns that path, or the URL.
    """
    chosen, output = ExportOptions.parse(options), os.fspath(output)
    if chosen.quantize:
        _check_quantize(chosen.quantize, chosen.kind_of(output))
    from tunesmith.exporters import destination, hugging_face
    from tunesmith.exporters.job import ExportJob
    from tunesmith.reports.card import write_card
    from tunesmith.setup.saved_model import SavedModel

    job = ExportJob(SavedModel.open(target, chosen), output, chosen)
    if job.kind.endswith("adapter") and not job.target.adapter:
        problem = f"{job.target.base.name} is a whole model, with no adapter."
        raise ExportError(problem, f"Export it --to {'hf' if job.kind == 'adapter' else 'mlx'}.")
    write = hugging_face.write_adapter if job.kind == "adapter" else hugging_face.write_model
    if job.kind == "gguf":
        from tunesmith.exporters.gguf.writer import GgufWriter  # slow to import

        write = GgufWriter(job).write
    elif job.kind.startswith("mlx"):
        from tunesmith.exporters.mlx.writer import MlxWriter

        write = MlxWriter(job).write_model if job.kind == "mlx" else MlxWriter(job).write_adapter
    with storage.explained(output, "then export again"), destination.staged(job) as staging:
        checks, engines = write(job, staging)
        write_card(job, staging, checks, engines)
    for check in checks:
        log.info(str(check))
    return output if "://" in output else storage.local_path(output)


def _check_quantize(quantize: str, kind: str) -> None:
    suits, what = ("mlx", "MLX models") if quantize.endswith("bit") else ("gguf", "GGUF files")
    if kind != suits:
        other = {"mlx": ", or --quantize 4bit", "gguf": ", or --quantize q4_k_m"}.get(kind, "")
        raise ConfigError(f"Only {what} are quantised to {quantize}.", f"Give --to {suits}{other}.")
