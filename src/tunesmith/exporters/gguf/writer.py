"""The GGUF export: the model's file, any projector, a Modelfile and a model card."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf

from tunesmith import storage
from tunesmith.errors import ExportError
from tunesmith.exporters import destination
from tunesmith.exporters.gguf import (
    families,
    files,
    llama_cpp,
    ollama,
    projector,
    tensors,
    vocabulary,
)
from tunesmith.exporters.gguf.checks import Check
from tunesmith.exporters.gguf.family import Family
from tunesmith.exporters.gguf.vocabulary import Vocabulary
from tunesmith.exporters.job import ExportJob
from tunesmith.models.build import build_skeleton
from tunesmith.vision.processor import Processor, has_files

log = logging.getLogger(__name__)

_FILE_TYPES = {
    "fp32": gguf.LlamaFileType.ALL_F32,
    "fp16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


def write_gguf(job: ExportJob) -> None:
    """Write and check the file. A K-quant is made by llama.cpp from a checked float file."""
    target, options = job.target, job.options
    skeleton = build_skeleton(target.base.config)
    family, words = (
        families.family_of(target.base, skeleton),
        vocabulary.vocabulary_of(job.metadata),
    )
    k_quant = None if options.quantize in (None, "q8_0") else options.quantize
    kind: str = "fp16" if options.dtype == "auto" else options.dtype
    if options.quantize == "q8_0":
        kind = "q8_0"
        if options.dtype != "auto":
            log.warning(f"--dtype {options.dtype} is ignored: --quantize q8_0 sets the type.")
    if k_quant:
        llama_cpp.require_quantizer(k_quant)
    processor = _processor_for_llama_cpp(job)
    with _placing(job, bool(processor)) as (file, modelfile, card, *mmproj):
        entries = tensors.entries_of(target, skeleton, family, tensors.KINDS[kind])
        tower = projector.entries_of(target, skeleton, tensors.KINDS[kind]) if processor else []
        size = sum(entry.size for entry in entries + tower) * (3 if k_quant else 2) // 2
        storage.require_space(file, size, "The export", destination.FREE_SPACE)
        values = _values(job, family, words, kind)
        files.write(file, family.architecture, values, family.tensors, entries)

        check = Check(job, family, words)
        checks = check.of(file, kind, files.Written(file, values, entries))
        checks = [one.required() for one in checks]
        if k_quant:
            source = file.rename(file.with_suffix(".wide"))
            llama_cpp.quantize(source, file, k_quant)
            source.unlink()
            checks += check.of_quantized(file, k_quant)
        if processor:
            projector.write(mmproj[0], target.base.config, processor, tower)
            checks += check.of_projector(file, k_quant or kind, mmproj[0])
        modelfile.write_bytes(ollama.modelfile(file.name, job.metadata).encode())
        card.write_bytes(job.card([f.name for f in (file, modelfile, *mmproj)], checks).encode())
    beside = [f"For Ollama{', with text only' * bool(mmproj)}, {modelfile.name} is beside it."]
    beside += [f"For images, give llama.cpp --mmproj {one.name} too." for one in mmproj]
    log.info("\n".join([*map(str, checks), *beside]))


def _processor_for_llama_cpp(job: ExportJob) -> Processor | None:
    """The model's processor, if a projector file can be written for it."""
    if not ((processor := job.metadata.chat.processor) and has_files(processor.folder)):
        return None
    if processor.model_type in projector.MODEL_TYPES:
        return processor
    tell = log.warning if job.with_images else log.info
    tell(f"The file is the language model alone. For images, {projector.CONVERTER}.")
    return None


@contextmanager
def _placing(job: ExportJob, has_projector: bool) -> Iterator[list[Path]]:
    """Yield paths for the GGUF file, Modelfile, card and any projector, kept only on success."""
    to, overwrite = job.to, job.options.overwrite
    plain = destination.plain_name(job.name)
    mmproj = [f"mmproj-{plain}.gguf"] * has_projector
    if to.suffix.lower() != ".gguf":
        with destination.writing(job) as folder:
            yield [folder / name for name in (f"{plain}.gguf", "Modelfile", "README.md", *mmproj)]
        return
    if not to.name.isprintable():
        raise ExportError(
            f"{to.name!r} has a control character, which a Modelfile cannot name.",
            "Name another file with -o.",
        )
    for path in filter(Path.exists, map(to.with_name, [to.name, *mmproj])):
        if not (path.is_file() and files.is_ours(path)):
            raise ExportError(
                f"{path} is there already, and no export wrote it.", "Name another with -o."
            )
        if not overwrite:
            raise ExportError(f"{path} is an earlier export.", "Replace it with --overwrite.")
    names = [
        to.name,
        _free_name(to, ["Modelfile", f"{plain}.Modelfile"], f"{ollama.HEADER}FROM ./{to.name}\n"),
        _free_name(to, [f"{plain}.md", f"{plain}.card.md"], destination.CARD_MARK),
        *mmproj,
    ]
    with storage.staged_files(to.parent, names[::-1]) as folder:
        yield [folder / name for name in names]


def _free_name(file: Path, names: list[str], mark: str) -> str:
    """The first of `names` that is unused, or that an earlier export to this file wrote."""
    for path in map(file.with_name, names):
        if not path.exists() or (path.is_file() and mark.encode() in path.read_bytes()):
            return path.name
    raise ExportError(
        f"{path} is there already, and is not this export's.", "Name another file with -o."
    )


def _values(job: ExportJob, family: Family, words: Vocabulary, kind: str) -> dict[str, Any]:
    # llama.cpp drops the white space after control tokens if, and only if, the name says Phi-3.
    name = re.sub(r"(?i)(phi)-?3", r"\1 3", "".join(filter(str.isprintable, job.name)))
    name += " (phi3)" * words.strips_after_marks
    values: dict[str, Any] = {
        "general.type": "model",
        "general.name": name,
        "general.file_type": int(_FILE_TYPES[kind]),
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
