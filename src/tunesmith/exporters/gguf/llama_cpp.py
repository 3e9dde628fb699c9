"""Running a GGUF file, in llama.cpp if it is installed, to compare it with the trained model."""

import base64
import logging
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import requests

from tunesmith.errors import ExportError
from tunesmith.exporters import agreement
from tunesmith.exporters.agreement import COSTLY, RUINED, Agreement, fail
from tunesmith.exporters.job import ExportJob
from tunesmith.models.weights.files import WeightSource
from tunesmith.ops.sequence import images_in
from tunesmith.vision import decoding, pictures

log = logging.getLogger(__name__)

SERVER, QUANTIZE = "llama-server", "llama-quantize"

_SECONDS = 600  # to load a model, or to read one prompt
_TOP_TOKENS = 64
_CONTEXT = 256


def quantize(file: Path, kind: str) -> None:
    """Quantise a GGUF file in place to `kind`, such as q4_k_m."""
    source = file.rename(file.with_suffix(".wide"))
    done = subprocess.run([QUANTIZE, source, file, kind.upper()], capture_output=True, check=False)
    if done.returncode:
        raise ExportError(
            f"{QUANTIZE} failed, so nothing was exported: {_complaint(done.stderr)}.",
            "Check the disk's free space, and upgrade llama.cpp.",
        )
    source.unlink()


class GgufCheck:
    """Compares a file's predictions with the trained model's, which are computed once."""

    def __init__(self, job: ExportJob, file: Path, context: int) -> None:
        self._job, self._file, self._context = job, file, min(_CONTEXT, context)
        self._contexts = agreement.contexts_of(job.prompts, max(1, self._context - 2))
        self._expected = agreement.predictions(job.target, self._contexts)

    def in_transformers(self, kind: str, weights: WeightSource) -> Agreement:
        log.info(f"With {SERVER} on the PATH, the file would be run in llama.cpp itself.")
        merged = replace(self._job.target, adapter=None)
        found = agreement.predictions(merged, self._contexts, weights)
        return agreement.compare(self._expected, found, "transformers", kind).required()

    def in_llama_cpp(self, kind: str, lacks_first_space: bool) -> Agreement:
        with _serving(self._file, self._context) as server:
            self._check_text(server, lacks_first_space)
            return self._compare(server, kind).required()

    def of_k_quant(self, kind: str) -> Agreement:
        with _serving(self._file, self._context) as server:
            return self._compare(server, kind).tolerated("q8_0")

    def of_projector(self, kind: str, projector: Path) -> list[Agreement]:
        """llama.cpp resizes and frames an image in its own way, so it never agrees exactly."""
        job, contexts = self._job, agreement.contexts_with_images(self._job.examples)
        if not contexts:
            with _serving(self._file, self._context, projector):
                return []
        expected = agreement.predictions(job.target, [contexts])
        spans, decode = images_in(contexts[0]), job.metadata.chat.tokenizer.decode
        images = [decoding.as_png(pictures.find(span.key).decoded()) for span in spans]
        encoded = [base64.b64encode(image).decode() for image in images]
        starts, ends = [0, *(span.stop for span in spans)], [*(span.start for span in spans), None]
        found = []
        with _serving(self._file, 2 * len(contexts[-1]) + _CONTEXT, projector) as server:
            marker = server.call("props").get("media_marker") or "<__media__>"
            for ids in contexts:
                text = marker.join(decode(ids[a:b]) for a, b in zip(starts, ends, strict=True))
                prompt = {"prompt_string": text, "multimodal_data": encoded}
                found.append(server.next_tokens(prompt))
        result = agreement.compare(expected, found, "llama.cpp, on an image", kind)
        if not result.divergence <= RUINED:
            fail(f"it does not see what the trained model sees. {result}")
        if result.divergence > COSTLY:
            log.warning("In llama.cpp, this model's answers about images differ. Try them.")
        return [result]

    def _compare(self, server: "_Client", kind: str) -> Agreement:
        found = [server.next_tokens(ids) for group in self._contexts for ids in group]
        return agreement.compare(self._expected, found, "llama.cpp", kind)

    def _check_text(self, server: "_Client", lacks_first_space: bool) -> None:
        chat = self._job.metadata.chat
        tokenizer, lead = chat.tokenizer, ""
        if lacks_first_space:
            log.info("In llama.cpp, text outside a chat lacks the space that this tokenizer adds.")
            lead = tokenizer.decode([chat.stop_id])
        texts = [lead + text for text in self._job.texts]
        if any(server.encode(text) != tokenizer.encode(text) for text in texts):
            fail("llama.cpp splits text into other tokens than training did")
        for messages, expected in self._job.chats:
            prompt = server.call("apply-template", messages=messages)["prompt"]
            if server.encode(prompt, as_a_prompt=True) != expected:
                fail("llama.cpp's prompt for a chat is not the one that was trained")


class _Client(requests.Session):
    """A client of a `llama-server` on loopback."""

    def __init__(self, port: int, key: str) -> None:
        super().__init__()
        self._url, self.trust_env = f"http://127.0.0.1:{port}", False
        self.headers["Authorization"] = f"Bearer {key}"

    def is_ready(self) -> bool:
        with suppress(requests.RequestException):
            return self.get(f"{self._url}/health", timeout=10).ok
        return False

    def call(self, path: str, **body: Any) -> Any:
        method, url = "POST" if body else "GET", f"{self._url}/{path}"
        try:
            response = self.request(method, url, json=body or None, timeout=_SECONDS)
        except requests.RequestException as error:
            fail(f"llama.cpp ended while it ran the file ({type(error).__name__})")
        if not response.ok:
            fail(f"llama.cpp refused to run it ({response.text[:300]})")
        return response.json()

    def encode(self, text: str, as_a_prompt: bool = False) -> list[int]:
        found = self.call("tokenize", content=text, parse_special=True, add_special=as_a_prompt)
        return list(found["tokens"])

    def next_tokens(self, prompt: list[int] | dict[str, Any]) -> dict[int, float]:
        """The likeliest next tokens, with their log-probabilities."""
        # llama.cpp reports nothing for a token that ends inside a character, so force an "a".
        forced = {"temperature": 0, "logit_bias": [[self.encode("a")[-1], 1e4]]}
        found = self.call("completion", prompt=prompt, n_predict=1, n_probs=_TOP_TOKENS, **forced)
        return {t["id"]: t["logprob"] for t in found["completion_probabilities"][0]["top_logprobs"]}


@contextmanager
def _serving(file: Path, context: int, projector: Path | None = None) -> Iterator[_Client]:
    """Serve a file on loopback, behind a random key, ignoring the user's LLAMA_ARG_ settings."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, key = probe.getsockname()[1], secrets.token_hex(16)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
    environment["LLAMA_API_KEY"] = key
    command = [SERVER, "-m", str(file), "--host", "127.0.0.1", "--port", str(port), "--jinja"]
    command += ["-c", str(context), "-np", "1", "-ngl", "0", "--no-warmup"]
    command += ["--mmproj", str(projector), "--no-mmproj-offload"] if projector else []
    with tempfile.TemporaryFile() as output, _Client(port, key) as client:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        try:
            deadline = time.time() + _SECONDS
            while not client.is_ready():
                if process.poll() is not None or time.time() > deadline:
                    output.seek(0)
                    fail(f"llama.cpp cannot load it ({_complaint(output.read())})")
                time.sleep(0.05)
            yield client
        finally:
            process.kill()
            process.wait()


def _complaint(output: bytes) -> str:
    lines = output.decode(errors="replace").strip().splitlines() or ["it said nothing"]
    return next((s for s in lines if "error" in s.lower() or "failed" in s), lines[-1])[-300:]
