"""Reading an export back, as its user will, before it is kept."""

import logging
from pathlib import Path
from typing import NoReturn

import torch
import transformers

from tunesmith.data.tokenize.loading import PROBE
from tunesmith.errors import ExportError, ModelError
from tunesmith.exporters.merging import Merge
from tunesmith.exporters.metadata import Metadata
from tunesmith.models.adapters.lora import Adapter
from tunesmith.models.adapters.reading import read_adapter
from tunesmith.models.build import build_skeleton, quietly
from tunesmith.models.sources import Repository, open_model
from tunesmith.models.weights import finite
from tunesmith.models.weights.files import WeightFiles

log = logging.getLogger(__name__)


def check_model(
    folder: Path,
    merges: list[Merge],
    dtype: torch.dtype | None,
    metadata: Metadata,
    prompts: list[list[int]],
) -> bool:
    """Raise unless the model has the planned tensors, all finite, and the right tokenizer.

    Returns whether AutoTokenizer splits text as training did.
    """
    for file in sorted(folder.glob("*.safetensors")):
        if faulty := finite.faulty_tensors(file):
            raise _overflow(faulty[0], dtype)
    try:
        written = open_model(Repository("the export", folder))
        found = WeightFiles(written, build_skeleton(written.config)).tensors
    except ModelError as error:
        fail(error.problem.rstrip("."))
    meant = {(m.stored.key, m.stored.shape, m.stored.cast(dtype)) for m in merges}
    if wrong := meant ^ {(tensor.key, tensor.shape, tensor.dtype) for tensor in found}:
        fail(f"{min(key for key, *_ in wrong)} is missing, or has the wrong shape or type")
    return _check_text(folder, metadata, prompts)


def check_adapter(
    folder: Path, adapter: Adapter, metadata: Metadata, prompts: list[list[int]]
) -> None:
    """Raise unless the adapter's tensors are finite and read back bit for bit."""
    for name, tensor in (trained := adapter.peft_tensors()).items():
        if not finite.is_finite(tensor):
            raise _overflow(name.removeprefix("base_model.model."), tensor.dtype)
    try:
        saved = read_adapter(Repository("the export", folder))
        written = saved.fitted(build_skeleton(metadata.base.config)).peft_tensors()
    except ModelError as error:
        fail(error.problem.rstrip("."))
    for name, tensor in trained.items():
        if not (name in written and written[name].equal(tensor)):
            fail(f"{name} differs from the trained one")
    _check_text(folder, metadata, prompts)


def _overflow(name: str, dtype: torch.dtype | None) -> ExportError:
    return ExportError(
        f"{name} is not finite in {dtype or 'its stored type'}, so nothing was exported.",
        "Use --dtype fp32. If that fails too, the training diverged.",
    )


def _check_text(folder: Path, metadata: Metadata, prompts: list[list[int]]) -> bool:
    with quietly():
        stock = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    if stops != metadata.stop_ids:
        fail("it does not list the stop tokens")
    if metadata.template and stock.chat_template != metadata.template.replace("\r\n", "\n"):
        fail("it does not hold the chat template")
    ours = metadata.chat.tokenizer
    texts = [PROBE, *map(ours.decode, prompts)]
    if all(stock.encode(text, add_special_tokens=False) == ours.encode(text) for text in texts):
        return True
    log.warning(
        f"AutoTokenizer rebuilds this family's tokenizer as {type(stock).__name__}, which splits "
        "some text otherwise than tokenizer.json and training do. Load it with "
        "PreTrainedTokenizerFast.from_pretrained, as the card does."
    )
    return False


def fail(reason: str) -> NoReturn:
    """Raise the error for an export that did not pass a check."""
    raise ExportError(
        f"The export did not read back whole, so it was not kept: {reason}.",
        "Check the disk, and export again. For GGUF, also upgrade llama.cpp.",
    ) from None
