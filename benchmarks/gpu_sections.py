"""The GPU report's sections. Only fresh processes use the GPU, so a crash costs one section."""

import json
import os
import platform
import random
import shutil
import string
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import psutil
from processes import GIB, HERE
from random_models import SHAPES, random_model
from workloads import write_jsonl

from tunesmith.models.build import build_skeleton
from tunesmith.version import __version__

DENSE, EXPERTS, HYBRID, SINKS = "qwen3-0.6b", "qwen3-30b-a3b-6", "qwen3.5-0.8b", "gpt-oss-20b-4"
SMALL = {EXPERTS: "qwen3-moe-small", HYBRID: "qwen3.5-small", SINKS: "gpt-oss-small"}
H100_TARGETS = {DENSE: 100_000, "qwen3-1.7b": 55_000, "qwen3-8b": 15_000}  # tokens a second
TIMES_THE_PEER = 2
STEPS = 6
LIBRARIES = ("torch", "triton", "transformers", "peft", "bitsandbytes", "fla-core", "mlx-lm")


class UnfinishedError(Exception):
    """Why a measurement is missing from the page."""


class Bench:
    """The machine, the size of a step, and the time by which the current section must end."""

    def __init__(
        self, work: Path, device: str, rows: int, length: int, small: bool, deadline: float
    ) -> None:
        self.work, self.rows, self.length, self.small = work, rows, length, small
        self.deadline = deadline
        self._found = self.json_of(HERE / "gpu_child.py", "machine", device)
        self.device, self.precision = self._found["device"], self._found["precision"]

    def machine(self) -> Iterator[str]:
        found = self._found
        yield f"{found['name']}, {found['free'] / GIB:.0f} GiB free, {self.precision}"
        yield f"{platform.platform()}, Python {platform.python_version()}, CUDA {found['cuda']}"
        versions = [f"{name} {version_of(name) or 'absent'}" for name in LIBRARIES]
        yield ", ".join([f"tunesmith {__version__}", *versions])

    def shape(self, name: str) -> str:
        return SMALL.get(name, "qwen3-small") if self.small else name

    def model(self, name: str) -> Path:
        """A random model. Only the latest is kept on the disk."""
        shape, models = self.shape(name), self.work / "models"
        if not (models / shape / "config.json").exists():
            shutil.rmtree(models, ignore_errors=True)
            stored = 2 * sum(x.numel() for x in build_skeleton(SHAPES[shape]).parameters())
            if time.monotonic() + stored / 2e8 > self.deadline:  # at a slow disk's rate
                raise UnfinishedError("out of time")
            if 1.2 * stored > self._found["free"]:
                raise UnfinishedError("too large for this device to hold; try --small")
            if 1.2 * stored > shutil.disk_usage(self.work).free:
                raise UnfinishedError("too large for the temporary folder; set TMPDIR")
        return random_model(shape, models)

    def train(self, model: Path, data: Path, **options: object) -> dict:
        usual = {"device": self.device, "precision": self.precision, "max_steps": STEPS}
        usual |= {"samples": 0, "eval_fraction": 0}
        arguments = (model, data, self.work / "run", json.dumps(usual | options))
        return self.json_of(HERE / "gpu_child.py", "train", *arguments)

    def python(self, *arguments: object) -> subprocess.CompletedProcess:
        """Run Python in a fresh process, which is ended with its children at the deadline."""
        command = [sys.executable, *map(str, arguments)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=HERE.parent, text=True, **streams) as child:
            try:
                printed, _ = child.communicate(timeout=max(0, self.deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                for process in [*psutil.Process(child.pid).children(recursive=True), child]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                printed = child.communicate()[0].rstrip() + "\nout of time"
        return subprocess.CompletedProcess(command, child.returncode, printed.strip())

    def lines_of(self, *arguments: object) -> list[str]:
        """What a process prints, if it succeeds."""
        done = self.python(*arguments)
        if done.returncode:
            raise UnfinishedError("\n        ".join(done.stdout.splitlines()[-8:]))
        return done.stdout.splitlines()

    def json_of(self, *arguments: object) -> dict:
        return json.loads([x for x in self.lines_of(*arguments) if x.startswith("{")][-1])


def version_of(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None


def kernels(shapes: list[str], bench: Bench) -> Iterator[str]:
    for shape in shapes:
        yield f"At the sizes of {shape}:"
        yield from bench.lines_of(HERE / "gpu_child.py", "kernels", bench.device, shape)


def lora(shape: str, bench: Bench, quantize: str | None = None) -> Iterator[str]:
    """Rank 16 on full sequences, beside PEFT, and on a Mac beside mlx-lm too."""
    model, rows, length = bench.model(shape), bench.rows, bench.length
    (data := bench.work / "data.txt").write_text(letters((STEPS + 1) * rows * length))
    sizes = {"batch_size": rows, "max_length": length, "rank": 16}
    run = bench.train(model, data, quantize=quantize, preserve=0, **sizes)
    yield f"{model.name}, {rows} x {length:,} tokens a step"
    yield from described(run, None if quantize else H100_TARGETS.get(model.name))

    precision = "fp32" if bench.precision == "int16" else bench.precision  # PEFT's nearest
    flags = ["--nf4"] if quantize else []
    peers = {"PEFT": [HERE / "peft_peer.py", model, bench.device, precision, rows, length, *flags]}
    if bench.device != "cuda" and version_of("mlx-lm") and not quantize:
        peers["mlx-lm"] = [HERE / "mlx_peer.py", model, rows, length]
    for name, command in peers.items():
        peer = bench.json_of(*command)
        speed, ratio = peer["tokens_per_second"], run["speed"] / peer["tokens_per_second"]
        yield f"{name:<10} {speed:,.0f} tokens/s, {peer['setting']}"
        yield f"           tunesmith is {ratio:.2f} times as fast (target: {TIMES_THE_PEER})"
        for batch, rate in peer.get("decoding", {}).items():
            yield f"           decoding, batch of {batch}: {rate:,.0f} tokens/s"


def default_batch(bench: Bench) -> Iterator[str]:
    """Short chats with no flag for their batch, where launches weigh most."""
    rows = [{"question": letters(60, n), "answer": letters(40 + n % 300, -n)} for n in range(2000)]
    data = write_jsonl(bench.work / "chats.jsonl", rows)
    yield from described(bench.train(bench.model(DENSE), data, max_steps=2 * STEPS))


def grpo(bench: Bench) -> Iterator[str]:
    data = write_jsonl(
        bench.work / "prompts.jsonl", [{"prompt": letters(99, n)} for n in range(64)]
    )
    new, reward = bench.length // 8, f"{HERE / 'objective_speed.py'}:variety"
    sizes = {"batch_size": bench.rows, "generations": 8, "max_new_tokens": new, "max_steps": 3}
    run = bench.train(bench.model(DENSE), data, reward=reward, preserve=0, **sizes)
    yield f"{bench.rows} prompts a step, with 8 replies of up to {new} tokens to each"
    yield from described(run)


def decoding(shape: str, bench: Bench) -> Iterator[str]:
    """Any warning is shown too, since it says why a step was not recorded."""
    arguments = (bench.model(shape), bench.device, bench.precision)
    yield from bench.lines_of(HERE / "gpu_decoding.py", *arguments)[-6:]


def device_tests(bench: Bench) -> Iterator[str]:
    options = ["--on-device", "-m", "not hosts", "--quiet", "--tb=line", "-rfE"]
    options += ["--numprocesses", min(6, os.cpu_count() // 2)]
    lines = bench.python("-m", "pytest", *options).stdout.splitlines()
    yield from [line for line in lines if line.startswith(("FAILED", "ERROR"))][:25]
    yield from lines[-1:] if " in " in lines[-1] else lines[-6:]


def described(run: dict, target: int | None = None) -> Iterator[str]:
    aim = f" (target on an H100: {target:,})" if target else ""
    yield f"tunesmith  {run['speed']:,.0f} tokens/s{aim}, on the {run['path']} path"
    for unit, size, name in [("s a step", 1, "seconds"), ("GiB at the peak", GIB, "bytes")]:
        found, planned = run[name] / size, run[f"planned_{name}"] / size
        error = planned / found - 1
        yield f"           {found:.3g} {unit}; the plan said {planned:.3g} ({error:+.0%})"
    yield from (f"           {warning}" for warning in run["warnings"])


def letters(count: int, seed: int = 0) -> str:
    """Text of `count` tokens, since the models' tokens are bytes."""
    return "".join(random.Random(seed).choices(string.ascii_letters + " ", k=count))


SECTIONS: dict[str, tuple[str, Callable[[Bench], Iterator[str]]]] = {
    "kernels": ("Kernels, against plain torch", partial(kernels, [EXPERTS])),
    "experts": ("LoRA on a mixture of experts", partial(lora, EXPERTS)),
    "dense": ("LoRA on a dense model", partial(lora, DENSE)),
    "generation": ("Greedy decoding", partial(decoding, DENSE)),
    "defaults": ("Short chats, with the default batch", default_batch),
    "grpo": ("GRPO", grpo),
    # flash-linear-attention tunes its kernels on first use, which may take minutes.
    "hybrid": ("LoRA on a hybrid", partial(lora, HYBRID)),
    "qlora": ("QLoRA", partial(lora, "qwen3-1.7b", quantize="nf4")),
    "1.7b": ("LoRA on Qwen3-1.7B", partial(lora, "qwen3-1.7b")),
    "tests": ("Device tests", device_tests),
    "8b": ("LoRA on Qwen3-8B", partial(lora, "qwen3-8b")),
    "sinks": ("LoRA on gpt-oss, which has attention sinks", partial(lora, SINKS)),
    "more-kernels": ("Other families' kernels", partial(kernels, [HYBRID, SINKS, "gemma2-small"])),
    "expert-generation": ("Greedy decoding with experts", partial(decoding, EXPERTS)),
    "hybrid-generation": ("Greedy decoding with a hybrid", partial(decoding, HYBRID)),
}
