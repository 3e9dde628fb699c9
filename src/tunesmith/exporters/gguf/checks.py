"""Checking GGUF files against the trained model, in llama.cpp if it is installed."""

import logging
import shutil
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import cast

from tunesmith.data.tokenize.loading import PROBE
from tunesmith.errors import ExportError
from tunesmith.exporters import agreement
from tunesmith.exporters.agreement import Agreement
from tunesmith.exporters.gguf import files, llama_cpp
from tunesmith.exporters.gguf.family import Family
from tunesmith.exporters.gguf.vocabulary import Vocabulary
from tunesmith.exporters.job import ExportJob
from tunesmith.exporters.readback import fail
from tunesmith.ops.sequence import images_in
from tunesmith.vision import decoding, pictures

log = logging.getLogger(__name__)

_COSTLY, _RUINED = 0.1, 3.0  # nats
_CONTEXT = 256


class Check:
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

    def of_projector(self, file: Path, kind: str, mmproj: Path) -> list[Agreement]:
        """llama.cpp scales and sets off an image in its own way, so it never agrees exactly."""
        job, contexts = self._job, self._job.with_images
        if not (job.options.check and self._has_server):
            return []
        if not contexts:
            with llama_cpp.serving(file, self._context, mmproj):
                return []
        expected = agreement.predictions(job.target, [contexts])
        spans, decode = images_in(contexts[0]), job.metadata.chat.tokenizer.decode
        images = [decoding.as_png(pictures.find(span.key).decoded()) for span in spans]
        starts, ends = [0, *(span.stop for span in spans)], [*(span.start for span in spans), None]
        with llama_cpp.serving(file, 2 * len(contexts[-1]) + _CONTEXT, mmproj) as server:
            texts = (
                [decode(ids[a:b]) for a, b in zip(starts, ends, strict=True)] for ids in contexts
            )
            found = [server.next_tokens(server.with_images(own, images)) for own in texts]
        result = agreement.compare(expected, found, "llama.cpp, on an image", kind)
        if not result.divergence <= _RUINED:
            fail(f"it does not see what the trained model sees. {str(result).rstrip('.')}")
        if result.divergence > _COSTLY:
            log.warning("In llama.cpp, this model's answers about images differ. Try them.")
        return [result]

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
        trained = self._job.metadata.prompting  # whose defaults llama.cpp must add by itself
        chat = trained.dated(chat.on(date.today()))
        for turns in (agreement.CHAT[:1], agreement.CHAT) if chats else ():
            whole = trained.completed(turns, None)
            expected = chat.prompt_ids(whole.messages, whole.tools)
            if server.encode(server.prompt(turns), as_a_prompt=True) != expected:
                fail("llama.cpp's prompt for a chat is not the one that was trained")
