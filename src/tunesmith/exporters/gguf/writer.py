"""The GGUF export: the model's file, any projector and a Modelfile, each written and checked."""

import logging
import re
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType, LlamaFileType
from torch import Tensor

from tunesmith import progress, storage
from tunesmith.errors import ExportError
from tunesmith.exporters.agreement import Agreement, fail
from tunesmith.exporters.destination import FREE_SPACE, GGUF_MARK, Staging
from tunesmith.exporters.gguf import llama_cpp, ollama, tensors
from tunesmith.exporters.gguf.families import GgufConfig
from tunesmith.exporters.gguf.tensors import BLOCK_VALUES, FLOATS, GgufTensor
from tunesmith.exporters.gguf.vocabulary import Vocabulary, vocabulary_of
from tunesmith.exporters.job import ExportJob
from tunesmith.models.build import build_skeleton
from tunesmith.models.weights.files import WeightSource
from tunesmith.models.weights.stored import mapped_bytes
from tunesmith.vision.processor import Processor

log = logging.getLogger(__name__)

FORMAT = 1

_ENGINES = (
    "llama.cpp and Ollama load it, as shown below. The file is the language model alone, with no "
    "encoder and no layers for multi-token prediction."
)
_TYPES = {  # of the tensors, and of the file
    "fp32": (Kind.F32, LlamaFileType.ALL_F32),
    "fp16": (Kind.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (Kind.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Kind.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}


class GgufWriter:
    """Plans a model's GGUF files, and refuses what llama.cpp cannot run, before any is written."""

    def __init__(self, job: ExportJob) -> None:
        target = job.target
        skeleton = build_skeleton(target.base.config)
        self._family, self._words = GgufConfig(target.base, skeleton), vocabulary_of(job.metadata)
        self._kind, self._k_quant = _types(job)
        kind, _ = _TYPES[self._kind]
        self._entries = tensors.of_text_model(target, skeleton, self._family, kind)
        self._tower = tensors.of_projector(target, skeleton, kind) if job.projector else []

    def write(self, job: ExportJob, staging: Staging) -> tuple[list[Agreement], list[str]]:
        """Write and check the files. A K-quant is made by llama.cpp from a checked float file."""
        family, file, k_quant = self._family, staging.gguf, self._k_quant
        size = sum(entry.size for entry in self._entries + self._tower)
        storage.require_space(file, size * 3 // 2 if k_quant else size, "The export", FREE_SPACE)
        values = _values(job, family, self._words, self._kind)
        weights = _write_file(file, family.architecture, values, self._entries)
        checks, in_llama_cpp = [], None
        if job.options.check:
            check = llama_cpp.GgufCheck(job, file, family.values["context_length"])
            if shutil.which(llama_cpp.SERVER):
                in_llama_cpp = check
                checks.append(check.in_llama_cpp(self._kind, self._words.lacks_first_space))
            elif any(entry.rearrange for entry in self._entries):
                log.warning(f"The file was not run. That takes {llama_cpp.SERVER} on the PATH.")
            else:
                checks.append(check.in_transformers(self._kind, weights))
        if k_quant:
            llama_cpp.quantize(file, k_quant)
            if in_llama_cpp:
                checks.append(in_llama_cpp.of_k_quant(k_quant))
            else:
                log.warning(f"The {k_quant} file was not run, so its loss of quality is not known.")
        if job.projector:
            values = _projector_values(job.target.base.config, job.projector)
            _write_file(staging.projector, "clip", values, self._tower)
            if in_llama_cpp:
                checks += in_llama_cpp.of_projector(k_quant or self._kind, staging.projector)
        staging.modelfile.write_bytes(ollama.modelfile(file.name, job.metadata).encode())
        _explain(job, staging)
        return checks, [_ENGINES]


def _types(job: ExportJob) -> tuple[str, str | None]:
    """The type that tunesmith writes, and any K-quant that llama.cpp then makes of that file."""
    dtype, quantize = job.options.dtype, job.options.quantize
    if quantize == "q8_0":
        if dtype != "auto":
            log.warning(f"--dtype {dtype} is ignored: --quantize q8_0 sets the type.")
        return quantize, None
    if quantize and not shutil.which(llama_cpp.QUANTIZE):
        raise ExportError(
            f"{quantize} is made by {llama_cpp.QUANTIZE}, which is not on the PATH.",
            "Install llama.cpp, as with `conda install -c conda-forge llama.cpp` or "
            "`brew install llama.cpp`. Or use --quantize q8_0, which needs nothing.",
        )
    return "fp16" if dtype == "auto" else dtype, quantize


def _explain(job: ExportJob, staging: Staging) -> None:
    if job.projector:
        log.info(f"For images, give llama.cpp --mmproj {staging.projector.name} too.")
    elif job.processor:
        tell = log.warning if job.has_images else log.info
        tell(
            "The file is the language model alone. For images, export it --to hf, and run "
            "llama.cpp's convert_hf_to_gguf.py --mmproj on that folder."
        )
    text_only = ", with text only" if job.projector else ""
    log.info(f"For Ollama{text_only}, {staging.modelfile.name} is beside the file.")


def _values(job: ExportJob, family: GgufConfig, words: Vocabulary, kind: str) -> dict[str, Any]:
    # llama.cpp drops the white space after control tokens if, and only if, the name says Phi-3.
    name = re.sub(r"(?i)(phi)-?3", r"\1 3", "".join(filter(str.isprintable, job.name)))
    name += " (phi3)" * words.strips_after_marks
    values: dict[str, Any] = {
        "general.type": "model",
        "general.name": name,
        "general.file_type": int(_TYPES[kind][1]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **{f"{family.architecture}.{key}": value for key, value in family.values.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in words.values.items()},
    }
    if job.origin and job.origin.licence:
        values["general.license"] = job.origin.licence
    if template := job.metadata.template:
        values["tokenizer.chat_template"] = template
    if job.metadata.is_greedy:
        values["general.sampling.temp"] = 0.0
    return values


def _projector_values(config: Any, processor: Processor) -> dict[str, Any]:
    """The metadata of SmolVLM's `mmproj` file, with which llama.cpp reads images."""
    tower, stock = config.vision_config, processor.image_processor
    vision = {
        "projection_dim": config.text_config.hidden_size,
        "image_size": tower.image_size,
        "patch_size": tower.patch_size,
        "embedding_length": tower.hidden_size,
        "feed_forward_length": tower.intermediate_size,
        "block_count": tower.num_hidden_layers,
        "attention.head_count": tower.num_attention_heads,
        "attention.layer_norm_epsilon": float(tower.layer_norm_eps),
        "projector.scale_factor": config.scale_factor,
        "image_mean": np.array(stock.image_mean, np.float32).tolist(),
        "image_std": np.array(stock.image_std, np.float32).tolist(),
    }
    # Given this size, llama.cpp always cuts tiles, and would show an image of one tile twice.
    longest = processor.settings["size"]["longest_edge"]
    if stock.do_image_splitting and longest > tower.image_size:
        vision["preproc_image_size"] = longest
    return {
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": "idefics3",
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in vision.items()},
    }


def _write_file(
    path: Path, architecture: str, values: dict[str, Any], entries: list[GgufTensor]
) -> WeightSource:
    """Write the metadata `values` and the tensors, and read the file back."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in {GGUF_MARK: FORMAT, **values}.items():
        kind = GGUFValueType.get_type(value)
        is_a_count = kind == GGUFValueType.INT32
        writer.add_key_value(key, value, GGUFValueType.UINT32 if is_a_count else kind)
    for entry in entries:
        writer.add_tensor_info(entry.name, entry.shape, np.dtype("f4"), entry.size, entry.kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The library would take each tensor whole, and one table can be 2 GiB in fp32.
    with path.open("ab") as file:
        for entry in progress.track("Writing", entries):
            writer.write_padding(file, file.tell())
            for block in entry.blocks():
                file.write(block.data)
        writer.write_padding(file, file.tell())
    return _GgufWeights(path, values, entries)


class _Reader(gguf.GGUFReader):
    """It slices its `data` twice for each token, which is four times as fast for a plain array."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, np.asarray(value) if name == "data" else value)


class _GgufWeights(WeightSource):
    """A GGUF file's weights in transformers' layout. Raises if the file is not as planned."""

    def __init__(self, path: Path, values: dict[str, Any], entries: list[GgufTensor]) -> None:
        try:
            reader = _Reader(path)
        except (ValueError, IndexError) as error:
            fail(f"it cannot be parsed ({error})")
        for key, value in values.items():
            found = reader.fields[key].contents() if key in reader.fields else None
            if found != (float(np.float32(value)) if isinstance(value, float) else value):
                fail(f"{key} is missing or wrong")
        offsets = {(t.name, t.tensor_type, *t.shape[::-1]): t.data_offset for t in reader.tensors}
        self._path, self._places = path, {}
        for entry in entries:
            if not (offset := offsets.get((entry.name, entry.kind, *entry.shape))):
                fail(f"{entry.name} is missing, or has the wrong shape or type")
            self._places[entry.parameter] = entry, int(offset)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def stored_dtype(self, name: str) -> torch.dtype:
        """The dtype that `read` gives: fp16 for a quantised tensor, which is ample for it."""
        return FLOATS.get(self._places[name][0].kind, torch.float16)

    def read(self, name: str) -> Tensor:
        entry, offset = self._places[name]
        with self._path.open("rb") as file:
            raw = mapped_bytes(file.fileno(), offset, entry.size, torch.uint8)
        if entry.kind in FLOATS:
            return entry.restored(raw.view(FLOATS[entry.kind]).view(entry.shape))
        dense, rows = torch.empty(entry.shape, dtype=torch.float16), BLOCK_VALUES // entry.shape[1]
        blocks = raw.view(len(dense), -1).split(rows)
        for into, block in zip(dense.split(rows), blocks, strict=True):
            into.copy_(torch.from_numpy(gguf.dequantize(block.numpy(), entry.kind)))
        return entry.restored(dense)
