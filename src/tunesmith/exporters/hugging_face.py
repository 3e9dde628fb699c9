"""The exports for Hugging Face's libraries: a PEFT adapter, and a merged transformers model.

Each is read back, as its user will read it, before it is kept. A writer returns what the model
card needs: the export's agreement with the trained model, and advice on which engines load it.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

from tunesmith import progress, storage
from tunesmith.backends.devices import DTYPES
from tunesmith.errors import ExportError, ModelError
from tunesmith.exporters import agreement, lora_merge
from tunesmith.exporters.agreement import Agreement, fail
from tunesmith.exporters.destination import FREE_SPACE, Staging
from tunesmith.exporters.job import ExportJob
from tunesmith.models.adapters.lora import Adapter, ExpertLora, TokenRows
from tunesmith.models.adapters.reading import read_adapter
from tunesmith.models.build import build_skeleton, open_model, quietly
from tunesmith.models.sources import ModelSource, Repository
from tunesmith.models.targets import find_target
from tunesmith.models.weights.files import WeightFiles
from tunesmith.models.weights.stored import faulty_tensors, is_finite, write_tensors

log = logging.getLogger(__name__)

# From the source of vLLM 0.36: the limits on rank that it takes, and its layouts of experts.
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
_VLLM_STACKED_EXPERTS = ("gemma4", "gpt_oss", "qwen3_5_moe", "qwen3_vl_moe")


class Merged(NamedTuple):
    """What `write_merged` wrote."""

    kind: str  # the name of most weights' dtype
    tensors: set[tuple[str, tuple[int, ...], torch.dtype]]  # names and shapes are the base's


def write_adapter(job: ExportJob, staging: Staging) -> tuple[list[Agreement], list[str]]:
    """Write the adapter. It is compared bit for bit and never run, so it has no agreement."""
    base, adapter, folder = job.target.base, job.target.adapter, staging.folder
    assert adapter
    if dtype := DTYPES.get(job.options.dtype):
        adapter = adapter.with_tensors(lambda x: x.to(dtype))
    if "check" in job.options.model_fields_set:
        log.warning("--check and --no-check do not apply: an adapter is compared bit for bit.")
    adapter.save(folder)
    job.metadata.write_for_adapter(folder)
    for name, tensor in (trained := adapter.peft_tensors()).items():
        if not is_finite(tensor):
            raise _overflow(name.removeprefix("base_model.model."), tensor.dtype)
    try:
        saved = read_adapter(Repository("the export", folder))
        written = saved.fitted(build_skeleton(base.config)).peft_tensors()
    except ModelError as error:
        fail(error.problem)
    for name, tensor in trained.items():
        if not (name in written and written[name].equal(tensor)):
            fail(f"{name} differs from the trained one")
    _check_tokenizer(job, folder)
    return [], list(_adapter_advice(adapter, base))


def write_merged(
    job: ExportJob,
    folder: Path,
    layout: Callable[[str, Tensor], tuple[str, Tensor]] = lambda key, tensor: (key, tensor),
    copies: int = 1,
) -> Merged:
    """Write the model with any adapter merged in, if the disk has room for `copies` of it."""
    target = job.target
    merges = lora_merge.plan_merge(target, build_skeleton(target.base.config))
    dtype = DTYPES.get(job.options.dtype) or lora_merge.dtype_that_keeps_the_tune(merges)
    size = sum(merge.stored.size(dtype) for merge in merges)
    storage.require_space(folder.parent, copies * size, "The export", FREE_SPACE)
    types = Counter(m.stored.cast(dtype) for m in merges if m.stored.dtype.is_floating_point)
    ((usual, _),) = types.most_common(1)

    merged = (layout(m.stored.key, m.result(dtype)) for m in progress.track("Writing", merges))
    write_tensors(folder, "model", merged)
    job.metadata.write_for_model(folder, target.base.repository.read_json("config.json"), usual)
    for file in sorted(folder.glob("*.safetensors")):
        if faulty := faulty_tensors(file):
            raise _overflow(faulty[0], dtype)
    kind = next((name for name, one in DTYPES.items() if one == usual), "fp32")
    return Merged(kind, {(m.stored.key, m.stored.shape, m.stored.cast(dtype)) for m in merges})


def write_model(job: ExportJob, staging: Staging) -> tuple[list[Agreement], list[str]]:
    """Write the model for transformers."""
    target, folder = job.target, staging.folder
    merged = write_merged(job, folder)
    _check_tensors(folder, merged)
    advice = list(_model_advice(merged.kind, _check_tokenizer(job, folder)))
    if not job.options.check:
        return [], advice
    contexts = agreement.contexts_of(job.prompts, target.base.context)
    expected = agreement.predictions(target, contexts)
    found = agreement.predictions(find_target(str(folder)), contexts)
    return [agreement.compare(expected, found, "transformers", merged.kind).required()], advice


def _check_tensors(folder: Path, merged: Merged) -> None:
    """Raise unless the model has the planned tensors."""
    try:
        written = open_model(Repository("the export", folder))
        found = WeightFiles(written, build_skeleton(written.config)).tensors
    except ModelError as error:
        fail(error.problem)
    if wrong := merged.tensors ^ {(tensor.key, tensor.shape, tensor.dtype) for tensor in found}:
        fail(f"{min(key for key, *_ in wrong)} is missing, or has the wrong shape or type")


def _overflow(name: str, dtype: torch.dtype | None) -> ExportError:
    return ExportError(
        f"{name} is not finite in {dtype or 'its stored type'}, so nothing was exported.",
        "Use --dtype fp32. If that fails too, the training diverged.",
    )


def _check_tokenizer(job: ExportJob, folder: Path) -> bool:
    """Check the template and stop tokens. Returns whether AutoTokenizer splits as training did."""
    metadata = job.metadata
    with quietly():
        stock = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    if stops != metadata.stop_ids:
        fail("it does not list the stop tokens")
    if metadata.template and stock.chat_template != metadata.template.replace("\r\n", "\n"):
        fail("it does not hold the chat template")
    ours = metadata.chat.tokenizer
    if all(stock.encode(text, add_special_tokens=False) == ours.encode(text) for text in job.texts):
        return True
    log.warning(
        f"AutoTokenizer rebuilds this family's tokenizer as {type(stock).__name__}, which splits "
        "some text differently from tokenizer.json and training. Load it with "
        "PreTrainedTokenizerFast.from_pretrained, as the card does."
    )
    return False


def _model_advice(kind: str, auto_tokenizer_agrees: bool) -> Iterator[str]:
    yield "transformers loads it, as shown below."
    if kind == "fp32":
        yield (
            "vLLM needs --dtype float32. Otherwise it rounds these weights to 16 bits, which can "
            "lose a part of the training."
        )
    else:
        yield "vLLM loads it as it loads the base model."
    if not auto_tokenizer_agrees:
        yield (
            "AutoTokenizer, which vLLM uses too, splits some text otherwise than training did. "
            "Load the tokenizer with PreTrainedTokenizerFast, and give vLLM token ids."
        )


def _adapter_advice(adapter: Adapter, base: ModelSource) -> Iterator[str]:
    if not base.repository.commit:
        yield "Its base is not on the Hub: base_model_name_or_path must name your copy of it."
    if adapter.quantize_experts:
        yield "PEFT cannot round the experts to NF4 as training did. Use a merged export."
    elif adapter.quantize:
        yield "PEFT loads it on a base in NF4 without double quantisation, as in training."
    else:
        yield "PEFT loads it, as shown below."
    kinds = {type(part) for part in adapter.branches.values()}
    rank = max([adapter.config.get("r", 8), *(adapter.config.get("rank_pattern") or {}).values()])
    obstacles = {
        "has DoRA": adapter.config.get("use_dora"),
        "has trained embeddings": TokenRows in kinds,
        "stacks its experts in a layout that vLLM does not expect of this family": (
            ExpertLora in kinds and base.config.model_type not in _VLLM_STACKED_EXPERTS
        ),
        "was trained on NF4 weights": adapter.quantize,
        f"has a rank above {_VLLM_RANKS[-1]}": rank > _VLLM_RANKS[-1],
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
        yield f"For vLLM, use a merged export (--to hf), since this adapter {obstacle}."
        return
    limit = next(limit for limit in _VLLM_RANKS if limit >= rank)
    flags = f"--enable-lora --max-lora-rank {limit}"
    flags += " --enable-tower-connector-lora" if adapter.on_vision else ""
    yield (
        f"vLLM loads it with {flags}. Give it this folder as --tokenizer too, or it takes the "
        "base model's chat template."
    )
