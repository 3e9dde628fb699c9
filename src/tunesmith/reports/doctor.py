"""`tunesmith doctor`: checks of the installation and the machine, with a remedy for each fault."""

import importlib.metadata
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import psutil
import torch
import transformers
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from tunesmith import storage
from tunesmith.backends import HOST, installation, memory
from tunesmith.backends.cpu import matmul as native
from tunesmith.backends.cpu.compiler import REMEDY
from tunesmith.backends.devices import Compute, choose_compute, present_backends
from tunesmith.errors import gist
from tunesmith.models.forward import probe
from tunesmith.models.forward.rehearsal import Recipe
from tunesmith.storage import format_bytes
from tunesmith.version import __version__

_LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "huggingface_hub")
_EXTRAS = {
    "bitsandbytes": "--quantize nf4 and --optimizer adamw8bit",
    "lm-eval": "benchmarks with --tasks",
    "h5py": "HDF5 shards",
    "ray": "--ray",
    "s3fs": "s3:// URLs",
    "gcsfs": "gs:// URLs",
}
_LOW_MEMORY, _LOW_DISK = 2 * 2**30, 5 * 2**30


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one check."""

    subject: str
    detail: str
    remedy: str | None = None  # set if something is wrong


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """The results of all checks. `ok` is true if none of them needs a remedy."""

    ok: bool
    findings: list[Finding]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = Table.grid(padding=(0, 2))
        for finding in self.findings:
            mark = Text("!!", "bold red") if finding.remedy else Text("ok", "green")
            detail = Text(finding.detail)
            if finding.remedy:
                detail.append(f"\n{finding.remedy}", "bold")
            table.add_row(mark, finding.subject, detail)
        yield table


def diagnose() -> Diagnosis:
    """Check the versions, torch's build, devices, memory, disk, extras and access to the Hub."""
    findings = [*_versions(), *_build(), *_devices(), *_memory_and_disk(), *_extras(), _hub()]
    return Diagnosis(not any(finding.remedy for finding in findings), findings)


def _versions() -> Iterator[Finding]:
    system = f"{platform.system()} {platform.machine()}"
    yield Finding("tunesmith", f"{__version__}, Python {platform.python_version()}, {system}")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES]
    yield Finding("libraries", ", ".join(versions))


def _build() -> Iterator[Finding]:
    """Yield a finding if Python or torch was built for other hardware than this."""
    if idle := installation.idle_gpu():
        yield Finding("torch", *idle)
    if emulated := installation.emulated_python():
        yield Finding("Python", *emulated)
    if present_backends() == [HOST] and (reason := native.objection()):
        yield Finding("CPU kernels", f"not in use, which halves the speed: {reason}", REMEDY)


def _devices() -> Iterator[Finding]:
    """Yield, for each device, whether a tiny training step matches stock transformers."""
    config = transformers.LlamaConfig()
    for backend in present_backends():
        name = backend.name
        try:
            compute = choose_compute(name, "auto", torch.bfloat16)
            choice = probe.prove(config, compute, Recipe(lora=True))
            objection = choice.objection or probe.check_update(compute.device)
            detail = _describe(compute) + (f"; {choice.fusion}" if backend.fuses_blocks else "")
        except RuntimeError as error:
            objection, detail = gist(error), "it fails"
        if objection:
            flag = "--path plain" if backend.is_host else "--device cpu"
            remedy = f"Use {flag}, or another version of torch."
            yield Finding(name, f"{detail}; {objection}", remedy)
        else:
            yield Finding(name, f"{detail}; a training step matches stock transformers on the CPU")


def _describe(compute: Compute) -> str:
    backend, rate = compute.backend, compute.rate
    if backend.is_host:
        threads = torch.get_num_threads()
        what = "1 thread" if threads == 1 else f"{threads} threads"
    else:
        what = f"{backend.describe()}, {format_bytes(backend.free_bytes())} free"
    return f"{what}, {rate / 1e9:,.0f} GFLOP/s in {compute.precision} ({compute.matmul} matmul)"


def _memory_and_disk() -> Iterator[Finding]:
    free, total = memory.free_on_host(), psutil.virtual_memory().total
    remedy = "Close other programs, or raise the container's limit." if free < _LOW_MEMORY else None
    yield Finding("memory", f"{format_bytes(free)} free of {format_bytes(total)}", remedy)
    places = {
        "name another disk with -o": Path.cwd(),
        "point HF_HOME elsewhere": Path(huggingface_hub.constants.HF_HUB_CACHE),
        "point TUNESMITH_CACHE elsewhere": storage.cache_folder(),
    }
    for workaround, folder in places.items():
        free = storage.free_space(folder)
        remedy = f"Free some space, or {workaround}." if free < _LOW_DISK else None
        yield Finding("disk", f"{format_bytes(free)} free for {folder}", remedy)


def _extras() -> Iterator[Finding]:
    for name, use in _EXTRAS.items():
        try:
            yield Finding(name, f"{importlib.metadata.version(name)}, for {use}")
        except importlib.metadata.PackageNotFoundError:
            yield Finding(name, f"not installed; for {use}, run `pip install {name}`")


def _hub() -> Finding:
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        return Finding("Hub", "offline by choice (HF_HUB_OFFLINE); cached models and folders work")
    try:
        huggingface_hub.HfApi().model_info("HuggingFaceTB/SmolLM2-135M-Instruct", timeout=10)
    except Exception as error:  # of the Hub's client, or of the HTTP library under it
        remedy = "Check the connection, HTTPS_PROXY and the token. Local models need no Hub."
        return Finding("Hub", f"cannot be reached: {gist(error)}", remedy)
    token = "logged in" if huggingface_hub.get_token() else "gated models need `hf auth login`"
    return Finding("Hub", f"reachable; {token}")
