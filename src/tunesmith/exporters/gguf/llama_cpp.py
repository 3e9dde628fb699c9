"""Running `llama-quantize` and `llama-server` from the PATH."""

import base64
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests

from tunesmith.data.formats.content import Message
from tunesmith.errors import ExportError
from tunesmith.exporters.readback import fail

SERVER, QUANTIZE = "llama-server", "llama-quantize"

_SECONDS = 600  # to load a model, or to read one prompt
_LIKELIEST = 64


def require_quantizer(kind: str) -> None:
    """Raise, saying how to install it, if `llama-quantize` is missing."""
    if not shutil.which(QUANTIZE):
        raise ExportError(
            f"{kind} is made by {QUANTIZE}, which is not on the PATH.",
            "Install llama.cpp, as with `conda install -c conda-forge llama.cpp` or "
            "`brew install llama.cpp`. Or use --quantize q8_0, which needs nothing.",
        )


def quantize(source: Path, to: Path, kind: str) -> None:
    """Quantise a GGUF file to `kind`, such as q4_k_m."""
    done = subprocess.run([QUANTIZE, source, to, kind.upper()], capture_output=True, check=False)
    if done.returncode:
        raise ExportError(
            f"{QUANTIZE} failed, so nothing was exported: {_complaint(done.stderr)}.",
            "Check the disk's free space, and upgrade llama.cpp.",
        )


@dataclass(frozen=True, slots=True)
class Server:
    """A client of a running `llama-server`."""

    url: str
    session: requests.Session

    def encode(self, text: str, as_a_prompt: bool = False) -> list[int]:
        body = {"content": text, "parse_special": True, "add_special": as_a_prompt}
        return list(self._post("tokenize", body)["tokens"])

    def prompt(self, turns: Sequence[Message]) -> str:
        """The prompt that the file's chat template renders for these turns."""
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        return str(self._post("apply-template", {"messages": messages})["prompt"])

    def with_images(self, texts: Sequence[str], images: Sequence[bytes]) -> dict[str, Any]:
        """A prompt with an image file between each two of its texts."""
        marker = self.session.get(f"{self.url}/props", timeout=_SECONDS).json().get("media_marker")
        return {
            "prompt_string": (marker or "<__media__>").join(texts),
            "multimodal_data": [base64.b64encode(image).decode() for image in images],
        }

    def next_tokens(self, prompt: list[int] | dict[str, Any]) -> dict[int, float]:
        """The likeliest next tokens, with their log-probabilities."""
        # It reports nothing for a token that ends inside a character, so it must write a whole one.
        body = {"prompt": prompt, "n_predict": 1, "n_probs": _LIKELIEST, "temperature": 0}
        found = self._post("completion", body | {"logit_bias": [[self.encode("a")[-1], 1e4]]})
        return {t["id"]: t["logprob"] for t in found["completion_probabilities"][0]["top_logprobs"]}

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        try:
            response = self.session.post(f"{self.url}/{path}", json=body, timeout=_SECONDS)
        except requests.RequestException as error:
            fail(f"llama.cpp ended while it ran the file ({type(error).__name__})")
        if not response.ok:
            fail(f"llama.cpp refused to run it ({response.text[:300]})")
        return response.json()


@contextmanager
def serving(file: Path, context: int, projector: Path | None = None) -> Iterator[Server]:
    """Serve a file on loopback, behind a random key, ignoring the user's LLAMA_ARG_ settings."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, key = probe.getsockname()[1], secrets.token_hex(16)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
    command = [SERVER, "-m", str(file), "--host", "127.0.0.1", "--port", str(port), "--jinja"]
    command += ["-c", str(context), "-np", "1", "-ngl", "0", "--no-warmup"]
    command += ["--mmproj", str(projector), "--no-mmproj-offload"] if projector else []
    with tempfile.TemporaryFile() as output, requests.Session() as session:
        session.trust_env, session.headers["Authorization"] = False, f"Bearer {key}"
        process = subprocess.Popen(
            command,
            env=environment | {"LLAMA_API_KEY": key},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            server, deadline = Server(f"http://127.0.0.1:{port}", session), time.time() + _SECONDS
            while not _is_ready(server):
                if process.poll() is not None or time.time() > deadline:
                    output.seek(0)
                    fail(f"llama.cpp cannot load it ({_complaint(output.read())})")
                time.sleep(0.05)
            yield server
        finally:
            process.kill()
            process.wait()


def _is_ready(server: Server) -> bool:
    with suppress(requests.RequestException):
        return server.session.get(f"{server.url}/health", timeout=10).ok
    return False


def _complaint(output: bytes) -> str:
    lines = output.decode(errors="replace").strip().splitlines() or ["it said nothing"]
    return next((s for s in lines if "error" in s.lower() or "failed" in s), lines[-1])[-300:]
