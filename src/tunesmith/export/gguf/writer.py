"""The GGUF export: writing the file, checking it, and adding a Modelfile and a model card."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, cast

import gguf

from tunesmith import storage
from tunesmith.data.formats.content import Message
from tunesmith.data.tokenize.tokenizer import PROBE
from tunesmith.errors import ExportError
from tunesmith.export import agreement, destination
from tunesmith.export.agreement import Agreement
from tunesmith.export.gguf import families, files, llama_cpp, ollama, tensors, vocabulary
from tunesmith.export.gguf.family import Family
from tunesmith.export.gguf.vocabulary import Vocabulary
from tunesmith.export.job import ExportJob
from tunesmith.export.readback import fail
from tunesmith.models.build import build_skeleton

log = logging.getLogger(__name__)

_FILE_TYPES = {
    "fp32": gguf.LlamaFileType.ALL_F32,
    "fp16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
_COSTLY, _RUINED = 0.1, 3.0  # nats
_CONTEXT = 256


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
    with _placing(job) as (file, modelfile, card):
        entries = tensors.entries_of(target, skeleton, family, tensors.KINDS[kind])
        size = sum(entry.size for entry in entries) * (3 if k_quant else 2) // 2
        storage.require_space(file, size, "The export", destination.FREE_SPACE)
        values = _values(job, family, words, kind)
        files.write(file, family.architecture, values, family.tensors, entries)

        check = _Check(job, family, words)
        checks = check.of(file, kind, files.Written(file, values, entries))
        checks = [one.required() for one in checks]
        if k_quant:
            source = file.rename(file.with_suffix(".wide"))
            llama_cpp.quantize(source, file, k_quant)
            source.unlink()
            checks += check.of_quantized(file, k_quant)
        modelfile.write_bytes(ollama.modelfile(file.name, job.metadata, job.system).encode())
        card.write_bytes(job.card([file.name, modelfile.name], checks).encode())
    log.info("\n".join([*map(str, checks), f"For Ollama, {modelfile.name} is beside it."]))


@contextmanager
def _placing(job: ExportJob) -> Iterator[tuple[Path, Path, Path]]:
    """Yield paths for the GGUF file, the Modelfile and the card, which are kept only on success."""
    to, overwrite = job.to, job.options.overwrite
    plain = destination.plain_name(job.name)
    if to.suffix.lower() != ".gguf":
        with destination.writing(job) as folder:
            yield folder / f"{plain}.gguf", folder / "Modelfile", folder / "README.md"
        return
    if not to.name.isprintable():
        raise ExportError(
            f"{to.name!r} has a control character, which a Modelfile cannot name.",
            "Name another file with -o.",
        )
    if to.exists() and not (to.is_file() and files.is_ours(to)):
        raise ExportError(
            f"{to} is there already, and no export wrote it.", "Name another with -o."
        )
    if to.exists() and not overwrite:
        raise ExportError(f"{to} is an earlier export.", "Replace it with --overwrite.")
    names = [
        to.name,
        _free_name(to, ["Modelfile", f"{plain}.Modelfile"], f"{ollama.HEADER}FROM ./{to.name}\n"),
        _free_name(to, [f"{plain}.md", f"{plain}.card.md"], destination.CARD_MARK),
    ]
    with storage.staged_files(to.parent, names[::-1]) as folder:
        yield folder / names[0], folder / names[1], folder / names[2]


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
    if job.metadata.chats:
        values["tokenizer.chat_template"] = job.metadata.chat.template
    return values


class _Check:
    """Compares each file's predictions with the trained model's, which are computed once."""

    def __init__(self, job: ExportJob, family: Family, words: Vocabulary) -> None:
        self._job, self._words = job, words
        self._context = min(_CONTEXT, cast(int, family.values["context_length"]))
        self._contexts = agreement.contexts_of(job.prompts, max(1, self._context - 2))
        self._has_server = bool(shutil.which(llama_cpp.SERVER))
        if job.options.check:
            self._expected = agreement.predictions(job.target, self._contexts)

    def of(self, file: Path, kind: str, written: files.Written) -> list[Agreement]:
        if not self._job.options.check:
            return []
        if self._has_server:
            return [self._in_llama_cpp(file, kind)]
        if not written.can_run:
            log.warning(
                f"The file has not been run. To check it, put {llama_cpp.SERVER} on the PATH."
            )
            return []
        log.info(f"With {llama_cpp.SERVER} on the PATH, the file would be run in llama.cpp itself.")
        merged = replace(self._job.target, adapter=None)
        found = agreement.predictions(merged, self._contexts, written)
        return [agreement.compare(self._expected, found, "transformers", kind)]

    def of_quantized(self, file: Path, kind: str) -> list[Agreement]:
        if not (self._job.options.check and self._has_server):
            log.warning(f"The {kind} file has not been run, so what quantising cost is not known.")
            return []
        found = self._in_llama_cpp(file, kind, checks_text=False)
        if not found.divergence <= _RUINED:
            raise ExportError(f"Nothing was exported. {found}", "Quantise it to more bits.")
        if found.divergence > _COSTLY:
            log.warning(f"{kind} changes this model's answers. Try them, or use --quantize q8_0.")
        return [found]

    def _in_llama_cpp(self, file: Path, kind: str, checks_text: bool = True) -> Agreement:
        with llama_cpp.serving(file, self._context) as server:
            if checks_text:
                self._check_text(server)
            found = [server.next_tokens(ids) for group in self._contexts for ids in group]
        return agreement.compare(self._expected, found, "llama.cpp", kind)

    def _check_text(self, server: llama_cpp.Server) -> None:
        chat, chats = self._job.metadata.chat, self._job.metadata.chats
        tokenizer = chat.tokenizer
        lead = tokenizer.decode([chat.stop_id]) * self._words.lacks_first_space
        if lead:
            log.info("In llama.cpp, text outside a chat lacks the space that this tokenizer adds.")
        if server.encode(lead + PROBE) != tokenizer.encode(lead + PROBE):
            fail("llama.cpp splits text otherwise than the tokenizer does")
        texts = [lead + tokenizer.decode(ids) for ids in self._job.prompts]
        if any(server.encode(text) != tokenizer.encode(text) for text in texts):
            fail("llama.cpp splits a training example otherwise than training did")
        system = [Message("system", self._job.system)] if self._job.system else []
        if chat.writes_date:  # as today's, on both sides
            chat = chat.on(date.today())
        for turns in ([*system, *agreement.CHAT[:1]], [*system, *agreement.CHAT]) if chats else ():
            if server.encode(server.prompt(turns), as_a_prompt=True) != chat.prompt_ids(turns):
                fail("llama.cpp's prompt for a chat is not the one that was trained")
